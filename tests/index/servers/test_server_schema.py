"""Repairs of a server.json that violates its schema."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firsthop.index.servers.server_schema import repair_server

BASE = {"name": "a.b/c", "description": "d", "version": "1"}
PACKAGE = {"registryType": "npm", "identifier": "x", "transport": {"type": "stdio"}}
MEMBER_NAMES = (
    "packages remotes icons repository transport type url name variables headers packageArguments 0"
)


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"repository": {}}, {}),
        ({"description": "x" * 101}, {"description": "x" * 99 + "…"}),
        ({"description": ""}, {"description": "a.b/c"}),
        ({"packages": [{"registry_type": "npm", "identifier": "x"}]}, {"packages": [PACKAGE]}),
        (
            {"packages": [PACKAGE | {"environmentVariables": [{"name": "A", "format": "uri"}]}]},
            {"packages": [PACKAGE | {"environmentVariables": [{"name": "A"}]}]},
        ),
        (
            {"packages": [PACKAGE | {"packageArguments": [{"type": "", "name": "--port"}]}]},
            {"packages": [PACKAGE | {"packageArguments": [{"type": "named", "name": "--port"}]}]},
        ),
    ],
)
def test_invalid_member_is_repaired_and_its_original_returned(members, expected):
    assert repair_server(BASE | members, "a.b/c", "1") == (BASE | expected, members)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.dictionaries(
        st.sampled_from(MEMBER_NAMES.split()),
        st.recursive(
            st.sampled_from([None, 1, "", "sse", "https://a.example", PACKAGE]),
            lambda values: st.lists(values) | st.dictionaries(st.sampled_from(MEMBER_NAMES.split()), values),
        ),
    )
)
def test_repair_loses_nothing_and_is_idempotent(members):
    repaired, original = repair_server(BASE | members, "a.b/c", "1")

    assert repaired | original == BASE | members
    assert repair_server(repaired, "a.b/c", "1") == (repaired, {})
