"""Attention for the continuous batching of Transformers, whose cache has a row for each position."""

from __future__ import annotations

from typing import Any

from hocket import ops


def attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    *,
    cache: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Any = None,
    **batch: Any,
) -> tuple[Any, None]:
    """The arrays are (1, head, position, size), with all requests packed along the positions."""
    if cache is None:
        raise ValueError('"paged|hocket" serves only continuous batching, such as generate_batch; use "hocket"')
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    reads, writes, window = batch["read_index"], batch["write_index"], cache.sliding_windows[module.layer_idx]
    is_sliding = window != 1
    starts, longest = batch["cu_seq_lens_k"], batch["max_seqlen_k"]
    if isinstance(starts, dict):
        kind = "sliding_attention" if is_sliding else "full_attention"
        starts, longest = starts[kind], longest[kind]

    if is_sliding or reads[group].numel() == 0:  # a ring's new rows overwrite some that are still to be read
        table, (keys, values) = None, cache.update(key, value, module.layer_idx, reads, writes)
    else:
        cache.update(key, value, module.layer_idx, [each[:0] for each in reads], writes)
        table, keys, values = (
            reads[group].int(),
            cache.key_cache[layer][:, :, None],
            cache.value_cache[layer][:, :, None],
        )
    out = ops.attention(
        query[0].transpose(0, 1),
        keys,
        values,
        is_causal=True,
        align="end",
        enable_gqa=True,
        scale=scaling,
        window=window if is_sliding else None,
        softcap=softcap,
        sinks=s_aux,
        page_table=table,
        cu_seqlens_q=batch["cu_seq_lens_q"],
        cu_seqlens_k=starts,
        max_seqlen_q=batch["max_seqlen_q"],
        max_seqlen_k=longest,
    )
    return out[None], None
