"""Two ways to share a batch among blocks: a fixed grid with clusters, or a queue and a merge."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import hocket as ct
from hocket.ops._attention.sequences import ZERO
from hocket.ops._attention.serving.queues import Piece, Queue
from hocket.ops._attention.serving.tiles import Call, Partial, QueryTile


@dataclasses.dataclass(frozen=True)
class Partials:
    """The fields of `Partial`, in arrays of (slot, band, row, column). Only rows of live queries are touched."""

    sums: ct.Array
    bases: ct.Array
    totals: ct.Array

    def store(self, tile: QueryTile, slot: Any, found: Partial) -> None:
        for array, x in ct.static_iter(((self.sums, found.sums), (self.bases, found.base), (self.totals, found.total))):
            ct.store(array.slice(2, 0, tile.live_rows), (slot, tile.band, 0, 0), x[None, None], allow_tma=False)

    def load(self, tile: QueryTile, piece: Piece, first: tuple[Any, Any], shape: tuple[int, int]) -> Partial:
        """Some parts and rows of a split tile, with the parts joined."""
        end = self.sums.shape[0]

        def of(array: ct.Array, width: int, padding: ct.PaddingMode) -> ct.Tile:
            own = array.slice(0, min(piece.slot, end), min(piece.slot + piece.parts, end)).slice(2, 0, tile.live_rows)
            x = ct.load_at(
                own, (first[0], tile.band, first[1], 0), (shape[0], 1, shape[1], width), padding_mode=padding
            )
            return x.reshape((*shape, width))

        sums, totals = of(self.sums, tile.call.T.width, ZERO), of(self.totals, 1, ZERO)
        bases = of(self.bases, 1, ct.PaddingMode.NEG_INF)
        each = Partial(sums, bases, totals).relative_to(ct.max(bases, 0), tile.scoring.exponents)
        return Partial(ct.sum(each.sums, 0), each.base, ct.sum(each.total, 0))


@functools.cache
def on_grid(schedule: ct.Schedule) -> ct.kernel:
    parts = schedule.split_k or 1

    @ct.kernel(schedule=schedule)
    def cached_attention(call: Call) -> None:
        """A block of the grid for each tile of queries. The ranks of its cluster take a run of the keys each."""
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()
        # The margins of packed queries have little to do, and come last.
        sequence = call.query_batch.sequence(
            ct.bid(2) if call.query_batch.starts is None else (ct.bid(2) + 1) % ct.num_blocks(2)
        )
        T = call.T

        def attend(number: Any) -> None:
            tile = QueryTile(call, sequence, ct.bid(1), number)
            if parts == 1:
                found = tile.attend(0, 1)
            else:
                found = Partial.of_no_keys(T.rows, T.width)
                for part in range(parts):
                    found = found.joined(tile.attend(part, parts), tile.scoring.exponents)
            tile.finish(found)

        call.query_batch.deal(attend, call.query_batch.length(call.q, sequence), T.positions)

    return cached_attention


@functools.cache
def from_queue(schedule: ct.Schedule) -> ct.kernel:
    @ct.kernel(schedule=schedule)
    def queued_attention(call: Call, queue: Queue, partials: Partials) -> None:
        ct.grid_dependency_control_wait()
        ct.grid_dependency_control_launch_dependents()
        ticket, bands = ct.bid(0), call.q.shape[-3] // call.T.heads
        tickets = ct.load(queue.counts, 0, ()) * bands
        while ticket < tickets:
            piece = Piece.read(queue.pieces, ticket // bands)
            tile = piece.queries(call, ticket % bands)
            found = tile.attend(piece.part, piece.parts)
            if piece.parts == 1:
                tile.finish(found)
            else:
                partials.store(tile, piece.slot + piece.part, found)
            ticket = ct.num_blocks(0) + ct.atomic_add(queue.tickets, 0, 1, memory_order=ct.MemoryOrder.RELAXED)

    return queued_attention


@ct.kernel
def merge_pieces(call: Call, queue: Queue, partials: Partials, PARTS: ct.Constant[int], ROWS: ct.Constant[int]) -> None:
    """The grid is (run of rows, band, split tile), and may be short along the first axis and the last."""
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    for number in range(ct.bid(2), ct.load(queue.counts, 1, ()), ct.num_blocks(2)):
        piece = Piece.read(queue.split_tiles, number)
        tile = piece.queries(call, ct.bid(1))
        for row in range(ct.bid(0) * ROWS, tile.live_rows, ct.num_blocks(0) * ROWS):
            found = Partial.of_no_keys(ROWS, call.T.width)
            for part in range(0, piece.parts, PARTS):
                found = found.joined(partials.load(tile, piece, (part, row), (PARTS, ROWS)), tile.scoring.exponents)
            tile.finish(found, row)
