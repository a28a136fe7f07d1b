"""Plans for a right operand that has scales of its own, or fewer than 8 bits.

Where the left one is plain, the right is decoded in registers as it streams by, and 64 of its rows go to each warp
group. Otherwise tensor cores take both as they are.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import hocket as ct
from hocket.ops._arrays import LINE
from hocket.ops._products import planning
from hocket.ops._products.places import Tiles
from hocket.ops._products.planning import Plan, Work
from hocket.tune import Transfer

MOST_ROWS_TO_STREAM = 512  # past this, the right operand would be decoded many times over
FEWEST_ROWS = 8  # of a tile of the left operand. TMA is slow to pad one that is taller than it need be
_GROUP_ROWS = 64
_STEP = 256
_LONG_DEPTH = 8192

# Nanoseconds, fitted on an H100. Decoding is bound by the instructions that an SM issues, and by waits that only other
# warp groups can fill, which `ct.tune.estimate` does not know.
_WAITS = {_STEP // 2: 320, _STEP: 190, 2 * _STEP: 120}  # of an SM's warp groups in `_STEP`, by the depth of their steps
_TO_DECODE = 193  # `_STEP`, for one warp group
_TO_MULTIPLY = 2.25  # and for each row of the left operand
_TO_LOAD = 1.15  # as much of such a row, for a block
_TO_FILL = 230  # a block's ring
_TO_MEET = 8  # for the blocks of a cluster, by a warp group and a row
_BYTES = 2500  # of the right operand that arrive in a nanosecond, with their scales


def _least_holding(rows: int, sides: tuple[int, ...]) -> int:
    return next((side for side in sides if side >= rows), sides[-1])


def _streaming(work: Work, sms: int) -> Iterator[Plan]:
    rows = _least_holding(work.left.rows, (FEWEST_ROWS, 16, 32, 64, 128))
    limits = ct.tune.limits(work.gpu)
    is_roomy = limits.is_asynchronous and rows <= 64
    most_groups = (4 if is_roomy else 2) // work.rights
    clusters = (1,) if not limits.has_clusters else (1, 2) if work.is_grouped else (1, 2, 4, 8)
    # Only the device knows how full the last wave is, and blocks that share an SM hide each other's starts.
    # A larger block with two right operands has room for only two deep steps, which then arrive together.
    is_cramped = work.rights > 1 and rows > FEWEST_ROWS
    wants_small_blocks = (work.is_grouped or is_cramped) and is_roomy and rows <= 16 and work.depth > 2 * _STEP
    # Pairs even out a few waves of long blocks. Where blocks are short, they only serve to fill the GPU.
    strips = work.batches * work.right.rows / _GROUP_ROWS
    suits_pairs = not work.is_grouped or strips <= sms or (work.depth >= _LONG_DEPTH and strips > 2 * sms)
    for groups, ranks in itertools.product(range(1, most_groups + 1), clusters):
        if groups == 3 and work.is_grouped:  # it gains only by filling a wave exactly
            continue
        if wants_small_blocks and (groups > 1 or (ranks > 1 and not suits_pairs)):
            continue
        depth = _STEP if is_roomy and work.right.size < 1 else _STEP // 2
        if is_roomy and rows <= 16 and groups == work.rights and ranks <= 2 and work.depth % (2 * depth) == 0:
            depth *= 2
        if 2 * ranks * depth <= work.depth or ranks == 1:
            residents = 2 if groups == 1 and rows * work.rights <= 64 and is_roomy else 1
            schedule = ct.Schedule(warp_groups=groups, blocks_per_sm=residents, split_k=ranks if ranks > 1 else None)
            yield Plan(Tiles(rows, groups * _GROUP_ROWS, depth), schedule=schedule)


def _seconds_to_stream(work: Work, plan: Plan, sms: int) -> float:
    T, ranks = plan.tiles, plan.schedule.split_k or 1
    reached = sms if ranks <= 2 else max(sms * 9 // 10, 1)  # larger clusters leave some SMs of each GPC out
    turns = ct.cdiv(planning.count_blocks(work, plan) * ranks, reached)
    waves = ct.cdiv(turns, plan.schedule.blocks_per_sm or 1)
    groups = T.columns * work.rights / _GROUP_ROWS
    step = waves * _WAITS[T.depth] + turns * (groups * (_TO_DECODE + T.rows * _TO_MULTIPLY) + T.rows * _TO_LOAD)
    decoding = step * ct.cdiv(work.depth, T.depth * ranks) * T.depth / _STEP
    both = float((decoding**4 + (work.operand_bytes[1] / _BYTES) ** 4) ** 0.25)
    tail = decoding / waves / 2 if work.is_grouped else 0  # only the device knows how full the last wave is
    return (both + tail + waves * _TO_FILL + turns * (ranks > 1) * groups * T.rows * _TO_MEET) / 1e9


def _scaled(work: Work) -> Iterator[Plan]:
    """Tensor memory takes scales by 128 rows. Where there is room, a step is a line of the wider operand."""
    limits = ct.tune.limits(work.gpu)
    sides = {(x.size, x.has_signed_scales) for x in (work.left, work.right)}
    is_direct = limits.is_asynchronous and sides in ({(1, False)}, {(0.5, False)})  # or else a role changes them
    depth = int(LINE / work.left.size) if is_direct and not work.is_grouped else LINE
    for swapped in (False,) if work.is_grouped else (False, True):
        rows, columns = (work.right.rows, work.left.rows) if swapped else (work.left.rows, work.right.rows)
        height = 128 if limits.is_asynchronous else _least_holding(rows, (32, 64, 128))
        widths = (128, 256)[: 1 + is_direct] if limits.is_asynchronous else (_least_holding(columns, (32, 64)), 128)
        for width in widths:
            yield Plan(Tiles(height, width, depth), swapped=swapped, schedule=ct.Schedule(blocks_per_sm=1))


def seconds(work: Work, plan: Plan, sms: int) -> float:
    if work.itemsize == 2:
        return _seconds_to_stream(work, plan, sms)
    T, (left, right) = plan.tiles, (work.right, work.left) if plan.swapped else (work.left, work.right)
    width = T.columns * work.rights
    return ct.tune.estimate(
        blocks=planning.count_blocks(work, plan),
        steps=ct.cdiv(work.depth, T.depth),
        products=[(ct.float8_e4m3fn, T.rows, width, int(T.depth * max(left.size, right.size)))],
        loads=[Transfer(T.rows, T.depth * left.size), Transfer(width, T.depth * right.size)],
        stores=[Transfer(T.rows, T.columns * work.out_itemsize)],
        footprint=sum(work.operand_bytes),
        schedule=plan.schedule,
        sms=sms,
        gpu=work.gpu,
    )


def candidates(work: Work, sms: int) -> Iterator[Plan]:
    return _streaming(work, sms) if work.itemsize == 2 else _scaled(work)


def choose(work: Work, sms: int) -> Plan:
    return _choose(work, sms, ct.tune.limits(work.gpu))


@functools.lru_cache(maxsize=4096)
def _choose(work: Work, sms: int, limits: ct.tune.Limits) -> Plan:
    """The limits are part of the key."""
    plan = min(candidates(work, sms), key=lambda plan: seconds(work, plan, sms))
    # Blocks that start early would pair up on the first SMs to come free, and leave others idle.
    if work.is_settled and planning.count_blocks(work, plan) * (plan.schedule.split_k or 1) <= sms:
        plan = dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, blocks_per_sm=1))
    plan = planning.completed(work, plan, sms)
    if work.is_settled:  # only the left operand is left to prefetch, and that is still being written
        plan = dataclasses.replace(plan, schedule=dataclasses.replace(plan.schedule, prefetch=None))
    if work.is_grouped and work.itemsize == 2 and work.left.rows <= plan.tiles.rows:  # most experts are read once
        left, _, out = plan.tiles.evictions
        plan = dataclasses.replace(
            plan, tiles=dataclasses.replace(plan.tiles, evictions=(left, ct.Eviction.FIRST, out))
        )
    return plan
