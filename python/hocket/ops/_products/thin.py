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
from hocket.ops._arrays import address_of, dtype_name, launch, sm_count, strides_of
from hocket.ops._products.kernels import Epilogue, finish, loaded
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import KEPT, ZERO, Place
from hocket.ops._products.tokens import along, bare

_COUNTS = 1, 4, 8, 16  # of tokens, for which there are kernels
_FEWEST_COLUMNS, _ROWS = 8, 16  # of a product on tensor cores
_GROUP = 4  # warps
_DEEPEST = 32  # ring
_OVER_HALF = 120 << 10  # of the shared memory of an SM
_CHUNK, _PACKED_CHUNK = 64, 128  # elements: a line, and the most that share a scale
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
    chunk: int


@dataclasses.dataclass(frozen=True)
class Norm:
    """An RMS norm of the tokens. The gain multiplies them as they arrive, and their scale multiplies the sums."""

    gain: Any
    eps: float


@dataclasses.dataclass(frozen=True)
class Stored:
    """A part of a thin kernel's work, whose blocks store `function(sums for each of the weights, *extras)`."""

    weights: tuple[Operand, ...]
    function: ct.Constant[Epilogue | None]
    extras: tuple[Any, ...]
    outs: tuple[Any, ...]

    @property
    def strips(self) -> int:
        return len(self.weights)

    def blocks(self, S: Strip) -> Any:
        return ct.cdiv(self.weights[0].rows, S.rows)

    def run(self, block: Any, S: Strip, multiply: Any) -> None:
        place = Place((), 0, block * S.rows)
        extras = loaded(self.extras, place, (S.tokens, S.rows))
        sums = multiply(tuple((weight, place.column) for weight in ct.static_iter(self.weights)))
        finish(self.function, sums, extras, self.outs, place, by_tma=False)


def _chunks(
    array: ct.Array, S: Strip, row: Any, shape: tuple[int, int], step: Any, eviction: ct.Eviction = KEPT
) -> ct.Tile:
    """(warp, row, element), of an array that is (chunk, row, element)."""
    return ct.load_at(array, (step * S.warps, row, 0), (S.warps, *shape), padding_mode=ZERO, eviction=eviction)


def _weights(weight: Operand, S: Strip, row: Any, step: Any) -> ct.Tile:
    def load(array: Any, width: int) -> Any:
        if array is None:
            return None
        return _chunks(array, S, row, (S.rows, width), step, ct.Eviction.FIRST).reshape((-1, width))

    packing = weight.encoding
    if packing is None:
        return _chunks(weight.values, S, row, (S.rows, S.chunk), step, ct.Eviction.FIRST)
    words, blocks = S.chunk * packing.bits // packing.stored_bits, S.chunk // packing.block
    decoded: ct.Tile = packing.decode(
        load(weight.values, words), load(weight.scales, blocks), load(weight.zeros, blocks)
    )
    return decoded.reshape((S.warps, S.rows, S.chunk))


def _sums(x: ct.Array, norm: Norm | None, S: Strip, strips: tuple[tuple[Operand, Any], ...]) -> tuple[ct.Tile, ...]:
    """(token, row) for each strip, which is a weight and its first row. Tensor cores sum the norm's squares too."""
    squares = ct.zeros((S.warps, S.rows, S.tokens), ct.float32)
    sums, share = (squares,) * len(strips), 1 / (x.shape[0] * S.chunk)
    wholes = tuple(weight.whole_factors(Place((), 0, row), row, S.rows) for weight, row in ct.static_iter(strips))
    for step in range(ct.cdiv(x.shape[0], S.warps)):
        weights = tuple(_weights(weight, S, row, step) for weight, row in ct.static_iter(strips))
        live = _chunks(x, S, 0, (S.live, S.chunk), step)[:, None]
        tokens = ct.broadcast_to(live, (S.warps, S.tokens // S.live, S.live, S.chunk)).reshape((S.warps, -1, S.chunk))
        if norm is not None:
            squares = ct.mma(ct.ones(weights[0].shape, x.dtype), (tokens * tokens).transpose(1, 2), squares)
            tokens *= _chunks(norm.gain, S, 0, (1, S.chunk), step)
        sums = tuple(
            ct.mma(weight, tokens.transpose(1, 2), total)
            for weight, total in ct.static_iter(zip(weights, sums, strict=True))
        )
    scale = 1 if norm is None else ct.rsqrt(ct.sum(squares, 0) * share + norm.eps)
    results = tuple(ct.sum(total, 0) * scale for total in ct.static_iter(sums))
    return tuple(
        (total if whole is None else total * whole).transpose()
        for total, whole in ct.static_iter(zip(results, wholes, strict=True))
    )


@ct.kernel
def thin_product(
    x: ct.Array, norm: Norm | None, parts: tuple[Any, ...], S: ct.Constant[Strip], SETTLED: ct.Constant[bool]
) -> None:
    """Each part has a run of the blocks. The tokens, the gain and the weights are (chunk, row, element)."""
    x, parts = bare(x, parts)
    weights = ct.static_eval(tuple(x for part in parts for weight in part.weights for x in weight.arrays))
    ct.grid_dependency_control_launch_dependents()
    ct.grid_dependency_control_wait(settled=(*weights, None if norm is None else norm.gain) if SETTLED else None)
    block = ct.bid(0)
    for part in ct.static_iter(parts):
        if len(parts) == 1 or 0 <= block < part.blocks(S):
            part.run(block, S, lambda strips: _sums(x, norm, S, strips))
        block -= part.blocks(S)


def _chunk_of(weight: Operand) -> int:
    return _CHUNK if weight.encoding is None else _PACKED_CHUNK


def _suits_packed(x: Any, weights: tuple[Operand, ...], norm: Norm | None) -> bool:
    """Such strips are too short for a second wave to repay its start. And the norm of many tokens would take
    longer than decoding does."""
    blocks = sum(weight.rows for weight in weights) / (_ROWS * min(len(weights), 2))
    return blocks <= 2 * sm_count(x) and (norm is None or len(x) <= _COUNTS[1])


def takes(x: Any, weights: tuple[Operand, ...], norm: Norm | None) -> bool:
    """In float16, a token times its gain could overflow before it is scaled."""

    def suits(array: Any) -> bool:
        *pitches, unit = strides_of(array)
        is_aligned = math.gcd(address_of(array), *(pitch * array.itemsize for pitch in pitches)) % _BY_TMA == 0
        return unit == 1 and is_aligned and min(pitches, default=0) >= 0

    if any(weight.encoding is not None for weight in weights) and not _suits_packed(x, weights, norm):
        return False
    if norm is not None and (dtype_name(x.dtype) != "bfloat16" or norm.gain.dtype != x.dtype or not suits(norm.gain)):
        return False
    tokens, depth = x.shape
    is_thin = 0 < tokens <= _COUNTS[-1] and depth > 0 and depth % max(map(_chunk_of, weights)) == 0
    return is_thin and x.itemsize == 2 and suits(x) and all(suits(weight.values) for weight in weights)


@functools.cache
def _scheduled(schedule: ct.Schedule) -> ct.kernel:
    return thin_product.replace_hints(schedule=schedule)


def plan(x: Any, parts: tuple[Any, ...], settled: bool) -> tuple[Strip, ct.Schedule]:
    """Blocks that would fit an SM together are often put on one, while others stay idle. So in a grid of one wave, a
    block takes just over half of an SM, which leaves room for a smaller kernel; or all of it, for a long strip."""
    live, weights = next(count for count in _COUNTS if len(x) <= count), [w for part in parts for w in part.weights]
    strip = Strip(max(live, _FEWEST_COLUMNS), _ROWS, live, _GROUP, max(map(_chunk_of, weights)))
    is_packed, is_one_wave = strip.chunk == _PACKED_CHUNK, sum(part.blocks(strip) for part in parts) <= sm_count(x)

    def planned(rows: int, groups: int, blocks: int, depth: int = _DEEPEST) -> tuple[Strip, ct.Schedule]:
        schedule = ct.Schedule(warp_groups=groups, blocks_per_sm=blocks, persistent=False, depth=depth)
        return dataclasses.replace(strip, rows=rows, warps=groups * _GROUP), schedule

    if is_packed and live >= _FEWEST_COLUMNS and parts[0].strips == 1:  # the tokens outweigh a strip: load them once
        return planned(_ROWS if is_one_wave else 2 * _ROWS, 2, 1)
    if not (settled and is_one_wave):
        return planned(_ROWS, 2 if is_packed and parts[0].strips == 1 else 1, 2)
    groups, column_bytes = 2 if live < _FEWEST_COLUMNS else 1, parts[0].strips * _ROWS * (0.5 if is_packed else 2)
    slot_bytes = groups * _GROUP * strip.chunk * int(column_bytes + live * x.itemsize)
    is_long = column_bytes * x.shape[1] > 3 * _OVER_HALF // 2
    return planned(_ROWS, groups, 1, _DEEPEST if is_long else ct.cdiv(_OVER_HALF, slot_bytes))


def multiply(x: Any, norm: Norm | None, parts: tuple[Any, ...], settled: bool) -> None:
    """Needs what `takes` asks for."""
    strip, schedule = plan(x, parts, settled)

    def chunked(array: Any) -> Any:
        if array is None:
            return None
        return array.reshape(math.prod(array.shape[:-1]), x.shape[1] // strip.chunk, -1).swapaxes(0, 1)

    def in_chunks(w: Operand) -> Operand:
        return dataclasses.replace(w, values=chunked(w.values), scales=chunked(w.scales), zeros=chunked(w.zeros))

    parts = tuple(dataclasses.replace(part, weights=tuple(map(in_chunks, part.weights))) for part in parts)
    norm = norm and Norm(chunked(norm.gain), norm.eps)
    grid = (sum(part.blocks(strip) for part in parts),)
    launch(x, grid, _scheduled(schedule), (along(-2, chunked(x)), norm, along(0, parts), strip, settled), early=True)
