import json
from contextlib import nullcontext

import pytest

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import DAY
from firsthop.core.subjects import parse_subject
from firsthop.index.registry.bulk_import import import_bindings
from firsthop.store.binding_store import CURRENT_BINDINGS_QUERY
from tests.support.publishing import CARD, MCP, URL
from tests.support.system import require_shared_file

HEADER, OTHER_URL = "subject,targetType,targetUrl\n", "https://cards.example/other.json"
ROW = f"a.example,{CARD},{URL}\n"


@pytest.fixture
def import_text(registry, tmp_path):
    def run_import(text, progress=lambda *_: nullcontext(lambda _: None)):
        (tmp_path / "rows").write_bytes(text if isinstance(text, bytes) else text.encode())
        return dict(+import_bindings(registry.index, tmp_path / "rows", progress))

    return run_import


@pytest.mark.parametrize(
    "text",
    [
        HEADER + ROW,
        ROW,
        "\ufeff" + (HEADER + ROW).replace("\n", "\r\n"),
        (HEADER + ROW).replace("\n", "\r"),
        "sep=;\n" + (HEADER + ROW).replace(",", ";"),
        (HEADER + ROW).replace(",", "\t"),
        f"Our agents, January\n\n,,\nNotes, Target URL ,SUBJECT,target_type\n\n"
        f'"x, y", {URL} , A.Example. ,{CARD.upper()}\n,,,\n',
        HEADER + ROW + HEADER + ROW,
        "\ufeff\r\n"
        + json.dumps({"Subject": "a.example", "targetType": CARD, "target_url": URL, "method": None})
        + "\r\n\r\n",
        json.dumps([{"subject": "a.example", "targetType": CARD, "targetUrl": URL}], indent=2),
    ],
)
def test_accepts_common_file_formats(registry, import_text, text):
    assert import_text(text)["added"] == 1
    [target] = registry.resolve_targets("a.example")
    assert (target.target_url, target.target_type, target.authority.type) == (
        URL,
        CARD,
        "operator-attestation",
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + ROW + f"co.uk,{CARD},{URL}\n", "line 3: 'co.uk' is a public suffix"),
        (HEADER + ROW + f"b.example,{CARD},http://b.example/\n", "line 3: targetUrl"),
        (HEADER + ROW + f"b.example,{CARD}\n", "line 3: targetUrl is missing"),
        (HEADER + ROW + f"b.example,{CARD},{URL}?a=1,2\n", "line 3 has more cells"),
        (HEADER + ROW + f"A.example,{CARD},{OTHER_URL}\n", "line 2 and line 3"),
        (
            HEADER + "".join(f"a.example,a/t{n},{URL}\n" for n in range(11)),
            "line 12: a.example would have over 10",
        ),
        ("subject,targetType,targetUrl,subjectTyp\n" + ROW.strip() + ",domain", "meant to be subjecttype"),
        ("name,url\na.example,b\n", "no header row"),
        (
            '{"subject": "a.example", "targetType": "a/b", "targetUrl": "https://a.example"}\n{"subject":',
            "line 2",
        ),
        ('{"subject": 5}', "subject must be text"),
        ((HEADER + ROW).encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_row_rejects_file_with_cause(registry, import_text, text, cause):
    with pytest.raises(MalformedRequest, match=cause):
        import_text(text)
    assert registry.resolve_urls("a.example") == "not-found"


def test_reimport_is_idempotent_then_renews_and_updates(registry, import_text):
    import_text(ROW)
    before = registry.resolve_targets("a.example")
    assert (import_text(ROW), registry.resolve_targets("a.example")) == ({"unchanged": 1}, before)
    registry.clock.advance(366 * DAY)
    assert (registry.resolve_urls("a.example"), import_text(ROW), registry.resolve_urls("a.example")) == (
        "stale",
        {"renewed": 1},
        [URL],
    )
    assert (import_text(ROW.replace(URL, OTHER_URL)), registry.resolve_urls("a.example")) == (
        {"updated": 1},
        [OTHER_URL],
    )


@pytest.mark.parametrize("method_name", ["revoke_bindings", "erase_subject"])
def test_import_does_not_override_revocation(registry, import_text, method_name):
    import_text(ROW)
    registry.run(getattr(registry.operator, method_name)(parse_subject("a.example")))
    assert (
        import_text(ROW)
        == import_text(ROW.replace(URL, OTHER_URL))
        == import_text(ROW.replace(CARD, MCP))
        == {"withdrawn": 1}
    )
    assert registry.resolve_urls("a.example") in ("revoked", "not-found")


def test_import_does_not_override_revocation_of_one_type(registry, import_text):
    two_rows = ROW + f"a.example,{MCP},{OTHER_URL}\n"
    assert import_text(two_rows) == {"added": 2}
    registry.run(registry.operator.revoke_bindings(parse_subject("a.example"), CARD))
    assert import_text(f"a.example,{MCP},{OTHER_URL}2\n") == {"updated": 1}
    assert import_text(ROW) == {"withdrawn": 1}


def test_proven_binding_takes_precedence_over_attestation(registry, import_text):
    import_text(ROW + f"a.example,{MCP},{URL}\n")
    owner = registry.create_domain_owner("a.example")
    owner.publish_binding("a.example", OTHER_URL)
    assert (import_text(ROW), registry.resolve_urls("a.example")) == ({"proven": 1}, [OTHER_URL])
    owner.submit_statement("revoke", "a.example")
    assert (import_text(ROW), registry.resolve_urls("a.example")) == ({"proven": 1}, "revoked")


def test_owner_can_revoke_attestation(registry, import_text):
    import_text(ROW)
    registry.create_domain_owner("a.example").submit_statement("revoke", "a.example")
    assert (import_text(ROW), registry.resolve_urls("a.example")) == ({"withdrawn": 1}, "revoked")


def test_import_does_not_override_owner_suspension(registry, import_text):
    import_text(ROW)
    registry.create_domain_owner("a.example").submit_statement("suspend", "a.example")
    assert (import_text(ROW.replace(URL, OTHER_URL)), registry.resolve_urls("a.example")) == (
        {"withdrawn": 1},
        "suspended",
    )


def test_erased_email_is_not_imported_as_agent_name(registry, import_text):
    email_row = f"email_row@a.example,{CARD},{URL}\n"
    import_text(email_row)
    registry.run(registry.operator.erase_subject(parse_subject("email_row@a.example")))
    assert import_text(email_row + ROW) == {"added": 1, "withdrawn": 1}
    assert registry.resolve_urls("email_row@a.example") == "not-found"


def test_import_updates_ttl(registry, import_text):
    import_text(ROW)
    short_ttl_row = ROW.strip() + ",,,60\n"
    assert [import_text(short_ttl_row), import_text(short_ttl_row), import_text(ROW)] == [
        {"updated": 1},
        {"unchanged": 1},
        {"unchanged": 1},
    ]
    assert registry.resolve_targets("a.example")[0].ttl == 60


def test_bare_address_is_agent_name_only_at_known_domain(registry, import_text):
    import_text(f"0@z.example,{CARD},{URL}\n0@mail.example,{CARD},{URL}\nz.example,{CARD},{URL}\n")
    assert [registry.resolve_targets(name)[0].subject_type for name in ("0@z.example", "0@mail.example")] == [
        "agent-name",
        "email",
    ]


def test_interrupted_import_resumes_on_rerun(registry, import_text):
    rows = "".join(f"a{n}.example,{CARD},{URL}\n" for n in range(2500))

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        import_text(
            rows, lambda stage, _: nullcontext(raise_interrupt if stage == "Importing" else lambda _: None)
        )
    assert import_text(rows) == {"unchanged": 250, "added": 2250}  # the first batch was committed


def test_lookup_uses_subject_index(registry, import_text):
    """An index scan keeps lookup time independent of the row count; benchmarks/ measures it."""
    import_text("".join(f"a{n}.example,{CARD},{URL}\n" for n in range(30_000)))
    assert registry.resolve_urls("a29999.example") == [URL]
    explain = "EXPLAIN " if registry.index.settings.database else "EXPLAIN QUERY PLAN "
    with registry.index.db.read() as connection:
        assert "bindings_by_subject" in str(
            connection.fetch_all(explain + CURRENT_BINDINGS_QUERY.replace("?", "'a1.example'"))
        )


def test_imports_nanda_v2_export(registry, import_text):
    records = json.loads(require_shared_file("data/nanda-v2/index-export.json").read_text())
    assert import_text(json.dumps([*records, records[0] | {"status": "suspended"}])) == {
        "added": 4,
        "inactive": 1,
    }
    assert registry.resolve_urls("acme.example") == ["https://registry.acme.example"]
    assert registry.resolve_urls("skyblue.example") == ["dns:refunds._agents.skyblue.example"]
    assert registry.resolve_urls("orders@moon-bakery.example") == [
        "https://cards.agenthost.example/moon-bakery/orders.json"
    ]
    assert registry.resolve_targets("mailto:person@mail.example")[0].ttl == 86400
