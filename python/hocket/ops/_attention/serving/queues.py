"""The work of a batch, as a queue of pieces that the device lists for itself.

A *piece* is a tile of queries and a run of its keys. No piece is much longer than a fair share of the whole batch, so
one long sequence does not hold up the rest. Sequences with long pieces come first, and blocks take the next piece as
they fall idle. Every band of heads has the same pieces.
"""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any

import hocket as ct
from hocket.ops._attention.serving.tiles import Call, QueryTile

FIELDS = 8  # of a record, with room to spare
_FEWEST_KEYS = 256  # that repay a piece of their own
_AT_ONCE = 256  # sequences
_WRITTEN_AT_ONCE = 32  # records

Records = Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0,))]


@dataclasses.dataclass(frozen=True)
class Piece:
    """Attributes:
    tile: Its number in the sequence.
    part, parts: Which of how many runs of that tile's keys it takes.
    slot: If there are several, where the partial results of the first go. The others follow.
    """

    sequence: Any
    tile: Any
    part: Any
    parts: Any
    slot: Any

    @staticmethod
    def read(records: ct.Array, number: Any) -> Piece:
        return Piece(*tuple(ct.load(records, (number, field), ()) for field in ct.static_iter(range(5))))

    def write(self, records: ct.Array, numbers: ct.Tile, mask: ct.Tile) -> None:
        for field, value in ct.static_iter(enumerate((self.sequence, self.tile, self.part, self.parts, self.slot))):
            ct.scatter(records, (numbers, field), value, mask=mask)

    def queries(self, call: Call, band: Any) -> QueryTile:
        return QueryTile(call, self.sequence, band, self.tile)


@dataclasses.dataclass(frozen=True)
class Queue:
    """Attributes:
    pieces: A record for each.
    split_tiles: A record for each tile that has several pieces.
    counts: Of those two.
    tickets: How many pieces have been taken, beyond each block's first.
    shares: The pieces of a band are cut to about this fraction of its work.
    """

    pieces: Records
    split_tiles: Records
    counts: ct.Array
    tickets: ct.Array
    shares: int


def most_pieces(tiles: int, shares: int) -> int:
    return tiles + shares


def most_slots(shares: int) -> int:
    """A tile that is split has more than a share, so rounding up at most doubles its pieces."""
    return 2 * shares


def _needs(call: Call, blocks: ct.Tile) -> tuple[Any, Any]:
    """How many tiles of queries the sequences of these blocks have, and how many steps the last of them takes."""
    sequences, T = call.query_batch.sequence(blocks), call.T
    queries = ct.where(blocks < ct.num_blocks(0), call.query_batch.length(call.q, sequences), 0)
    keys = call.key_batch.length(call.k, sequences)
    end = queries + call.scoring.level(queries, keys)
    start, stop = call.scoring.keys_seen(end - T.positions, end - 1, keys)
    return ct.cdiv(queries, T.positions), ct.cdiv(max(stop - start, 1), T.keys)


@ct.kernel
def list_pieces(call: Call, queue: Queue) -> None:
    """A block for each sequence. It looks at all the others to find its place, which takes no sort and no scan."""
    ct.grid_dependency_control_wait()
    ct.grid_dependency_control_launch_dependents()
    own, count, others = ct.bid(0), ct.num_blocks(0), ct.arange(_AT_ONCE, dtype=ct.int32)

    work = ct.zeros(_AT_ONCE, ct.int64)
    for first in range(0, count, _AT_ONCE):
        tiles, steps = _needs(call, first + others)
        work += tiles.astype(ct.int64) * steps
    share = ct.minimum(ct.cdiv(ct.sum(work), queue.shares), 1 << 30).astype(ct.int32)
    longest = ct.maximum(share, ct.cdiv(_FEWEST_KEYS, call.T.keys))

    own_tiles, own_steps = _needs(call, own)
    own_parts = ct.cdiv(own_steps, longest)
    own_length = ct.cdiv(own_steps, own_parts)
    pieces = slots = split_tiles = all_pieces = all_split_tiles = ct.zeros(_AT_ONCE, ct.int32)
    for first in range(0, count, _AT_ONCE):
        tiles, steps = _needs(call, first + others)
        parts = ct.cdiv(steps, longest)
        length, split = ct.cdiv(steps, parts), ct.where(parts > 1, tiles, 0)
        is_ahead = (length > own_length) | ((length == own_length) & (first + others < own))
        pieces += ct.where(is_ahead, tiles * parts, 0)
        slots += ct.where(is_ahead, split * parts, 0)
        split_tiles += ct.where(is_ahead, split, 0)
        all_pieces += tiles * parts
        all_split_tiles += split

    def add(*pairs: Any) -> Any:
        return tuple(pairs[i] + pairs[i + 5] for i in ct.static_iter(range(5)))

    sums = ct.reduce((pieces, slots, split_tiles, all_pieces, all_split_tiles), 0, add, (0,) * 5)
    for first in range(0, own_tiles * own_parts, _WRITTEN_AT_ONCE):
        numbers = first + ct.arange(_WRITTEN_AT_ONCE, dtype=ct.int32)
        back, part = ct.divmod(numbers, own_parts)  # the last tile is the longest
        piece = Piece(call.query_batch.sequence(own), own_tiles - 1 - back, part, own_parts, sums[1] + numbers - part)
        piece.write(queue.pieces, sums[0] + numbers, back < own_tiles)
        piece.write(queue.split_tiles, sums[2] + back, (back < own_tiles) & (part == 1))
    if own == 0:  # Sequences that overlap, as bad bounds can make them, may have more than there is room for.
        ct.store(queue.counts, 0, min(sums[3], queue.pieces.shape[0]))
        ct.store(queue.counts, 1, min(sums[4], queue.split_tiles.shape[0]))
        ct.store(queue.tickets, 0, 0)
