"""Analyses entries into the documents of the text index and the rows of a snapshot."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import tantivy
from numpy.typing import NDArray

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.errors import MalformedRequest
from firsthop.core.subjects import get_party, parse_subject
from firsthop.index.search.embeddings import DIMENSIONS, StaticEmbeddings
from firsthop.index.search.entry_text import (
    EntryText,
    IndexedEntry,
    decode_indexed_entry,
    extract_entry_text,
    split_namespace,
)
from firsthop.index.search.snapshot import NO_NAME, NO_PARTY, ROW_DTYPE, compute_entry_key, hash_to_int64
from firsthop.index.search.terms import TermExtractor, Terms, sum_embeddings
from firsthop.index.search.tokenizer import normalize_name, stem_tokens
from firsthop.index.search.vectors import Vector, normalize_vectors, store_vectors

_MAX_CACHED_WORD_COUNT = 100_000
_FIELD_WEIGHTS = np.array([0.7, 1, 0.7, 0.4, 0.9], np.float32)
"""The weights of name, description, details, server description and keywords in an entry's vector."""
_REQUEST_WORDS = """
    able any assist assistance best detailed find get give good help include information interested kindly
    know look make more most new out possible provide really recommend request require show specific suggest
    tell up use very way wonder
"""
_REQUEST_STEMS = frozenset(stem_tokens(_REQUEST_WORDS.split()))
"""Ignored in examples, where they occur regardless of the topic."""

_hash_cached = lru_cache(maxsize=1024)(hash_to_int64)


class EntryIndexer:
    """Adds entries to `text_writer`. It holds large caches, so it lives for one build."""

    def __init__(self, embeddings: StaticEmbeddings, text_writer: tantivy.IndexWriter) -> None:
        self._text_writer = text_writer
        self._weights = embeddings.weights.astype(np.float32)
        self._extract_terms = TermExtractor(embeddings, _MAX_CACHED_WORD_COUNT).extract_terms

    def index_entries(self, origin: str, entries: Sequence[SerializedEntry]) -> NDArray[Any]:
        """Add `entries` of `origin` to the text index, and return their rows."""
        field_vectors = np.zeros((len(entries), len(_FIELD_WEIGHTS), DIMENSIONS), np.float32)
        columns = [self._index_entry(origin, *pair) for pair in zip(entries, field_vectors, strict=True)]
        rows = np.zeros(len(entries), ROW_DTYPE)
        rows[[name for name in ROW_DTYPE.names or () if name not in ("scale", "vector")]] = columns
        vectors = normalize_vectors(_FIELD_WEIGHTS @ normalize_vectors(field_vectors))
        store_vectors(rows, np.arange(len(rows)), vectors)
        return rows

    def _index_entry(self, origin: str, stored: SerializedEntry, field_vectors: Vector) -> tuple[object, ...]:
        """Add one document, fill `field_vectors`, and return the scalar columns of its row."""
        entry, key = decode_indexed_entry(stored.body), compute_entry_key(origin, stored)
        text = extract_entry_text(entry)
        name, description, details, server_description, namespace = map(
            self._extract_terms,
            (text.name, text.description, text.details, text.server_description, text.namespace),
        )
        for field_index, terms in enumerate((name, description, details, server_description)):
            if terms:
                sum_embeddings(self._weights, terms, field_vectors[field_index])
        keywords = self._embed_keywords(text, field_vectors[-1]) if text.tags or text.examples else {}
        # These fields only add terms, so repeating a term in them does not raise its frequency.
        secondary_terms = description | keywords | server_description
        price = entry.price_per_call_usd or 0.0
        protocol, party = _hash_cached((entry.protocol or "").lower()), _hash_party(entry)
        document = {
            "key": key,
            "origin": origin,
            "price": price,
            "protocol": protocol,
            "party": party,
            "words": " ".join([*name, *name, *details, *secondary_terms]),
            "namespace": " ".join(namespace),
        }
        self._text_writer.add_json(msgspec.json.encode(document).decode())
        name_hashes = hash_to_int64(entry.name), hash_to_int64(normalize_name(entry.name))
        return key, stored.entry_id, price, *name_hashes, *_hash_server_names(entry), protocol, party

    def _embed_keywords(self, text: EntryText, out: Vector) -> Terms:
        """Add a unit vector for the tags and one for each example to `out`, and return all their terms."""
        keywords: Terms = {}
        phrases = [self._extract_terms(text.tags)] + [
            {stem: ids for stem, ids in self._extract_terms(example).items() if stem not in _REQUEST_STEMS}
            for example in dict.fromkeys(text.examples)
        ]
        for terms in filter(None, phrases):
            out += normalize_vectors(sum_embeddings(self._weights, terms))
            keywords |= terms
        return keywords


def _hash_server_names(entry: IndexedEntry) -> tuple[int, int]:
    """Return the hashes of the server's full and short name. A listing has none, as it can claim any name."""
    namespace, short_name = split_namespace(name := entry.server or entry.name)
    if entry.subject or not (entry.server or namespace):
        return NO_NAME, NO_NAME
    return _hash_cached(normalize_name(name)), _hash_cached(normalize_name(short_name))


def _hash_party(entry: IndexedEntry) -> int:
    if entry.subject:
        with suppress(MalformedRequest):
            return hash_to_int64(get_party(parse_subject(entry.subject, entry.subject_type)))
    return NO_PARTY
