"""The base58btc codec, against the `base58` package."""

import base58
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.base58 import decode_base58, encode_base58


@given(st.binary(max_size=40))
def test_codec_agrees_with_the_reference_implementation(data):
    text = base58.b58encode(data).decode()
    assert (encode_base58(data), decode_base58(text)) == (text, data)


@pytest.mark.parametrize("text", ["0", "l", "é", "2 "])
def test_character_outside_the_alphabet_is_rejected(text):
    with pytest.raises(ValueError):
        decode_base58(text)
