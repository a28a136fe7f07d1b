"""Chooses tiles and grids, makes the outputs and the workspaces, and launches."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._arrays import FP8, dtype_name, empty, launch, sm_count
from hocket.ops._attention import backward, forward
from hocket.ops._attention.forward import Tiles
from hocket.ops._attention.scores import ScoreFunction, Scoring
from hocket.ops._attention.sequences import Batch

_FEWEST_ROWS = 64  # that wgmma takes
_FEWEST_STEPS = 4  # that repay a split
_MOST_SPLITS = 128


@dataclasses.dataclass(frozen=True)
class Problem:
    """All but the queries, keys and values. Those are (sequence, head, position, size), less the first if packed.

    Attributes:
        queries, keys: The most that a sequence has.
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

    def result(self, like: Any, *inner: int, dtype: str | None = None) -> Any:
        """An array with the positions of `like`. If they are packed, they come first in memory, as the caller's do."""
        if not self.is_packed:
            return empty(like, (*like.shape[:3], *inner), dtype)
        return empty(like, (like.shape[1], like.shape[0], *inner), dtype).swapaxes(0, 1)


def _padded(extent: int) -> int:
    return ct.cdiv(max(extent, 1), 32) * 32


def _forward_tiles(q: Any, v: Any, problem: Problem, rows: int) -> Tiles:
    depth, width = _padded(q.shape[-1]), _padded(v.shape[-1])
    if q.itemsize == 4:
        return Tiles(32, 32, depth, width)
    mask = problem.scoring.mask
    if max(depth, width) <= 64 and q.itemsize == 2 and problem.scoring.is_plain and mask is None and rows >= 256:
        # Narrow heads are bound by arithmetic, which more warp groups hide. Short sequences favour short steps.
        return Tiles(256, 64, depth, width) if rows <= 2048 else Tiles(192, 128, depth, width)
    is_crowded = depth * q.itemsize > 256 or width > 128 or mask is not None
    return Tiles(_FEWEST_ROWS if rows <= _FEWEST_ROWS else 128, 64 if is_crowded else 128, depth, width)


def _is_worth_turning(v: Any, problem: Problem, tiles: Tiles) -> bool:
    """The kernel can transpose 8-bit values itself, but the warps that do so take the place of a third consumer."""
    return (
        v.itemsize == 1
        and problem.is_dense
        and problem.queries >= 1024
        and problem.scoring.is_plain
        and tiles.keys == 128
    )


def _turned(v: Any, width: int) -> Any:
    *outer, keys, size = v.shape
    turned = empty(v, (*outer, size, ct.cdiv(keys, 16) * 16)).swapaxes(2, 3)
    launch(v, (ct.cdiv(keys, 128), *outer[::-1]), forward.turn_values, (v, turned, (128, width)))
    return turned


def attend(q: Any, k: Any, v: Any, problem: Problem, wants_lse: bool) -> tuple[Any, Any]:
    """The output, and the log-sum-exp of each row or None."""
    width = v.shape[-1]
    out = problem.result(q, width, dtype="bfloat16" if dtype_name(q.dtype) in FP8 else None)
    lse = problem.result(q, dtype="float32") if wants_lse else None
    if 0 in q.shape[:-1] or problem.sequences == 0 or problem.queries == 0:
        return out, lse

    # A few queries of each head share one tile with those of their group, which reads the keys once for all.
    scoring, heads, rows, stacked = problem.scoring, q.shape[-3], problem.queries, None
    if not problem.is_packed and scoring.group > 1 and rows * scoring.group <= _FEWEST_ROWS:
        heads, rows, stacked = heads // scoring.group, rows * scoring.group, rows
    shape = problem.sequences, heads, rows

    def stack(x: Any) -> Any:
        return x if x is None or stacked is None else x.reshape(*shape, *x.shape[3:])

    tiles = _forward_tiles(q, v, problem, rows)
    if _is_worth_turning(v, problem, tiles):
        v, tiles = _turned(v, tiles.width), dataclasses.replace(tiles, queries=192, keys=96, turned=True)
    grid = ct.cdiv(rows, tiles.queries), heads, problem.sequences
    idle = sm_count(q) // (grid[0] * grid[1] * grid[2])
    splits = 1 if problem.is_packed else max(1, min(idle, problem.keys // (_FEWEST_STEPS * tiles.keys), _MOST_SPLITS))
    kernel = forward.forward_kernel(problem.function, 4 if tiles.queries == 256 else None)
    scoring = dataclasses.replace(scoring, mask=stack(scoring.mask))
    options = problem.query_batch, problem.key_batch, scoring, stacked
    if splits == 1:
        launch(q, grid, kernel, (stack(q), k, v, stack(out), stack(lse), *options, None, tiles))
        return out, lse

    parts = empty(q, (shape[0] * splits, heads, rows, width), "float32")
    part_lse = empty(q, parts.shape[:3], "float32")
    launch(q, (*grid[:2], parts.shape[0]), kernel, (stack(q), k, v, parts, part_lse, *options, splits, tiles))
    flat = shape[0], heads * rows
    inputs = parts.reshape(flat[0], splits, flat[1], width), part_lse.reshape(flat[0], splits, flat[1])
    outputs = out.reshape(*flat, width), None if lse is None else lse.reshape(flat)
    arguments = *inputs, *outputs, 1 << (splits - 1).bit_length(), tiles.width
    launch(q, flat[::-1], forward.merge, arguments, early=True)
    return out, lse


def _backward_tiles(q: Any, v: Any, problem: Problem) -> Tiles:
    depth, width = _padded(q.shape[-1]), _padded(v.shape[-1])
    if q.itemsize == 4:
        return Tiles(32, 32, depth, width)
    if max(depth, width) > 128:
        return Tiles(32, 64, ct.cdiv(depth, 128) * 128, ct.cdiv(width, 128) * 128)
    # The larger step leaves no register for anything but the products.
    is_bare = problem.scoring.is_plain and problem.scoring.mask is None and problem.is_dense
    return Tiles(64 if is_bare else 32, 128, depth, width)


def gradients(
    q: Any, k: Any, v: Any, out: Any, lse: Any, d_out: Any, d_lse: Any, problem: Problem
) -> tuple[Any, Any, Any]:
    """Those of q, k and v, given that of the output, and that of the log-sum-exp or None."""
    d_q, d_k, d_v = (problem.result(x, x.shape[-1]) for x in (q, k, v))
    if not problem.is_dense:  # some keys may belong to no sequence
        d_k[...] = d_v[...] = 0
    positions = q.shape[-2]
    bases, deltas = empty(q, (2, *q.shape[:-2], ct.cdiv(positions, 4) * 4), "float32")[..., :positions]  # aligned rows
    tiles = _backward_tiles(q, v, problem)
    sums = problem.result(q, tiles.depth, dtype="float32")

    dense = [
        x[None] if problem.is_packed and x is not None else x for x in (out, d_out, lse, d_lse, bases, deltas, sums)
    ]
    few = dataclasses.replace(tiles, queries=32)
    launch(q, (ct.cdiv(positions, few.queries), *dense[0].shape[1::-1]), backward.prepare, (*dense, few))
    grid = ct.cdiv(problem.keys, tiles.keys), k.shape[-3], problem.sequences
    options = problem.query_batch, problem.key_batch, problem.scoring, tiles
    launch(
        q,
        grid,
        backward.backward_kernel(problem.function),
        (q, k, v, d_out, bases, deltas, sums, d_k, d_v, *options),
    )
    flat = [(x.swapaxes(0, 1) if problem.is_packed else x).reshape(-1, x.shape[-1]) for x in (sums, d_q)]
    launch(q, (ct.cdiv(len(flat[0]), 32),), backward.round_sums, (*flat, problem.scoring.gain, (32, tiles.depth)))
    return d_q, d_k, d_v
