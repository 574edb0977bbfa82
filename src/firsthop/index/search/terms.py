"""Converts text to terms, for entries and queries alike. Words repeat, so each is analysed only once."""

import re
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from firsthop.index.search.embeddings import StaticEmbeddings
from firsthop.index.search.tokenizer import (
    MAX_FIELD_LENGTH,
    find_camel_case_words,
    stem_tokens,
    tokenize_text,
)
from firsthop.index.search.vectors import Vector

SubwordIds = tuple[int, ...]
Terms = dict[str, SubwordIds]
"""The distinct stems of a text, in order, each with the subword IDs of its unstemmed token."""

_MAX_CACHED_WORD_LENGTH = 32
_ASCII_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]+")


class TermExtractor(dict[str, tuple[tuple[str, SubwordIds], ...]]):
    """Extracts terms, and caches those of at most `max_word_count` whitespace-separated words.

    It subclasses dict so that a cache hit runs no Python code.
    """

    def __init__(self, embeddings: StaticEmbeddings, max_word_count: int) -> None:
        self._embeddings, self._max_word_count = embeddings, max_word_count

    def extract_terms(self, text: str) -> Terms:
        """Return the terms of `text`. Repeating a word does not change them."""
        return dict(chain.from_iterable(map(self.__getitem__, text[:MAX_FIELD_LENGTH].split())))

    def __missing__(self, word: str) -> tuple[tuple[str, SubwordIds], ...]:
        if len(parts := _ASCII_PUNCTUATION.split(word)) > 1:
            terms = tuple(chain.from_iterable(map(self.__getitem__, parts)))
        else:
            terms = self._analyse_word(word)
        if len(word) <= _MAX_CACHED_WORD_LENGTH:
            if len(self) >= self._max_word_count:
                self.clear()
            self[word] = terms
        return terms

    def _analyse_word(self, word: str) -> tuple[tuple[str, SubwordIds], ...]:
        if word.isascii() and word.isdigit() and len(word) <= _MAX_CACHED_WORD_LENGTH:
            return ((word, ()),)
        tokens, unsplit_tokens = tokenize_text(word), find_camel_case_words(word)
        subword_ids = [*map(self._embeddings.encode_subword_ids, tokens), *(() for _ in unsplit_tokens)]
        return tuple(zip(stem_tokens(tokens + unsplit_tokens), subword_ids, strict=True))


def sum_embeddings(weights: NDArray[np.floating], terms: Terms, out: Vector | None = None) -> Vector:
    """Return the sum of the rows of `weights` for `terms`, in `out` if it is given."""
    rows = weights.take(list(chain.from_iterable(terms.values())), axis=0).astype(np.float32, copy=False)
    total: Vector = np.add.reduce(rows, axis=0, out=out)
    return total
