"""Reading of fleet manifests."""

import re
from datetime import UTC, datetime

import pytest

from firsthop import MalformedRequest, Manifest
from tests.support.manifests import create_binding, write_manifest
from tests.support.publishing import CARD, URL

TABLE = f'[[binding]]\nsubject = "a@moon.example"\ntarget = "{URL}"\ntarget_type = "{CARD}"\n'


@pytest.fixture
def read_text(tmp_path):
    def read_manifest(text):
        (tmp_path / "agents.toml").write_bytes(text.encode())
        return Manifest.read(tmp_path / "agents.toml")

    return read_manifest


def test_windows_file_equals_clean_file(read_text):
    assert read_text("\ufeff" + TABLE.replace("\n", "\r\n")) == read_text(TABLE)


@pytest.mark.parametrize(
    "value", ["2090-06-30", '"2090-06-30"', "2090-06-30 00:00:00", "2090-06-30T02:00:00.9+02:00"]
)
def test_time_is_read_in_each_toml_form(read_text, value):
    [entry] = read_text(f"{TABLE}expires_at = {value}").entries
    assert entry.terms.expires_at == datetime(2090, 6, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target-type": CARD}, "did you mean target_type?"),
        ({"expires": "2090-01-01"}, "did you mean expires_at?"),
        ({"expires_at": "90d"}, "expected an absolute time"),
        ({"valid_from": "2091-01-01", "expires_at": "2090-01-01"}, "must come after"),
        ({"ttl": -1}, "`ttl`"),
        ({"ttl": 10**9}, "ttl must be at most"),
        ({"list": "maybe"}, "`list`"),
        ({"method": "proxy"}, "`method`"),
        ({"subject_type": "did"}, "not did"),
        ({"target": "cards.example"}, "https://"),
        ({"target_digest": "abc"}, "sha256:"),
        ({"successor": "two words"}, "not an identity"),
        ({"subject": "A@Moon.example"}, "binding 1 has the same subject"),
    ],
    ids=str,
)
def test_invalid_entry_is_named(tmp_path, options, expected):
    bindings = [create_binding("a@moon.example"), create_binding("b@moon.example") | options]
    with pytest.raises(MalformedRequest, match=rf"binding 2 \('.@.oon.example'\): .*{re.escape(expected)}"):
        Manifest.read(write_manifest(tmp_path / "agents.toml", bindings))


def test_all_invalid_entries_are_reported():
    with pytest.raises(MalformedRequest) as error:
        Manifest.from_bindings([{"subject": "a.example"}, create_binding("b.example"), "c.example"])
    assert error.value.members["errors"] == [
        "binding 1 ('a.example'): it needs target and target_type",
        "binding 3: it is not a table",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (TABLE.replace("binding", "bindings"), "has 'bindings'"),
        (TABLE.replace("[[binding]]", "[binding]"), "a single `binding`"),
        (TABLE + "list = yes", "line 5"),
    ],
)
def test_invalid_structure_is_refused(read_text, text, expected):
    with pytest.raises(MalformedRequest, match=expected):
        read_text(text)


def test_email_names_no_domain():
    subjects = ["mailto:a@mail.example", "a@moon.example", "urn:air:sun.example:a", "github:acme/a"]
    assert Manifest.from_bindings(map(create_binding, subjects)).domains == {"moon.example", "sun.example"}


def test_misspelled_target_type_is_a_warning():
    manifest = Manifest.from_bindings([create_binding("a.example", target_type="application/a2a-agent-card")])
    assert manifest.list_warnings() == [
        f"binding 1 (a.example): no resolver reads application/a2a-agent-card. Did you mean {CARD}?"
    ]
