"""`qkv`: the products before attention, with the rotation of queries and keys and the append to the cache."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import hocket as ct
from hocket.ops._arrays import (
    FLOATS,
    ArrayT,
    address_of,
    broadcast_to,
    dtype_name,
    launch,
    output,
    require,
    require_writable,
)
from hocket.ops._elementwise import widened
from hocket.ops._products import epilogues, thin
from hocket.ops._products.dense import dense, norm_of, normalized, require_weights
from hocket.ops._products.operands import Operand
from hocket.ops._products.places import ZERO
from hocket.ops._products.tokens import along, bare
from hocket.ops._products.weights import PackedWeight, arrays_of, operand_of, rows_of
from hocket.ops._replay import replayed

_TOKENS = 16  # of a block that only rotates


@dataclasses.dataclass(frozen=True)
class Heads:
    """What becomes of the queries, the keys or the values. Element i of a head is rotated with element i + size / 2.

    Attributes:
        out: (token, head, size), or a cache of (page, head, position, size).
        half: Of the size. As a constant, it shows that strips start where TMA can take scales of one byte.
        cos, sin: (token, size), or None for what is not rotated.
        slots: Where each token goes in the cache, counting through its pages. With a number, so many go in order.
    """

    out: Any
    half: ct.Constant[int]
    cos: Any = None
    sin: Any = None
    slots: Any = None

    def _slots_of(self, tokens: ct.Tile) -> ct.Tile:
        if not ct.static_eval(isinstance(self.slots, ct.Array)):
            return ct.where(tokens < self.slots, tokens, -1)
        slots = ct.gather(self.slots, tokens, padding_value=-1)
        return ct.where(slots.astype(ct.int32) == slots, slots, -1).astype(ct.int32)

    def storer(self, token: Any, head: Any, column: Any, shape: tuple[int, int]) -> Any:
        """Starts the loads that do not need the tiles, and gives a function that takes those of both halves."""
        tokens = token + ct.arange(shape[0], dtype=ct.int32)[:, None]
        columns = column + ct.arange(shape[1], dtype=ct.int32)[None, :]

        def halves(table: ct.Array) -> tuple[ct.Tile, ...]:
            starts = column, column + self.half
            return tuple(
                widened(ct.load_at(table, (token, at), shape, padding_mode=ZERO)) for at in ct.static_iter(starts)
            )

        cos, sin = (None, None) if self.cos is None else (halves(self.cos), halves(self.sin))
        if self.slots is None:
            place: tuple[Any, ...] = tokens, head
        else:
            page, position = ct.divmod(self._slots_of(tokens), self.out.shape[2])
            place = page, head, position

        def store(low: ct.Tile, high: ct.Tile) -> None:
            if cos is not None and sin is not None:
                low, high = low * cos[0] - high * sin[0], high * cos[1] + low * sin[1]
            for tile, at in ct.static_iter(((low, columns), (high, columns + self.half))):
                ct.scatter(self.out, (*place, at), tile.astype(self.out.dtype), mask=columns < self.half)

        return store


@dataclasses.dataclass(frozen=True)
class _Projected:
    """A part of a thin kernel's work. A block has the same strip of both halves of a head."""

    weights: tuple[Operand]
    bias: Any
    heads: Heads

    @property
    def strips(self) -> int:
        return 2

    def blocks(self, S: thin.Strip) -> Any:
        return self.heads.out.shape[1] * ct.cdiv(self.heads.half, S.rows)

    def run(self, block: Any, S: thin.Strip, multiply: Any) -> None:
        half = self.heads.half
        head, strip = ct.divmod(block, ct.cdiv(half, S.rows))
        store = self.heads.storer(0, head, strip * S.rows, (S.tokens, S.rows))
        rows = 2 * head * half + strip * S.rows, (2 * head + 1) * half + strip * S.rows
        biases = tuple(
            None if self.bias is None else ct.load_at(self.bias, row, S.rows, padding_mode=ZERO)[None, :]
            for row in ct.static_iter(rows)
        )
        sums = multiply(tuple((self.weights[0], row) for row in ct.static_iter(rows)))
        store(*tuple(x if bias is None else x + bias for x, bias in ct.static_iter(zip(sums, biases, strict=True))))


@ct.kernel
def _place_heads(
    sources: tuple[ct.Array, ...],
    norms: tuple[thin.Norm | None, ...],
    parts: tuple[Heads, ...],
    SHAPE: ct.Constant[tuple[int, int]],
) -> None:
    """The sources are (token, head, half, element), and a norm's gain is (half, element)."""
    sources, parts = bare(sources, parts)
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    token, head = ct.bid(0) * SHAPE[0], ct.bid(1)
    for source, norm, part in ct.static_iter(zip(sources, norms, parts, strict=True)):
        if 0 <= head < source.shape[1]:
            store = part.storer(token, head, 0, SHAPE)
            low, high = tuple(
                widened(ct.load_at(source, (token, head, k, 0), (SHAPE[0], 1, 1, SHAPE[1]), padding_mode=ZERO)).reshape(
                    SHAPE
                )
                for k in ct.static_iter(range(2))
            )
            if norm is not None:
                scale = ct.rsqrt(ct.sum(low * low + high * high, 1, keepdims=True) / (2 * part.half) + norm.eps)
                low, high = tuple(
                    x * scale * ct.load(norm.gain, (k, 0), (1, SHAPE[1]), padding_mode=ZERO)
                    for k, x in ct.static_iter(enumerate((low, high)))
                )
            store(low, high)
        head -= source.shape[1]


def _is_three(given: Any) -> bool:
    return isinstance(given, tuple | list) and not isinstance(given, PackedWeight)


def _three(name: str, given: Any, counts: Sequence[int]) -> tuple[Any, ...]:
    """Of three arrays, or of one that has them end to end. `counts` are the rows of the last two."""
    if _is_three(given):
        if len(given) != 3:
            raise ValueError(f"qkv: {name} must be one array, or those of queries, keys and values, not {len(given)}")
        return tuple(given)
    if given is None:
        return None, None, None
    is_packed = isinstance(given, PackedWeight) and name == "weight"
    require("qkv", name, given.values if is_packed else given, ("int32",) if is_packed else FLOATS)
    first = given.shape[0] - sum(counts) if given.ndim else 0
    if first <= 0:
        raise ValueError(
            f"qkv: {name} has the shape {tuple(given.shape)}, but the cache alone takes {sum(counts)} rows"
        )
    parts = slice(first), slice(first, first + counts[0]), slice(first + counts[0], given.shape[0])
    return tuple(rows_of(given, part) if is_packed else given[part] for part in parts)


def _for_each_token(name: str, x: Any, tokens: tuple[int, ...], inner: tuple[int, ...], dtypes: Sequence[str]) -> Any:
    require("qkv", name, x, dtypes)
    shape = *tokens, *inner
    is_spread = x.ndim <= len(shape) and all(
        own in (1, extent) for own, extent in zip(x.shape[::-1], shape[::-1], strict=False)
    )
    if tuple(x.shape) != shape and not (inner and is_spread and x.shape[-1:] == inner):
        raise ValueError(
            f"qkv: {name} must have the shape {shape}{', or broadcast to it' * bool(inner)}, not {tuple(x.shape)}"
        )
    return broadcast_to(x, shape).reshape(math.prod(tokens), *inner)


def _require_cache(x: Any, keys: Any, values: Any) -> None:
    for name, cache in ("keys", keys), ("values", values):
        require("qkv", name, cache, (dtype_name(x.dtype),))
        if cache.ndim != 4 or 0 in cache.shape[1:] or cache.shape[3] % 2 or cache.shape != keys.shape:
            raise ValueError(
                "qkv: keys and values must both be (page, head, position, size), with an even size, not "
                f"{tuple(keys.shape)} and {tuple(getattr(values, 'shape', ()))}"
            )


@replayed
def qkv(
    x: ArrayT,
    weight: Any,
    bias: Any = None,
    *,
    cos: Any,
    sin: Any,
    keys: Any,
    values: Any,
    slots: Any = None,
    rms_norm: tuple[Any, float] | None = None,
    query_norm: tuple[Any, float] | None = None,
    key_norm: tuple[Any, float] | None = None,
    settled: bool = False,
    out: Any = None,
) -> ArrayT:
    """Projects `x` to queries, keys and values, rotates the first two, and writes the last two to a cache.

    It gives the queries, as (..., head, size). A head `y` becomes `y * cos + cat(-high, low) * sin`, where `low` and
    `high` are its halves.

    Args:
        x: (..., K), a row for each token.
        weight, bias: Those of the queries, keys and values: a tuple of three, or one array with them end to end.
            Weights may be packed.
        cos, sin: They broadcast to (..., size).
        keys, values: The cache, (page, head, position, size). One that is not paged has a page for each sequence.
        slots: int32 or int64 (...): `page * positions + position` for each token. One outside the cache is dropped.
            By default the tokens fill it from its start.
        rms_norm, settled: As for `linear`.
        query_norm, key_norm: The `(weight, eps)` of an RMS norm of each head, before it is rotated.
    """
    require("qkv", "x", x)
    _require_cache(x, keys, values)
    size, width = keys.shape[3], keys.shape[1] * keys.shape[3]
    weights, biases = _three("weight", weight, (width, width)), _three("bias", bias, (width, width))
    for each, own in zip(weights, biases, strict=True):
        require_weights("qkv", x, weight=each)
        if own is not None:
            require("qkv", "bias", own)
            if own.shape != each.shape[:1]:
                raise ValueError(f"qkv: a weight of {each.shape[0]} rows has a bias of the shape {tuple(own.shape)}")
    counts = [each.shape[0] for each in weights]
    if counts[0] == 0 or counts[0] % size or counts[1:] != [width, width]:
        raise ValueError(f"qkv: weights of {counts} rows do not suit a cache with {keys.shape[1]} heads of {size}")
    tokens = tuple(x.shape[:-1])
    cos, sin = (_for_each_token(name, table, tokens, (size,), FLOATS) for name, table in (("cos", cos), ("sin", sin)))
    slots = None if slots is None else _for_each_token("slots", slots, tokens, (), ("int32", "int64"))
    norm = norm_of("qkv", "rms_norm", rms_norm, x.shape[-1])
    norms = norm_of("qkv", "query_norm", query_norm, size), norm_of("qkv", "key_norm", key_norm, size), None
    gains = [each.gain for each in (norm, *norms) if each]
    require_writable("qkv", "keys", keys)
    require_writable("qkv", "values", values)
    if len(keys) and address_of(keys) == address_of(values):
        raise ValueError("qkv: keys and values are the same memory; give each its own")

    queries = output(
        "qkv",
        out,
        x,
        (*tokens, counts[0] // size, size),
        apart=(x, *arrays_of(weights), *biases, *gains, cos, sin, keys, values, slots),
        rows=len(tokens),
    )
    slots = math.prod(tokens) if slots is None else slots
    rows, count = x.reshape(math.prod(tokens), x.shape[-1]), math.prod(tokens)
    if count == 0:
        return queries
    heads = (
        Heads(queries.reshape(count, *queries.shape[-2:]), size // 2, cos, sin),
        Heads(keys, size // 2, cos, sin, slots),
        Heads(values, size // 2, slots=slots),
    )
    if is_cut := isinstance(weight, PackedWeight):
        operand_of("qkv", weight, x.dtype)  # checks the whole
    operands = tuple(
        operand_of("qkv", w, x.dtype, settled, is_cut) if isinstance(w, PackedWeight) else Operand(w) for w in weights
    )
    if any(norms) or not thin.takes(rows, operands, norm):
        rows, norm = normalized(rows, norm, operands[0]), None
    if not any(norms) and thin.takes(rows, operands, norm):
        parts = tuple(_Projected((each,), own, part) for each, own, part in zip(operands, biases, heads, strict=True))
        thin.multiply(rows, norm, parts, settled)
        return queries

    def project(weight: Any, bias: Any) -> Any:
        (sums,) = dense("qkv", rows, (weight,), epilogues.rescale, (None, None, bias, None), settled=settled)
        return sums.reshape(count, -1, 2, size // 2)

    if _is_three(weight) or _is_three(bias):
        sources = tuple(map(project, weights, biases))
    else:
        together, first, last = project(weight, bias), counts[0] // size, (counts[0] + width) // size
        sources = together[:, :first], together[:, first:last], together[:, last:]
    halved = tuple(each and thin.Norm(each.gain.reshape(2, -1), each.eps) for each in norms)
    grid, shape = (ct.cdiv(count, _TOKENS), sum(counts) // size), (_TOKENS, 1 << (size // 2 - 1).bit_length())
    launch(x, grid, _place_heads, (along(0, sources), halved, along(0, heads), shape), early=True)
    return queries
