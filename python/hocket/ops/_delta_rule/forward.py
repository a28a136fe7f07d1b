"""The forward pass, a chunk at a time.

Let G be the running sum of a chunk's gates, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before the chunk.

    A = (beta D K K') below the diagonal     T = inverse(I + A)     P = scale D Q K'
    R = V - exp(G) K S                       U = T (beta R)
    O = scale exp(G) Q S + P U               S = exp(G[-1]) S + (exp(G[-1] - G) K)' U

The first line needs no state, so all chunks do it at once. The rest is a scan. It works on transposes, so that whatever
it computes is the left operand of the next product, and stays in registers.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import hocket as ct
from hocket.ops._delta_rule.chunks import CHUNK, Sequence, Sequences, load_matrix, store_matrix
from hocket.ops._elementwise import widened
from hocket.ops._scalars import received

PART = 64  # of a state's values, for one block
_LEVELS = CHUNK.bit_length() - 1
_LEAST_GATE = -128.0  # its exponential is as good as 0, and a sum of such gates still has fractions


@dataclasses.dataclass(frozen=True)
class Inputs:
    """All are (batch, token, head, feature). `keys` is the width of a tile of `q` and `k`."""

    q: ct.Array
    k: ct.Array
    v: ct.Array
    g: ct.Array
    beta: ct.Array
    scale: Any
    sequences: Sequences
    keys: ct.Constant[int]

    def load_keys(self, sequence: Sequence, chunk: Any, head: Any) -> tuple[ct.Tile, ct.Tile]:
        """The queries and the keys that a head of the values goes with."""
        group = head // (self.v.shape[2] // self.k.shape[2])
        return sequence.load(self.q, chunk, group, self.keys), sequence.load(self.k, chunk, group, self.keys)

    def load_gates(self, sequence: Sequence, chunk: Any, head: Any) -> tuple[ct.Tile, ct.Tile, ct.Tile]:
        """G and beta as columns, and D."""
        wide = widened(ct.zeros((), self.q.dtype)).dtype
        gates = ct.maximum(sequence.load(self.g, chunk, head, 1).astype(wide), _LEAST_GATE, propagate_nan=True)
        sums = ct.cumsum(gates, 0)
        decays = ct.where(columns() <= rows(), ct.exp(sums - sums.transpose()), 0)
        return sums, sequence.load(self.beta, chunk, head, 1).astype(wide), decays


@dataclasses.dataclass(frozen=True)
class Prepared:
    """By slot and head: T, P, and as rows exp(G), exp(G[-1] - G) and beta."""

    inverses: ct.Array
    scores: ct.Array
    factors: ct.Array

    def load(self, slot: Any, head: Any) -> tuple[ct.Tile, ...]:
        """Those five, and exp(G[-1])."""
        square = CHUNK, CHUNK
        factors = tuple(load_matrix(self.factors, slot, head, (1, CHUNK), (i, 0)) for i in ct.static_iter(range(3)))
        whole = ct.load(self.factors, (slot, head, 0, CHUNK - 1), ())
        return (
            load_matrix(self.inverses, slot, head, square),
            load_matrix(self.scores, slot, head, square),
            *factors,
            whole,
        )


def rows() -> ct.Tile:
    return ct.arange(CHUNK, dtype=ct.int32)[:, None]


def columns() -> ct.Tile:
    return ct.arange(CHUNK, dtype=ct.int32)[None, :]


def product(left: ct.Tile, right: ct.Tile, dtype: ct.DType, sums: ct.Tile | None = None) -> ct.Tile:
    """Of operands that are rounded to `dtype`."""
    if sums is None:
        sums = ct.zeros((left.shape[0], right.shape[1]), ct.float64 if dtype == ct.float64 else ct.float32)
    return ct.mma(left.astype(dtype), right.astype(dtype), sums)


def _inverse(lower: ct.Tile, dtype: ct.DType) -> ct.Tile:
    """Of I + `lower`. Blocks on the diagonal double in size; unlike a series of powers, that never cancels."""
    apart = rows() ^ columns()
    inverse = ct.where(apart == 0, 1, ct.where(apart == 1, -lower, 0))
    for level in range(1, _LEVELS):
        corners = ct.where(apart >> level == 1, -lower, 0)
        inverse = product(product(inverse, corners, dtype), inverse, dtype, inverse)
    return inverse


@ct.kernel(occupancy=3, num_worker_warps=4)
def prepare(inputs: Inputs, out: Prepared) -> None:
    slot, head = ct.divmod(ct.bid(0), inputs.v.shape[2])
    sequence = inputs.sequences.with_slot(slot)
    chunk = slot - sequence.first_slot
    q, k = inputs.load_keys(sequence, chunk, head)
    sums, beta, decays = inputs.load_gates(sequence, chunk, head)
    store_matrix(out.scores, slot, head, product(q, k.transpose(), k.dtype) * (decays * received(inputs.scale)))
    lower = ct.where(columns() < rows(), product(k, k.transpose(), k.dtype) * (decays * beta), 0)
    store_matrix(out.inverses, slot, head, _inverse(lower, ct.float16 if k.dtype.bitwidth == 16 else k.dtype))
    factors = ct.exp(sums), ct.exp(sums[CHUNK - 1 :] - sums), beta
    for i, factor in ct.static_iter(enumerate(factors)):
        store_matrix(out.factors, slot, head, factor.transpose(), (i, 0))


def first_state(inputs: Inputs, states: ct.Array | None, number: Any, head: Any, part: Any) -> ct.Tile:
    """Transposed."""
    zeros = widened(ct.zeros((PART, inputs.keys), inputs.q.dtype))
    if states is None:
        return zeros
    return load_matrix(states, number, head, (inputs.keys, PART), (0, part)).transpose().astype(zeros.dtype)


@ct.kernel
def scan(
    inputs: Inputs,
    prepared: Prepared,
    initial: ct.Array | None,
    out: ct.Array | None,
    final: ct.Array | None,
    states: ct.Array | None,
) -> None:
    """`states` gets the transpose of the state before each chunk."""
    part, head, number, dtype = ct.bid(0), ct.bid(1), ct.bid(2), inputs.q.dtype
    sequence = inputs.sequences.numbered(number)
    state = first_state(inputs, initial, number, head, part)
    for chunk in range(sequence.chunks):
        q, k = inputs.load_keys(sequence, chunk, head)
        v = sequence.load(inputs.v, chunk, head, PART, part).transpose()
        inverse, scores, since_start, until_end, beta, whole = prepared.load(sequence.first_slot + chunk, head)
        if states is not None:
            store_matrix(states, sequence.first_slot + chunk, head, state, (part, 0))
        errors = widened(v) - product(state, k.transpose(), dtype) * since_start
        updates = product(errors * beta, inverse.transpose(), dtype)
        if out is not None:
            earlier = product(state, q.transpose(), dtype) * (since_start * received(inputs.scale))
            sequence.store(out, chunk, head, product(updates, scores.transpose(), dtype, earlier).transpose(), part)
        state = product(updates * until_end, k, dtype, state * whole)
    if final is not None:
        store_matrix(final, number, head, state.transpose(), (0, part))
