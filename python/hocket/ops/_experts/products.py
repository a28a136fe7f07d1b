"""The two loops of products. Either may gather an operand from the tokens, so that no copy of them is ever sorted."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any

import hocket as ct
from hocket.ops._elementwise import widened
from hocket.ops._products.places import ZERO, Place, RowGroups, Tiles, listed_span
from hocket.ops._row_kernels import start


@dataclasses.dataclass(frozen=True)
class Rows:
    """A matrix with a row for each pair, in sorted order. With `tokens`, the array has one for each token instead."""

    array: Annotated[ct.Array, ct.ArrayAnnotation(static_stride_dims=(0,))]  # which spares each row a wide multiply
    tokens: Any = None

    @property
    def count(self) -> Any:
        return (self.array if self.tokens is None else self.tokens).shape[0]

    def locate(self, first: Any, stop: Any, count: int) -> Any:
        """What `tile` needs to know of so many rows."""
        if self.tokens is None:
            return first
        rows = first + ct.arange(count, dtype=ct.int32)
        return ct.gather(self.tokens, rows, mask=rows < stop, padding_value=-1)

    def tile(self, located: Any, stop: Any, column: Any, shape: tuple[int, int]) -> ct.Tile:
        """Rows from `stop` on are 0, if that is given."""
        if self.tokens is None:
            return ct.load_at(
                self.array if stop is None else self.array.slice(0, 0, stop),
                (max(located, 0), column),
                shape,
                padding_mode=ZERO,
            )
        return ct.gather(self.array, (located[:, None], column + ct.arange(shape[1], dtype=ct.int32)[None, :]))


@functools.lru_cache(maxsize=256)
def rows_kernel(activation: Callable[..., Any] | None) -> ct.kernel:
    def make_tile(place: Place, x: Rows, weights: tuple[ct.Array, ...], ending: Any, T: Tiles, HALVES: int) -> None:
        (expert,), stop = place.batch, place.row_limit
        if expert == weights[0].shape[0]:  # pairs that were dropped
            return
        located = x.locate(place.row, stop, T.rows)
        zeros = widened(ct.zeros((T.rows, HALVES * T.columns), x.array.dtype))
        share = None if ending.shares is None else ending.shares.of_rows(place.row, stop, T.rows)
        sums = (zeros,) * len(weights)
        for step in range(ct.cdiv(x.array.shape[1], T.depth)):
            left = x.tile(located, None, step * T.depth, (T.rows, T.depth))
            at, shape = (expert, 0, place.column, step * T.depth), (1, HALVES, T.columns, T.depth)
            sums = tuple(
                ct.mma(left, ct.load_at(weight, at, shape, padding_mode=ZERO).reshape((-1, T.depth)).transpose(), total)
                for weight, total in ct.static_iter(zip(weights, sums, strict=True))
            )
        if HALVES > 1:
            sums = sums[0][:, : T.columns], sums[0][:, T.columns :]
        ending.finish(activation, place, sums, None if share is None else share.astype(zeros.dtype), T)

    @ct.kernel
    def expert_rows(
        x: Rows,
        weights: tuple[ct.Array, ...],
        listed: RowGroups,
        ending: Any,
        T: ct.Constant[Tiles],
        HALVES: ct.Constant[int],
    ) -> None:
        """Hands `ending` a tile of `x @ weight[expert, half].T` for each weight, or for each half of the only one."""
        start()
        listed.walk(T, x.array.shape[1], lambda place: make_tile(place, x, weights, ending, T, HALVES))

    return expert_rows


@ct.kernel
def expert_weights(left: Rows, right: Rows, spans: ct.Array, out: ct.Array, T: ct.Constant[Tiles]) -> None:
    """`out[expert] = left.T @ right`, over that expert's rows. The grid is (columns, rows, entry of `list_spans`)."""
    start()
    expert, first, stop = listed_span(spans, ct.bid(2), min(left.count, right.count))
    place = Place((expert,), ct.bid(1) * T.rows, ct.bid(0) * T.columns)

    def locate(row: Any) -> tuple[Any, Any]:
        return left.locate(row, stop, T.depth), right.locate(row, stop, T.depth)

    total, ahead = widened(ct.zeros((T.rows, T.columns), out.dtype)), locate(first)
    for step in range(ct.cdiv(stop - first, T.depth)):
        here, ahead = ahead, locate(first + (step + 1) * T.depth)  # so that no gather awaits its tokens
        x = left.tile(here[0], stop, place.row, (T.depth, T.rows))
        y = right.tile(here[1], stop, place.column, (T.depth, T.columns))
        total = ct.mma(x.transpose(), y, total)
    place.store(out, total)


paired_expert_weights = expert_weights.replace_hints(schedule=ct.Schedule(cluster=2))
