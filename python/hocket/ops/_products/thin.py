"""Products of a few tokens with a large weight, as in a step of decoding.

Such a kernel lasts only some microseconds, so what counts is the time from the end of the kernel before it to its own.
A block takes a strip of the weight's rows through the whole depth, so that no sum leaves its SM, and its warps take
alternate chunks of the depth. Settled weights fill its rings before that end.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import hocket as ct
from hocket.ops._arrays import address_of, dtype_name, is_array, launch, sm_count, strides_of
from hocket.ops._products.kernels import Epilogue, finish, loaded
from hocket.ops._products.places import KEPT, ZERO, Place
from hocket.ops._products.tokens import along, bare

_COUNTS = 1, 4, 8, 16  # of tokens, for which there are kernels
_FEWEST_COLUMNS, _ROWS = 8, 16  # of a product on tensor cores
_GROUP = 4  # warps
_DEEPEST = 32  # ring
_OVER_HALF = 120 << 10  # of the shared memory of an SM
_CHUNK = 64  # elements, which make a line
_BY_TMA = 16  # bytes, the alignment that it needs


@dataclasses.dataclass(frozen=True)
class Strip:
    """The tile of a block: so many tokens by so many rows of each weight. A warp's step is a chunk of the depth.

    Attributes:
        live: How many tokens are loaded. The others repeat them, and so take no room in a slot.
    """

    tokens: int
    rows: int
    live: int
    warps: int


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm of the tokens. The gain multiplies them as they arrive, and their scale multiplies the sums."""

    gain: Any
    eps: float


@dataclasses.dataclass(frozen=True)
class Stored:
    """A part of a thin kernel's work, whose blocks store `function(sums for each of the weights, *extras)`."""

    weights: tuple[Any, ...]
    function: ct.Constant[Epilogue | None]
    extras: tuple[Any, ...]
    outs: tuple[Any, ...]

    @property
    def strips(self) -> int:
        return len(self.weights)

    def blocks(self, S: Strip) -> Any:
        return ct.cdiv(self.weights[0].shape[1], S.rows)

    def run(self, block: Any, S: Strip, multiply: Any) -> None:
        place = Place((), 0, block * S.rows)
        extras = loaded(self.extras, place, (S.tokens, S.rows))
        sums = multiply(tuple((weight, place.column) for weight in ct.static_iter(self.weights)))
        finish(self.function, sums, extras, self.outs, place, by_tma=False)


def _chunks(array: ct.Array, S: Strip, row: Any, rows: int, step: Any, eviction: ct.Eviction = KEPT) -> ct.Tile:
    """(warp, row, element), of an array that is (chunk, row, element)."""
    shape = S.warps, rows, _CHUNK
    return ct.load_at(array, (step * S.warps, row, 0), shape, padding_mode=ZERO, eviction=eviction)


def _sums(x: ct.Array, norm: Norm | None, S: Strip, strips: tuple[tuple[ct.Array, Any], ...]) -> tuple[ct.Tile, ...]:
    """(token, row) for each strip, which is a weight and its first row. Tensor cores sum the norm's squares too."""
    squares = ct.zeros((S.warps, S.rows, S.tokens), ct.float32)
    sums, share = (squares,) * len(strips), 1 / (x.shape[0] * _CHUNK)
    for step in range(ct.cdiv(x.shape[0], S.warps)):
        weights = tuple(
            _chunks(weight, S, row, S.rows, step, ct.Eviction.FIRST) for weight, row in ct.static_iter(strips)
        )
        live = _chunks(x, S, 0, S.live, step)[:, None]
        tokens = ct.broadcast_to(live, (S.warps, S.tokens // S.live, S.live, _CHUNK)).reshape((S.warps, -1, _CHUNK))
        if norm is not None:
            squares = ct.mma(ct.ones(weights[0].shape, x.dtype), (tokens * tokens).transpose(1, 2), squares)
            tokens *= _chunks(norm.gain, S, 0, 1, step)
        sums = tuple(
            ct.mma(weight, tokens.transpose(1, 2), total)
            for weight, total in ct.static_iter(zip(weights, sums, strict=True))
        )
    scale = 1 if norm is None else ct.rsqrt(ct.sum(squares, 0) * share + norm.eps)
    return tuple((ct.sum(total, 0) * scale).transpose() for total in ct.static_iter(sums))


@ct.kernel
def thin_product(
    x: ct.Array, norm: Norm | None, parts: tuple[Any, ...], S: ct.Constant[Strip], SETTLED: ct.Constant[bool]
) -> None:
    """Each part has a run of the blocks. The tokens, the gain and the weights are (chunk, row, element)."""
    x, parts = bare(x, parts)
    weights = ct.static_eval(tuple(weight for part in parts for weight in part.weights))
    ct.grid_dependency_control_launch_dependents()
    ct.grid_dependency_control_wait(settled=(*weights, None if norm is None else norm.gain) if SETTLED else None)
    block = ct.bid(0)
    for part in ct.static_iter(parts):
        if len(parts) == 1 or 0 <= block < part.blocks(S):
            part.run(block, S, lambda strips: _sums(x, norm, S, strips))
        block -= part.blocks(S)


def takes(x: Any, weights: tuple[Any, ...], norm: Norm | None) -> bool:
    """In float16, a token times its gain could overflow before it is scaled."""

    def suits(array: Any) -> bool:
        *pitches, unit = strides_of(array)
        is_aligned = math.gcd(address_of(array), *(pitch * array.itemsize for pitch in pitches)) % _BY_TMA == 0
        return unit == 1 and is_aligned and min(pitches, default=0) >= 0 and array.dtype == x.dtype

    if not all(map(is_array, weights)):
        return False
    if norm is not None and (dtype_name(x.dtype) != "bfloat16" or not suits(norm.gain)):
        return False
    tokens, depth = x.shape
    is_thin = 0 < tokens <= _COUNTS[-1] and depth > 0 and depth % _CHUNK == 0
    return is_thin and x.itemsize == 2 and all(map(suits, (x, *weights)))


@functools.cache
def _scheduled(schedule: ct.Schedule) -> ct.kernel:
    return thin_product.replace_hints(schedule=schedule)


def plan(x: Any, parts: tuple[Any, ...], settled: bool) -> tuple[Strip, ct.Schedule]:
    """Blocks that would fit an SM together are often put on one, while others stay idle. So in a grid of one wave, a
    block takes just over half of an SM, which leaves room for a smaller kernel; or all of it, for a long strip."""
    live = next(count for count in _COUNTS if len(x) <= count)
    strip = Strip(max(live, _FEWEST_COLUMNS), _ROWS, live, _GROUP)
    if not settled or sum(part.blocks(strip) for part in parts) > sm_count(x):
        return strip, ct.Schedule(warp_groups=1, blocks_per_sm=2, persistent=False, depth=_DEEPEST)
    groups, rows = 2 if live < _FEWEST_COLUMNS else 1, parts[0].strips * _ROWS
    slot_bytes = groups * _GROUP * (rows + live) * _CHUNK * x.itemsize
    is_long = rows * x.shape[1] * x.itemsize > 3 * _OVER_HALF // 2
    depth = _DEEPEST if is_long else ct.cdiv(_OVER_HALF, slot_bytes)
    schedule = ct.Schedule(warp_groups=groups, blocks_per_sm=1, persistent=False, depth=depth)
    return dataclasses.replace(strip, warps=groups * _GROUP), schedule


def multiply(x: Any, norm: Norm | None, parts: tuple[Any, ...], settled: bool) -> None:
    """Needs what `takes` asks for."""

    def chunked(array: Any) -> Any:
        return array.reshape(math.prod(array.shape[:-1]), -1, _CHUNK).swapaxes(0, 1)

    parts = tuple(dataclasses.replace(part, weights=tuple(map(chunked, part.weights))) for part in parts)
    strip, schedule = plan(x, parts, settled)
    norm = norm and Norm(chunked(norm.gain), norm.eps)
    grid = (sum(part.blocks(strip) for part in parts),)
    launch(x, grid, _scheduled(schedule), (along(-2, chunked(x)), norm, along(0, parts), strip, settled), early=True)
