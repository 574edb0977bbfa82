"""Construction of Limits."""

import pickle

import pytest
from msgspec.structs import replace

from firsthop import ConfigurationError, Limits


def test_former_limit_name_raises_error_with_new_name():
    with pytest.raises(ConfigurationError, match="patience was renamed; use fallback_timeout"):
        Limits(patience=1)


def test_unknown_limit_name_raises_type_error():
    with pytest.raises(TypeError, match="no_such_limit"):
        Limits(no_such_limit=1)


def test_limits_can_be_replaced_and_pickled():
    limits = replace(Limits(fallback_timeout=1), json_depth=2)
    assert pickle.loads(pickle.dumps(limits)) == Limits(fallback_timeout=1, json_depth=2)
