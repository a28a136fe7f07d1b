"""Chooses tiles, and how blocks share the keys.

A model has few plans whatever its batches: a short tile and a tall one from a queue, and the short one on a grid with
one of four clusters.
"""

from __future__ import annotations

import dataclasses
import functools

import hocket as ct
from hocket.ops._attention.serving.tiles import Tiling

_SHORT, MIDDLING, _TALL = 16, 64, 128  # rows
_LARGEST_CLUSTER = 8
_SHARES = 2  # pieces for each block, if there are enough keys
_MERGED = 4096  # numbers that a block of the merge loads at once


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What a plan depends on.

    Attributes:
        heads: Of queries. `group` of them read one head of keys.
        queries, keys: Guesses at the most that a sequence has, and that a query sees.
        depth, width, is_latent: As in `Tiling`.
        in_order: A sequence's results may depend on nothing but its own arrays.
    """

    sequences: int
    heads: int
    group: int
    queries: int
    keys: int
    depth: int
    width: int
    is_latent: bool
    itemsize: int
    key_itemsize: int
    in_order: bool
    sms: int
    largest_cluster: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    blocks: That take pieces from a queue. With none, the grid has a block for each tile.
    shares: See `Queue`. With 1, no tile is split.
    merged: The parts and rows that a block of the merge takes at once.
    """

    tiling: Tiling
    schedule: ct.Schedule
    blocks: int = 0
    shares: int = 1
    merged: tuple[int, int] = (1, 1)


def _tiling(sizes: Sizes) -> Tiling:
    unit = 16 if sizes.key_itemsize == 2 else 32
    depth, width = (ct.cdiv(max(x, 32), unit) * unit for x in (sizes.depth, sizes.width))
    size, wanted = max(depth, width), _TALL if sizes.in_order else sizes.queries * sizes.group
    if sizes.itemsize == 4:
        rows, keys = (32, 32) if size <= 256 else (16, 16)
    elif wanted <= _SHORT:
        rows, keys = 8 if wanted <= 8 else _SHORT, 128 if size * sizes.key_itemsize <= 128 else 64
    elif size > 256:
        rows, keys = MIDDLING, 64 if sizes.is_latent else 32
    elif wanted <= MIDDLING:
        rows, keys = MIDDLING, 64
    else:
        rows, keys = _TALL, 128 if size <= 128 else 64
    heads = max(n for n in range(1, rows + 1) if sizes.group % n == 0)
    return Tiling(rows, heads, keys, depth, width, sizes.is_latent)


@functools.lru_cache(maxsize=4096)
def plan(sizes: Sizes) -> Plan:
    T = _tiling(sizes)
    bands = sizes.heads // T.heads
    on_sm = 2 if T.rows <= MIDDLING and max(T.depth, T.width) <= 128 else 1
    groups = 1 if on_sm == 2 else None
    blocks, tiles = on_sm * sizes.sms, sizes.sequences * bands * ct.cdiv(sizes.queries, T.positions)
    if T.rows <= _SHORT and not sizes.in_order and sizes.keys <= 2048 and tiles <= blocks:
        most = min(sizes.sms // tiles, ct.cdiv(sizes.keys, T.keys), sizes.largest_cluster, _LARGEST_CLUSTER)
        ranks = 1 << max(most, 1).bit_length() - 1
        return Plan(
            T,
            ct.Schedule(
                warp_groups=groups, blocks_per_sm=on_sm, persistent=False, split_k=ranks if ranks > 1 else None
            ),
        )
    shares = 1 if sizes.in_order else ct.cdiv(_SHARES * blocks, bands)
    rows = 1 if T.rows <= _SHORT else max(1024 // T.width, 2)
    return Plan(
        T,
        ct.Schedule(warp_groups=groups, blocks_per_sm=on_sm),
        blocks,
        shares,
        (max(_MERGED // (rows * T.width), 2), rows),
    )
