"""Chooses tiles, and how many blocks share a loop, by the time that `ct.tune.estimate` gives each choice that fits.

Large tiles load least and spread a step's fixed work furthest. Small ones waste less at the ends of a sequence and
along a diagonal, and fill more SMs.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hocket as ct
from hocket.ops._attention.forward import Tiles
from hocket.tune import Limits, Transfer

FEWEST_ROWS = 64  # that wgmma takes
_JOINED_POSITIONS = 16, 32, 64, 128  # whole warps, which then store their rows as they hold them
_FEWEST_STEPS = 4  # that repay a split
_MOST_SPLITS = 128

_BARRIER_BYTES = 1 << 10
_STAGED_BYTES = 16 << 10  # for the stores of each warp group
# That a thread has for tiles, by the number of warp groups; and where operands pass through registers too.
_TILE_REGISTERS = {1: 208, 2: 208, 3: 128, 4: 80}
_REGISTERS_BESIDE_OPERANDS = {1: 200, 2: 120, 3: 0, 4: 0}

# Instructions for each score, and for each element of a step's gradient of the queries.
_WEIGHING = 4.5
_WEIGHING_BY_OLD_BASES = 3.9
_CHANGING = 2  # more, if it is capped or changed
_DIFFERENTIATING = 8.8
_ADDING = 2.5

_MOST_KEYS_TO_HOLD = 96  # beside more, the compiler leaves the queries in their slot
_WORTH_JOINING = 0.98  # of the time; where heads gain less by sharing a tile, they do better apart
_AWAITED = 0.3  # of the queries that a block has to wait for, which count as bytes that it stores
_BESIDE_SUMS = 0.87  # of their time, for the kernels that clear and round sums: they meet the main one in L2
_TEAM_BYTES = 32 << 20  # that a team of heads may read and add to: its blocks start apart, and must meet in L2
_MOST_WAVES = 3  # that the blocks of a team of heads fill
_WORTH_A_HEAD_START = 48 << 20  # bytes to prepare
_PREPARED_BY_AN_SM = 56e9  # bytes in a second
_MANY_WAVES = 8  # of uneven blocks, which then even out in a fixed order too


@dataclasses.dataclass(frozen=True)
class Extents:
    """What every plan of attention depends on.

    Attributes:
        heads: Of queries. `group` of them read one head of keys.
        queries, keys: The most that a sequence has, or guesses at that.
        depth, width: The head sizes of keys and of values.
        itemsize: Of queries.
    """

    sequences: int
    heads: int
    group: int
    queries: int
    keys: int
    depth: int
    width: int
    itemsize: int
    sms: int
    gpu: int | None
    limits: Limits

    def padded_sizes(self, itemsize: int) -> tuple[int, int]:
        """The depth and the width of tiles, for products of such elements."""
        unit = 16 if itemsize == 2 else 32
        return ct.cdiv(max(self.depth, 32), unit) * unit, ct.cdiv(max(self.width, 32), unit) * unit


@dataclasses.dataclass(frozen=True)
class Sizes(Extents):
    """Attributes:
    before, after: Query i sees keys from i - before to i + after.
    mask_bytes: Of each score, in a mask that differs from query to query; 0 in any other, and None with no mask.
    is_changed: Scores are capped or changed. Old bases then gain nothing, or a bias may pass them in every step.
    is_crowded: Scores are capped or changed, or keys are gathered, which takes registers.
    is_packed: The lengths are guesses, and there is no room for partial results.
    may_join_heads: The heads of a group differ only in their queries, and so can share a tile.
    """

    value_itemsize: int
    before: int
    after: int
    mask_bytes: int | None
    is_changed: bool
    is_crowded: bool
    is_packed: bool
    may_join_heads: bool

    def padded(self, queries: int, keys: int) -> Tiles:
        return Tiles(queries, keys, *self.padded_sizes(self.itemsize))

    def joined(self, T: Tiles) -> Tiles:
        """With as many heads as it can have, since few positions waste little at an edge or a diagonal."""
        most = self.group if self.may_join_heads and self.itemsize == self.value_itemsize == 2 else 1
        shares = (T.queries // rows for rows in _JOINED_POSITIONS if T.queries % rows == 0)
        return dataclasses.replace(T, heads=next((heads for heads in shares if most % heads == 0), 1))

    def blocks_of_queries(self, T: Tiles) -> int:
        return self.sequences * self.heads // T.heads * ct.cdiv(self.queries, T.positions)

    def steps_of_queries(self, T: Tiles) -> list[int]:
        return _steps(self.queries, T.positions, self.keys, T.keys, self.before, self.after)

    def steps_of_keys(self, T: Tiles) -> list[int]:
        return _steps(self.keys, T.keys, self.queries, T.queries, self.after, self.before)

    @property
    def query_rows(self) -> int:
        return self.sequences * self.heads * self.queries

    @property
    def key_rows(self) -> int:
        return self.sequences * self.heads // self.group * self.keys


@dataclasses.dataclass(frozen=True)
class HeadStart:
    """Preparing needs only memory, so a few SMs can do most of it while the others multiply.

    Attributes:
        heads: Of keys, through all sequences, that are prepared beforehand.
        sms, rows: So many prepare the rest, so many queries at a time.
    """

    heads: int
    sms: int
    rows: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """Of one kernel.

    Attributes:
        splits: So many blocks share each tile's loop.
        team: So many heads start their blocks together: see `backward.Order`.
        is_frugal: See `IS_FRUGAL` of the backward kernel.
        finds_offsets: The kernel that holds queries does the work of `backward.prepare` too.
        head_start: If given, the kernel starts before all its heads are prepared.
    """

    tiles: Tiles
    splits: int = 1
    schedule: ct.Schedule | None = None
    team: int = 1
    is_frugal: bool = False
    finds_offsets: bool = False
    head_start: HeadStart | None = None


def _steps(own: int, tile: int, other: int, step: int, before: int, after: int) -> list[int]:
    """Those of up to 32 tiles that stand for all."""
    count = max(ct.cdiv(own, tile), 1)
    firsts = [(2 * i + 1) * count // (2 * min(count, 32)) * tile for i in range(min(count, 32))]
    spans = ((max(first - before, 0), min(min(first + tile, own) + after, other)) for first in firsts)
    return [max(ct.cdiv(stop, step) - start // step, 0) for start, stop in spans]


def _seconds(
    sizes: Sizes,
    blocks: int,
    steps: Sequence[float],
    products: Sequence[tuple[int, int, int]],
    groups: int,
    waves: float | None = None,
    **work: Any,
) -> float:
    """With `waves`, the GPU starts the blocks as SMs fall idle, and the longest so many waves before the last."""
    return ct.tune.estimate(
        blocks=max(blocks, 1),
        steps=sum(steps) / len(steps),
        longest=max(steps),
        latest=max(steps) / (1 + (waves or 0)),
        products=[(ct.bfloat16, *shape) for shape in products],
        schedule=ct.Schedule(warp_groups=groups, persistent=waves is None),
        sms=sizes.sms,
        gpu=sizes.gpu,
        **work,
    )


def _fits(sizes: Sizes, T: Tiles, rows: int, registers: float, held: int, streamed: int) -> bool:
    """`held` bytes stay in shared memory for a block, and `streamed` ones for a step."""
    groups, mask = ct.cdiv(rows, FEWEST_ROWS), T.queries * T.keys * (sizes.mask_bytes or 0)
    room, staged = (_TILE_REGISTERS, _STAGED_BYTES) if sizes.limits.is_asynchronous else (_REGISTERS_BESIDE_OPERANDS, 0)
    shared_bytes = held + 2 * streamed + mask + staged * groups + _BARRIER_BYTES
    return registers + 16 * sizes.is_crowded <= room[groups] and shared_bytes <= sizes.limits.shared_bytes


def _or_last(candidates: Sequence[Tiles], fits: Callable[[Tiles], bool]) -> list[Tiles]:
    """Those that fit. If none does, the compiler has to make do with the last."""
    return [T for T in candidates if fits(T)] or [candidates[-1]]


def _fits_forward(sizes: Sizes, T: Tiles, query_slots: int = 1, more_registers: float = 0) -> bool:
    streamed = T.keys * (T.depth * sizes.itemsize + T.width * (2 + (sizes.value_itemsize == 1)))
    registers = T.width / 2 + T.keys * 3 / 4 + 8 * ((sizes.mask_bytes or 0) > 1) + more_registers
    return _fits(sizes, T, T.queries, registers, query_slots * T.queries * T.depth * sizes.itemsize, streamed)


def _forward_tiles(sizes: Sizes) -> Iterator[Tiles]:
    if sizes.itemsize == 4:  # the compiler splits the values, and keeps their three parts in shared memory
        size = max(sizes.depth, sizes.width)
        queries = 128 if sizes.queries > FEWEST_ROWS and size <= 128 else FEWEST_ROWS
        yield sizes.padded(queries, 32 if size <= 128 else 16)
        return
    widens = sizes.value_itemsize == 1  # in a role of its own, which leaves registers for few others
    is_bare = not (sizes.is_crowded or widens or sizes.is_packed)
    is_narrow = sizes.depth + sizes.width < 192  # beside wider heads, a third warp group leaves registers for few keys
    rows = (128, 64, 192, 256) if is_bare and is_narrow else (64,) if widens and sizes.width > 128 else (128, 64)
    shapes = itertools.product(rows, (128, 112, 96, 80, 64) if is_bare else (128, 64))
    tiles = [sizes.padded(*shape) for shape in shapes]
    tiles += [T for T in map(sizes.joined, tiles) if T.heads > 1]
    tiles = [T for T in tiles if T.queries - FEWEST_ROWS < max(sizes.queries * T.heads, 1) and _fits_forward(sizes, T)]
    # One warp group alone overlaps little, and loads each key twice as often. It serves only where SMs would idle.
    tall = [T for T in tiles if T.queries > FEWEST_ROWS]
    is_full = sizes.queries > 128 and sizes.query_rows >= 2 * 128 * sizes.sms
    yield from (tall if tall and is_full else tiles) or [
        sizes.padded(FEWEST_ROWS, 64 if sizes.limits.is_asynchronous else 32)
    ]


def _forward_choice(sizes: Sizes, T: Tiles) -> tuple[float, Plan]:
    blocks, steps = sizes.blocks_of_queries(T), sizes.steps_of_queries(T)
    most = min(sizes.sms // max(blocks, 1), max(steps) // _FEWEST_STEPS, _MOST_SPLITS)
    splits = 1 if sizes.is_packed else max(most, 1)
    if sizes.itemsize == 4:
        return 0, Plan(T, splits)
    # Only for wgmma is the first step, which has no old bases, made apart. Warp groups may share the rows of a lower
    # tile, and four of them have no registers to keep the scores beside the weights.
    has_wgmma = sizes.limits.is_asynchronous and not sizes.limits.applies_scales
    suits = has_wgmma and FEWEST_ROWS < T.queries < 256
    T = dataclasses.replace(T, keeps_bases=suits and not sizes.is_changed)
    weighing = _WEIGHING_BY_OLD_BASES if T.keeps_bases else _WEIGHING
    plan = Plan(T, splits, ct.Schedule(warp_groups=4) if T.queries == 256 else None)
    row_bytes = sizes.depth * sizes.itemsize + sizes.width * sizes.value_itemsize
    # The next block's queries are loaded ahead into a second slot, or into one that these have left for registers.
    is_held = T.keys <= _MOST_KEYS_TO_HOLD and _fits_forward(sizes, T, more_registers=T.depth / 4)
    is_ahead = is_held or _fits_forward(sizes, T, query_slots=2)
    awaited = 0 if is_ahead else _AWAITED * T.depth * sizes.itemsize
    seconds = _seconds(
        sizes,
        blocks * splits,
        [ct.cdiv(count, splits) for count in steps],
        [(T.queries, T.keys, T.depth * sizes.itemsize // 2), (T.queries, T.width, T.keys)],
        T.queries // FEWEST_ROWS,
        waits=1,
        instructions=T.queries * T.keys * (weighing + _CHANGING * sizes.is_crowded),
        loads=[Transfer(T.keys, row_bytes)],
        stores=[Transfer(T.queries, 2 * T.width + awaited)],
        footprint=(sizes.query_rows + sizes.key_rows) * row_bytes,
    )
    return seconds + (_streaming(sizes, sizes.query_rows * splits * T.width * 8) if splits > 1 else 0), plan


def _streaming(sizes: Sizes, moved: float) -> float:
    """A kernel that only moves so many bytes, about as many in as out."""
    half = moved / 2
    return ct.tune.estimate(blocks=sizes.sms, steps=0, footprint=half, rewritten=half, sms=sizes.sms, gpu=sizes.gpu)


def _best(choices: Iterator[tuple[float, Plan]]) -> tuple[float, Plan]:
    return min(choices, key=lambda choice: choice[0])


@functools.lru_cache(maxsize=4096)
def forward(sizes: Sizes) -> Plan:
    choices = (_forward_choice(sizes, T) for T in _forward_tiles(sizes))
    return _best((seconds / (_WORTH_JOINING if plan.tiles.heads > 1 else 1), plan) for seconds, plan in choices)[1]


def _plans_beside_operands(sizes: Sizes, adds_queries: bool) -> Iterator[Plan]:
    """Where operands pass through registers, one warp group holds the keys, since only it can have all 255."""

    def fits(T: Tiles) -> bool:
        size, scores = T.depth + T.width, T.queries * T.keys
        registers = (T.keys * size + 2.5 * scores + adds_queries * T.queries * T.depth) / 128
        return _fits(sizes, T, T.keys, registers, 2 * (T.keys * size + scores * adds_queries), 2 * T.queries * size)

    candidates = [sizes.padded(*shape) for shape in ((64, 64), (32, 64), (32, 32), (16, 32))]
    if fits(T := _or_last(candidates, fits)[0]) or not adds_queries:
        yield Plan(T, schedule=ct.Schedule())


def _plans_by_keys(sizes: Sizes, adds_queries: bool) -> Iterator[Plan]:
    if not sizes.limits.is_asynchronous:
        yield from _plans_beside_operands(sizes, adds_queries)
        return
    room = _TILE_REGISTERS[2]
    for queries in 128, 64, 32:
        T = sizes.padded(queries, 128)
        if adds_queries:  # so that two warp groups can split the columns of their gradient
            T = dataclasses.replace(T, depth=ct.cdiv(T.depth, 32) * 32)
        size = T.depth + T.width
        added = adds_queries * queries * T.depth / 256  # its registers
        is_late = size / 2 + queries * 3 / 4 + added <= room  # it can wait for the next step
        if adds_queries and not ((queries == 128 and is_late) or (queries == 64 and size / 2 + added <= room)):
            continue
        held, streamed = 2 * T.keys * (size + queries * adds_queries * (1 + is_late)), 2 * queries * size
        fits = functools.partial(_fits, sizes, T, T.keys, held=held, streamed=streamed)
        schedule = ct.Schedule(rotate=None if is_late else False)
        if fits(size / 2 + queries * 5 / 4):
            yield Plan(T, schedule=schedule)
        elif queries == 64 and size > 256 and sizes.mask_bytes is None and fits(size / 2 + queries * 3 / 4):
            yield Plan(T, schedule=schedule, is_frugal=True)  # which costs accuracy, so only to avoid steps of 32
    if size / 2 + 32 * 5 / 4 + 16 * sizes.is_crowded > room and not adds_queries:
        yield Plan(sizes.padded(64, 64), schedule=ct.Schedule())  # warp groups split the columns


def _choice_by_keys(sizes: Sizes, plan: Plan, adds_queries: bool) -> tuple[float, Plan]:
    """With `adds_queries`, the kernel also adds each step's share to the gradient of the queries."""
    T, splits, schedule = plan.tiles, plan.splits, plan.schedule or ct.Schedule()
    size = T.depth + T.width
    blocks = sizes.sequences * sizes.heads // sizes.group * ct.cdiv(sizes.keys, T.keys) * splits
    steps = [ct.cdiv(count * sizes.group, splits) for count in sizes.steps_of_keys(T)]
    products = [(128, T.queries * T.keys // 128, size), (T.keys, size, T.queries)]
    moved, row_bytes = [Transfer(T.queries, 2 * size)], 2 * size
    if adds_queries:
        products.append((T.queries, T.depth, T.keys))
        moved.append(Transfer(T.queries, 4 * T.depth))
        row_bytes += 8 * T.depth
    stored = [Transfer(T.keys, size * (4 + 2 * (splits > 1)))]  # with the loads of keys, which nothing overlaps
    waves = (plan.team - 1) * ct.cdiv(sizes.keys, T.keys) / sizes.sms
    footprint = sizes.query_rows * row_bytes * (1 + max(waves, 1)) / 2 + sizes.key_rows * size * 4
    work = {"loads": moved, "stores": stored, "footprint": footprint}
    instructions = T.queries * (T.keys * _DIFFERENTIATING + adds_queries * T.depth * _ADDING)
    waits = 4 if adds_queries and schedule.rotate is False else 2  # then for the exchange too, and for its product
    seconds = _seconds(sizes, blocks, steps, products, 2, waves, waits=waits, instructions=instructions, **work)
    seconds += _streaming(sizes, sizes.key_rows * size * (4 * splits + 2)) if splits > 1 else 0

    # Resident blocks start faster. But a GPU that deals blocks as SMs fall idle evens out long ones, and starts those
    # of one head together, so that they meet their sums in L2.
    is_regular = not sizes.is_packed and sizes.mask_bytes is None and plan.team == 1
    stays = is_regular and not adds_queries and (min(steps) == max(steps) or blocks >= _MANY_WAVES * sizes.sms)
    return seconds, dataclasses.replace(plan, schedule=dataclasses.replace(schedule, persistent=stays))


def _choices_by_keys(sizes: Sizes, adds_queries: bool) -> Iterator[tuple[float, Plan]]:
    for plan in _plans_by_keys(sizes, adds_queries):
        columns, steps = ct.cdiv(sizes.keys, plan.tiles.keys), sizes.steps_of_keys(plan.tiles)
        blocks = max(sizes.sequences * sizes.heads // sizes.group * columns, 1)
        most = 1 if sizes.is_packed else min(8 * sizes.sms // blocks, max(steps) * sizes.group // _FEWEST_STEPS)
        is_even = min(steps) == max(steps) or (not adds_queries and blocks >= _MANY_WAVES * sizes.sms)
        head_bytes = sizes.group * sizes.queries * (2 * (sizes.depth + sizes.width) + 4 * sizes.depth * adds_queries)
        most_waves = 0 if sizes.is_packed or is_even else _MOST_WAVES
        for splits, waves in itertools.product((1, 2, 3, 4, 6, 8, 12, 16, 24, 32), range(most_waves + 1)):
            team = min(1 + waves * sizes.sms // max(columns, 1), ct.cdiv(blocks * splits, max(columns, 1)))
            team = max(min(team, _TEAM_BYTES * splits // max(head_bytes, 1)), 1)
            if splits <= max(most, 1):
                yield _choice_by_keys(sizes, dataclasses.replace(plan, splits=splits, team=team), adds_queries)


def _preparing(sizes: Sizes, cleared: int = 0) -> float:
    return _streaming(sizes, sizes.query_rows * (4 * sizes.width + cleared))


def _head_start(sizes: Sizes, plan: Plan, seconds: float) -> HeadStart | None:
    """With the fewest SMs that have prepared the rest by the time that a kernel of so many `seconds` comes to it."""
    heads, moved = sizes.sequences * sizes.heads // sizes.group, sizes.query_rows * 4 * (sizes.depth + sizes.width)
    waves = heads * plan.splits * ct.cdiv(sizes.keys, plan.tiles.keys) / sizes.sms
    is_plain = sizes.limits.is_asynchronous and not sizes.is_packed and sizes.mask_bytes is None
    if not is_plain or moved < _WORTH_A_HEAD_START or waves < _MOST_WAVES or sizes.width > 128:
        return None
    early = seconds * (1 / waves + (plan.team - 1) / (heads * plan.splits)) / 2  # by which a head's first block starts
    for sms in sizes.sms // 16, sizes.sms // 8, sizes.sms * 3 // 16:
        beside = moved / (max(sms, 1) * _PREPARED_BY_AN_SM)
        first = math.ceil(heads * (beside + early) / (beside + seconds * sizes.sms / (sizes.sms - sms)))
        if sms > 0 and first <= heads / 3:
            return HeadStart(first, sms, 256)
    return None


def _choices_by_queries(sizes: Sizes) -> Iterator[tuple[float, Plan]]:
    """Each with the time to find the offsets."""

    def fits(T: Tiles, with_outputs: bool = False) -> bool:
        size = T.depth + T.width
        held = 2 * T.queries * (size + T.width * with_outputs)
        return _fits(sizes, T, T.queries, T.depth / 2 + T.keys * 5 / 4, held, 2 * T.keys * size)

    rows, widths = (128, (128, 64, 32)) if sizes.limits.is_asynchronous else (FEWEST_ROWS, (64, 32, 16))
    for T in _or_last([sizes.padded(rows, keys) for keys in widths], fits):
        size, finds_offsets = T.depth + T.width, fits(T, with_outputs=True)
        row_bytes = 2 * (size + T.depth + T.width * finds_offsets)
        seconds = _seconds(
            sizes,
            sizes.blocks_of_queries(T),
            sizes.steps_of_queries(T),
            [(rows, T.keys, size), (rows, T.depth, T.keys)],
            rows // FEWEST_ROWS,
            waits=1,
            instructions=rows * T.keys * _WEIGHING,
            loads=[Transfer(T.keys, 2 * size)],
            stores=[Transfer(rows, row_bytes)],
            footprint=sizes.query_rows * row_bytes + 2 * sizes.key_rows * size,
        )
        yield seconds + (0 if finds_offsets else _preparing(sizes)), Plan(T, finds_offsets=finds_offsets)


def _backward_in_float32(sizes: Sizes, in_order: bool) -> tuple[Plan, Plan | None]:
    """Its sums are in float64, and take two registers each."""
    size, schedule = max(sizes.depth, sizes.width), ct.Schedule(warp_groups=2)
    held, streamed = 64 if size <= 128 else 32, 64 if size <= 64 else 32
    by_queries = Plan(sizes.padded(held, 32), schedule=schedule)
    return Plan(sizes.padded(streamed, held), schedule=schedule), by_queries if in_order or held < 64 else None


@functools.lru_cache(maxsize=4096)
def backward(sizes: Sizes, in_order: bool) -> tuple[Plan, Plan | None]:
    """For the kernel that holds keys, and for the one that holds queries, if that is to find their gradient."""
    if sizes.itemsize == 4:
        return _backward_in_float32(sizes, in_order)
    (first, by_keys), (second, by_queries) = _best(_choices_by_keys(sizes, False)), _best(_choices_by_queries(sizes))
    choices = [(first + second, by_keys, by_queries)]
    rounding = _preparing(sizes, 4 * sizes.depth) + _streaming(sizes, sizes.query_rows * sizes.depth * 6)
    rounding *= _BESIDE_SUMS
    adding = [] if in_order else [(seconds + rounding, plan, None) for seconds, plan in _choices_by_keys(sizes, True)]
    seconds, plan, other = min([*choices, *adding], key=lambda choice: choice[0])
    if other is None:
        plan = dataclasses.replace(plan, head_start=_head_start(sizes, plan, seconds - rounding))
    return plan, other


def by_scores(sizes: Sizes) -> Tiles:
    """For the kernel that finds the gradients of the scores. Each of its steps loads all four operands."""

    def fits(T: Tiles) -> bool:
        streamed = 2 * (T.queries + T.keys) * (T.depth + T.width)
        return sizes.itemsize == 2 and _fits(sizes, T, T.queries, 2 * T.keys, 0, streamed)

    return _or_last([sizes.padded(*shape) for shape in ((128, 64), (64, 64), (64, 32), (32, 32))], fits)[0]
