"""Rejecting a large document takes memory in proportion to its bytes, not to its number of values."""

import tracemalloc

import pytest

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import Limits
from firsthop.index.catalogue import json_size
from firsthop.index.catalogue.document_reader import DocumentReader

VALUE_COUNT = 200_000
DOCUMENTS = {
    "empty rows": b"[" + b"{}," * VALUE_COUNT + b"{}]",
    "numbers": b"[" + b"1," * VALUE_COUNT + b"1]",
    "wrapped rows": b'{"tools":[' + b"{}," * VALUE_COUNT + b"{}]}",
    "one object": b'{"name":"a","x":[' + b"[]," * VALUE_COUNT + b"[]]}",
    "one row": b'[{"name":"a","x":[' + b"[]," * VALUE_COUNT + b"[]]}]",
    "members": b"{" + b"".join(b'"%x":0,' % number for number in range(VALUE_COUNT)) + b'"z":0}',
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_dense_document_is_rejected_in_bounded_memory(name, monkeypatch):
    monkeypatch.setattr(json_size, "_MAX_DECODED_VALUES", 10_000)
    reader = DocumentReader(Limits(entry_bytes=10_000, descriptor_bytes=40_000))
    tracemalloc.start()
    try:
        with pytest.raises(MalformedRequest):
            reader.add_body(DOCUMENTS[name])
        assert tracemalloc.get_traced_memory()[1] < 6 * len(DOCUMENTS[name])
    finally:
        tracemalloc.stop()
