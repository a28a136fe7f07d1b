"""Which part of a product each block takes: a tile of a batch, a share of the depth, or a tile of a group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import hocket as ct

ZERO = ct.PaddingMode.ZERO
KEPT = ct.Eviction.NORMAL
_RELAXED = ct.MemoryOrder.RELAXED
_BAND = 16  # tiles of rows that run together, and so share the other operand in L2
_ALIGNED = 16  # elements; TMA can start at any multiple of this
_ENTRIES = 128  # of a table, that are written at a time


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A block's tile of the result, and the depth of one step.

    Attributes:
        parts: The columns are multiplied in so many parts, one after another. Where each step's product is added to
            the sum by ordinary arithmetic, only one part's product then needs registers of its own.
        evictions: For the left operand, the right and the results.
        stores_by_tma: Whether the results may leave that way.
        is_wide: float32 is summed in float64.
        is_in_pairs: It is first split into pairs of float16.
        least_steps: What the compiler may know of the sum's length.
        overlaps: Whether the last tile of rows, and that of columns, moves back to end at the edge. TMA takes several
            times as long to fill a row past the edge as to load one. Two blocks then store the same values.
    """

    rows: int
    columns: int
    depth: int
    parts: int = 1
    evictions: tuple[ct.Eviction, ...] = (KEPT,) * 3
    stores_by_tma: bool = True
    is_wide: bool = False
    is_in_pairs: bool = False
    least_steps: int = 0
    overlaps: tuple[bool, bool] = (False, False)


@dataclasses.dataclass(frozen=True)
class Edges:
    """The spans of a group's depth before and after its whole steps. Piece -1 is the head, and the tail follows."""

    head: tuple[Any, Any]
    tail: tuple[Any, Any]
    depth: int  # of a piece

    @property
    def pieces(self) -> tuple[Any, Any]:
        return ct.where(self.head[0] < self.head[1], -1, 0), ct.cdiv(self.tail[1] - self.tail[0], self.depth)

    def span(self, piece: Any) -> tuple[Any, Any]:
        return self.head if piece < 0 else (self.tail[0] + piece * self.depth, self.tail[1])


@dataclasses.dataclass(frozen=True)
class Place:
    """One block's work.

    Attributes:
        batch: An array that has fewer batch axes takes the last of these indices.
        row, column: Of the tile's first element.
        steps: The first step along the depth, and the one after the last.
        origin: Where step 0 starts.
        row_limit: If given, the rows from here on are another group's.
        depth_span: If given, the operands are cut to this span of the depth.
        edges: What is left to sum beside the steps.
    """

    batch: tuple[Any, ...]
    row: Any
    column: Any
    steps: tuple[Any, Any] = (0, 0)
    origin: Any = 0
    row_limit: Any = None
    depth_span: tuple[Any, Any] | None = None
    edges: Edges | None = None

    def batch_of(self, array: ct.Array) -> tuple[Any, ...]:
        return self.batch[len(self.batch) + 2 - array.ndim :]

    def load(
        self, array: ct.Array, offset: tuple[Any, Any], shape: tuple[int, int], eviction: ct.Eviction = KEPT
    ) -> ct.Tile:
        padded = (1,) * (array.ndim - 2) + shape
        return ct.load_at(array, self.batch_of(array) + offset, padded, padding_mode=ZERO, eviction=eviction).reshape(
            shape
        )

    def store(self, array: ct.Array, tile: ct.Tile, eviction: ct.Eviction = KEPT, by_tma: bool = True) -> None:
        padded = tile.astype(array.dtype).reshape((1,) * (array.ndim - 2) + tile.shape)
        part, row = (array, self.row) if self.row_limit is None else (array.slice(-2, self.row, self.row_limit), 0)
        ct.store_at(
            part,
            (*self.batch_of(array), row, self.column),
            padded,
            eviction=eviction,
            allow_tma=None if by_tma else False,
        )


def _clamp(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


def unravel(number: Any, extents: tuple[Any, ...]) -> tuple[Any, ...]:
    """The row-major indices of an element."""
    if len(extents) <= 1:
        return (number,) * len(extents)
    return (*unravel(number // extents[-1], extents[:-1]), number % extents[-1])


def within(place: Place, T: Tiles, rows: Any, columns: Any) -> Place:
    """The same, moved back where the tiles overlap."""
    row = min(place.row, max(rows - T.rows, 0)) if T.overlaps[0] else place.row
    column = min(place.column, max(columns - T.columns, 0)) if T.overlaps[1] else place.column
    return dataclasses.replace(place, row=row, column=column)


class _OneTileEach:
    """A division of a product among blocks `walk`s through the tiles of one. Here it has only the one at `place`."""

    def place(self, T: Tiles, depth: Any) -> Place:
        raise NotImplementedError

    def walk(self, T: Tiles, depth: Any, work: Callable[[Place], None]) -> None:
        work(self.place(T, depth))


@dataclasses.dataclass(frozen=True)
class Batches(_OneTileEach):
    """The grid is (tile of rows, tile of columns, batch).

    Attributes:
        share: If given, the first batch axis splits the depth, into shares of so many steps.
        columns_first: The grid's first two axes change places.
    """

    extents: tuple[int, ...]
    share: int | None = None
    columns_first: ct.Constant[bool] = False

    def place(self, T: Tiles, depth: Any) -> Place:
        batch, steps = unravel(ct.bid(2), self.extents), (0, ct.cdiv(depth, T.depth))
        if T.least_steps:
            steps = 0, max(steps[1], T.least_steps)
        if self.share is not None:
            steps = batch[0] * self.share, min((batch[0] + 1) * self.share, steps[1])
        row, column = (ct.bid(1), ct.bid(0)) if self.columns_first else (ct.bid(0), ct.bid(1))
        return Place(batch, row * T.rows, column * T.columns, steps)


@dataclasses.dataclass(frozen=True)
class Marked:
    """The grid is (tile of rows, tile of columns). Only those whose marks are not 0 are made."""

    marks: ct.Array

    def walk(self, T: Tiles, depth: Any, work: Callable[[Place], None]) -> None:
        if ct.load(self.marks, (ct.bid(0), ct.bid(1)), ()) != 0:
            work(Batches(()).place(T, depth))


@dataclasses.dataclass(frozen=True)
class DepthGroups(_OneTileEach):
    """The grid is (tile of rows, tile of columns, entry of `list_spans`). Each group sums its own span of the depth.

    Attributes:
        is_contiguous: Some operand is, along the depth. TMA cannot cut that axis, so it takes only the whole steps.
    """

    spans: ct.Array
    is_contiguous: ct.Constant[bool]

    def place(self, T: Tiles, depth: Any) -> Place:
        group, start, stop = listed_span(self.spans, ct.bid(2), depth)
        row, column = ct.bid(0) * T.rows, ct.bid(1) * T.columns
        if not self.is_contiguous:
            return Place((group,), row, column, (0, ct.cdiv(stop - start, T.depth)), depth_span=(start, stop))
        origin = ct.cdiv(start, _ALIGNED) * _ALIGNED
        steps = max(stop - origin, 0) // T.depth
        edges = Edges(
            (start, min(origin, stop)), (min(origin + steps * T.depth, stop), stop), max(T.depth // 2, _ALIGNED)
        )
        return Place((group,), row, column, (0, steps), origin, edges=edges)


@dataclasses.dataclass(frozen=True)
class RowGroups:
    """Each group has its own span of the rows. Each block does what one column of the table says: see `list_tiles`.

    Attributes:
        tickets: If given, a counter from which blocks draw their columns. Tiles then start in order however long each
            takes, so those that share an operand keep finding it in L2.
    """

    table: ct.Array
    tickets: Any
    groups: int

    def walk(self, T: Tiles, depth: Any, work: Callable[[Place], None]) -> None:
        entry = ct.bid(0) if self.tickets is None else ct.atomic_add(self.tickets, 0, 1, memory_order=_RELAXED)
        group, row, limit, column = tuple(
            ct.load(self.table, (k, entry), (), padding_mode=ZERO) for k in ct.static_iter(range(4))
        )
        if row < limit:
            steps = 0, ct.where(group < self.groups, ct.cdiv(depth, T.depth), 0)
            work(Place((group,), ct.maximum(row, 0), ct.maximum(column, 0) * T.columns, steps, row_limit=limit))


@dataclasses.dataclass(frozen=True)
class FewRowGroups(_OneTileEach):
    """The same with no table, so that no kernel has to list the tiles first. Each row has `across` blocks, which have
    nothing to do unless a tile of its group starts there. Unlike those of `RowGroupRuns`, they can be clusters.

    Attributes:
        count: As for `spans_of`.
    """

    ends: ct.Array
    rows: int
    across: int
    count: ct.Constant[int]

    def place(self, T: Tiles, depth: Any) -> Place:
        row, column = ct.divmod(ct.bid(0), self.across)
        index = ct.arange(self.count, dtype=ct.int32)
        ends = _clamp(ct.gather(self.ends, index, padding_value=self.rows), 0, self.rows)
        group = ct.min(ct.where(ends > row, index, self.count))
        start, stop = ct.reduce(
            (ct.where(index < group, ends, 0), ct.where(index == group, ends, 0)), 0, _greater_of_each, (0, 0)
        )
        is_first = (row - start) % T.rows == 0
        steps = 0, ct.where(is_first & (group < self.ends.shape[0]), ct.cdiv(depth, T.depth), 0)
        return Place((group,), row, column * T.columns, steps, row_limit=ct.where(is_first, stop, row))


@dataclasses.dataclass(frozen=True)
class RowGroupRuns:
    """The same for any number of rows. The tiles lie end to end, and each block takes an equal run of them.

    Attributes:
        across: How many tiles cover the columns.
        count: As for `spans_of`.
    """

    ends: ct.Array
    rows: int
    across: int
    count: ct.Constant[int]

    def walk(self, T: Tiles, depth: Any, work: Callable[[Place], None]) -> None:
        starts, stops = spans_of(self.ends, self.rows, self.count)
        tiles = ct.cdiv(stops - starts, T.rows) * self.across
        share, spare = ct.divmod(ct.sum(tiles), ct.num_blocks(0))
        first, befores = ct.bid(0) * share + min(ct.bid(0), spare), ct.cumsum(tiles) - tiles
        fields = ct.arange(self.count, dtype=ct.int32), befores, starts, stops
        reached = tuple(ct.where(befores <= first, x, 0) for x in ct.static_iter(fields))
        group, before, start, stop = ct.reduce(reached, 0, _greater_of_each, (0,) * len(fields))
        number: Any = first - before
        groups = self.ends.shape[0]
        for _ in range(share + (ct.bid(0) < spare)):
            while (number >= ct.cdiv(stop - start, T.rows) * self.across) & (group < groups):
                group, number, start = group + 1, 0, stop
                stop = _clamp(ct.gather(self.ends, group, padding_value=self.rows), start, self.rows)
            column, row = ct.divmod(number, ct.cdiv(stop - start, T.rows))
            steps = 0, ct.where(group < groups, ct.cdiv(depth, T.depth), 0)
            corner = ct.maximum(start + row * T.rows, 0), ct.maximum(column, 0) * T.columns
            work(Place((group,), *corner, steps, row_limit=stop))
            number += 1


def _greater_of_each(*both: Any) -> tuple[Any, ...]:
    half = len(both) // 2
    return tuple(ct.maximum(both[i], both[half + i]) for i in ct.static_iter(range(half)))


def spans_of(ends: ct.Array, extent: Any, count: int) -> tuple[ct.Tile, ...]:
    """The starts and the stops of so many groups, made to rise and to lie within the extent. The first that `ends`
    lacks takes the rest."""
    index = ct.arange(count, dtype=ct.int32)
    return tuple(
        ct.scan(_clamp(ct.gather(ends, at, padding_value=edge), 0, extent), 0, ct.maximum, 0)
        for at, edge in ct.static_iter(((index - 1, 0), (index, extent)))
    )


def more_than(groups: int) -> int:
    """A count for `spans_of`, of which there are few."""
    return max(32, 1 << groups.bit_length())


def listed_span(spans: ct.Array, entry: Any, extent: Any) -> tuple[Any, Any, Any]:
    """A group, its start and its stop. The bounds only tell the compiler what `list_spans` has seen to."""
    group, start, stop = tuple(ct.load(spans, (k, entry), ()) for k in ct.static_iter(range(3)))
    start = _clamp(start, 0, extent)
    return max(group, 0), start, _clamp(stop, start, extent)


@ct.kernel
def list_spans(
    ends: ct.Array, spans: ct.Array, extent: int, unit: int, GROUPS: ct.Constant[int], SORTS: ct.Constant[bool]
) -> None:
    """Lists each group with its span, which overlaps no other, and whose ends are rounded down to the unit.

    Args:
        SORTS: The longest come first. Blocks are dealt in turn, so SMs then get nearly equal work.
    """
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    groups, (starts, stops) = ct.arange(GROUPS, dtype=ct.int32), spans_of(ends, extent, GROUPS)
    if SORTS:
        groups = ct.sort(ct.where(groups < ends.shape[0], starts - stops, 1))[1]
        starts, stops = ct.take_along_axis(starts, groups), ct.take_along_axis(stops, groups)
    for k, field in ct.static_iter(enumerate((groups, starts // unit * unit, stops // unit * unit))):
        ct.store(spans, (k, 0), field[None, :])


@ct.kernel
def list_tiles(
    ends: ct.Array, into: RowGroups, rows: int, across: int, ROWS: ct.Constant[int], GROUPS: ct.Constant[int]
) -> None:
    """Block g lists the group, the first row, the limit of the rows and the tile of columns of each tile of group g.

    Only the device knows how many tiles there are, so the table has room for the most that there can be. One more
    group, of no depth, takes the rows after the last end and the spare entries. Ends are first made to rise and to
    lie within the rows, so no two tiles overlap, whatever `ends` holds.

    Args:
        across: How many tiles cover the columns.
        GROUPS: More than there are.
    """
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    table, group, index = into.table, ct.bid(0), ct.arange(GROUPS, dtype=ct.int32)
    if into.tickets is not None and group == 0:
        ct.store(into.tickets, 0, ct.zeros(1, ct.int32))
    starts, stops = spans_of(ends, rows, GROUPS)
    first = ct.sum(ct.where(index < group, ct.cdiv(stops - starts, ROWS), 0)) * across
    start, stop = ct.extract(starts, group, ()), ct.extract(stops, group, ())
    down = ct.cdiv(stop - start, ROWS)
    count = down * across if group < ends.shape[0] else table.shape[1] - first

    for done in range(0, count, _ENTRIES):
        number = done + ct.arange(_ENTRIES, dtype=ct.int32)
        top = number // (_BAND * across) * _BAND
        column, row = ct.divmod(number - top * across, _clamp(down - top, 1, _BAND))
        row = ct.where(number < down * across, start + (top + row) * ROWS, stop)
        for k, field in ct.static_iter(enumerate((group, row, stop, column))):
            ct.scatter(table, (k, first + number), field, mask=number < count)
