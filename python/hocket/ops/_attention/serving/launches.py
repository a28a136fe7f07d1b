"""Makes the queue and the room for partial results, and launches the kernels as `planning` says."""

from __future__ import annotations

import sys
from typing import Any

import hocket as ct
from hocket.ops._arrays import address_of, empty, is_tensor, largest_cluster, launch, sm_count, strides_of
from hocket.ops._attention.forward import Statistics
from hocket.ops._attention.launches import Problem
from hocket.ops._attention.serving import kernels, planning, queues
from hocket.ops._attention.serving.tiles import Call, PagedCall

_LATENT_UNIT = 64  # columns, of which a latent cache has a whole number
_MERGES_ON_SM = 8
_WIDEST_ELSEWHERE = 256  # of heads


def _is_latent(k: Any, v: Any) -> bool:
    """Whether the values are a view of the first columns of the keys, as in multi-head latent attention."""
    is_view = address_of(k) == address_of(v) != 0 and strides_of(k) == strides_of(v)
    return is_view and v.shape[-1] < k.shape[-1] and v.shape[-1] % _LATENT_UNIT == 0


def _is_in_order(q: Any) -> bool:
    return is_tensor(q) and sys.modules["torch"].are_deterministic_algorithms_enabled()


def exclusive_form(q: Any, k: Any, v: Any, problem: Problem) -> str | None:
    """What the call has that only these kernels take, if anything. They have no mask, dropout or gradients."""
    forms = {
        f"heads of over {_WIDEST_ELSEWHERE}": max(k.shape[-1], v.shape[-1]) > _WIDEST_ELSEWHERE,
        "an FP8 cache under wider queries": q.itemsize != k.itemsize,
        "query_scale, key_scale or value_scale": any(x is not None for x in vars(problem.scoring.scales).values()),
        "cu_seqlens_q with key_lengths or page_table": problem.is_packed and problem.key_batch.is_cache,
    }
    return next((name for name, is_given in forms.items() if is_given), None)


def takes(q: Any, k: Any, v: Any, problem: Problem, may_train: bool) -> bool:
    how, form = problem.scoring, exclusive_form(q, k, v, problem)
    if how.mask is not None or how.dropout is not None:
        if form is not None:
            name = "dropout_p" if how.mask is None else "attn_mask"
            raise NotImplementedError(f"attention: {name} cannot be used with {form}")
        return False
    if form is not None or problem.key_batch.pages is not None:
        return True
    if problem.key_batch.lengths is None or (may_train and q.itemsize == 4):  # see `_unsplit_tiles` of `planning`
        return False
    return _is_in_order(q) or problem.queries * how.group <= planning.MIDDLING


def _sizes(q: Any, k: Any, v: Any, is_latent: bool, problem: Problem) -> planning.Sizes:
    how = problem.scoring
    return planning.Sizes(
        sequences=max(problem.sequences, 1),
        heads=q.shape[-3],
        group=how.group,
        queries=problem.queries,
        keys=problem.keys if how.window is None else min(problem.keys, how.window * (1 if how.causal else 2)),
        depth=k.shape[-1],
        width=v.shape[-1],
        is_latent=is_latent,
        itemsize=q.itemsize,
        key_itemsize=k.itemsize,
        in_order=_is_in_order(q),
        sms=sm_count(q),
        largest_cluster=largest_cluster(q),
    )


def _queue(like: Any, tiles: int, shares: int) -> queues.Queue:
    records = empty(like, (2 + shares + queues.most_pieces(tiles, shares), queues.FIELDS), "int32")
    return queues.Queue(records[2 + shares :], records[2 : 2 + shares], records[0], records[1], shares)


def _partials(like: Any, plan: planning.Plan, bands: int) -> kernels.Partials:
    shape = queues.most_slots(plan.shares), bands, plan.tiling.rows
    statistics = empty(like, (2, *shape, 1), "float32")
    return kernels.Partials(empty(like, (*shape, plan.tiling.width), "float32"), statistics[0], statistics[1])


def attend(q: Any, k: Any, v: Any, out: Any, statistics: Statistics, problem: Problem) -> None:
    if 0 in q.shape[:-1]:
        return
    is_latent = _is_latent(k, v)
    k = k[..., v.shape[-1] :] if is_latent else k
    sizes = _sizes(q, k, v, is_latent, problem)
    plan = planning.plan(sizes)
    T, batches = plan.tiling, (problem.query_batch.with_margins(), problem.key_batch)
    call = (Call if problem.key_batch.pages is None else PagedCall)(
        q,
        k,
        v,
        out,
        statistics.lse,
        statistics.bases,
        statistics.totals,
        *batches,
        problem.scoring,
        problem.function,
        T,
    )
    tiles, bands, sequences = problem.grid(sizes.queries, T.positions, sizes.heads // T.heads)
    if plan.blocks == 0:
        launch(q, (tiles, bands, sequences), kernels.on_grid(plan.schedule), (call,), early=True)
        return

    tiles = q.shape[-2] // T.positions + sequences if problem.is_packed else tiles * sequences
    queue, partials = _queue(q, tiles, plan.shares), _partials(q, plan, bands)
    launch(q, (sequences,), queues.list_pieces, (call, queue), early=True)
    launch(q, (plan.blocks,), kernels.from_queue(plan.schedule), (call, queue, partials), early=True)
    if plan.shares > 1:
        runs = ct.cdiv(min(sizes.queries, T.positions) * T.heads, plan.merged[1])
        grid = runs, bands, min(ct.cdiv(_MERGES_ON_SM * sizes.sms, runs * bands), plan.shares, tiles)
        launch(q, grid, kernels.merge_pieces, (call, queue, partials, *plan.merged), early=True)
