"""Ranks the rows of a snapshot for a query.

An entry's score is the cosine similarity of its embedding to the query's, plus its weighted BM25 score.
A sentence encoder adds a second cosine similarity.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from tantivy import FieldType, Occur, Query

from firsthop.core.search import SearchQuery
from firsthop.index.search.query_analysis import AnalysedQuery
from firsthop.index.search.snapshot import NO_PARTY, SCHEMA, Snapshot, hash_to_int64
from firsthop.index.search.tokenizer import normalize_name
from firsthop.index.search.vectors import (
    RowIndexes,
    Vector,
    compute_cosines,
    find_nearest_rows,
)

_BM25_WEIGHT = 0.09
_SENTENCE_WEIGHT = 1.5
_MIN_COSINE, _MIN_SENTENCE_COSINE = 0.2, 0.3
"""An entry that shares no term with the query must reach one of these."""
_NAME_BONUS = 1000


class QueryScope:
    """The rows that are in `origins` and pass the filters of `query`. Both rankings filter first."""

    def __init__(self, snapshot: Snapshot, origins: Collection[str], query: SearchQuery) -> None:
        self.snapshot, budget = snapshot, query.budget
        self.exclusions: list[Query] = []
        self.conditions: list[Query] = []
        self.allowed = snapshot.prices <= (math.inf if budget is None else budget)
        if not self.allowed.all():
            self.conditions.append(Query.range_query(SCHEMA, "price", FieldType.Float, None, budget))
        if excluded_origins := snapshot.spans.keys() - origins:
            self.conditions.append(Query.term_set_query(SCHEMA, "origin", list(origins)))
            for origin in excluded_origins:
                self.allowed[snapshot.spans[origin].rows] = False
        if query.protocol:
            protocol = hash_to_int64(query.protocol)
            self.allowed &= snapshot.protocols == protocol
            self.conditions.append(Query.term_query(SCHEMA, "protocol", protocol, "basic"))
        if query.listed:
            self.exclude_party(NO_PARTY)

    def exclude_party(self, party: int) -> None:
        """Remove the rows of `party` from the scope."""
        self.allowed &= self.snapshot.parties != party
        self.exclusions.append(Query.term_query(SCHEMA, "party", party, "basic"))


def rank_rows(scope: QueryScope, query: AnalysedQuery, depth: int) -> tuple[RowIndexes, NDArray[np.float64]]:
    """Return at most `depth` rows for `query`, best first, and their scores. The order is deterministic."""
    snapshot, allowed = scope.snapshot, scope.allowed
    bm25_rows, bm25_scores = _search_bm25(scope, query.terms, depth)
    bonus = np.zeros(len(allowed), np.float32)
    # BM25 grows with the logarithm of the entry count, while cosine similarity does not.
    bonus[bm25_rows] = bm25_scores * (_BM25_WEIGHT / math.log(len(bonus) + 2))
    for name_matches in _find_name_matches(scope, query.intent):
        bonus[name_matches[:depth]] += _NAME_BONUS
    is_candidate = bonus > 0
    is_candidate[find_nearest_rows(snapshot.signs, allowed, query.vector, depth)] = True
    if query.sentence_vector is not None:
        is_candidate[find_nearest_rows(snapshot.sentence_signs, allowed, query.sentence_vector, depth)] = True
    rows = np.flatnonzero(is_candidate)
    cosines, bonus = compute_cosines(snapshot.rows.take(rows), query.vector), bonus[rows]
    is_relevant = (bonus > 0) | (cosines >= _MIN_COSINE)
    scores = np.add(cosines, bonus, dtype=np.float64)
    if query.encoder and query.sentence_vector is not None:
        sentences = snapshot.sentences.take(rows)
        calibrated = query.encoder.calibrate_cosines(compute_cosines(sentences, query.sentence_vector))
        # The static cosine substitutes for that of an entry that is not encoded yet.
        sentence_cosines = np.where(sentences["scale"] > 0, calibrated, cosines)
        is_relevant |= sentence_cosines >= _MIN_SENTENCE_COSINE
        scores = (scores + _SENTENCE_WEIGHT * sentence_cosines) / _SENTENCE_WEIGHT
    rows, scores = rows[is_relevant], scores[is_relevant]
    order = np.argsort(-scores, kind="stable")[:depth]
    return rows[order], np.tanh(scores[order].clip(0))


def _find_name_matches(scope: QueryScope, intent: str) -> list[RowIndexes]:
    """Return the rows that `intent` names: by entry name, by exact entry name, and by server name."""
    snapshot, name_hash = scope.snapshot, hash_to_int64(normalize_name(intent))
    loose_matches = np.flatnonzero(snapshot.loose_names == name_hash)
    exact_matches = loose_matches[snapshot.rows["name"][loose_matches] == hash_to_int64(intent)]
    server_names = snapshot.server_names if "/" in intent else snapshot.short_names
    server_matches = np.flatnonzero(server_names == name_hash)
    # A server's name outranks even an exact entry name, so that letter case does not change the first match.
    matches = loose_matches, exact_matches, *[server_matches] * 3
    return [rows[scope.allowed[rows]] for rows in matches if len(rows)]


def _search_bm25(scope: QueryScope, terms: list[Query], count: int) -> tuple[RowIndexes, Vector]:
    snapshot = scope.snapshot
    query = Query.boolean_query([(Occur.Should, term) for term in terms])
    if scope.conditions:
        query = query.and_must_match(
            *(Query.const_score_query(condition, 0) for condition in scope.conditions)
        )
    if scope.exclusions:
        query = Query.boolean_query(
            [(Occur.Must, query), *((Occur.MustNot, term) for term in scope.exclusions)]
        )
    hits = snapshot.text.search(query, count, count=False).hits
    keys = np.array(snapshot.text.fast_field_values("key", [address for _, address in hits]), np.int64)
    rows = snapshot.key_order[snapshot.sorted_keys.searchsorted(keys)]
    return rows, np.array([score for score, _ in hits], np.float32)
