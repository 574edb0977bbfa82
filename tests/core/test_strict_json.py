"""The depth limit, which relies on how CPython implements `gc.get_referents`."""

import gc
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.catalogue_signature import NumberFormatter
from firsthop.core.strict_json import decode_document

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = st.recursive(
    SCALARS | st.text("a[{", max_size=3),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("abc"), values),
    max_leaves=10,
)


def compute_depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(compute_depth, value), default=0) if isinstance(value, list) else 0


@given(JSON_VALUES, st.integers(0, 4), st.booleans())
def test_depth_limit_matches_recursive_implementation(value, max_depth, formats_numbers):
    arguments = [json.dumps(value).encode(), max_depth, *([NumberFormatter().decoder] * formats_numbers)]
    if compute_depth(value) <= max_depth:
        assert json.loads(decode_document(*arguments)[1]) == value
    else:
        with pytest.raises(ValueError, match="nested too deeply"):
            decode_document(*arguments)


def test_get_referents_reports_containers_and_nothing_for_scalars():
    document, _ = decode_document(b'{"a": {}, "b": [], "c": [null, true, 1, 1.5, "text"]}', 2)
    assert all(value in gc.get_referents(document) for value in document.values())
    assert gc.get_referents(*document["c"]) == []
