"""Where the rows of each sequence lie: side by side, packed end to end, or in pages."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any

import hocket as ct
from hocket.ops._attention.scores import Scoring
from hocket.ops._bounds import Bounds

ZERO = ct.PaddingMode.ZERO
FEW_BOUNDS = 640  # that a block can look at all at once
_PAST_ANY_END = 2**31 - 1

_Table = Annotated[Any, ct.ArrayAnnotation(varying_shape_dims=(0, -1), varying_stride_dims=(0,))]


@dataclasses.dataclass(frozen=True)
class Rows:
    """One head of one sequence. `array[*prefix]` has a row, or a single number, for each position.

    Attributes:
        skipped: If given, the sequence starts after so many runs of so many positions. Tiles divide a run.
    """

    array: ct.Array
    prefix: tuple[Any, ...]
    skipped: tuple[Any, int] | None = None

    @property
    def length(self) -> Any:
        return self.array.shape[len(self.prefix)]

    def of_head(self, head: Any) -> Rows:
        return dataclasses.replace(self, prefix=(*self.prefix[:-1], head))

    def index(self, tile: Any, size: int = 0) -> tuple[Any, ...]:
        if self.skipped is not None:
            tile += self.skipped[0] * (self.skipped[1] // size)
        return self.prefix + (tile,) + (0,) * (self.array.ndim - len(self.prefix) - 1)

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * len(self.prefix) + shape

    def load(self, tile: Any, shape: tuple[int, ...]) -> ct.Tile:
        return ct.load(self.array, self.index(tile, shape[0]), self.padded(shape), padding_mode=ZERO).reshape(shape)

    def store(self, tile: Any, values: ct.Tile) -> None:
        index = self.index(tile, values.shape[0])
        ct.store(self.array, index, values.astype(self.array.dtype).reshape(self.padded(values.shape)))

    def add(self, tile: Any, values: ct.Tile) -> None:
        shape = self.padded(values.shape)
        self.array.tiled_view(shape).atomic_store_add(self.index(tile), values.reshape(shape))


@dataclasses.dataclass(frozen=True)
class GroupedRows:
    """Neighbouring heads of one sequence. A tile has the same few positions of each, one head below the other."""

    rows: Rows
    heads: int

    def _shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (1,) * (len(self.rows.prefix) - 1) + (self.heads, shape[0] // self.heads) + shape[1:]

    def load(self, tile: Any, shape: tuple[int, ...], eviction: ct.Eviction = ct.Eviction.NORMAL) -> ct.Tile:
        array, index = self.rows.array, self.rows.index(tile)
        return ct.load(array, index, self._shape(shape), padding_mode=ZERO, eviction=eviction).reshape(shape)

    def store(self, tile: Any, values: ct.Tile) -> None:
        array = self.rows.array
        ct.store(array, self.rows.index(tile), values.astype(array.dtype).reshape(self._shape(values.shape)))


@dataclasses.dataclass(frozen=True)
class CachedRows:
    """The rows from `start` to `stop` of one head of one sequence. The others load as zeros."""

    array: ct.Array
    batch: Any
    head: Any
    start: Any
    stop: Any

    def load(self, tile: Any, shape: tuple[int, int]) -> ct.Tile:
        offset = self.batch, self.head, tile * shape[0] - self.start, 0
        return ct.load_at(
            self.array.slice(2, self.start, self.stop), offset, (1, 1, *shape), padding_mode=ZERO
        ).reshape(shape)


@dataclasses.dataclass(frozen=True)
class PagedRows:
    """The same, in an array of (page, head, row, column) whose pages have `size` rows. `start` is None for 0."""

    array: ct.Array
    table: Rows
    size: int
    head: Any
    start: Any
    stop: Any

    def pages(self, tile: Any, rows: int) -> ct.Tile:
        """Of each run of the tile's rows that is sure to lie in one."""
        run = math.gcd(self.size, rows)
        runs = tile if run == rows else tile * (rows // run) + ct.arange(rows // run, dtype=ct.int32)[:, None]
        return ct.gather(self.table.array, (*self.table.prefix, runs // (self.size // run)), padding_value=-1)

    def load(self, tile: Any, shape: tuple[int, int], pages: ct.Tile) -> ct.Tile:
        first = tile * shape[0]
        if pages.ndim == 0:
            before = first // self.size * self.size
            stop = clamp(self.stop - before, 0, self.size)
            start = 0 if self.start is None else clamp(self.start - before, 0, stop)
            return CachedRows(self.array, pages, self.head, start, stop).load(tile % (self.size // shape[0]), shape)

        def by_row(x: ct.Tile) -> ct.Tile:
            return ct.broadcast_to(x, (x.shape[0], shape[0] // x.shape[0])).reshape((shape[0], 1))

        rows, columns = ct.arange(shape[0], dtype=ct.int32)[:, None], ct.arange(shape[1], dtype=ct.int32)[None, :]
        is_known = pages.astype(ct.uint32) < self.array.shape[0].astype(ct.uint32)
        is_used, width = rows < by_row(ct.where(is_known, self.stop - first, 0)), self.array.shape[3]
        if self.start is not None:
            is_used &= self.start - first <= rows
        if not ct.static_eval(isinstance(width, int) and width == shape[1]):
            is_used = is_used & (columns < width)
        index = by_row(pages), self.head, (first + rows if shape[0] % self.size else rows) % self.size, columns
        return ct.gather(self.array, index, mask=is_used, check_bounds=False)


@dataclasses.dataclass(frozen=True)
class Keys:
    """The keys and values of one head of one sequence, beside its queries.

    Attributes:
        level: See `Scoring.level`.
    """

    keys: Any
    values: Any
    length: Any
    level: Any
    scoring: Scoring

    def pages(self, tile: Any, rows: int) -> tuple[ct.Tile, ...]:
        """What `load` needs of the table, if there is one."""
        return (self.keys.pages(tile, rows),) if ct.static_eval(isinstance(self.keys, PagedRows)) else ()

    def load(self, tile: Any, rows: int, depth: int, width: int, pages: Any = None) -> tuple[ct.Tile, ct.Tile]:
        pages = self.pages(tile, rows) if pages is None else pages
        return self.keys.load(tile, (rows, depth), *pages), self.values.load(tile, (rows, width), *pages)

    def tiles_seen(self, first: Any, last: Any, size: int) -> tuple[Any, Any]:
        """The span of tiles of keys that queries `first` to `last` can see."""
        return _tiles(self.scoring.keys_seen(first + self.level, last + self.level, self.length), size)

    def hides_any(self, first: Any, last: Any, first_key: Any, size: int) -> Any:
        """Whether one of the queries `first` to `last` may not see one of so many keys."""
        start, stop = self.scoring.keys_seen(last + self.level, first + self.level, self.length)
        return (self.scoring.window is not None and first_key < start) | (stop - size < first_key)

    def tiles_seeing(self, first: Any, last: Any, queries: Any, size: int) -> tuple[Any, Any]:
        """The span of tiles of queries that can see keys `first` to `last`."""
        return _tiles(self.scoring.queries_seeing(first - self.level, last - self.level, queries), size)


def _tiles(span: tuple[Any, Any], size: int) -> tuple[Any, Any]:
    return span[0] // size, ct.cdiv(span[1], size)


def exchange(tile: ct.Tile) -> ct.Tile:
    """Takes the pairs along each row in groups of 4 x 4, and transposes each group.

    Tensor cores deal pairs of columns to four lanes in turn, so this brings each lane's together.
    """
    if tile.shape[1] % 64:
        return tile
    return tile.reshape((tile.shape[0], -1, 4, 4, 2)).transpose(2, 3).reshape(tile.shape)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


@dataclasses.dataclass(frozen=True)
class Batch:
    """How the arrays of one side, queries or keys, hold their sequences. Bounds are clamped into the array.

    Attributes:
        starts: If given, arrays are (head, position, ...), and sequence i spans `starts[i]` to `starts[i + 1]`.
            One more counts on either side. If not given, arrays are (sequence, head, position, ...).
        lengths: How many positions of each sequence are in use.
        pages: If given, `pages[i]` lists where along the first axis the parts of sequence i lie. Each has `page_size`
            positions. With `starts`, it is the pages that are packed, and each has one position.
        has_margins: Those two more hold the rows before the first sequence and after the last, and are otherwise empty.
            The side whose results a kernel writes has margins, which meet nothing on the other and so give zeros.
        may_decrease: Each block has to raise a start to those before it. There are then fewer than `FEW_BOUNDS`.
        reached: In place of that, where only one sequence is asked for: what `raised` has given for it.
    """

    starts: Bounds = None
    lengths: Bounds = None
    pages: _Table = None
    page_size: ct.Constant[int] = 0
    has_margins: ct.Constant[bool] = False
    may_decrease: ct.Constant[bool] = False
    reached: Any = None

    @property
    def is_cache(self) -> bool:
        return self.lengths is not None or self.pages is not None

    def with_margins(self) -> Batch:
        return dataclasses.replace(self, has_margins=True)

    def sequence(self, block: Any) -> Any:
        return block if self.starts is None else block - 1

    def deal(self, work: Callable[[Any], None], length: Any, size: int) -> None:
        """Does this block's share of a sequence's tiles. Only for a packed one may the grid be too short."""
        if self.starts is None:
            work(ct.bid(0))
        else:
            for tile in range(ct.bid(0), ct.cdiv(length, size), ct.num_blocks(0)):
                work(tile)

    def _span(self, array: ct.Array, batch: Any) -> tuple[Any, Any]:
        return self.span(batch, array.shape[1] if self.pages is None else self.pages.shape[0])

    def raised(self, batch: Any) -> Any:
        """The greatest start up to that of a sequence, or of each of the first `FEW_BOUNDS`. It needs margins."""
        numbers = ct.arange(FEW_BOUNDS, dtype=ct.int32) - 1
        starts = ct.gather(self.starts, numbers)
        if batch.ndim == 0:
            return ct.max(ct.where(numbers <= batch, starts, 0))
        ct.static_assert(batch.shape == numbers.shape)
        return ct.scan(starts, 0, ct.maximum, 0)

    def span(self, batch: Any, end: Any) -> tuple[Any, Any]:
        """Of a packed sequence, among so many positions."""
        before, after = (0, _PAST_ANY_END) if self.has_margins else (_PAST_ANY_END, 0)
        start = self.raised(batch) if self.may_decrease else self.reached
        start = clamp(ct.gather(self.starts, batch, padding_value=before) if start is None else start, 0, end)
        return start, clamp(ct.gather(self.starts, batch + 1, padding_value=after), start, end)

    def length(self, array: ct.Array, batch: Any) -> Any:
        """Of one sequence, or of a tile of them."""
        if self.starts is not None:
            start, stop = self._span(array, batch)
            return stop - start
        if self.lengths is None:
            return array.shape[2]
        room = array.shape[2] if self.pages is None else self.pages.shape[1] * self.page_size
        return clamp(ct.gather(self.lengths, batch), 0, room)

    def rows(self, array: ct.Array, batch: Any, head: Any) -> Rows:
        return self.all_rows((array,), batch, head)[0]

    def all_rows(self, arrays: tuple[Any, ...], batch: Any, head: Any) -> tuple[Any, ...]:
        """Of arrays with the same positions, whose bounds then take registers only once. None gives None."""
        span = None if self.starts is None else self._span(arrays[0], batch)

        def rows(x: ct.Array) -> Rows:
            return Rows(x, (batch, head)) if span is None else Rows(x.slice(1, *span), (head,))

        return tuple(None if x is None else rows(x) for x in ct.static_iter(arrays))

    def words(self, scoring: Scoring, batch: Any, head: Any, tile: Any, size: int) -> Any:
        """Those by which a tile of keys is dropped for one head of queries, as a row. None without dropout."""
        dropout = scoring.dropout
        return None if dropout is None else self.rows(dropout.keys, batch, head).load(tile, (size,))[None, :]

    def keys(self, k: ct.Array, v: ct.Array, batch: Any, head: Any, scoring: Scoring, queries: Any) -> Keys:
        """Of a cache, only the rows that some query sees are read: the others may hold anything."""
        if not self.is_cache:
            keys, values = self.all_rows((k, v), batch, head)
            return Keys(keys, values, keys.length, scoring.level(queries, keys.length), scoring)
        length = self.length(k, batch)
        level = scoring.level(queries, length)
        start, stop = scoring.keys_seen(level, level + queries - 1, length)

        def seen(x: ct.Array) -> Any:
            if self.pages is None:
                return CachedRows(x, batch, head, start, max(start, stop))
            table = (
                Rows(self.pages, (batch,))
                if self.starts is None
                else Rows(self.pages.slice(0, *self._span(k, batch)), ())
            )
            return PagedRows(x, table, self.page_size, head, None if scoring.window is None else start, stop)

        return Keys(seen(k), seen(v), length, level, scoring)
