"""Error reasons, and conversion between errors and problem documents."""

import json

import pytest

from firsthop import ConfigurationError, MalformedRequest, Reason, Unverifiable
from firsthop.core.errors import parse_problem_body


def round_trip_error(error):
    return parse_problem_body(json.dumps(error.document()).encode(), error.status)


@pytest.mark.parametrize("reason", [Reason.KEY_CHANGED, Reason.SELF])
def test_known_reason_parses_to_enum_member(reason):
    assert round_trip_error(Unverifiable("detail", reason=reason)).reason is reason


def test_reason_compares_and_formats_as_wire_value():
    error = Unverifiable("detail", reason=Reason.KEY_CHANGED)
    assert error.reason == f"{error.reason}" == "key-changed"
    assert type(error.document()["reason"]) is str


def test_unknown_reason_and_extension_members_round_trip():
    document = Unverifiable("detail").document() | {"reason": "from-a-newer-server", "extra": [1]}
    error = parse_problem_body(json.dumps(document).encode(), 409)
    assert (error.reason, error.document()) == ("from-a-newer-server", document)


@pytest.mark.parametrize("value", [None, 7, ["tls"], {}])
def test_non_string_reason_is_ignored(value):
    body = json.dumps({"code": "unavailable", "reason": value}).encode()
    assert parse_problem_body(body, 503).reason is None


def test_configuration_error_is_malformed_request():
    with pytest.raises(MalformedRequest) as error_info:
        raise ConfigurationError("detail")
    assert error_info.value.code == "configuration-error"
