"""Attention's arguments: checked, and brought into the one form that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

from hocket.ops._arrays import FP8, broadcast_to, dtype_name, is_array, random_words, require
from hocket.ops._attention import launches
from hocket.ops._attention.masks import Mask
from hocket.ops._attention.scores import Scales, ScoreFunction, Scoring
from hocket.ops._attention.sequences import Batch
from hocket.ops._scalars import beside, integer, real, sent

_DTYPES = ("float16", "bfloat16", "float32", *FP8)
_LARGEST_KEY, _LARGEST_VALUE = 576, 512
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
    fits = 0 < q.shape[-1] <= _LARGEST_KEY and 0 < v.shape[-1] <= _LARGEST_VALUE
    limits = f"head sizes must be from 1 to {_LARGEST_KEY}, and at most {_LARGEST_VALUE} for values"
    _check(fits, f"{limits}, but {shapes}", NotImplementedError)
    if k.shape[-3] not in (1, q.shape[-3]):
        _check(k.shape[-3] and q.shape[-3] % k.shape[-3] == 0, f"key heads must divide query heads, but {shapes}")
        _check(enable_gqa, f"pass enable_gqa=True if query heads share keys: {shapes}")


def _check_pages(key: Any, value: Any, table: Any, sequences: int | None) -> None:
    """With no `sequences`, the table is packed."""
    is_paged = key.ndim == value.ndim == 4 and key.shape[2] > 0
    _check(is_paged, "with page_table, key and value are (page, head, position, size)")
    _check(len(key) == len(value), f"key has {len(key)} pages, but value has {len(value)}")
    if sequences is not None:
        _check_indices("page_table", table, 2, sequences)
        return
    require("attention", "page_table", table, ("int32",))
    shapes = f"page_table is {tuple(table.shape)} and key {tuple(key.shape)}"
    _check(
        table.ndim == key.shape[2] == 1,
        f"with cu_seqlens_k, a table of one axis lists pages of one position, but {shapes}",
    )


def _in_four_axes(name: str, x: Any, batch: Sequence[int], inner: Sequence[int]) -> Any:
    shape = (*batch, *inner)
    fits = x.ndim <= len(shape) and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False))
    _check(fits, f"{name} of shape {tuple(x.shape)} does not broadcast to {shape}")
    return x if tuple(x.shape) == shape and x.ndim == 4 else broadcast_to(x, shape).reshape(math.prod(batch), *inner)


def _longest(name: str, hint: Any, rows: int) -> int:
    """Only the grid depends on it. An array is not read, since that would wait for the GPU."""
    return rows if hint is None or is_array(hint) else min(max(integer("attention", name, hint), 1), rows)


def positive_scale(name: str, x: float) -> float:
    if not 0 < x < math.inf:
        raise ValueError(f"attention: {name} must be positive and finite, not {x}")
    return x


def _scale(name: str, x: Any, k: Any) -> Any:
    x, heads = beside(x, k), k.shape[-3]
    if is_array(x):
        require("attention", name, x, ("float32",))
        fits = tuple(x.shape) in ((), (1,), (heads,))
        _check(fits, f"{name} needs one number, or one for each of {heads} key heads, not {tuple(x.shape)}")
        return broadcast_to(x, (heads,))
    return None if x is None else positive_scale(name, real("attention", name, x))


def arranged(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
    align: Literal["start", "end"],
    window: int | None,
    softcap: float | None,
    score_mod: ScoreFunction | None,
    score_args: Sequence[Any],
    sinks: Any,
    key_lengths: Any,
    page_table: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seeds: Any = None,
    query_scale: Any,
    key_scale: Any,
    value_scale: Any,
) -> tuple[Any, Any, Any, launches.Problem]:
    """`seeds` has an int64 for the dropout of each head of each sequence. By default they are drawn."""
    require("attention", "query", query, _DTYPES)
    require("attention", "key", key, (dtype_name(query.dtype), *(FP8 if query.itemsize == 2 else ())))
    require("attention", "value", value, (dtype_name(key.dtype),))
    _check(min(query.ndim, key.ndim, value.ndim) >= 2, "query, key and value need at least two axes")
    dropout_p = real("attention", "dropout_p", dropout_p)
    _check(0 <= dropout_p <= 1, f"dropout_p must lie between 0 and 1, not {dropout_p}")
    _check(align in ("start", "end"), f"align must be 'start' or 'end', not {align!r}")
    window = None if window is None else integer("attention", "window", window)
    softcap = None if softcap is None else real("attention", "softcap", softcap)
    _check(window is None or window > 0, f"window must be a positive integer, not {window}")
    _check(softcap is None or 1e-30 < softcap < 1e30, f"softcap must lie between 1e-30 and 1e30, not {softcap}")
    has_lengths = key_lengths is not None or cu_seqlens_k is not None
    _check(page_table is None or has_lengths, "page_table needs key_lengths, or cu_seqlens_k if it is packed")
    _check(cu_seqlens_k is None or cu_seqlens_q is not None, "cu_seqlens_k needs cu_seqlens_q")
    _check(score_mod is not None or not score_args, "score_args needs score_mod")
    _refuse_together(cu_seqlens_q=cu_seqlens_q, attn_mask=attn_mask)
    _refuse_together(cu_seqlens_k=cu_seqlens_k, key_lengths=key_lengths)

    if cu_seqlens_q is not None:
        _check(query.ndim == 3, "with cu_seqlens_q, query is (position, head, size)")
        require("attention", "cu_seqlens_q", cu_seqlens_q, ("int32",))
        q, sequences = query.swapaxes(0, 1), max(math.prod(cu_seqlens_q.shape), 1) - 1
        _check_indices("cu_seqlens_q", cu_seqlens_q, 1, sequences + 1)
        if max_seqlen_q is None and (key_lengths is not None or page_table is not None):
            max_seqlen_q = len(query) - sequences + 1  # if no sequence is empty
        batch, queries = (sequences,), _longest("max_seqlen_q", max_seqlen_q, len(query))
        if not has_lengths:
            cu_seqlens_k, max_seqlen_k = cu_seqlens_q, max_seqlen_q
    else:
        q = query[None] if query.ndim == 2 else query
        batch = q.shape[:-3]
        q = _in_four_axes("query", q, batch, q.shape[-3:])
        sequences, queries = len(q), q.shape[2]

    _check_indices("cu_seqlens_k", cu_seqlens_k, 1, sequences + 1)
    _check_indices("key_lengths", key_lengths, 1, sequences)
    if page_table is not None:
        _check_pages(key, value, page_table, None if cu_seqlens_k is not None else sequences)
        k, v, keys = key, value, key.shape[2] * page_table.shape[-1]
    elif cu_seqlens_k is not None:
        _check(key.ndim == value.ndim == 3, "with cu_seqlens_q, arrays are (position, head, size)")
        k, v, keys = key.swapaxes(0, 1), value.swapaxes(0, 1), len(key)
    else:
        k, v = (x[None] if x.ndim == 2 else x for x in (key, value))
        k, v = _in_four_axes("key", k, batch, k.shape[-3:]), _in_four_axes("value", v, batch, v.shape[-3:])
        keys = k.shape[2]
    if attn_mask is not None:
        require("attention", "attn_mask", attn_mask, ("bool", "float16", "bfloat16", "float32"))
        attn_mask = _in_four_axes("attn_mask", attn_mask, batch, (*q.shape[1:3], keys))
    elif cu_seqlens_q is not None or (page_table is not None and dropout_p == 0):
        keys = _longest("max_seqlen_k", max_seqlen_k, keys)
    _check_heads(q, k, v, enable_gqa)
    if sinks is not None:
        require("attention", "sinks", sinks, ("float16", "bfloat16", "float32"))
        _check(
            sinks.shape == q.shape[-3:-2],
            f"sinks needs one number for each of {q.shape[-3]} heads, not {tuple(sinks.shape)}",
        )
    dropout = None
    if dropout_p > 0:
        seeds = random_words(q, q.shape[:-2]) if seeds is None else seeds.reshape(q.shape[:-2])
        dropout = launches.drawn_dropout(dropout_p, seeds, q.shape[-2], keys if cu_seqlens_q is None else k.shape[-2])

    scale = q.shape[-1] ** -0.5 if scale is None else real("attention", "scale", scale)
    adds = attn_mask is not None and dtype_name(attn_mask.dtype) != "bool"
    is_changed = adds or score_mod is not None
    scoring = Scoring(
        scale=scale,
        ends_scaled=(softcap is not None or 1e-30 < scale < 1e30) and not is_changed,
        is_changed=is_changed,
        is_precise=query.itemsize == 4,
        softcap=softcap,
        causal=bool(is_causal),
        window=None if window is None else min(window, _WIDEST_WINDOW),
        at_end=align == "end",
        mask=None if attn_mask is None else Mask(attn_mask),
        extras=tuple(sent(beside(x, query), query) for x in score_args),
        group=q.shape[-3] // max(k.shape[-3], 1),
        sinks=sinks,
        dropout=dropout,
        scales=Scales(
            _scale("query_scale", query_scale, k),
            _scale("key_scale", key_scale, k),
            _scale("value_scale", value_scale, k),
        ),
    )
    batches = Batch(cu_seqlens_q), Batch(cu_seqlens_k, key_lengths, page_table, 0 if page_table is None else k.shape[2])
    return q, k, v, launches.Problem(sequences, queries, keys, *batches, scoring, score_mod)
