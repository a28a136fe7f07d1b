"""The backward pass, in the terms of `forward`. A scan from the last chunk finds dU and the gradient of each state.

    dU = P' dO + (exp(G[-1] - G) K) dS       Z = T' dU       dV = dR = beta Z
    dS = exp(G[-1]) dS + scale (exp(G) Q)' dO - (exp(G) K)' dR

With the states at both of its ends, each chunk then finds the rest by itself, from dP = dO U' and dA = -Z U'.
"""

from __future__ import annotations

import dataclasses

import hocket as ct
from hocket.ops._delta_rule.chunks import CHUNK, load_matrix, store_matrix
from hocket.ops._delta_rule.forward import PART, Inputs, Prepared, columns, first_state, product, rows
from hocket.ops._elementwise import widened
from hocket.ops._scalars import received


@ct.kernel
def scan_back(
    inputs: Inputs,
    prepared: Prepared,
    d_out: ct.Array,
    d_final: ct.Array | None,
    solved: ct.Array,
    d_states: ct.Array,
    d_initial: ct.Array | None,
) -> None:
    """`solved` gets Z, and `d_states` the transpose of dS after each chunk."""
    part, head, number, dtype = ct.bid(0), ct.bid(1), ct.bid(2), inputs.q.dtype
    sequence = inputs.sequences.numbered(number)
    d_state = first_state(inputs, d_final, number, head, part)
    for step in range(sequence.chunks):
        chunk = sequence.chunks - 1 - step
        q, k = inputs.load_keys(sequence, chunk, head)
        outer = sequence.load(d_out, chunk, head, PART, part).transpose()
        inverse, scores, since_start, until_end, beta, whole = prepared.load(sequence.first_slot + chunk, head)
        store_matrix(d_states, sequence.first_slot + chunk, head, d_state, (part, 0))
        z = product(product(outer, scores, dtype, product(d_state, k.transpose(), dtype) * until_end), inverse, dtype)
        sequence.store(solved, chunk, head, z.transpose(), part)
        d_state = product(widened(outer) * (since_start * received(inputs.scale)), q, dtype, d_state * whole)
        d_state = product(z * -(beta * since_start), k, dtype, d_state)
    if d_initial is not None:
        store_matrix(d_initial, number, head, d_state.transpose(), (0, part))


def _row_sums(x: ct.Tile) -> ct.Tile:
    return ct.sum(x, 1, keepdims=True)


@ct.kernel
def differentiate(
    inputs: Inputs,
    prepared: Prepared,
    d_out: ct.Array,
    solved: ct.Array,
    states: tuple[ct.Array, ct.Array],
    found: tuple[ct.Array, ...],
) -> None:
    """`states` are S and dS. `found` are the gradients of the five inputs.

    Those of `q` and `k` have a batch for each head of the values that shares them.
    """
    slot, head = ct.divmod(ct.bid(0), inputs.v.shape[2])
    sequence, dtype, scale = inputs.sequences.with_slot(slot), inputs.q.dtype, received(inputs.scale)
    chunk = slot - sequence.first_slot
    q, k = inputs.load_keys(sequence, chunk, head)
    sums, beta, decays = inputs.load_gates(sequence, chunk, head)
    since_start, until_end = ct.exp(sums), ct.exp(sums[CHUNK - 1 :] - sums)
    inverse = load_matrix(prepared.inverses, slot, head, (CHUNK, CHUNK))

    d_q, d_k = ct.zeros(q.shape, sums.dtype), ct.zeros(k.shape, sums.dtype)
    d_scores, d_lower = ct.zeros(decays.shape, sums.dtype), ct.zeros(decays.shape, sums.dtype)
    d_beta, d_sums, d_last = (
        ct.zeros(sums.shape, sums.dtype),
        ct.zeros(sums.shape, sums.dtype),
        ct.zeros((), sums.dtype),
    )
    for part in range(ct.cdiv(inputs.v.shape[3], PART)):
        state, d_state = tuple(
            load_matrix(x, slot, head, (PART, inputs.keys), (part, 0)) for x in ct.static_iter(states)
        )
        v, outer, z = tuple(
            sequence.load(x, chunk, head, PART, part) for x in ct.static_iter((inputs.v, d_out, solved))
        )
        recalled = product(k, state.transpose(), dtype) * since_start
        errors, d_errors = widened(v) - recalled, widened(z) * beta
        sequence.store(found[2], chunk, head, d_errors, part)
        d_beta += _row_sums(widened(z) * errors)
        d_sums -= _row_sums(d_errors * recalled)
        updates = product(inverse, errors * beta, dtype)
        kept = _row_sums(product(k, d_state.transpose(), dtype) * updates) * until_end
        d_sums -= kept
        d_last += ct.sum(kept) + ct.sum(widened(state) * widened(d_state) * since_start[CHUNK - 1 :])
        d_scores = product(outer, updates.transpose(), dtype, d_scores)
        d_lower = product(z, updates.transpose(), dtype, d_lower)
        d_q = product(outer, state, dtype, d_q)
        d_k = product(d_errors * -since_start, state, dtype, product(updates * until_end, d_state, dtype, d_k))

    d_q *= since_start * scale
    d_scores *= decays * scale
    d_lower = ct.where(columns() < rows(), -d_lower * decays, 0)
    of_lower = d_lower * product(k, k.transpose(), dtype)
    of_decays = of_lower * beta + ct.where(columns() < rows(), d_scores * product(q, k.transpose(), dtype), 0)
    d_sums += _row_sums(d_q * widened(q)) + _row_sums(of_decays) - ct.sum(of_decays, 0)[:, None]
    d_lower *= beta
    d_k = product(d_lower, k, dtype, product(d_scores.transpose(), q, dtype, d_k))
    group, sharer = ct.divmod(head, inputs.v.shape[2] // inputs.k.shape[2])
    share = dataclasses.replace(sequence, item=sharer * inputs.k.shape[0] + sequence.item)
    share.store(found[0], chunk, group, product(d_scores, k, dtype, d_q))
    share.store(found[1], chunk, group, product(d_lower.transpose(), k, dtype, d_k))
    sequence.store(found[3], chunk, head, ct.cumsum(d_sums, 0, reverse=True) + d_last)
    sequence.store(found[4], chunk, head, d_beta + _row_sums(of_lower))
