"""The three classes of which vLLM makes an attention back end."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import hocket as ct
from hocket import ops
from hocket.vllm._cache import append

_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LARGEST_HEAD = 512


@dataclasses.dataclass(frozen=True)
class Step:
    """One batch, for all layers. `options` are keywords of `ops.attention`."""

    num_actual_tokens: int
    options: dict[str, Any]


def _rounded(hint: int) -> int:
    """Steps whose hints are equal repeat a call that `ops` has remembered."""
    return 1 << max(hint - 1, 0).bit_length()


class HocketBuilder(AttentionMetadataBuilder[Step]):  # type: ignore[misc]
    """It has no state: kernels read the lengths from vLLM's own buffers, which a graph finds in the same places."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if not isinstance(batch.causal, bool):
            raise NotImplementedError("Hocket's attention is causal for all requests of a batch, or for none")
        options = {
            "is_causal": batch.causal,
            "cu_seqlens_q": batch.query_start_loc[: batch.num_reqs + 1],
            "key_lengths": batch.seq_lens[: batch.num_reqs],
            "page_table": batch.block_table_tensor[: batch.num_reqs],
            "max_seqlen_q": batch.max_query_len,
            "max_seqlen_k": _rounded(batch.max_seq_len),
        }
        return Step(batch.num_actual_tokens, options)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        """The graph will meet longer sequences than those with which it is captured."""
        step = self.build(0, common_attn_metadata)
        return dataclasses.replace(step, options=step.options | {"max_seqlen_k": None})


def _alibi(score: ct.Tile, batch: Any, head: Any, query: Any, key: Any, slopes: Any, starts: Any, lengths: Any) -> Any:
    past = ct.gather(lengths, batch) - (ct.gather(starts, batch + 1) - ct.gather(starts, batch))
    return score - ct.gather(slopes, head) * abs(past + query - key)


class HocketImpl(AttentionImpl[Step]):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Any = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.fp8 = _FP8.get(kv_cache_dtype)
        # Queries in FP8 spare the widening of the keys, but they give bfloat16.
        self.supports_quant_query_input = (
            self.fp8 == torch.float8_e4m3fn and torch.get_default_dtype() == torch.bfloat16
        )

    def _caches(self, kv_cache: Any) -> tuple[Any, Any]:
        """vLLM's one tensor is (page, head, position, key and value)."""
        both = kv_cache if self.fp8 is None else kv_cache.view(self.fp8)
        return both[..., : self.head_size], both[..., self.head_size :]

    def do_kv_cache_update(self, layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
        scales = None if self.fp8 is None else (layer._k_scale, layer._v_scale)
        append((key, value), self._caches(kv_cache), scales, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Any,
        key: Any,
        value: Any,
        kv_cache: Any,
        attn_metadata: Step | None,
        output: Any,
        output_scale: Any = None,
        output_block_scale: Any = None,
    ) -> Any:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Hocket's attention does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        tokens, options = attn_metadata.num_actual_tokens, dict(attn_metadata.options)
        if self.fp8 is not None:
            options |= {"key_scale": layer._k_scale, "value_scale": layer._v_scale}
            options["query_scale"] = layer._q_scale if query.dtype == self.fp8 else None
        if self.slopes is not None:
            self.slopes = self.slopes.to(query.device)
            options |= {
                "score_mod": _alibi,
                "score_args": (self.slopes, options["cu_seqlens_q"], options["key_lengths"]),
            }
        ops.attention(
            query[:tokens],
            *self._caches(kv_cache),
            scale=self.scale,
            enable_gqa=True,
            align="end",
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
            out=output[:tokens],
            **options,
        )
        return output


def _yes(_: type) -> bool:
    return True


class HocketBackend(AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *_FP8]
    forward_includes_kv_cache_update = False

    supports_sink: Any = classmethod(_yes)
    supports_sliding_window: Any = classmethod(_yes)
    supports_non_causal: Any = classmethod(_yes)
    supports_per_head_quant_scales: Any = classmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "HOCKET"

    @staticmethod
    def get_impl_cls() -> type[HocketImpl]:
        return HocketImpl

    @staticmethod
    def get_builder_cls() -> type[HocketBuilder]:
        return HocketBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= _LARGEST_HEAD

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)
