"""Makes the gradients and the workspaces, and launches the kernels as `planning` says."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import hocket as ct
from hocket.ops._arrays import (
    address_of,
    broadcast_to,
    dtype_name,
    empty,
    is_on_gpu,
    launch,
    merges,
    sm_count,
    strides_of,
)
from hocket.ops._attention import backward, dropout, forward, masks, parameters, planning
from hocket.ops._attention.forward import Statistics, Tiles
from hocket.ops._attention.scores import ScoreFunction, Scoring
from hocket.ops._attention.sequences import Batch
from hocket.ops._bounds import rising_bounds
from hocket.ops._elementwise import elementwise
from hocket.ops._sums import sum_over

_TMA_BYTES = 16  # on multiples of which its rows start
_SMALL_ROWS = 32  # of a block that only moves data
_FEWEST_SORTED = 2  # up to so many tiles of keys, sorting those of a mask costs more than it can save


@dataclasses.dataclass(frozen=True)
class Problem:
    """All but the queries, keys and values. Those are (sequence, head, position, size), less the first if packed.

    Attributes:
        queries, keys: The most that a sequence has. Of packed ones, a guess.
    """

    sequences: int
    queries: int
    keys: int
    query_batch: Batch
    key_batch: Batch
    scoring: Scoring
    function: ScoreFunction | None

    @property
    def is_packed(self) -> bool:
        return self.query_batch.starts is not None

    @property
    def is_dense(self) -> bool:
        return not self.is_packed and self.key_batch.lengths is None

    def with_rising_bounds(self, of_queries: bool = True) -> Problem:
        """Sequences whose bounds decrease would overlap, and their blocks would race for the rows."""
        queries, keys = self.query_batch, self.key_batch
        if of_queries and queries.starts is not None:
            queries = dataclasses.replace(queries, starts=rising_bounds(queries.starts))
        if keys.starts is not None:
            is_raised = of_queries and keys.starts is self.query_batch.starts
            keys = dataclasses.replace(keys, starts=queries.starts if is_raised else rising_bounds(keys.starts))
        return dataclasses.replace(self, query_batch=queries, key_batch=keys)

    def grid(self, rows: int, tile: int, heads: int) -> tuple[int, int, int]:
        return ct.cdiv(rows, tile), heads, self.sequences + 2 * self.is_packed

    def result(self, like: Any, width: int, dtype: str | None = None) -> Any:
        """An array with the positions of `like`. If they are packed, they come first in memory, as the caller's do."""
        if not self.is_packed:
            return empty(like, (*like.shape[:3], width), dtype)
        return empty(like, (like.shape[1], like.shape[0], width), dtype).swapaxes(0, 1)

    def extents(self, q: Any, k: Any, v: Any) -> planning.Extents:
        counts = self.sequences, q.shape[-3], max(self.scoring.group, 1), self.queries, self.keys
        gpu = q.get_device() if is_on_gpu(q) else None
        return planning.Extents(*counts, k.shape[-1], v.shape[-1], q.itemsize, sm_count(q), gpu, ct.tune.limits(gpu))

    def sizes(self, q: Any, k: Any, v: Any) -> planning.Sizes:
        how, far = self.scoring, self.queries + self.keys
        level, reach = how.level(self.queries, self.keys), far if how.window is None else how.window - 1
        mask = None if how.mask is None else how.mask.values
        return planning.Sizes(
            **vars(self.extents(q, k, v)),
            value_itemsize=v.itemsize,
            before=reach - level,
            after=level + (0 if how.causal else reach),
            mask_bytes=None if mask is None else mask.itemsize * (strides_of(mask)[2] != 0),
            is_changed=not how.is_plain or how.is_changed,
            is_crowded=any(x is not None for x in (how.softcap, how.dropout, self.function, self.key_batch.lengths)),
            is_packed=self.is_packed,
            may_join_heads=not self.is_packed
            and all(x is None for x in (how.dropout, self.function))
            and (mask is None or strides_of(mask)[1:3] == (0, 0)),
        )


def _is_worth_widening(v: Any, problem: Problem) -> bool:
    """The kernel can widen 8-bit values itself, but each block that reads them then does so again."""
    return v.itemsize == 1 and problem.is_dense and problem.queries >= 4096


def _widened(v: Any) -> Any:
    wide = empty(v, dtype="float16")
    launch(v, (ct.cdiv(v.shape[2], 64), *v.shape[1::-1]), forward.widen, (v, wide, (64, ct.cdiv(v.shape[3], 32) * 32)))
    return wide


def _has_aligned_rows(x: Any) -> bool:
    pitches = (stride * x.itemsize for stride, extent in zip(strides_of(x), x.shape[:-1], strict=False) if extent > 1)
    return strides_of(x)[-1] == 1 and math.gcd(address_of(x), *pitches) % _TMA_BYTES == 0


def _with_aligned_rows(like: Any, shape: Sequence[int], dtype: str | None = None) -> Any:
    return empty(like, (*shape[:-1], ct.cdiv(shape[-1], _TMA_BYTES) * _TMA_BYTES), dtype)[..., : shape[-1]]


def _as_one_sequence(x: Any, rank: int) -> Any:
    """An array of that rank, if it is one of packed sequences."""
    return x[None] if x is not None and x.ndim < rank else x


def drawn_dropout(rate: float, seeds: Any, queries: int, keys: int) -> dropout.Dropout:
    words = [_with_aligned_rows(seeds, (*seeds.shape, count), "int32") for count in (queries, keys)]
    arrays = _as_one_sequence(seeds, 2), *(_as_one_sequence(x, 3) for x in words)
    launch(seeds, (ct.cdiv(max(queries, keys), dropout.WORDS), *arrays[0].shape[::-1]), dropout.draw_words, arrays)
    return dropout.Dropout.with_rate(rate, *words)


def _with_sorted_mask(scoring: Scoring, tiles: Tiles, shaped: Callable[[Any], Any] = lambda x: x) -> Scoring:
    """Finds the kinds of the mask's tiles, once for all the sequences, heads and queries that share them.

    Where TMA could not read the mask, its mixed tiles are copied to where it can.
    """
    if scoring.mask is None:
        return scoring
    values = shaped(scoring.mask.values)
    own = values[tuple(slice(1 if stride == 0 else None) for stride in strides_of(values)[:3])]
    is_by_key, is_aligned = own.shape[2] == 1, _has_aligned_rows(own)
    if 0 in values.shape or (is_aligned and values.shape[3] <= _FEWEST_SORTED * tiles.keys):
        return dataclasses.replace(scoring, mask=masks.Mask(values, None, is_by_key))
    counts = ct.cdiv(own.shape[2], tiles.queries), ct.cdiv(own.shape[3], tiles.keys)
    kinds = empty(own, (*own.shape[:2], *counts), "uint8")
    copy = None if is_aligned else _with_aligned_rows(own, own.shape)
    shape = 1 if is_by_key else tiles.queries, tiles.keys
    launch(own, (*counts[::-1], len(own) * own.shape[1]), masks.sort_tiles, (own, kinds, copy, shape))
    kinds = broadcast_to(kinds, (*values.shape[:2], ct.cdiv(values.shape[2], tiles.positions), counts[1]))
    values = values if copy is None else broadcast_to(copy, values.shape)
    return dataclasses.replace(scoring, mask=masks.Mask(values, kinds, is_by_key))


def _mapped(function: Callable[[Any], Any], statistics: Statistics) -> Statistics:
    return Statistics(*(None if x is None else function(x) for x in vars(statistics).values()))


def attend(q: Any, k: Any, v: Any, out: Any, statistics: Statistics, problem: Problem) -> None:
    width = v.shape[-1]
    if 0 in q.shape[:-1]:
        return
    problem = problem.with_rising_bounds()

    # A few queries of each head share one tile with those of their group, which reads the keys once for all.
    scoring, heads, rows, stacked = problem.scoring, q.shape[-3], problem.queries, None
    is_flat = not problem.is_packed and merges(out[0], 2)  # the caller's may have its heads and positions in any order
    may_stack = is_flat and scoring.dropout is None
    if may_stack and scoring.group > 1 and rows * scoring.group <= planning.FEWEST_ROWS:
        heads, rows, stacked = heads // scoring.group, rows * scoring.group, rows
    shape = problem.sequences, heads, rows

    def stack(x: Any) -> Any:
        return x if x is None or stacked is None else x.reshape(*shape, *x.shape[3:])

    v = _widened(v) if _is_worth_widening(v, problem) else v
    sizes = problem.sizes(q, k, v)
    if stacked is not None:
        sizes = dataclasses.replace(sizes, heads=heads, group=1, queries=rows)
    plan = planning.forward(sizes)
    tiles, splits, kernel = plan.tiles, plan.splits, forward.forward_kernel(problem.function, plan.schedule)
    grid = problem.grid(rows, tiles.positions, heads // tiles.heads)
    scoring = _with_sorted_mask(scoring, tiles, stack)
    options = problem.query_batch.with_margins(), problem.key_batch, scoring, stacked
    if splits == 1 or not is_flat:
        launch(q, grid, kernel, (stack(q), k, v, stack(out), _mapped(stack, statistics), *options, None, tiles))
        return

    parts = empty(q, (shape[0] * splits, heads, rows, width), "float32")
    of_parts = Statistics(None, *(empty(q, parts.shape[:3], "float32") for _ in range(2)))
    launch(q, (*grid[:2], parts.shape[0]), kernel, (stack(q), k, v, parts, of_parts, *options, splits, tiles))
    flat, split = (shape[0], heads * rows), (shape[0], splits, heads * rows)
    inputs = parts.reshape(*split, width), _mapped(lambda x: x.reshape(split), of_parts)
    outputs = out.reshape(*flat, width), _mapped(lambda x: x.reshape(flat), statistics)
    arguments = *inputs, *outputs, scoring, problem.queries, 1 << (splits - 1).bit_length(), tiles.width
    launch(q, flat[::-1], forward.merge, arguments, early=True)


def _room_for_offsets(out: Any, problem: Problem, tile: int) -> backward.Offsets:
    *outer, positions, _ = out.shape
    if problem.is_packed:
        positions = (positions // backward.RUN + problem.sequences + 2) * backward.RUN
    bases, logs, deltas = (_with_aligned_rows(out, (*outer, positions), "float32") for _ in range(3))
    has_bases = None if problem.scoring.is_changed else empty(out, (*outer, ct.cdiv(positions, tile)), "int32")
    return backward.Offsets(bases, logs, deltas, has_bases, tile)


def _prepare(work: backward.Preparation, problem: Problem, plan: planning.Plan) -> None:
    d_out: Any = work.d_out
    start = plan.head_start
    tiles, heads, layers = problem.grid(problem.queries, plan.tiles.queries, d_out.shape[-3])
    first = heads * layers if start is None else start.heads * problem.scoring.group
    launch(d_out, (tiles, heads, ct.cdiv(first, max(heads, 1))), backward.prepare, (work, first, plan.tiles))
    if start is not None:
        tall = dataclasses.replace(plan.tiles, queries=start.rows)
        launch(d_out, (start.sms,), backward.prepare_beside, (work, first, tall))


def _differentiate_keys(inputs: tuple[Any, ...], sums: Any, problem: Problem, plan: planning.Plan) -> tuple[Any, Any]:
    q, k, v, *_ = inputs
    tiles, splits = plan.tiles, plan.splits
    parts = totals = problem.result(k, k.shape[-1]), problem.result(v, v.shape[-1])
    if splits > 1:
        first, second = (empty(x, (len(x), x.shape[1] * splits, *x.shape[2:]), "float32") for x in totals)
        parts = first, second
    options = problem.query_batch, problem.key_batch.with_margins(), _with_sorted_mask(problem.scoring, tiles)
    grid, order = problem.grid(problem.keys, tiles.keys, k.shape[-3] * splits), None
    if plan.team > 1:
        columns, heads, layers = grid
        grid, order = (
            (plan.team, columns, ct.cdiv(heads * layers, plan.team)),
            backward.Order(heads, -heads * layers % plan.team),
        )
    kernel = backward.backward_kernel(problem.function, plan.schedule)
    prepared = None if sums is None or problem.is_packed else 0 if plan.head_start is None else plan.head_start.heads
    arguments = *inputs, sums, *parts, *options, splits if splits > 1 else None, order, prepared, tiles, plan.is_frugal
    launch(q, grid, kernel, arguments, early=prepared is not None)
    if splits > 1:
        grid = problem.grid(problem.keys, _SMALL_ROWS, k.shape[1])
        launch(q, grid, backward.add_parts, (parts, totals, dataclasses.replace(tiles, keys=_SMALL_ROWS)))
    return totals


def gradients(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    statistics: Statistics,
    d_out: Any,
    d_lse: Any,
    problem: Problem,
    in_order: bool,
    rounds: bool = True,
) -> tuple[Any, Any, Any, backward.Offsets]:
    """Those of q, k and v, given that of the output, and that of the log-sum-exp or None. Any others need the offsets.

    With `in_order`, every sum has a fixed order. Without `rounds`, that of q may be `backward.Unrounded`.
    """
    by_keys, by_queries = planning.backward(problem.sizes(q, k, v), in_order)
    d_q: Any = problem.result(q, q.shape[-1]) if rounds or by_queries is not None else None
    results = backward.Results(out, statistics, d_lse)
    sums = problem.result(q, by_keys.tiles.depth, "float32") if by_queries is None else None
    offsets = _room_for_offsets(out, problem, by_keys.tiles.queries)
    inputs = q, k, v, d_out, offsets
    if by_queries is None or not by_queries.finds_offsets:
        work = backward.Preparation(results, d_out, offsets, sums, problem.query_batch.with_margins())
        _prepare(work, problem, by_keys)
    if by_queries is not None:
        tiles, kernel = by_queries.tiles, backward.query_kernel(problem.function, by_queries.schedule)
        options = problem.query_batch.with_margins(), problem.key_batch, _with_sorted_mask(problem.scoring, tiles)
        arguments = *inputs, results if by_queries.finds_offsets else None, d_q, *options, tiles
        launch(q, problem.grid(problem.queries, tiles.queries, q.shape[-3]), kernel, arguments)
    d_k, d_v = _differentiate_keys(inputs, sums, problem, by_keys)
    if sums is not None and d_q is None:
        d_q = backward.Unrounded(sums.swapaxes(1, 2), problem.scoring.scale, sums.shape[-1])
    elif sums is not None:
        flat = [(x.swapaxes(0, 1) if problem.is_packed else x).reshape(-1, x.shape[-1]) for x in (sums, d_q)]
        rounding = *flat, problem.scoring.scale, (_SMALL_ROWS, sums.shape[-1])
        launch(q, (ct.cdiv(len(flat[0]), _SMALL_ROWS),), backward.round_sums, rounding, early=True)
    return d_q, d_k, d_v, offsets


def sink_gradient(q: Any, offsets: backward.Offsets, problem: Problem) -> Any:
    scoring = problem.scoring
    shares = empty(scoring.sinks, (problem.sequences, q.shape[-3]), "float32")
    launch(shares, shares.shape[::-1], parameters.sink_gradients, (offsets, problem.query_batch, q, scoring, shares))
    return sum_over(shares, [0], dtype_name(scoring.sinks.dtype))[0]


def _zeros(x: ct.Tile) -> tuple[ct.Tile]:
    return (ct.zeros(x.shape, ct.float32),)


def score_gradients(inputs: tuple[Any, ...], problem: Problem, d_mask: Any, wanted: Sequence[int]) -> list[Any]:
    """Gives those of the wanted arrays of the score function. Fills `d_mask`, if any, whose axes may have one element.

    `inputs` are q, k, v, the output's gradient and the offsets.
    """
    q, k, v, *_ = inputs
    arrays, tiles = problem.scoring.extras, planning.by_scores(problem.sizes(q, k, v))
    totals = {
        i: elementwise(_zeros, [arrays[i]], ["float64" if arrays[i].itemsize == 8 else "float32"])[0] for i in wanted
    }
    if d_mask is None:
        shared, grid = (
            parameters.Sharing(False, False, False, True),
            problem.grid(problem.queries, tiles.queries, q.shape[-3]),
        )
    else:
        scores = *q.shape[:3], problem.keys
        shared = parameters.Sharing(*(own != extent for own, extent in zip(d_mask.shape, scores, strict=True)))
        grid = ct.cdiv(d_mask.shape[2], tiles.queries) * ct.cdiv(d_mask.shape[3], tiles.keys), *d_mask.shape[1::-1]
    options = problem.query_batch, problem.key_batch, _with_sorted_mask(problem.scoring, tiles), tiles, shared
    results = d_mask, tuple(map(totals.get, range(len(arrays))))
    launch(q, grid, parameters.score_kernel(problem.function), (*inputs, *results, *options))
    return [
        x if x.dtype == arrays[i].dtype else sum_over(x, [], dtype_name(arrays[i].dtype)) for i, x in totals.items()
    ]
