"""A *piece* is a tile of queries and some of its keys. Where a tile has several, a second kernel merges them."""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._attention.sequences import ZERO
from hocket.ops._attention.serving.tiles import Call, Partial, QueryTile, Steps, Tiling

MERGING_WARPS = 4  # no more than the rows at once, or warps would share a row's parts
_MERGED = 4096  # numbers at once
_MOST_ROUNDS = 4  # of parts, past which rows are merged one at a time


def merged_at_once(T: Tiling) -> tuple[int, int]:
    """The rows and the parts, of a tile that has few."""
    rows = min(1 << (_MERGED // T.width).bit_length() - 1, T.rows)
    return rows, min(_MERGED // (rows * T.width), 4)


@dataclasses.dataclass(frozen=True)
class Partials:
    """The fields of `Partial`, in arrays of (slot, band, row, column). Only rows of live queries are touched."""

    sums: ct.Array
    bases: ct.Array
    totals: ct.Array

    def store(self, tile: QueryTile, slot: Any, found: Partial) -> None:
        for array, x in ct.static_iter(((self.sums, found.sums), (self.bases, found.base), (self.totals, found.total))):
            own = array.slice(2, 0, tile.live_rows)
            ct.store(own, (slot, tile.band, 0, 0), x[None, None], allow_tma=tile.call.T.is_staged)

    def load(self, tile: QueryTile, slots: tuple[Any, Any], row: Any, shape: tuple[int, int]) -> Partial:
        """So many rows, from so many slots of a span, which are joined."""
        start, stop = min(slots[0], self.sums.shape[0]), min(slots[1], self.sums.shape[0])

        def of(array: ct.Array, width: int, padding: ct.PaddingMode) -> ct.Tile:
            own = array.slice(0, start, stop).slice(2, 0, tile.live_rows)
            x = ct.load_at(own, (tile.band, row, 0, 0), (1, *shape, width), order=(1, 2, 0, 3), padding_mode=padding)
            return x.reshape((*shape, width))

        sums, totals = of(self.sums, tile.call.T.width, ZERO), of(self.totals, 1, ZERO)
        bases = of(self.bases, 1, ct.PaddingMode.NEG_INF)
        each = Partial(sums, bases, totals).relative_to(ct.max(bases, 1, keepdims=True), tile.scoring.exponents)
        return Partial(ct.sum(each.sums, 1), each.base.reshape((-1, 1)), ct.sum(each.total, 1))


@dataclasses.dataclass(frozen=True)
class Piece:
    """Attributes:
    tile: Its number in the sequence.
    part, parts: Which of how many pieces of that tile it is.
    slot, next_slot: If there are several, where the results of the first two go. The others follow the second.
    """

    sequence: Any
    tile: Any
    part: Any
    parts: Any
    slot: Any
    next_slot: Any

    def attend(self, call: Call, band: Any, steps: Steps, partials: Partials) -> None:
        tile = QueryTile(call, self.sequence, band, self.tile)
        found = tile.attend(steps)
        if self.parts == 1:
            tile.finish(found)
        else:
            partials.store(tile, self.slot if self.part == 0 else self.next_slot + self.part - 1, found)

    def merge(self, call: Call, band: Any, partials: Partials) -> None:
        """The tile's pieces but the first take turns at its rows, and so do the blocks along the grid's first axis.

        Nothing is read here of the previous kernel's before the wait.
        """
        tile = QueryTile(call, self.sequence, band, self.tile)
        turn, turns = (self.part - 1) * ct.num_blocks(0) + ct.bid(0), (self.parts - 1) * ct.num_blocks(0)
        end = self.next_slot + self.parts - 1

        def merge(rows: int, parts: int) -> None:
            for row in range(turn * rows, tile.live_rows, turns * rows):
                ct.grid_dependency_control_wait()
                first = partials.load(tile, (self.slot, self.slot + 1), row, (rows, 1))
                found = partials.load(tile, (self.next_slot, end), row, (rows, parts))
                for slot in range(self.next_slot + parts, end, parts):
                    found = found.joined(partials.load(tile, (slot, end), row, (rows, parts)), tile.scoring.exponents)
                tile.finish(first.joined(found, tile.scoring.exponents), row)

        rows, parts = ct.static_eval(merged_at_once(call.T))
        if self.parts <= 1 + _MOST_ROUNDS * parts:
            merge(rows, parts)
        else:
            merge(1, ct.static_eval(min(1 << (_MERGED // call.T.width).bit_length() - 1, 32)))


def end_merge() -> None:
    """The next kernel awaits only the merge, so that has to outlast the kernel before it, even with nothing to do."""
    if ct.bid(0) + ct.bid(1) + ct.bid(2) == 0:
        ct.grid_dependency_control_wait()
