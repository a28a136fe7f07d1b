"""Kernels that normalize an array of shape (outer, length, inner) along its middle axis.

A block takes a tile's worth of rows, and each tile along them is a *piece*. If they fit the registers of a block or of
a cluster, they are read once and held, and their pieces make one *chunk*. Longer rows are read twice, and each piece is
a chunk.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import hocket as ct
from hocket.ops._elementwise import widened
from hocket.ops._scalars import received

_BLUR = 2.0**-8  # of a mean. Rounding moves it by less


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Attributes:
    pieces: How many tiles span the rows, if they are held. Else 0.
    ragged: How many of the last may go past their ends.
    skew: If not 0, the arrays are flat, and a row's first piece starts at the multiple of this that precedes the row.
        Threads can then move 16 bytes at once, whatever the rows' length.
    lag: By how many pieces the stores follow the loads of weights. No load can move above a store, so this sets how
        many are in flight.
    is_hurried: A launch lasts as long as one row does, so weights are loaded with the rows, and not after their sums.
    sampled: If not 0, the first guess at a row's mean is that of so many of its first elements.
    is_prompt: The next kernel may start before the previous one has ended.
    """

    shape: tuple[int, int, int]
    pieces: int
    ragged: int
    skew: int = 0
    lag: int = 0
    is_hurried: bool = False
    sampled: int = 0
    is_prompt: bool = False


@dataclasses.dataclass(frozen=True)
class Rows:
    """This block's rows of x. They have this length, which a flat array does not tell."""

    x: ct.Array
    length: Any
    tiling: Tiling
    padding: ct.PaddingMode
    held: tuple[ct.Tile, ...] = ()

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.tiling.shape

    def index(self, piece: Any) -> tuple[Any, Any, Any]:
        return ct.bid(0), piece, ct.bid(1)

    def columns(self, piece: Any) -> Any:
        return (piece * self.shape[1] + ct.arange(self.shape[1], dtype=ct.int32))[None, :, None]

    def may_end_in(self, piece: Any) -> Any:
        pieces, ragged = self.tiling.pieces, self.tiling.ragged
        return piece >= pieces - ragged if pieces else ragged > 0

    def may_overhang(self, piece: Any) -> Any:
        return self.shape[0] * self.shape[2] > 1 or self.may_end_in(piece)

    def skewed(self, array: ct.Array, piece: int) -> tuple[ct.Array, ct.Tile, Any]:
        """For a gather or a scatter of a piece: a part of the flat array, indices into that, and a mask."""
        down, skew, at = self.shape[0], self.tiling.skew, self.columns(piece)
        rows = ct.bid(0) if down == 1 else (ct.bid(0) * down + ct.arange(down, dtype=ct.int32))[:, None, None]
        first = rows * self.length
        start = first // skew * skew
        is_own = True if down == 1 else first < array.shape[0]
        if piece == 0:
            is_own &= at >= first - start
        if self.may_end_in(piece):
            is_own &= at < first - start + self.length
        return (array.slice(0, start, array.shape[0]), at, is_own) if down == 1 else (array, start + at, is_own)

    def load(self, piece: Any) -> ct.Tile:
        skew, checks = self.tiling.skew, self.may_overhang(piece)
        if not skew:
            return ct.load(self.x, self.index(piece), self.shape, padding_mode=self.padding, check_bounds=checks)
        # The runs at a row's ends are read whole, since reading them by elements would hold up the other loads.
        x, at, _ = self.skewed(self.x, piece)
        reach = ct.cdiv(self.length + skew - 1, skew) * skew
        is_near = self.columns(piece) < reach if self.may_end_in(piece) else True
        return ct.gather(x, at, mask=is_near, check_bounds=checks)

    def trimmed(self, tile: ct.Tile, piece: int) -> ct.Tile:
        """A loaded piece, with padding in place of other rows' elements."""
        if not self.tiling.skew or not (piece == 0 or self.may_end_in(piece)):
            return tile
        return ct.where(self.skewed(self.x, piece)[2], tile, -math.inf if self.padding == ct.PaddingMode.NEG_INF else 0)

    def store(self, out: ct.Array, piece: Any, tile: ct.Tile) -> None:
        if self.tiling.skew:
            out, at, is_own = self.skewed(out, piece)
            ct.scatter(out, at, tile, mask=is_own, check_bounds=False)
        else:
            ct.store(out, self.index(piece), tile, check_bounds=self.may_overhang(piece))

    def tile(self, piece: Any) -> ct.Tile:
        return widened(self.held[piece] if self.tiling.pieces else self.load(piece))

    def first(self, chunk: Any) -> ct.Tile:
        """The first column of a chunk."""
        shape = self.shape[0], 1, self.shape[2]
        return widened(ct.load(self.x, self.index(chunk * self.shape[1]), shape, padding_mode=self.padding))

    def sampled_mean(self) -> ct.Tile:
        sample = ct.load(self.x, self.index(0), (1, self.tiling.sampled, 1), check_bounds=False)
        return ct.sum(widened(sample), 1, keepdims=True) / self.tiling.sampled

    def count(self, chunk: Any) -> Any:
        """The columns of a chunk."""
        return self.length if self.tiling.pieces else ct.minimum(self.length - chunk * self.shape[1], self.shape[1])

    def padded(self, tile: ct.Tile, piece: Any, value: ct.Tile | None) -> ct.Tile:
        """A piece with this value after the rows' ends, if one is given."""
        if value is None or not self.may_end_in(piece):
            return tile
        return ct.where(self.columns(piece) < self.length, tile, value)

    def along(self, vector: ct.Array, piece: Any) -> ct.Tile:
        """A piece of a vector that has an element for each column."""
        checks = self.may_end_in(piece)
        values = ct.load(vector, piece, self.shape[1], padding_mode=ct.PaddingMode.ZERO, check_bounds=checks)
        return values.astype(ct.float64 if self.x.dtype == ct.float64 else ct.float32)[None, :, None]

    def pieces_of(self, vector: ct.Array | None) -> Callable[[Any], ct.Tile] | None:
        """`along`, whose loads may start here."""
        if vector is None:
            return None
        if not self.tiling.is_hurried:
            return lambda piece: self.along(vector, piece)
        loaded = tuple(self.along(vector, piece) for piece in ct.static_iter(range(self.tiling.pieces)))
        return lambda piece: loaded[piece]

    def overlaid(self, chunk: Any, function: Callable[..., Any], combine: Callable[..., Any] = ct.add) -> Any:
        """Combines, element by element, what a function gives for each piece of a chunk."""
        result = function(self.tile(chunk), chunk)
        for piece in ct.static_iter(range(1, self.tiling.pieces)):
            result = combine(result, function(self.tile(piece), piece))
        return result

    def total(self, chunk: Any, function: Callable[..., Any]) -> ct.Tile:
        return ct.sum(self.overlaid(chunk, function), 1, keepdims=True)

    def totals(self, chunk: Any, function: Callable[..., Any]) -> Any:
        """Two sums at once, for which threads meet only once."""
        pair = self.overlaid(chunk, function, add_pairs)
        return ct.reduce(pair, 1, lambda a, b, c, d: add_pairs((a, b), (c, d)), (0, 0), keepdims=True)

    def fold(self, summarize: Callable[..., Any], merge: Callable[..., Any]) -> Any:
        """Merges the summaries of all chunks."""
        summary = summarize(0)
        if not self.tiling.pieces:
            for chunk in range(1, ct.num_tiles(self.x, 1, self.shape)):
                summary = merge(summary, summarize(chunk))
        return summary

    def write(self, out: ct.Array, function: Callable[..., ct.Tile]) -> None:
        if not self.tiling.pieces:
            for chunk in range(ct.num_tiles(self.x, 1, self.shape)):
                self.store(out, chunk, function(self.tile(chunk), chunk).astype(out.dtype))
        pieces, lag = self.tiling.pieces, self.tiling.lag
        results: tuple[ct.Tile, ...] = ()
        for piece in ct.static_iter(range(pieces + lag)):
            if piece < pieces:
                results = (*results, function(self.tile(piece), piece).astype(out.dtype))
            if piece >= lag:
                self.store(out, piece - lag, results[piece - lag])


def rows_of(x: ct.Array, tiling: Tiling, padding: ct.PaddingMode = ct.PaddingMode.ZERO, length: Any = None) -> Rows:
    rows = Rows(x, x.shape[1] if length is None else length, tiling, padding)
    # A load that tests its bounds may branch, and could then not start until all that stands before it had arrived.
    loaded = tuple(rows.load(piece) for piece in ct.static_iter(range(tiling.pieces)))
    return dataclasses.replace(
        rows, held=tuple(rows.trimmed(x, piece) for piece, x in ct.static_iter(enumerate(loaded)))
    )


def start(is_prompt: bool = False) -> None:
    """A launch overlaps the end of the kernel before it, which matters where there are few rows."""
    if is_prompt:
        ct.grid_dependency_control_launch_dependents()
    ct.grid_dependency_control_wait()
    if not is_prompt:
        ct.grid_dependency_control_launch_dependents()


def add_pairs(a: tuple[Any, Any], b: tuple[Any, Any]) -> tuple[Any, Any]:
    return a[0] + b[0], a[1] + b[1]


def exp(x: ct.Tile) -> ct.Tile:
    return ct.exp(x) if x.dtype == ct.float64 else ct.exp2(x * ct.static_eval(math.log2(math.e)), flush_to_zero=True)


def finite(peak: ct.Tile) -> ct.Tile:
    """What to subtract before exp. A chunk of nothing but -inf has to add nothing to its row's sum, rather than NaN."""
    return ct.where(peak == -math.inf, 0, peak)


@ct.kernel
def softmax(x: ct.Array, out: ct.Array, length: int, T: ct.Constant[Tiling]) -> None:
    def summarize(chunk: Any) -> tuple[ct.Tile, ct.Tile]:
        peak = ct.max(rows.overlaid(chunk, lambda tile, _: tile, ct.maximum), 1, keepdims=True)
        return peak, rows.total(chunk, lambda tile, _: exp(tile - finite(peak)))

    def merge(a: tuple[ct.Tile, ct.Tile], b: tuple[ct.Tile, ct.Tile]) -> tuple[ct.Tile, ct.Tile]:
        peak = ct.maximum(a[0], b[0])
        return peak, a[1] * exp(a[0] - finite(peak)) + b[1] * exp(b[0] - finite(peak))

    start()
    rows = rows_of(x, T, ct.PaddingMode.NEG_INF, length)
    peak, weight = rows.fold(summarize, merge)
    rows.write(out, lambda tile, _: exp(tile - finite(peak)) * (1 / weight))


def affine(rows: Rows, weight: ct.Array | None, bias: ct.Array | None = None) -> Callable[[ct.Tile, Any], ct.Tile]:
    weights, biases = rows.pieces_of(weight), rows.pieces_of(bias)

    def of(tile: ct.Tile, piece: Any) -> ct.Tile:
        tile = tile if weights is None else tile * weights(piece)
        return tile if biases is None else tile + biases(piece)

    return of


@dataclasses.dataclass(frozen=True)
class Moments:
    """What a norm finds of each row, as tiles or as arrays.

    Attributes:
        origin, mean: If rows are centred, the mean is counted from a first guess at it. One float could not hold it as
            finely as it must be known where a row's elements lie close together.
    """

    scale: Any
    origin: Any = None
    mean: Any = None

    @property
    def parts(self) -> tuple[Any, ...]:
        return (self.scale,) if self.origin is None else (self.scale, self.origin, self.mean)

    def normalize(self, tile: ct.Tile) -> Any:
        if self.origin is None:
            return tile * self.scale
        return ct.fma(tile - self.origin, self.scale, -self.mean * self.scale)

    def of(self, rows: Rows, tile: ct.Tile, piece: Any) -> Any:
        """A piece of the rows, normalized. Its padding stays finite."""
        return self.normalize(rows.padded(tile, piece, self.origin))


def moments_about_zero(rows: Rows, eps: Any) -> Moments:
    squares = rows.fold(lambda chunk: rows.total(chunk, lambda tile, _: tile * tile), ct.add)
    return Moments(ct.rsqrt(squares / rows.length + received(eps)))


Summary = tuple[ct.Tile, ct.Tile, ct.Tile, ct.Tile]  # a count, an origin, a mean, and a sum of squared deviations


def moments_about_mean(rows: Rows, eps: Any) -> Moments:
    def summarize(chunk: Any) -> Summary:
        first = rows.first(chunk)
        count = ct.astype(rows.count(chunk), first.dtype)
        guess = rows.sampled_mean() if rows.tiling.sampled else rows.total(chunk, lambda tile, _: tile) / count
        # An element that is as good a guess is a better one: if all are equal, it is exact, however large they are.
        origin = ct.where(abs(guess - first) > abs(guess) * _BLUR, guess, first)

        def deviations(tile: ct.Tile, piece: Any) -> tuple[ct.Tile, ct.Tile]:
            shifted = rows.padded(tile, piece, origin) - origin
            return shifted, shifted * shifted

        sums, squares = rows.totals(chunk, deviations)
        return count, origin, sums / count, squares - ct.where(squares == math.inf, 0, sums * (sums / count))

    def merge(a: Summary, b: Summary) -> Summary:
        count, gap = a[0] + b[0], (b[1] - a[1]) + (b[2] - a[2])
        return count, a[1], a[2] + gap * (b[0] / count), a[3] + b[3] + gap * gap * (a[0] * b[0] / count)

    count, origin, mean, squares = rows.fold(summarize, merge)
    return Moments(ct.rsqrt(ct.maximum(squares, 0, propagate_nan=True) / count + received(eps)), origin, mean)


@ct.kernel
def rms_norm(x: ct.Array, out: ct.Array, weight: ct.Array | None, eps: Any, T: ct.Constant[Tiling]) -> None:
    start(T.is_prompt)
    rows = rows_of(x, T)
    weighted, moments = affine(rows, weight), moments_about_zero(rows, eps)
    rows.write(out, lambda tile, piece: weighted(moments.normalize(tile), piece))


@ct.kernel
def layer_norm(
    x: ct.Array, out: ct.Array, weight: ct.Array | None, bias: ct.Array | None, eps: Any, T: ct.Constant[Tiling]
) -> None:
    start()
    rows = rows_of(x, T)
    weighted, moments = affine(rows, weight, bias), moments_about_mean(rows, eps)
    rows.write(out, lambda tile, piece: weighted(moments.normalize(tile), piece))


@ct.kernel
def softmax_backward(out: ct.Array, d_out: ct.Array, d_x: ct.Array, T: ct.Constant[Tiling]) -> None:
    start()
    rows, gradients = rows_of(out, T), rows_of(d_out, T)
    expected = rows.fold(lambda chunk: rows.total(chunk, lambda tile, piece: tile * gradients.tile(piece)), ct.add)
    rows.write(d_x, lambda tile, piece: tile * (gradients.tile(piece) - expected))


@ct.kernel
def norm_backward(
    x: ct.Array,
    d_out: ct.Array,
    d_x: ct.Array,
    weight: ct.Array | None,
    kept: Moments,
    eps: Any,
    T: ct.Constant[Tiling],
) -> None:
    """Of `layer_norm` if `kept` has room for means, or else of `rms_norm`. It finds the rows' moments anew."""
    start()
    rows, gradients, is_centred = rows_of(x, T), rows_of(d_out, T), kept.mean is not None
    moments = moments_about_mean(rows, eps) if is_centred else moments_about_zero(rows, eps)
    for array, part in ct.static_iter(zip(kept.parts, moments.parts, strict=True)):
        ct.store(array, rows.index(0), part)

    def inner(piece: Any) -> ct.Tile:
        return affine(rows, weight)(gradients.tile(piece), piece)

    def stretch_of(tile: ct.Tile, piece: Any) -> Any:
        return inner(piece) * moments.of(rows, tile, piece)

    def summarize(chunk: Any) -> Any:
        if is_centred:
            return rows.totals(chunk, lambda tile, piece: (inner(piece), stretch_of(tile, piece)))
        return 0, rows.total(chunk, stretch_of)

    shifts, stretches = rows.fold(summarize, add_pairs)
    shift, stretch = shifts / x.shape[1], stretches / x.shape[1]

    def gradient(tile: ct.Tile, piece: Any) -> Any:
        return (inner(piece) - shift - moments.of(rows, tile, piece) * stretch) * moments.scale

    rows.write(d_x, gradient)


@dataclasses.dataclass(frozen=True)
class Normalized:
    """The rows of a matrix before they were weighted, from the moments that `norm_backward` kept."""

    x: ct.Array
    kept: Moments

    def load(self, index: tuple[Any, Any], shape: tuple[int, int]) -> Any:
        columns = tuple(
            ct.load(array, (index[0], 0, 0), (shape[0], 1, 1), padding_mode=ct.PaddingMode.ZERO).reshape((-1, 1))
            for array in ct.static_iter(self.kept.parts)
        )
        return Moments(*columns).normalize(widened(ct.load(self.x, index, shape, padding_mode=ct.PaddingMode.ZERO)))


@ct.kernel(occupancy=2)
def rms_norm_backward(
    x: ct.Array,
    d_out: ct.Array,
    weight: ct.Array,
    addend: ct.Array | None,
    d_x: ct.Array,
    shares: ct.Array,
    eps: Any,
    TILE: ct.Constant[tuple[int, int]],
) -> None:
    """For rows that fit a tile. Blocks take tiles in turn, and each sums its share of the weight's gradient."""

    def read(array: ct.Array, tile: Any) -> ct.Tile:
        return ct.load(array, (tile, 0), TILE, padding_mode=ct.PaddingMode.ZERO)

    start()
    gains, share = ct.load(weight, 0, TILE[1], padding_mode=ct.PaddingMode.ZERO), widened(ct.zeros(TILE, x.dtype))
    for tile in range(ct.bid(0), ct.num_tiles(x, 0, TILE), ct.num_blocks(0)):
        rows, outer, extra = widened(read(x, tile)), read(d_out, tile), None if addend is None else read(addend, tile)
        scale = ct.rsqrt(ct.sum(rows * rows, 1, keepdims=True) / x.shape[1] + received(eps))
        is_inside = tile * TILE[0] + ct.arange(TILE[0], dtype=ct.int32)[:, None] < x.shape[0]
        rows, inner = rows * ct.where(is_inside, scale, 0), outer.astype(rows.dtype) * gains.astype(rows.dtype)
        share += outer.astype(rows.dtype) * rows
        found = (inner - rows * (ct.sum(inner * rows, 1, keepdims=True) / x.shape[1])) * scale
        ct.store(d_x, (tile, 0), (found if extra is None else found + extra.astype(rows.dtype)).astype(d_x.dtype))
    ct.store(shares, (ct.bid(0), 0), ct.sum(share, 0, keepdims=True))
