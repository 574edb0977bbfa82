"""Converts the text of a query to terms and vectors."""

from itertools import islice
from typing import NamedTuple

from tantivy import Query

from firsthop.index.search.embeddings import StaticEmbeddings
from firsthop.index.search.sentence_encoder import MAX_QUERY_TOKEN_COUNT, SentenceEncoder
from firsthop.index.search.snapshot import SCHEMA, Snapshot
from firsthop.index.search.terms import TermExtractor, sum_embeddings
from firsthop.index.search.tokenizer import tokenize_text
from firsthop.index.search.vectors import (
    Vector,
    normalize_vectors,
)

_MAX_QUERY_TERMS = 128
_MAX_CACHED_WORD_COUNT = 10_000


class AnalysedQuery(NamedTuple):
    """The text of a query, in the forms that ranking uses."""

    intent: str
    terms: list[Query]
    vector: Vector
    encoder: SentenceEncoder | None
    sentence_vector: Vector | None


class QueryAnalyser:
    """Analyses the text of queries. It holds the models and a cache of words."""

    def __init__(self) -> None:
        self._embeddings = StaticEmbeddings()
        self._extractor = TermExtractor(self._embeddings, _MAX_CACHED_WORD_COUNT)
        self._encoder: SentenceEncoder | None = None

    def analyse_query(self, snapshot: Snapshot, intent: str) -> AnalysedQuery:
        """Analyse `intent` with the model of `snapshot`. Raises ConfigurationError if that does not run."""
        terms = dict(islice(self._extractor.extract_terms(intent).items(), _MAX_QUERY_TERMS))
        term_queries = [Query.term_query(SCHEMA, "words", stem, "freq") for stem in terms]
        term_queries += [
            Query.term_query(SCHEMA, "namespace", stem, "freq")
            for stem in terms
            if 0 < snapshot.text.doc_freq("namespace", stem) <= _get_max_namespace_size(snapshot)
        ]
        # Random letters also have an embedding, which would be close to some unrelated entry.
        is_meaningful = any(snapshot.text.doc_freq("words", stem) for stem in terms) or any(
            map(self._embeddings.is_plausible_word, tokenize_text(intent))
        )
        ascii_fraction = sum(map(str.isascii, terms)) / max(len(terms), 1)
        vector = normalize_vectors(sum_embeddings(self._embeddings.weights, terms if is_meaningful else {}))
        # Scaling prevents one English term from dominating a query in another script.
        vector *= ascii_fraction
        encoder, sentence_vector = self._get_encoder(snapshot), None
        if (
            encoder
            and (is_meaningful or any(map(encoder.is_plausible_word, tokenize_text(intent))))
            and encoder.is_in_vocabulary(intent)
        ):
            sentence_vector = encoder.encode_text(intent, MAX_QUERY_TOKEN_COUNT)
        return AnalysedQuery(intent, term_queries, vector, encoder, sentence_vector)

    def _get_encoder(self, snapshot: Snapshot) -> SentenceEncoder | None:
        if snapshot.model != (self._encoder and self._encoder.files):
            self._encoder = SentenceEncoder(snapshot.model) if snapshot.model else None
        return self._encoder


def _get_max_namespace_size(snapshot: Snapshot) -> int:
    """Return the entry count above which a namespace is shared, and identifies no publisher."""
    return min(max(3, len(snapshot.rows) // 10), 100)
