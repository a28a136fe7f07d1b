"""Attention and its gradients.

arguments                  checks the arguments, and describes a `Problem`
planning                   chooses tiles
launches                   makes workspaces, and launches
forward, backward          the kernels, made of `scores`, `masks`, `dropout`, `exponents` and `sequences`
parameters                 those for the gradients of sinks, masks and a score function's arrays
captures                   finds the arrays that a score function captures
serving                    the forward pass over a cache
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

from hocket.ops._arrays import empty, is_array, output
from hocket.ops._attention import launches
from hocket.ops._attention.arguments import arranged
from hocket.ops._attention.forward import Statistics
from hocket.ops._attention.scores import ScoreFunction
from hocket.ops._attention.serving import launches as serving
from hocket.ops._replay import replayed
from hocket.ops._sums import sum_over


@replayed
def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: Literal["start", "end"] = "start",
    window: int | None = None,
    softcap: float | None = None,
    score_mod: ScoreFunction | None = None,
    score_args: Sequence[Any] = (),
    sinks: Any = None,
    return_lse: bool = False,
    key_lengths: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    query_scale: Any = None,
    key_scale: Any = None,
    value_scale: Any = None,
    out: Any = None,
) -> Any:
    """softmax(query @ key.T * scale) @ value, as `torch.nn.functional.scaled_dot_product_attention`.

    Arrays are (..., head, position, size). FP8 gives bfloat16. A query that sees no key gives zeros.

    Args:
        attn_mask: Bools that say which keys are seen, or numbers to add to the scores. Unlike torch's, it may be
            combined with `is_causal`.
        dropout_p: The share of the weights that are dropped, by the default generator of the arrays' library.
        align: For `is_causal` and `window`: whether the first query is level with the first key, or the last with the
            last.
        window: A query sees only keys that are fewer than this many positions away.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        score_mod: `score_mod(score, batch, head, query_index, key_index, *score_args)` gives new scores, after scaling
            and capping and before masking. It is elementwise code in the kernel language.
        sinks: For each head of queries, the score of one more key, which every query sees and which has no value.
        return_lse: Gives `(output, lse)`, with the log-sum-exp of each row's scores in float32.
        key_lengths: int32 (sequence,): how many of the keys are in use.
        page_table: int32 (sequence, pages). Keys and values are then (page, head, position, size). Needs `key_lengths`.
        cu_seqlens_q: int32 (sequence + 1,): where each sequence starts. Queries are then (position, head, size), and so
            are keys and values unless they have `key_lengths` or `page_table`.
        cu_seqlens_k: The same for keys. The default is `cu_seqlens_q`. With a `page_table` of one axis, and pages of
            one position, it says where each sequence's part of that starts.
        max_seqlen_q, max_seqlen_k: The longest packed or paged sequences, if known. They are hints, which pick tiles
            and grids.
        query_scale, key_scale, value_scale: Positive factors of those arrays, as FP8 needs. Each is a number, or
            float32 with one element or with one for each head of keys.
        out: Gets the output, and is returned. It may have any strides, and shares no memory with another argument.
    """
    q, k, v, problem = arranged(
        query,
        key,
        value,
        attn_mask,
        dropout_p,
        is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
        align=align,
        window=window,
        softcap=softcap,
        score_mod=score_mod,
        score_args=score_args,
        sinks=sinks,
        key_lengths=key_lengths,
        page_table=page_table,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        query_scale=query_scale,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    results = _attend(query, q, k, v, problem, 1 if return_lse else 0, out)
    return results if return_lse else results[0]


def _like(q: Any, problem: launches.Problem, x: Any, *inner: int) -> Any:
    """An array with the positions of the caller's queries, arranged as `q` is."""
    return None if x is None else x.swapaxes(0, 1) if problem.is_packed else x.reshape(*q.shape[:-1], *inner)


def _attend(
    query: Any, q: Any, k: Any, v: Any, problem: launches.Problem, fields: int, out: Any = None
) -> tuple[Any, ...]:
    """The output, and so many fields of `Statistics`. None is a view, which autograd would not let a caller change."""
    shape, dtype = (*query.shape[:-1], v.shape[-1]), "bfloat16" if q.itemsize == 1 else None
    how, batches = problem.scoring, (*vars(problem.query_batch).values(), *vars(problem.key_batch).values())
    inputs = query, k, v, how.mask and how.mask.values, how.sinks, *how.extras, *vars(how.scales).values(), *batches
    out = output("attention", out, q, shape, dtype, apart=inputs, rows=max(len(shape) - 3, 1))
    found = [empty(q, query.shape[:-1], "float32") for _ in range(fields)]
    statistics = Statistics(*(_like(q, problem, x) for x in found))
    attend = serving.attend if serving.takes(q, k, v, problem, fields > 1) else launches.attend
    attend(q, k, v, _like(q, problem, out, v.shape[-1]), statistics, problem)
    return out, *found


@replayed
def attention_with_statistics(
    query: Any, key: Any, value: Any, by_position: bool = False, **options: Any
) -> tuple[Any, ...]:
    """The output, and then the fields of `Statistics`. `options` has every other argument of `arranged`.

    With `by_position`, the output of a query of four axes has its positions before its heads in memory.
    """
    parts, out = arranged(query, key, value, **options), None
    if by_position:
        out = empty(query, (*query.swapaxes(1, 2).shape[:3], value.shape[-1])).swapaxes(1, 2)
    return _attend(query, *parts, 3, out)


@replayed
def attention_gradients(
    d_out: Any,
    d_lse: Any,
    out: Any,
    bases: Any,
    totals: Any,
    query: Any,
    key: Any,
    value: Any,
    *,
    in_order: bool,
    wanted: Sequence[int] = (),
    **options: Any,
) -> tuple[Any, ...]:
    """Those of the query, the key and the value. `d_lse` may be None. With `in_order`, they repeat bit for bit.

    Those of the `wanted` places among `(attn_mask, sinks, *score_args)` follow, in ascending order.
    """
    q, k, v, problem = arranged(query, key, value, **options)
    if form := serving.exclusive_form(q, k, v, problem):
        raise NotImplementedError(f"attention: there is no backward pass with {form}; detach the inputs")
    arrays = [i - 2 for i in wanted if i >= 2]
    if arrays and in_order:
        raise NotImplementedError(
            "attention: the gradients of score_args are summed in no fixed order; detach them, or pass a bias as "
            "attn_mask, or turn off torch.use_deterministic_algorithms"
        )
    if not all(is_array(problem.scoring.extras[i]) for i in arrays):
        raise ValueError("attention: a tensor of score_args that needs a gradient must be on the device of the query")
    like_q, problem = functools.partial(_like, q, problem), problem.with_rising_bounds()

    def as_given(gradient: Any, x: Any) -> Any:
        return gradient.swapaxes(0, 1) if problem.is_packed else _summed_to(gradient, query.shape[:-3], x)

    out, d_out = like_q(out, v.shape[-1]), like_q(d_out, v.shape[-1])
    statistics = Statistics(bases=like_q(bases), totals=like_q(totals))
    *found, offsets = launches.gradients(q, k, v, out, statistics, d_out, like_q(d_lse), problem, in_order)
    found, mask, d_mask = list(map(as_given, found, (query, key, value))), options["attn_mask"], None
    if 0 in wanted:
        *batch, heads, queries, keys = (1,) * (4 - mask.ndim) + tuple(mask.shape)
        d_mask = empty(mask, (1 if math.prod(batch) == 1 else len(q), heads, queries, keys))
    of_arrays = (
        launches.score_gradients((q, k, v, d_out, offsets), problem, d_mask, arrays) if arrays or 0 in wanted else []
    )
    found += [as_given(d_mask, mask)] if 0 in wanted else []
    found += [launches.sink_gradient(q, offsets, problem)] if 1 in wanted else []
    return *found, *of_arrays


def gradients_by_position(
    d_out: Any, out: Any, bases: Any, totals: Any, *heads: Any, in_order: bool, **options: Any
) -> tuple[Any, ...]:
    """For arrays of four axes. Positions come before heads in the results, of which the first may be `Unrounded`."""
    q, k, v, problem = arranged(*heads, **options)
    statistics = Statistics(bases=bases, totals=totals)
    found = launches.gradients(q, k, v, out, statistics, d_out, None, problem, in_order, rounds=False)[:3]
    return tuple(x.swapaxes(1, 2) if is_array(x) else x for x in found)


def _summed_to(gradient: Any, batch: Sequence[int], x: Any) -> Any:
    """That of an array which was broadcast to these leading axes. The first axis of `gradient` stands for them all."""
    own = (1,) * (len(batch) + 3 - x.ndim) + tuple(x.shape)
    if gradient.shape[0] != math.prod(own[:-3]):
        spread = [axis for axis, extent in enumerate(batch) if own[axis] != extent]
        gradient = sum_over(gradient.reshape(*batch, *gradient.shape[1:]), spread)
    return gradient.reshape(x.shape)
