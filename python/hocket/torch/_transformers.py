"""Hocket's attention for Hugging Face Transformers, which this imports.

Masks are those that Transformers makes for PyTorch's own attention: None where the module's causality says all, and
otherwise bools for every query and key. Those are right whatever a model does to them, but the kernel would visit every
tile of scores to read them. So a mask that is only causal, with perhaps a window and padding, carries a note that says
so. A mask that a model derives from it is a new tensor, which has no note.
"""

from __future__ import annotations

from typing import Any

from transformers import AttentionInterface, masking_utils

from hocket import ops

_NOTE = "_hocket_causal"
_REFUSED = {
    "s_aux": "attention sinks",
    "position_bias": "a learned position bias",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cache": "a paged cache",
}


def _mask(**arguments: Any) -> Any:
    mask = masking_utils.sdpa_mask(**arguments)
    window, padding = arguments.get("local_size"), arguments.get("attention_mask")
    first, keys = arguments.get("kv_offset", 0), arguments["kv_length"]
    end = arguments.get("q_offset", 0) + arguments["q_length"]  # a tensor, if the cache is static
    # Transformers allows this only if nothing but a window or chunks is laid over causality.
    is_causal = arguments.get("allow_is_causal_skip", False)
    is_chunked = window is not None and getattr(arguments.get("config"), "attention_chunk_size", None) == window
    if mask is not None and is_causal and not is_chunked and isinstance(end, int) and end == first + keys:
        if padding is not None and (masking_utils.is_tracing(padding) or not padding.all()):
            padding = masking_utils.prepare_padding_mask(padding, keys, first)[:, None, None, first:end]
        else:
            padding = None
        setattr(mask, _NOTE, (window, padding))
    return mask


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Any, None]:
    for name, meaning in _REFUSED.items():
        if others.get(name) is not None:
            raise NotImplementedError(f'Hocket\'s attention does not support {meaning} ({name}); use "eager"')
    if dropout:
        raise NotImplementedError("Hocket's attention has no dropout; set the model's attention dropout to 0")

    options: dict[str, Any] = {"attn_mask": attention_mask}
    if attention_mask is None:
        if query.shape[2] > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
            options = {"is_causal": True}
    elif hasattr(attention_mask, _NOTE):
        window, padding = getattr(attention_mask, _NOTE)
        options = {"attn_mask": padding, "is_causal": True, "align": "end", "window": window}
    out = ops.attention(query, key, value, scale=scaling, softcap=softcap, enable_gqa=True, **options)
    return out.transpose(1, 2).contiguous(), None


def register() -> None:
    AttentionInterface.register("hocket", _attention)
    masking_utils.AttentionMaskInterface.register("hocket", _mask)
