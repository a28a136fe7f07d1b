"""Dropout. Each query and each key of a head draws an odd word by Philox, and a weight stays if their product is large.

Odd words form a group under multiplication modulo 2^32. So the products along a row are independent and uniform, as are
those along a column. A weight costs one multiplication however its tile lies, and no pass has to store a mask.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct

_KEYS_START = 1 << 40  # in the stream of a head's seed
WORDS = 1024  # that a block draws for each side


@dataclasses.dataclass(frozen=True)
class Dropout:
    """Attributes:
    queries, keys: The int32 word of each position, for each head of queries.
    least: Of the products of the weights that stay.
    gain: What those are multiplied by.
    """

    queries: Any
    keys: Any
    least: int
    gain: float

    @staticmethod
    def with_rate(rate: float, queries: Any, keys: Any) -> Dropout:
        least = min(round(rate * 2**32), 2**32 - 1) - 2**31
        return Dropout(queries, keys, least, 0.0 if rate == 1 else 1 / (1 - rate))

    def keeps(self, of_queries: Any, of_keys: Any) -> Any:
        return of_queries * of_keys >= self.least


@ct.kernel
def draw_words(seeds: ct.Array, queries: ct.Array, keys: ct.Array) -> None:
    where = ct.bid(2), ct.bid(1)
    seed, offsets = ct.load(seeds, where, ()), ct.bid(0).astype(ct.int64) * WORDS + ct.arange(WORDS, dtype=ct.int64)
    for array, start in ct.static_iter(((queries, 0), (keys, _KEYS_START))):
        words = ct.bitcast(ct.random_bits(seed, start + offsets), ct.int32) | 1
        ct.store(array, (*where, ct.bid(0)), words[None, None, :])
