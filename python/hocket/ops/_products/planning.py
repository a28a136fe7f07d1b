"""Chooses tiles, and whether to swap, split or copy the operands, by the time that `ct.tune.estimate` expects.

Large tiles load least for their arithmetic, but waste most at the edges and in a last wave that is part empty.
Splitting the depth fills the SMs when there are few tiles, at the price of adding up the parts. An operand that is slow
to load, and is loaded many times, is better copied first, or shared by pairs of blocks.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import hocket as ct
from hocket.ops._arrays import LINE
from hocket.ops._products.operands import SCALED_DEPTH
from hocket.ops._products.places import KEPT, Tiles
from hocket.tune import Transfer

_HALF_OF_L2 = 24 << 20
_BY_TMA = 16  # bytes, the alignment that it needs
_WARP_ROWS = 16  # that one warp holds of a product's result
_FULL_TILE = 128 * 256  # a larger one does not defer all its stores, so it pays only in a wave or two
_LARGEST_IN_FOUR_SLOTS = 256 * 160

_DTYPES = {1: ct.float8_e4m3fn, 2: ct.bfloat16, 4: ct.float32, 8: ct.float64}  # that stand for all of their size

_LONGEST_WIDE_SUM, _NARROWEST_SPLIT = 1024, 32  # past which the compiler splits float32
_SHORTEST_IN_PAIRS = 2048

_IN_HALF_LINES = 96, 160  # columns. Loading them so pays only where the left operand has over half again as many rows
_RELAYED = 1.25  # times as long
_MARGIN = 0.04
_FEW_WAVES = 3
_FEW_FILLED = 4  # rows of a block's tile
_ROWS = (128, 64, 192, 256)
_RANKS = (2, 3, 4, 6, 8)
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Side:
    """An operand.

    Attributes:
        size: The bytes of an element as it is stored.
        is_transposed: Its rows are contiguous, and not its depth.
        alignment: Its lines start on multiples of so many bytes. It is 1 if it has to be loaded an element at a time.
        has_row_factors: Each of its rows has its own scale in each step.
        is_rounded: It may have fewer rows, since one plan serves a range of counts.
    """

    rows: int
    size: float
    is_transposed: bool = False
    alignment: int = LINE
    has_row_factors: bool = False
    has_signed_scales: bool = False
    is_rounded: bool = False


@dataclasses.dataclass(frozen=True)
class Work:
    """What a plan depends on.

    Attributes:
        itemsize: Of the elements of the left operand.
        rights: How many right operands share the left one.
        is_promoted: Each step's product is added to the sum by ordinary arithmetic.
        has_factors: And is first multiplied by the scales of its blocks.
        epilogue_arrays: How many its epilogue reads, if that does more than to scale the sums and add a bias.
        is_grouped: The rows or the depth are a mean over groups, whose operands are taken as they are.
        is_result_transposed: The result is contiguous along the rows of the left operand.
        is_settled: The right operand is fetched while the kernel before this one runs.
        gpu: The ordinal of the device, if there is one.
    """

    left: Side
    right: Side
    depth: int
    itemsize: int = 2
    out_itemsize: int = 2
    batches: int = 1
    rights: int = 1
    is_tf32: bool = False
    is_promoted: bool = False
    has_factors: bool = False
    epilogue_arrays: int | None = None
    is_grouped: bool = False
    is_result_transposed: bool = False
    is_settled: bool = False
    gpu: int | None = None

    @property
    def result_pitch(self) -> int:
        return (self.left if self.is_result_transposed else self.right).rows

    @property
    def operand_bytes(self) -> tuple[float, float]:
        steps = self.batches * self.depth
        return steps * self.left.rows * self.left.size, steps * self.rights * self.right.rows * self.right.size


@dataclasses.dataclass(frozen=True)
class Plan:
    """How a product is run.

    Attributes:
        splits: The depth is split in so many shares, which a second kernel adds up.
        swapped: The kernel computes the transpose. wgmma takes rows by the 64, but columns by the 8.
        copied: Whether the left operand, and the right, are first copied to aligned lines along the depth.
    """

    tiles: Tiles
    splits: int = 1
    swapped: bool = False
    copied: tuple[bool, bool] = (False, False)
    schedule: ct.Schedule = dataclasses.field(default_factory=ct.Schedule)


def _sides(work: Work, swapped: bool, copied: tuple[bool, bool]) -> tuple[Side, Side]:
    """As the kernel finds them."""
    left, right = (
        Side(x.rows, x.size, has_row_factors=x.has_row_factors) if copy else x
        for x, copy in zip((work.left, work.right), copied, strict=True)
    )
    return (right, left) if swapped else (left, right)


def _is_relayed(work: Work, right: Side) -> bool:
    """Whether a third role has to turn each tile of the right operand, since tensor cores transpose no tfloat32."""
    return work.is_tf32 and right.is_transposed


# ---- Candidates


def _fits(work: Work, right: Side, rows: int, columns: int, parts: int) -> bool:
    """Whether the sums leave room in the registers, which three warp groups share less freely than two."""
    width = columns * work.rights
    held = width + (width // parts if work.is_promoted else 0)
    if work.is_promoted and held > 256 and not ct.tune.limits(work.gpu).is_asynchronous:  # operands take some too
        return False
    if right.has_row_factors:
        return rows <= 128 and width <= 128
    if work.has_factors and rows == 192:
        return width <= 128 and (work.epilogue_arrays or 0) <= 1
    if work.is_grouped or work.has_factors or work.epilogue_arrays is not None:
        return rows <= 128 and width <= (256 if (work.epilogue_arrays or 0) <= 1 else 192) and held <= 384
    return width <= 256 and held <= {64: 384, 128: 384, 192: 256, 256: 128 if work.is_promoted else 192}[rows]


def _waits_for_split_sectors(work: Work) -> bool:
    """Whether the work is mostly stores by TMA, to rows that start within sectors. Each box then splits two."""
    return work.depth <= 256 and work.result_pitch * work.out_itemsize % (2 * _BY_TMA) == _BY_TMA


def _widths(work: Work, right: Side, swapped: bool) -> list[int]:
    """For each number of tiles, the narrowest that cover the rows; and the widest of all, which long rows want."""
    is_across = swapped != work.is_result_transposed
    if right.alignment < _BY_TMA:
        allowed = [8, 16, 32, 64, 128]
    elif right.is_transposed or work.is_grouped or _waits_for_split_sectors(work):  # whole lines
        allowed = [8, 16, 32, *range(64, 257, 32 if work.itemsize == 4 else 64)]
        if work.itemsize == 2 and right.is_transposed and not (work.is_grouped or _waits_for_split_sectors(work)):
            allowed = sorted([*allowed, *_IN_HALF_LINES])
    else:  # along a result's rows, 8 elements are less than a sector
        allowed = [8, *range(16, 257, 8 if is_across and work.itemsize <= 2 and not work.is_promoted else 16)]
    narrowest = {(ct.cdiv(right.rows, width), width % 16): width for width in reversed(allowed)}
    least = {ct.cdiv(right.rows, width): width for width in reversed(allowed)}
    found = {*least.values(), *(width for width in narrowest.values() if width % 16 == 0)}  # which have halves
    return [width for width in reversed(allowed) if width in found or (width % 64 == 0 < right.rows // width)]


def _tiles(work: Work, left: Side, right: Side, swapped: bool) -> Iterator[Tiles]:
    if work.itemsize == 8:
        yield from (Tiles(side, side, 16) for side in (64, 32))
        return
    if (
        work.itemsize == 4 and not work.is_tf32
    ):  # a sum takes two registers; a split one, past 80 columns, is made in halves
        widths = [x for x in _widths(work, right, swapped) if x * work.rights <= (80 if x % 16 else 128)]
        yield from (Tiles(rows, columns, 32) for rows in (128, 64) for columns in widths)
        return
    for rows, columns in itertools.product(_ROWS, _widths(work, right, swapped)):
        parts = 2 if work.has_factors and columns == 256 else 1
        is_wasted = rows - 64 >= max(left.rows, 1) or columns < min(right.rows, 32)
        is_in_half_lines = right.is_transposed and columns * work.itemsize % LINE > 0 and 64 < columns < right.rows
        is_wasted |= is_in_half_lines and 2 * rows <= 3 * columns
        if is_wasted or (_is_relayed(work, right) and rows > 128) or not _fits(work, right, rows, columns, parts):
            continue
        if work.is_promoted:  # a deeper step would lose more of its sum
            if not work.has_factors or SCALED_DEPTH % (columns // parts) == 0:  # a part lies within one block
                yield Tiles(rows, columns, SCALED_DEPTH, parts)
        else:
            line = LINE // work.itemsize
            yield Tiles(rows, columns, line)
            if rows + columns * work.rights <= 192 and work.depth > line:
                yield Tiles(rows, columns, 2 * line)


def _residents(work: Work, T: Tiles, is_by_tma: bool) -> range:
    """How many blocks an SM has the registers and the shared memory for. Only loads by threads gain from a third."""
    width = T.columns * work.rights
    if work.itemsize == 4 and not work.is_tf32 and work.epilogue_arrays is None:  # short sums, in float64
        return range(1, 3 if T.rows * width <= 64 * 64 and work.depth <= _LONGEST_WIDE_SUM else 2)
    is_bare = work.itemsize <= 2 and work.epilogue_arrays is None and not (work.is_promoted or work.is_grouped)
    if (
        not is_bare
        or width > {64: 128, 128: 48}.get(T.rows, 0)
        or (T.rows + width) * T.depth * work.itemsize > 24 << 10
    ):
        return range(1, 2)
    return range(1, 4 if T.rows == 64 and width <= 64 and not is_by_tma else 3)


@functools.cache
def _schedule(resident: int, ranks: int = 1, paired: bool = False) -> ct.Schedule:
    return ct.Schedule(blocks_per_sm=resident, split_k=ranks if ranks > 1 else None, cluster=2 if paired else None)


def _may_pair(work: Work, T: Tiles) -> bool:
    """The shared tile needs halves. The largest tiles wait for no load that is aligned, and so gain nothing."""
    if work.itemsize > 2 or work.is_grouped or work.has_factors:
        return False
    has_halves = _shares_left(work, T) or T.columns % 16 == 0
    is_aligned = min(work.left.alignment, work.right.alignment) == LINE
    return has_halves and not (is_aligned and T.rows * T.columns * work.rights >= _FULL_TILE)


def _ways_to_run(work: Work, T: Tiles, blocks: int, is_by_tma: bool, sms: int) -> Iterator[tuple[int, ct.Schedule]]:
    """Each is the splits, and a schedule."""

    def repays(parts: int) -> bool:
        return not work.is_grouped and blocks * parts <= 2 * sms and 2 * parts * T.depth <= work.depth

    residents = _residents(work, T, is_by_tma)
    for resident in residents:
        yield 1, _schedule(resident)
        for ranks in filter(repays, _RANKS if work.itemsize <= 2 and is_by_tma else ()):
            width = T.columns // T.parts
            if width % (8 * ranks) == 0 or (width <= 32 and width % ranks == 0):  # so that threads hold equal parts
                yield 1, _schedule(resident, ranks)
    if is_by_tma and _may_pair(work, T):
        yield 1, _schedule(1, paired=True)
    yield from ((splits, _schedule(residents[0])) for splits in filter(repays, _SPLITS))


def _summed(work: Work, T: Tiles, splits: int) -> Tiles | None:
    """Shares of float32 are kept in float64, to be rounded only once. None if they would be split instead."""
    if work.itemsize != 4 or work.is_tf32:
        return T
    steps, may_widen = ct.cdiv(ct.cdiv(work.depth, T.depth), splits), ct.tune.limits(work.gpu).has_wide_sums
    if steps * T.depth <= _LONGEST_WIDE_SUM or T.columns < _NARROWEST_SPLIT:
        return dataclasses.replace(T, is_wide=may_widen)
    if splits > 1:
        return None if may_widen else T
    return dataclasses.replace(T, least_steps=_LONGEST_WIDE_SUM // T.depth + 1)


def candidates(work: Work, sms: int) -> Iterator[Plan]:
    swaps: tuple[bool, ...] = (False, True)
    if work.is_grouped or work.rights > 1:
        swaps = (False,)
    elif _waits_for_split_sectors(work) and min(work.left.rows, work.right.rows) > 128:
        swaps = (work.is_result_transposed,)  # for the widest boxes
    copies = (
        (False, True) if (x.alignment < LINE or _is_relayed(work, x)) and not work.is_grouped else (False,)
        for x in (work.left, work.right)
    )
    for swapped, copy_left, copy_right in itertools.product(swaps, *copies):
        copied = copy_left, copy_right
        left, right = _sides(work, swapped, copied)
        is_by_tma = min(left.alignment, right.alignment) >= _BY_TMA
        if len(swaps) > 1 and left.alignment < 4 and right.alignment >= _BY_TMA and work.itemsize == 2:
            continue  # threads load a right operand faster than a left one
        for T in _tiles(work, left, right, swapped):
            blocks = work.batches * ct.cdiv(left.rows, T.rows) * ct.cdiv(right.rows, T.columns)
            if T.rows * T.columns > _FULL_TILE and blocks > 2 * sms:
                continue
            for splits, schedule in _ways_to_run(work, T, blocks, is_by_tma, sms):
                if tiles := _summed(work, T, splits):
                    yield Plan(tiles, splits, swapped, copied, schedule)


def _in_pairs(work: Work) -> Iterator[Plan]:
    """Their audit takes a long sum."""
    limits, is_plain = ct.tune.limits(work.gpu), work.batches == work.rights == 1 and not work.is_grouped
    is_split = (
        work.itemsize == work.right.size == 4 and not work.is_tf32 and limits.has_wide_sums and limits.is_asynchronous
    )
    if is_plain and is_split and work.depth >= _SHORTEST_IN_PAIRS and (work.epilogue_arrays or 0) <= 1:
        yield from (
            Plan(Tiles(128, columns, 64, is_in_pairs=True), schedule=_schedule(1)) for columns in (128, 112, 96)
        )


def plans_for(work: Work, sms: int) -> Iterator[Plan]:
    """The candidates, and what else the library's own kernel of products can do."""
    yield from (_overlapping(work, plan) for plan in candidates(work, sms))
    yield from _in_pairs(work)


# ---- What each asks of the GPU


def _shares_left(work: Work, T: Tiles) -> bool:
    """A pair of blocks has the larger operand's tile in common."""
    return T.rows > T.columns * work.rights


def _grid(work: Work, plan: Plan) -> tuple[int, int]:
    """The tiles of rows and of columns, with those that only make up a pair."""
    left, right = (work.right, work.left) if plan.swapped else (work.left, work.right)
    across, down = (1, 1) if plan.schedule.cluster != 2 else (2, 1) if _shares_left(work, plan.tiles) else (1, 2)
    T = plan.tiles
    return ct.cdiv(left.rows, down * T.rows) * down, ct.cdiv(right.rows, across * T.columns) * across


def _overlapping(work: Work, plan: Plan) -> Plan:
    """See `Tiles`. A tile has to start on whole sectors of the result, and no epilogue may read what another stores."""
    if work.itemsize != 2 or work.is_grouped or work.epilogue_arrays or work.right.size != 2 or plan.splits > 1:
        return plan

    def overlaps(side: Side, extent: int, is_contiguous: bool) -> bool:
        is_ragged = side.is_rounded or -side.rows % extent > _FEW_FILLED
        is_aligned = not is_contiguous or (side.rows % _WARP_ROWS == 0 == extent % _WARP_ROWS and not side.is_rounded)
        return is_ragged and is_aligned and side.rows > extent and side.alignment >= _BY_TMA and not side.is_transposed

    (left, right), is_across = _sides(work, plan.swapped, plan.copied), plan.swapped != work.is_result_transposed
    both = overlaps(left, plan.tiles.rows, is_across), overlaps(right, plan.tiles.columns, not is_across)
    return dataclasses.replace(plan, tiles=dataclasses.replace(plan.tiles, overlaps=both))


def count_blocks(work: Work, plan: Plan) -> int:
    return work.batches * plan.splits * math.prod(_grid(work, plan))


def _stored(work: Work, plan: Plan, live: float) -> Transfer:
    T = plan.tiles
    size = work.out_itemsize if plan.splits == 1 else (8 if T.is_wide else 4) * work.rights
    is_across = plan.swapped != work.is_result_transposed
    piece = _WARP_ROWS if is_across else T.columns // (plan.schedule.split_k or 1)
    alignment = math.gcd(piece * size, work.result_pitch * size, LINE)
    return Transfer(T.rows, T.columns * size, alignment, live)


def _seconds_in_pairs(work: Work, plan: Plan, sms: int) -> float:
    """Each operand is read twice and written once, and a last kernel finds nothing to do."""
    T, line = plan.tiles, 2 * plan.tiles.depth
    product = ct.tune.estimate(
        blocks=count_blocks(work, plan),
        steps=ct.cdiv(work.depth, T.depth),
        products=[(ct.float16, T.rows, T.columns, 3 * T.depth)],
        loads=[Transfer(2 * T.rows, line), Transfer(2 * T.columns, line)],
        promoted=T.rows * T.columns,
        stores=[_stored(work, plan, 1)],
        sms=sms,
        gpu=work.gpu,
    )
    moved = *(3 * size for size in work.operand_bytes), 0
    return product + sum(ct.tune.estimate(blocks=sms, steps=0, footprint=x, sms=sms, gpu=work.gpu) for x in moved)


def seconds(work: Work, plan: Plan, sms: int) -> float:
    if plan.tiles.is_in_pairs:
        return _seconds_in_pairs(work, plan, sms)
    T, (left, right) = plan.tiles, _sides(work, plan.swapped, plan.copied)
    width, shares_left = T.columns * work.rights, _shares_left(work, T)
    down, across = _grid(work, plan)
    shares = left.rows / max(down * T.rows, 1), right.rows / max(across * T.columns, 1)
    lives = [1.0 if work.is_grouped or whole else x for x, whole in zip(shares, T.overlaps, strict=True)]
    stored = _stored(work, plan, lives[0] * lives[1])
    product = ct.tune.estimate(
        blocks=count_blocks(work, plan),
        steps=ct.cdiv(ct.cdiv(work.depth, T.depth), plan.splits),
        products=[(ct.tfloat32 if work.is_tf32 else _DTYPES[work.itemsize], T.rows, width, T.depth)],
        loads=[
            Transfer(T.rows, T.depth * left.size, left.alignment, lives[0], shares_left),
            Transfer(width, T.depth * right.size, right.alignment, lives[1], not shares_left),
        ],
        promoted=T.rows * width * (work.is_promoted and not work.has_factors),
        scaled=T.rows * width * work.has_factors,
        stores=[stored],
        footprint=sum(work.operand_bytes),
        schedule=plan.schedule,
        sms=sms,
        gpu=work.gpu,
    )
    moved = [2 * size for size, copy in zip(work.operand_bytes, plan.copied, strict=True) if copy]
    if plan.splits > 1:
        moved.append(2 * count_blocks(work, plan) * stored.rows * stored.row_bytes * stored.live)
    product *= _RELAYED if _is_relayed(work, right) else 1
    return product + sum(ct.tune.estimate(blocks=sms, steps=0, footprint=x, sms=sms, gpu=work.gpu) for x in moved)


# ---- The choice


def _read_once(work: Work, plan: Plan) -> tuple[float, float]:
    """The bytes of the kernel's left operand and of its right, or 0 where several blocks read each tile."""
    left, right = _sides(work, plan.swapped, plan.copied)
    left_bytes, right_bytes = work.operand_bytes[:: -1 if plan.swapped else 1]
    is_one_row = left.rows <= plan.tiles.rows and not work.is_grouped
    return left_bytes * (right.rows <= plan.tiles.columns), right_bytes * is_one_row


def _fits_at_once(work: Work, plan: Plan, sms: int) -> bool:
    return count_blocks(work, plan) * (plan.schedule.split_k or 1) <= (plan.schedule.blocks_per_sm or 1) * sms


def completed(work: Work, plan: Plan, sms: int) -> Plan:
    """With the hints that no estimate depends on.

    What is touched only once, and is too large to stay in L2 for the next kernel, should not push out the rest. Blocks
    that all fit at once need no loop around them. A prefetch gains only where blocks wait for device memory, and each
    for its own part of it. Groups of one step do little but write to device memory, which threads do faster than TMA.
    Where the compiler would pair blocks by itself, a few odd rows of tiles would leave too many partners idle.
    """
    written = work.batches * work.left.rows * work.right.rows * work.out_itemsize * (plan.splits == 1)
    evictions = tuple(ct.Eviction.FIRST if x > _HALF_OF_L2 else KEPT for x in (*_read_once(work, plan), written))
    hints = plan.schedule
    is_thin = min(work.left.rows, work.right.rows) <= 64 and work.batches == 1 and any(_read_once(work, plan))
    schedule = dataclasses.replace(
        hints,
        persistent=False if _fits_at_once(work, plan, sms) and not (work.is_grouped or hints.cluster) else None,
        turns=(work.has_factors and plan.tiles.parts * work.rights == 1)
        or (plan.tiles.least_steps > 0 and plan.tiles.rows == 128),
        prefetch=is_thin or None,
        cluster=hints.cluster or (1 if _grid(work, plan)[0] in (1, 3, 5, 7) else None),
    )
    only_writes = work.is_grouped and work.depth <= plan.tiles.depth and written > 4 * _HALF_OF_L2
    tiles = dataclasses.replace(plan.tiles, evictions=evictions, stores_by_tma=not only_writes)
    return dataclasses.replace(plan, tiles=tiles, schedule=schedule)


def _doubts(work: Work, plan: Plan, sms: int) -> float:
    """By how many margins a plan has to win, since those of its kind often take longer than their estimates.

    Such are clusters, blocks that share an SM and tall tiles. More is known of single products of 16 bits. Thin ones
    gain nothing from pairs. Of others, the largest tiles have only three slots. One wave is soonest done with the
    larger operand on the left, and with no partners to wait for. Pairs pay most in a few waves of tall tiles.
    """
    T, hints = plan.tiles, plan.schedule
    is_split, is_paired, is_shared = bool(hints.split_k), bool(hints.cluster), hints.blocks_per_sm != 1
    doubts = is_split + is_shared + (T.rows > 128 and not work.has_factors)
    if work.itemsize != 2 or work.batches > 1 or work.is_grouped:
        return doubts + is_paired
    left, right = _sides(work, plan.swapped, plan.copied)
    if min(left.rows, right.rows) <= 64:
        return doubts + 3 * is_paired + (is_split and not plan.swapped)
    if _fits_at_once(work, plan, sms):
        of_waves = 2 * is_paired + (right.rows > left.rows)
    else:
        of_waves = is_paired and (T.rows <= 128 or count_blocks(work, plan) > _FEW_WAVES * sms)
    is_shallow = T.rows * T.columns * work.rights > _LARGEST_IN_FOUR_SLOTS
    return 2 * is_split + 1.5 * (is_shared + is_shallow) + max(T.rows - 128, 0) / 128 + of_waves


@functools.lru_cache(maxsize=4096)
def choose(work: Work, sms: int) -> Plan:
    def doubted(plan: Plan) -> float:
        return seconds(work, plan, sms) * (1 + _MARGIN * _doubts(work, plan, sms))

    return completed(work, min(plans_for(work, sms), key=doubted), sms)
