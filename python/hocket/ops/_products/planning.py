"""Chooses tiles, and whether to swap the operands or to split the depth, by a model of the time that each would take.

Blocks run in waves of one for each SM. A step of a block takes as long as the slower of the tensor cores and its
loads, and all the waves together take at least as long as it takes to read the operands from device memory. Large
tiles load least for their arithmetic, but waste most at the edges and in a last wave that is part empty. Splitting the
depth fills the SMs when there are few tiles, at the price of writing partial sums and of a second kernel.

Times are in cycles of an H100's SM.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator

import hocket as ct
from hocket.ops._products.operands import SCALED_DEPTH
from hocket.ops._products.places import Tiles

_MULTIPLIED = 4096  # rows x columns x bytes of depth, by one SM in a cycle
_SCALAR_SLOWDOWN = 16  # where tensor cores do not take the dtype
_LOADED = 52  # bytes, by one SM in a cycle
_STORED = 24  # bytes, by one SM in a cycle
_STREAMED = 1700  # bytes, from or to device memory in a cycle
_DECODED = 16  # elements, by one SM in a cycle
_STEP = 60
_BLOCK = 500
_MERGE = 4000

_ROWS = (128, 64)
_COLUMNS = (256, 192, 128, 64, 32, 16, 8)
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Work:
    """What the model needs to know of a product.

    Attributes:
        itemsize: Of the elements that are multiplied.
        rights: How many right operands share the left one.
        is_promoted: Each step's product is added to the sum by ordinary arithmetic.
        has_factors: And is first multiplied by the scales of its blocks.
        packed_bits: If not 0, the left operand is decoded from elements of so many bits.
        is_grouped: The rows or the depth are a mean over groups, whose operands cannot be swapped or split.
    """

    batches: int
    rows: int
    columns: int
    depth: int
    itemsize: int
    out_itemsize: int
    rights: int = 1
    is_promoted: bool = False
    has_factors: bool = False
    packed_bits: int = 0
    is_grouped: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    """Attributes:
    swapped: The kernel computes the transpose. wgmma takes rows by the 64, but columns by the 8.
    """

    tiles: Tiles
    splits: int = 1
    swapped: bool = False
    schedule: ct.Schedule = ct.Schedule(blocks_per_sm=1)  # noqa: RUF009


def _tiles(work: Work) -> Iterator[Tiles]:
    if work.itemsize > 2:
        yield from (Tiles(side, side, 16) for side in (64, 32))
        return
    for rows in _ROWS:
        for columns in _COLUMNS:
            if columns * work.rights > 256 or (work.is_promoted and columns == 192):
                continue
            is_small = rows + columns * work.rights <= 192
            depth = (
                SCALED_DEPTH if work.has_factors else 256 if work.packed_bits else (128 << is_small) // work.itemsize
            )
            yield Tiles(rows, columns, depth, ct.cdiv(columns, 128) if work.is_promoted else 1)


def candidates(work: Work, sms: int) -> Iterator[Plan]:
    is_fixed = work.is_grouped or work.rights > 1 or work.packed_bits
    for swapped in (False,) if is_fixed else (False, True):
        for tiles in _tiles(work):
            blocks = count_blocks(work, Plan(tiles, 1, swapped))
            for splits in _SPLITS:
                if splits == 1 or (not work.is_grouped and blocks < sms and 2 * splits * tiles.depth <= work.depth):
                    yield Plan(tiles, splits, swapped)


def count_blocks(work: Work, plan: Plan) -> int:
    rows, columns = (work.columns, work.rows) if plan.swapped else (work.rows, work.columns)
    return work.batches * plan.splits * ct.cdiv(rows, plan.tiles.rows) * ct.cdiv(columns, plan.tiles.columns)


def cycles(work: Work, plan: Plan, sms: int) -> float:
    T, columns = plan.tiles, plan.tiles.columns * work.rights
    left_size = work.packed_bits / 8 or work.itemsize
    multiplying = (
        T.rows * columns * T.depth * work.itemsize / _MULTIPLIED * (_SCALAR_SLOWDOWN if work.itemsize > 2 else 1)
    )
    loading = (T.rows * left_size + columns * work.itemsize) * T.depth / _LOADED
    decoding = T.rows * T.depth / _DECODED if work.packed_bits else 0
    step = max(multiplying + decoding, loading, _STEP)

    stored = work.out_itemsize if plan.splits == 1 else 4 * work.rights
    block = ct.cdiv(ct.cdiv(work.depth, T.depth), plan.splits) * step + _BLOCK + T.rows * T.columns * stored / _STORED
    waves = ct.cdiv(count_blocks(work, plan), sms)
    operands = work.batches * work.depth * (work.rows * left_size + work.columns * work.rights * work.itemsize)
    results = work.batches * work.rows * work.columns * stored * plan.splits
    merging = _MERGE + results / _STREAMED if plan.splits > 1 else 0
    return (
        math.sqrt(math.hypot((waves * block) ** 2, (operands / _STREAMED) ** 2)) * (1.02 if plan.swapped else 1)
        + merging
    )


@functools.lru_cache(maxsize=4096)
def choose(work: Work, sms: int) -> Plan:
    return min(candidates(work, sms), key=lambda plan: cycles(work, plan, sms))
