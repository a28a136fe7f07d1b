"""Kernels that both Hocket and NVIDIA's cuTile compile, and the ways of compiling them that are searched.

This file imports neither compiler. The kernels take the care that cuTile's samples take: latency hints, exponentials
that flush to zero, and a mask only in the steps that need one.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from types import ModuleType

BAND = 8
LOG2_E = math.log2(math.e)


def functions(ct: ModuleType) -> dict[str, Callable[..., None]]:
    """`ct` is `hocket` or `cuda.tile`."""
    Int = ct.Constant[int]

    def product(a, b, c, TM: Int, TN: Int, TK: Int):
        i, j = ct.bid(0), ct.bid(1)
        acc = ct.zeros((TM, TN), ct.float32)
        for k in range(ct.cdiv(a.shape[1], TK)):
            x = ct.load(a, (i, k), (TM, TK), padding_mode=ct.PaddingMode.ZERO)
            y = ct.load(b, (k, j), (TK, TN), padding_mode=ct.PaddingMode.ZERO)
            acc = ct.mma(x, y, acc)
        ct.store(c, (i, j), acc.astype(c.dtype))

    def banded_product(a, b, c, TM: Int, TN: Int, TK: Int):
        """Orders its own tiles to share L2, and is persistent if the grid is smaller than their number."""
        down, across = ct.cdiv(c.shape[0], TM), ct.cdiv(c.shape[1], TN)
        for number in range(ct.bid(0), down * across, ct.num_blocks(0)):
            top, within = number // (BAND * across) * BAND, number % (BAND * across)
            height = min(down - top, BAND)
            i, j = top + within % height, within // height
            acc = ct.zeros((TM, TN), ct.float32)
            for k in range(ct.cdiv(a.shape[1], TK)):
                x = ct.load(a, (i, k), (TM, TK), padding_mode=ct.PaddingMode.ZERO)
                y = ct.load(b, (k, j), (TK, TN), padding_mode=ct.PaddingMode.ZERO)
                acc = ct.mma(x, y, acc)
            ct.store(c, (i, j), acc.astype(c.dtype))

    def attention(q, k, v, out, TM: Int, TN: Int, D: Int, CAUSAL: ct.Constant[bool]):
        """The arrays are [heads, length, D], and the length is a multiple of both tiles. Long rows come first."""
        i, head = ct.num_blocks(0) - 1 - ct.bid(0), ct.bid(1)
        scale = ct.static_eval(LOG2_E / math.sqrt(D))
        rows = i * TM + ct.arange(TM, dtype=ct.int32)[:, None]
        queries = ct.load(q, (head, i, 0), (1, TM, D)).reshape((TM, D))
        top, total = ct.full((TM, 1), -math.inf, ct.float32), ct.zeros((TM, 1), ct.float32)
        acc = ct.zeros((TM, D), ct.float32)
        for j in range(ct.cdiv((i + 1) * TM if CAUSAL else k.shape[1], TN)):
            keys = ct.load(k, (head, 0, j), (1, D, TN), order=(0, 2, 1), latency=2).reshape((D, TN))
            scores = ct.mma(queries, keys, ct.zeros((TM, TN), ct.float32))
            if CAUSAL and j >= i * TM // TN:
                scores = ct.where(rows >= j * TN + ct.arange(TN, dtype=ct.int32)[None, :], scores, -math.inf)
            new_top = max(top, ct.max(scores, 1, keepdims=True) * scale)
            weights = ct.exp2(scores * scale - new_top, flush_to_zero=True)
            decay = ct.exp2(top - new_top, flush_to_zero=True)
            top, total = new_top, total * decay + ct.sum(weights, 1, keepdims=True)
            values = ct.load(v, (head, j, 0), (1, TN, D), latency=4).reshape((TN, D))
            acc = ct.mma(weights.astype(v.dtype), values, acc * decay)
        acc = ct.truediv(acc, total, flush_to_zero=True, rounding_mode=ct.RoundingMode.APPROX)
        ct.store(out, (head, i, 0), acc.astype(out.dtype).reshape((1, TM, D)))

    def softmax(x, out, ROWS: Int, COLUMNS: Int, TMA: ct.Constant[bool]):
        tile = ct.load(x, (ct.bid(0), 0), (ROWS, COLUMNS), allow_tma=TMA).astype(ct.float32)
        weights = ct.exp2((tile - ct.max(tile, 1, keepdims=True)) * LOG2_E, flush_to_zero=True)
        shares = weights * (1 / ct.sum(weights, 1, keepdims=True))
        ct.store(out, (ct.bid(0), 0), shares.astype(out.dtype), allow_tma=TMA)

    return {function.__name__: function for function in (product, banded_product, attention, softmax)}


@dataclasses.dataclass(frozen=True)
class Variant:
    """A kernel, the ranks of its arrays, which are all bf16 and contiguous, its constants and its hints."""

    kernel: str
    ranks: tuple[int, ...]
    constants: tuple[int, ...]
    hints: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        return "-".join([self.kernel, *map(str, self.constants), *(f"{name}{value}" for name, value in self.hints)])


def _hints(**choices: tuple[int | None, ...]) -> Iterator[tuple[tuple[str, int], ...]]:
    for values in itertools.product(*choices.values()):
        yield tuple((name, value) for name, value in zip(choices, values, strict=True) if value)


# An occupancy of 1 and 4 worker warps give the same products as no hint.
_HINTS = list(_hints(occupancy=(None, 2), num_ctas=(None, 2), num_worker_warps=(None, 8)))


def products(kernel: str) -> list[Variant]:
    tiles = [(128, 256, 64), (256, 128, 64), (128, 128, 64), (128, 128, 128), (64, 256, 64)]
    return [Variant(kernel, (2, 2, 2), *each) for each in itertools.product(tiles, _HINTS)]


def attentions(size: int, causal: bool) -> list[Variant]:
    tiles = [(*tile, size, causal) for tile in [(128, 128), (128, 64), (64, 128), (64, 64), (256, 64)]]
    return [Variant("attention", (3, 3, 3, 3), *each) for each in itertools.product(tiles, _HINTS)]


def softmaxes(columns: int) -> list[Variant]:
    tiles = [(rows, columns, tma) for rows in (1, 2, 4) if rows * columns <= 16384 for tma in (True, False)]
    hints = _hints(occupancy=(None, 4, 8), num_worker_warps=(None, 8))
    return [Variant("softmax", (2, 2), *each) for each in itertools.product(tiles, hints)]


VARIANTS = [
    *products("product"),
    *products("banded_product"),
    *attentions(128, False),
    *attentions(128, True),
    *softmaxes(1024),
    *softmaxes(8192),
]
