"""Attention's arguments: checked, and brought into the one form that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from hocket.ops._arrays import FP8, broadcast_to, dtype_name, needs_gradient, require
from hocket.ops._attention import launches
from hocket.ops._attention.scores import ScoreFunction, Scoring
from hocket.ops._attention.sequences import Batch

_DTYPES = ("float16", "bfloat16", "float32", *FP8)
_LARGEST_HEAD = 256
_WIDEST_WINDOW = 1 << 30


def _check(holds: object, problem: str, error: type[Exception] = ValueError) -> None:
    if not holds:
        raise error(f"attention: {problem}")


def _refuse_together(**arguments: object) -> None:
    given = [name for name, value in arguments.items() if value is not None]
    _check(len(given) < 2, f"{' and '.join(given)} cannot be used together", NotImplementedError)


def _check_indices(name: str, x: Any, rank: int, rows: int) -> None:
    if x is not None:
        require("attention", name, x, ("int32",))
        _check(x.ndim == rank and len(x) == rows, f"{name} needs {rank} axes and {rows} rows, not {tuple(x.shape)}")


def _check_heads(q: Any, k: Any, v: Any, enable_gqa: bool) -> None:
    shapes = f"query is {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
    _check(q.shape[-1] == k.shape[-1], f"query and key need one head size, but {shapes}")
    _check(k.shape[-3:-1] == v.shape[-3:-1], f"key and value need the same heads and length, but {shapes}")
    fits = 0 < q.shape[-1] <= _LARGEST_HEAD and 0 < v.shape[-1] <= _LARGEST_HEAD
    _check(fits, f"head sizes must be from 1 to {_LARGEST_HEAD}, but {shapes}", NotImplementedError)
    if k.shape[-3] not in (1, q.shape[-3]):
        _check(enable_gqa, f"pass enable_gqa=True if query heads share keys: {shapes}")
        _check(k.shape[-3] and q.shape[-3] % k.shape[-3] == 0, f"key heads must divide query heads, but {shapes}")


def _in_four_axes(name: str, x: Any, batch: Sequence[int], inner: Sequence[int]) -> Any:
    shape = (*batch, *inner)
    fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    _check(fits, f"{name} of shape {tuple(x.shape)} does not broadcast to {shape}")
    return x if tuple(x.shape) == shape and x.ndim == 4 else broadcast_to(x, shape).reshape(math.prod(batch), *inner)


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
    return_lse: bool = False,
    key_lengths: Any = None,
    page_table: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Any:
    """softmax(query @ key.T * scale) @ value, as `torch.nn.functional.scaled_dot_product_attention`.

    Arrays are (..., head, position, size). FP8 gives bfloat16. A query that sees no key gives zeros.

    Args:
        attn_mask: Bools that say which keys are seen, or numbers to add to the scores. Unlike torch's, it may be
            combined with `is_causal`.
        dropout_p: Must be 0.
        align: For `is_causal` and `window`: whether the first query is level with the first key, or the last with the
            last.
        window: A query sees only keys that are fewer than this many positions away.
        softcap: Scores become `softcap * tanh(score / softcap)`.
        score_mod: `score_mod(score, batch, head, query_index, key_index, *score_args)` gives new scores, after scaling
            and capping and before masking. It is elementwise code in the kernel language.
        return_lse: Gives `(output, lse)`, with the log-sum-exp of each row's scores in float32.
        key_lengths: int32 (sequence,): how many of the keys are in use.
        page_table: int32 (sequence, pages). Keys and values are then (page, head, position, size). Needs `key_lengths`.
        cu_seqlens_q: int32 (sequence + 1,): where each sequence starts. Arrays are then (position, head, size).
        cu_seqlens_k: The same for keys. The default is `cu_seqlens_q`.
        max_seqlen_q, max_seqlen_k: The longest packed sequences, if known. They shrink the grid.
    """
    require("attention", "query", query, _DTYPES)
    for name, x in (("key", key), ("value", value)):
        require("attention", name, x, (dtype_name(query.dtype),))
    _check(min(query.ndim, key.ndim, value.ndim) >= 2, "query, key and value need at least two axes")
    _check(dropout_p == 0, "dropout_p is not supported; pass 0", NotImplementedError)
    _check(align in ("start", "end"), f"align must be 'start' or 'end', not {align!r}")
    _check(
        window is None or (isinstance(window, int | np.integer) and window > 0),
        f"window must be a positive integer, not {window!r}",
    )
    _check(softcap is None or 0 < softcap < math.inf, f"softcap must be positive and finite, not {softcap}")
    _check(page_table is None or key_lengths is not None, "page_table needs key_lengths")
    _check(cu_seqlens_k is None or cu_seqlens_q is not None, "cu_seqlens_k needs cu_seqlens_q")
    _check(score_mod is not None or not score_args, "score_args needs score_mod")
    _refuse_together(cu_seqlens_q=cu_seqlens_q, attn_mask=attn_mask)
    _refuse_together(cu_seqlens_q=cu_seqlens_q, page_table=page_table)
    _refuse_together(cu_seqlens_q=cu_seqlens_q, key_lengths=key_lengths)

    if cu_seqlens_q is not None:
        _check(query.ndim == key.ndim == value.ndim == 3, "with cu_seqlens_q, arrays are (position, head, size)")
        q, k, v = (x.swapaxes(0, 1) for x in (query, key, value))
        if cu_seqlens_k is None:
            cu_seqlens_k, max_seqlen_k = cu_seqlens_q, max_seqlen_q
        require("attention", "cu_seqlens_q", cu_seqlens_q, ("int32",))
        sequences = max(math.prod(cu_seqlens_q.shape), 1) - 1
        _check_indices("cu_seqlens_q", cu_seqlens_q, 1, sequences + 1)
        _check_indices("cu_seqlens_k", cu_seqlens_k, 1, sequences + 1)
        queries, keys = max_seqlen_q or len(query), max_seqlen_k or len(key)
    else:
        q, k, v = (x[None] if x.ndim == 2 else x for x in (query, key, value))
        batch = q.shape[:-3]
        q = _in_four_axes("query", q, batch, q.shape[-3:])
        if page_table is None:
            k, v = _in_four_axes("key", k, batch, k.shape[-3:]), _in_four_axes("value", v, batch, v.shape[-3:])
        sequences, queries, keys = len(q), q.shape[2], k.shape[-2]
        _check_indices("key_lengths", key_lengths, 1, sequences)
        _check_indices("page_table", page_table, 2, sequences)
        if page_table is not None:
            _check(
                k.ndim == v.ndim == 4 and keys > 0, "with page_table, key and value are (page, head, position, size)"
            )
            keys *= page_table.shape[1]
        if attn_mask is not None:
            require("attention", "attn_mask", attn_mask, ("bool", "float16", "bfloat16", "float32"))
            attn_mask = _in_four_axes("attn_mask", attn_mask, batch, (*q.shape[1:3], keys))
    _check_heads(q, k, v, enable_gqa)

    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    adds = attn_mask is not None and dtype_name(attn_mask.dtype) != "bool"
    scoring = Scoring(
        scale=scale,
        is_plain=scale > 1e-30 and softcap is None and score_mod is None and not adds,
        softcap=None if softcap is None else float(softcap),
        causal=bool(is_causal),
        window=None if window is None else min(int(window), _WIDEST_WINDOW),
        at_end=align == "end",
        mask=attn_mask,
        extras=tuple(score_args),
        group=q.shape[-3] // max(k.shape[-3], 1),
    )
    batches = Batch(cu_seqlens_q), Batch(cu_seqlens_k, key_lengths, page_table)
    problem = launches.Problem(sequences, queries, keys, *batches, scoring, score_mod)

    _check(
        not needs_gradient(attn_mask, *score_args),
        "attn_mask and score_args get no gradient; detach them",
        NotImplementedError,
    )
    if needs_gradient(q, k, v):
        from hocket.ops._attention.autograd import Attention

        _check(q.itemsize > 1, "FP8 has no backward pass; detach the inputs", NotImplementedError)
        _check(page_table is None, "page_table has no backward pass; detach the inputs", NotImplementedError)
        out, lse = Attention.apply(q, k, v, problem)
    else:
        out, lse = launches.attend(q, k, v, problem, return_lse)

    def as_given(x: Any, *inner: int) -> Any:
        return x.swapaxes(0, 1) if problem.is_packed else x.reshape(*query.shape[:-1], *inner)

    return (as_given(out, v.shape[-1]), as_given(lse)) if return_lse else as_given(out, v.shape[-1])
