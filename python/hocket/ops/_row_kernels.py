"""Kernels that normalize an array of shape (outer, length, inner) along its middle axis.

A block takes a tile's worth of rows. If the tile spans them, they are read once and held in registers. Longer rows are
read twice, in chunks.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import hocket as ct

TileShape = ct.Constant[tuple[int, int, int]]
Flag = ct.Constant[bool]


@dataclasses.dataclass(frozen=True)
class Rows:
    """This block's rows of x."""

    x: ct.Array
    shape: tuple[int, int, int]
    padding: ct.PaddingMode
    held: ct.Tile | None = None

    def index(self, chunk: Any) -> tuple[Any, Any, Any]:
        return ct.bid(0), chunk, ct.bid(1)

    def load(self, chunk: Any) -> ct.Tile:
        return ct.load(self.x, self.index(chunk), self.shape, padding_mode=self.padding)

    def widened(self, tile: ct.Tile) -> ct.Tile:
        return tile.astype(ct.float64 if self.x.dtype == ct.float64 else ct.float32)

    def columns(self, chunk: int | ct.Tile) -> ct.Tile:
        return (chunk * self.shape[1] + ct.arange(self.shape[1], dtype=ct.int32))[None, :, None]

    def along(self, vector: ct.Array, chunk: Any) -> ct.Tile:
        """A chunk of a vector that has an element for each column."""
        return self.widened(ct.load(vector, chunk, self.shape[1], padding_mode=ct.PaddingMode.ZERO))[None, :, None]

    def fold(self, summarize: Callable[..., Any], merge: Callable[..., Any]) -> Any:
        """Merges the summaries of all chunks."""
        if self.held is not None:
            return summarize(self.widened(self.held), 0)
        summary = summarize(self.widened(self.load(0)), 0)
        for chunk in range(1, ct.num_tiles(self.x, 1, self.shape)):
            summary = merge(summary, summarize(self.widened(self.load(chunk)), chunk))
        return summary

    def write(self, out: ct.Array, function: Callable[..., ct.Tile]) -> None:
        if self.held is not None:
            ct.store(out, self.index(0), function(self.widened(self.held), 0).astype(out.dtype))
        else:
            for chunk in range(ct.num_tiles(self.x, 1, self.shape)):
                ct.store(out, self.index(chunk), function(self.widened(self.load(chunk)), chunk).astype(out.dtype))


def rows_of(x: ct.Array, shape: tuple[int, int, int], whole: bool, padding: ct.PaddingMode) -> Rows:
    rows = Rows(x, shape, padding)
    return dataclasses.replace(rows, held=rows.load(0)) if whole else rows


def total(tile: ct.Tile) -> ct.Tile:
    return ct.sum(tile, 1, keepdims=True)


def exp(x: ct.Tile) -> ct.Tile:
    return ct.exp(x) if x.dtype == ct.float64 else ct.exp2(x * ct.static_eval(math.log2(math.e)), flush_to_zero=True)


def finite(peak: ct.Tile) -> ct.Tile:
    """What to subtract before exp. A chunk of nothing but -inf has to add nothing to its row's sum, rather than NaN."""
    return ct.where(peak == -math.inf, 0, peak)


@ct.kernel
def softmax(x: ct.Array, out: ct.Array, TILE: TileShape, WHOLE: Flag) -> None:
    def summarize(tile: ct.Tile, _: Any) -> tuple[ct.Tile, ct.Tile]:
        peak = ct.max(tile, 1, keepdims=True)
        return peak, total(exp(tile - finite(peak)))

    def merge(a: tuple[ct.Tile, ct.Tile], b: tuple[ct.Tile, ct.Tile]) -> tuple[ct.Tile, ct.Tile]:
        peak = ct.maximum(a[0], b[0])
        return peak, a[1] * exp(a[0] - finite(peak)) + b[1] * exp(b[0] - finite(peak))

    rows = rows_of(x, TILE, WHOLE, ct.PaddingMode.NEG_INF)
    peak, weight = rows.fold(summarize, merge)
    rows.write(out, lambda tile, _: exp(tile - finite(peak)) * (1 / weight))


def affine(rows: Rows, tile: ct.Tile, chunk: Any, weight: ct.Array | None, bias: ct.Array | None) -> ct.Tile:
    if weight is not None:
        tile = tile * rows.along(weight, chunk)
    return tile if bias is None else tile + rows.along(bias, chunk)


@ct.kernel
def rms_norm(x: ct.Array, out: ct.Array, weight: ct.Array | None, eps: float, TILE: TileShape, WHOLE: Flag) -> None:
    rows = rows_of(x, TILE, WHOLE, ct.PaddingMode.ZERO)
    scale = ct.rsqrt(rows.fold(lambda tile, _: total(tile * tile), ct.add) / x.shape[1] + eps)
    rows.write(out, lambda tile, chunk: affine(rows, tile * scale, chunk, weight, None))


Moments = tuple[ct.Tile, ct.Tile, ct.Tile]  # a count, a mean, and a sum of squared deviations


@ct.kernel
def layer_norm(
    x: ct.Array, out: ct.Array, weight: ct.Array | None, bias: ct.Array | None, eps: float, TILE: TileShape, WHOLE: Flag
) -> None:
    def summarize(tile: ct.Tile, chunk: Any) -> Moments:
        count = ct.minimum(x.shape[1] - chunk * TILE[1], TILE[1]).astype(tile.dtype)
        mean = total(tile) / count
        deviation = ct.where(rows.columns(chunk) < x.shape[1], tile - mean, 0)
        return count, mean, total(deviation * deviation)

    def merge(a: Moments, b: Moments) -> Moments:
        count, step = a[0] + b[0], b[1] - a[1]
        return count, a[1] + step * (b[0] / count), a[2] + b[2] + step * step * (a[0] * b[0] / count)

    rows = rows_of(x, TILE, WHOLE, ct.PaddingMode.ZERO)
    count, mean, squares = rows.fold(summarize, merge)
    scale = ct.rsqrt(squares / count + eps)
    rows.write(out, lambda tile, chunk: affine(rows, (tile - mean) * scale, chunk, weight, bias))
