"""Chooses tiles, and how blocks share the keys.

A model has few plans whatever its batches: four heights of tiles, and for the lower ones four sizes of clusters.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Literal

import hocket as ct
from hocket.ops._attention.planning import Extents
from hocket.ops._attention.serving.tiles import Tiling

SHORT, MIDDLING, _TALL = 16, 64, 128  # rows
_FEW_QUERIES = 4  # of a sequence, as in speculative decoding
_MANY_PREFILLED = 288  # rows for each SM
_NARROW = 64  # a head
_LARGEST_CLUSTER = 8
_FEWEST_KEYS = 128  # that repay a rank
_MOST_STEPS_ALONE = 12  # of a rank, past which two on an SM repay a larger cluster
_MOST_KEYS_OF_PAIR = 3072
_MOST_JOINED = 64 * 128  # results of a tile, for which shared memory has room
_MOST_READ = 1 << 19  # elements of the cache that a rank reads, past which an even share matters more


@dataclasses.dataclass(frozen=True)
class Sizes(Extents):
    """Its `keys` are those that a query sees.

    Attributes:
        tokens: The queries of all sequences.
        is_latent: As in `Tiling`, and so is the depth.
        page: Its positions, or 0 with no pages.
        in_order: A sequence's results may depend on nothing but its own arrays.
        fits_line: `runs` can hold the batch, whatever its lengths.
    """

    tokens: int
    is_latent: bool
    page: int
    key_itemsize: int
    in_order: bool
    fits_line: bool
    largest_cluster: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """`blocks` are resident at once."""

    way: Literal["grid", "runs", "queue"]
    tiling: Tiling
    schedule: ct.Schedule
    blocks: int


def _heads(sizes: Sizes, rows: int) -> int:
    """Bands meet their keys in L2, and the tiles of one do not. So a few queries are one tile, if that adds no work."""
    choices = [n for n in range(rows, 0, -1) if sizes.group % n == 0]
    tiles = sizes.group // choices[0] * ct.cdiv(sizes.queries, rows // choices[0])
    whole = (n for n in choices if rows // n >= sizes.queries and sizes.group // n <= tiles)
    is_even = sizes.queries <= _FEW_QUERIES and sizes.tokens == sizes.sequences * sizes.queries
    return next(whole, choices[0]) if is_even and not sizes.in_order else choices[0]


def _narrow_prefill(sizes: Sizes) -> tuple[int, int]:
    """The rows and keys for narrow heads. A third warp group hides more of their softmax. But taller tiles share out
    less evenly, and waste more on the sequences that only decode."""
    prefilled = math.inf if sizes.in_order else sizes.tokens - sizes.sequences
    if sizes.key_itemsize != 2 or sizes.page % _TALL == 0 or not sizes.limits.is_asynchronous:
        return _TALL, 128
    if prefilled * sizes.group <= MIDDLING * sizes.sequences and sizes.queries * sizes.group > 2 * _TALL:
        return MIDDLING, 64
    return (_TALL, 128) if prefilled * sizes.heads < _MANY_PREFILLED * sizes.sms else (3 * MIDDLING, 96)


def _tiling(sizes: Sizes) -> Tiling:
    depth, width = sizes.padded_sizes(sizes.key_itemsize)
    size, wanted = max(depth, width), _TALL if sizes.in_order else sizes.queries * sizes.group
    if sizes.itemsize == 4:
        rows, keys = (32, 32) if size <= 256 else (16, 16)
    elif wanted <= SHORT:
        rows, keys = 8 if wanted <= 8 else SHORT, 128 if size <= _NARROW else 64
    elif size > 256:
        rows, keys = MIDDLING, 64 if sizes.is_latent else 32
    elif wanted <= MIDDLING:
        rows, keys = MIDDLING, 64
    elif size <= _NARROW:
        rows, keys = _narrow_prefill(sizes)
    else:
        rows, keys = _TALL, 128 if size <= 128 else 64
    heads = _heads(sizes, rows)
    # Keys that threads gather take longer to come, and need the room for a third slot.
    needs_room = rows == _TALL and size >= 128 and sizes.key_itemsize == 2 and sizes.page % keys != 0
    return Tiling(rows, heads, keys, depth, width, sizes.is_latent, rows >= MIDDLING and not needs_room)


def _count_tiles(sizes: Sizes, T: Tiling) -> int:
    return sizes.sequences * sizes.heads // T.heads * ct.cdiv(sizes.queries, T.positions)


def _in_clusters(blocks: int) -> int:
    """Of so many resident blocks. Clusters leave some SMs of each GPC out."""
    return blocks * 9 // 10


def _ranks(sizes: Sizes, T: Tiling, blocks: int) -> int | None:
    """The size of the clusters that suit the work, if any do.

    They join their results at once, but each sequence has the same few blocks however long it is. Later waves of them
    start slowly, unless another block keeps the SM busy.
    """
    tiles = _count_tiles(sizes, T)
    read, waves = sizes.keys * (T.depth + T.width), 4 if blocks > sizes.sms else 1
    is_idle = (
        max(T.depth, T.width) <= _NARROW and 2 * tiles <= blocks
    )  # a block alone on an SM waits in each short step
    wanted = max(sizes.sms // tiles, 2 if is_idle or read > _MOST_READ // 2 else 1)
    largest = min(sizes.largest_cluster, _LARGEST_CLUSTER) if T.rows * T.width <= _MOST_JOINED else 1
    ranks = 1 << max(min(wanted, ct.cdiv(sizes.keys, _FEWEST_KEYS), largest), 1).bit_length() - 1
    fills = 2 * tiles * ranks > sizes.sms
    if tiles * ranks > waves * blocks or read > _MOST_READ * ranks // (2 - fills):
        return None
    has_room = 2 * ranks <= largest and 2 * tiles * ranks <= _in_clusters(blocks)
    return 2 * ranks if has_room and sizes.keys > _MOST_STEPS_ALONE * T.keys * ranks else ranks


def _schedule(sizes: Sizes, T: Tiling) -> ct.Schedule:
    """Device memory is fastest with only a few loads of each SM in flight. Widened bytes leave no room to rotate."""
    if T.rows > MIDDLING or max(T.depth, T.width) > 128:
        return ct.Schedule(persistent=False)
    depth, rotate = (3, False) if sizes.key_itemsize == 1 and not T.is_tall else (2, None)
    return ct.Schedule(warp_groups=1, blocks_per_sm=2, persistent=False, depth=depth, rotate=rotate)


def _is_short_prefill(sizes: Sizes) -> bool:
    """Whether pairs of blocks would be done in about the time that a queue takes to list its pieces and merge them."""
    is_plain = sizes.key_itemsize == 2 and max(sizes.depth, sizes.width) <= 128 and sizes.largest_cluster > 1
    is_small = sizes.sequences <= _LARGEST_CLUSTER and sizes.keys <= _MOST_KEYS_OF_PAIR and not sizes.in_order
    tiles = sizes.tokens * sizes.heads // MIDDLING + sizes.sequences * sizes.heads // sizes.group
    return is_plain and is_small and sizes.queries * sizes.group > MIDDLING and 3 * tiles <= 2 * sizes.sms


def _repays_long_steps(sizes: Sizes, T: Tiling, ranks: int) -> bool:
    """Narrow heads have short steps, and only a block with an SM to itself has the registers for longer ones."""
    is_short = T.rows == MIDDLING and max(T.depth, T.width) <= _NARROW and sizes.key_itemsize == 2
    is_alone = _count_tiles(sizes, T) * ranks <= _in_clusters(sizes.sms)
    return is_short and is_alone and sizes.keys > _MOST_STEPS_ALONE * T.keys * ranks


@functools.lru_cache(maxsize=4096)
def plan(sizes: Sizes) -> Plan:
    if _is_short_prefill(sizes):
        T = _tiling(dataclasses.replace(sizes, queries=max(MIDDLING // sizes.group, 1)))
        if T.rows == MIDDLING:
            return Plan("grid", T, dataclasses.replace(_schedule(sizes, T), split_k=2, depth=None), sizes.sms)
    T = _tiling(sizes)
    schedule = _schedule(sizes, T)
    blocks = sizes.sms * (schedule.blocks_per_sm or 1)
    if sizes.in_order or T.rows >= _TALL or sizes.queries > 2 * T.positions:
        return Plan("queue", T, schedule, blocks)
    if ranks := _ranks(sizes, T, blocks):
        if _repays_long_steps(sizes, T, ranks):
            T, schedule = dataclasses.replace(T, keys=2 * T.keys), dataclasses.replace(schedule, blocks_per_sm=1)
        return Plan("grid", T, dataclasses.replace(schedule, split_k=ranks if ranks > 1 else None, depth=None), blocks)
    return Plan("runs" if sizes.fits_line else "queue", T, schedule, blocks)
