"""Keeps one party's listings from displacing all other matches, among the candidates and on each page."""

from collections import Counter
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from firsthop.index.search.query_analysis import AnalysedQuery
from firsthop.index.search.ranking import QueryScope, rank_rows
from firsthop.index.search.snapshot import NO_PARTY
from firsthop.index.search.vectors import RowIndexes

_MAX_EXTRA_RANKINGS = 3


def rank_with_diversity(
    scope: QueryScope, query: AnalysedQuery, depth: int, page_size: int
) -> tuple[RowIndexes, NDArray[np.float64]]:
    """Return the result of `rank_rows`, with at most half of each page from one party while others match."""
    parties = scope.snapshot.parties
    rankings = [rank_rows(scope, query, depth)]
    while len(rankings) <= _MAX_EXTRA_RANKINGS and (party := _find_dominant(parties[rankings[-1][0]], depth)):
        rows, scores = rankings.pop()
        is_own = parties[rows] == party
        scope.exclude_party(party)
        rankings += [(rows[is_own], scores[is_own]), rank_rows(scope, query, depth)]
    rows, scores = map(np.concatenate, zip(*rankings, strict=True))
    order = np.argsort(-scores, kind="stable")
    order = order[_spread_over_pages(parties[rows[order]], page_size)][:depth]
    return rows[order], scores[order]


def _find_dominant(parties: NDArray[np.int64], depth: int) -> int:
    """Return the party that has over half of the `depth` candidates, or NO_PARTY."""
    if np.count_nonzero(parties) <= depth // 2:
        return NO_PARTY
    values, counts = np.unique(parties[parties != NO_PARTY], return_counts=True)
    return int(values[counts.argmax()]) if counts.max() > depth // 2 else NO_PARTY


def _spread_over_pages(parties: NDArray[np.int64], page_size: int) -> RowIndexes:
    """Return the order in which each item is on the first page that has room for it and for its party."""
    max_per_page = max(1, page_size // 2)
    if np.count_nonzero(parties) <= max_per_page:
        return np.arange(len(parties))
    pages: list[list[int]] = [[] for _ in range(len(parties) + 1)]
    page_numbers, counts = Counter[int](), Counter[tuple[int, int]]()
    first_open_page = 0
    for item_index, party in enumerate(parties.tolist()):
        while len(pages[first_open_page]) == page_size:
            first_open_page += 1
        page_number = max(page_numbers[party], first_open_page)
        while len(pages[page_number]) == page_size or (party and counts[party, page_number] == max_per_page):
            page_number += 1
        pages[page_number].append(item_index)
        page_numbers[party] = page_number
        counts[party, page_number] += 1
    return np.fromiter(chain.from_iterable(pages), np.intp)
