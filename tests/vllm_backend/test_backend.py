"""vLLM's own attention layer on Hocket's back end. It needs vLLM, which CI lacks: see docs/vllm.md."""

import itertools

import numpy as np
import pytest

pytest.importorskip("vllm")

import torch
from vllm.config import AttentionConfig, CacheConfig, DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata

from hocket.vllm import register

from ..ops.attention_reference import Reference, assert_close

HEADS, KEY_HEADS, SIZE, PAGE = 4, 2, 64, 16
TABLE = torch.tensor([[5, 2, 7], [1, 6, 3], [4, 0, 0]], dtype=torch.int32)
STEPS = (20, 9, 0), (1, 30, 5), (1, 1, 1)  # the new tokens of each request
PADDING = 3
SLOPES, SINKS = [0.5, 0.1, 0.02, 0.0], torch.tensor([2.0, -1.0, 0.0, 4.0])
LAYERS = {
    "plain": ("auto", {}, {}),
    "window and cap": ("auto", {"per_layer_sliding_window": 7, "logits_soft_cap": 2.0}, {"window": 7, "softcap": 2.0}),
    "sinks": ("auto", {"sinks": SINKS}, {"sinks": SINKS.numpy()}),
    "alibi": ("auto", {"alibi_slopes": SLOPES}, {"score": lambda s, b, h, q, k: s + np.array(SLOPES)[h] * k}),
    "e4m3": ("fp8", {}, {}),
    "e5m2": ("fp8_e5m2", {}, {}),
}


@pytest.fixture(scope="module")
def backend_class():
    load_general_plugins()
    return AttentionConfig(backend="hocket").backend.get_class()


def test_the_entry_point_registers_a_valid_back_end(backend_class):
    register()
    settings = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "fp8", "block_size": 16, "has_sink": True}
    settings |= {"use_sparse": False, "use_mm_prefix": False, "use_per_head_quant_scales": True, "attn_type": "decoder"}
    settings |= {"device_capability": DeviceCapability(9, 0), "has_sliding_window": True}
    assert backend_class.validate_configuration(use_mla=False, **settings) == []
    assert backend_class.validate_configuration(use_mla=True, **settings) == ["MLA not supported"]
    assert backend_class.get_builder_cls().get_cudagraph_support(None, None) == AttentionCGSupport.ALWAYS


def metadata(past, new):
    """Padded with tokens and a request, as for a graph."""
    lengths = [before + count for before, count in zip(past, new, strict=True)]
    places = [(i, at) for i, ends in enumerate(zip(past, lengths, strict=True)) for at in range(*ends)]
    slots = [TABLE[i, at // PAGE] * PAGE + at % PAGE for i, at in places] + [-1] * PADDING
    starts = torch.tensor([0, *itertools.accumulate((*new, 0))], dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=torch.tensor([*lengths, 0], dtype=torch.int32),
        num_reqs=len(new) + 1,
        num_actual_tokens=len(slots),
        max_query_len=max(new),
        max_seq_len=max(lengths),
        block_table_tensor=torch.cat([TABLE, TABLE[:1] * 0]),
        slot_mapping=torch.tensor(slots),
    )


def rounded(x, scale, dtype):
    """In float64, as (1, head, position, size)."""
    x = x if dtype is None else (x.float() / scale).to(dtype).double() * scale
    return x.double().unflatten(1, (-1, SIZE)).transpose(0, 1)[None].numpy()


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_serves_prefill_mixed_and_decoding_steps(backend_class, name):
    cache_dtype, arguments, meaning = LAYERS[name]
    config = VllmConfig(device_config=DeviceConfig("cpu"))
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        arguments = arguments | {"cache_config": CacheConfig(cache_dtype=cache_dtype), "attn_backend": backend_class}
        layer = Attention(HEADS, SIZE, SIZE**-0.5, KEY_HEADS, prefix="layers.0", **arguments)
    fp8, scales = layer.impl.fp8, (0.25, 0.5, 4.0)
    for buffer, scale in zip((layer._q_scale, layer._k_scale, layer._v_scale), scales, strict=True):
        buffer.fill_(scale)
    cache = torch.full((8, PAGE, KEY_HEADS, 2 * SIZE), torch.nan).to(fp8 or torch.bfloat16).transpose(1, 2)
    layer.kv_cache = cache.view(torch.uint8) if fp8 else cache
    builder = backend_class.get_builder_cls()(None, [layer.layer_name], config, torch.device("cpu"))

    history = [torch.zeros(0, 2 * KEY_HEADS * SIZE).bfloat16()] * len(TABLE)
    for new, build in zip(
        STEPS, [lambda x: builder.build(0, x)] * 2 + [builder.build_for_cudagraph_capture], strict=True
    ):
        batch = metadata([len(x) for x in history], new)
        q, kv = torch.randn(sum(new) + PADDING, 2 * HEADS * SIZE).bfloat16().chunk(2, 1)
        with set_forward_context({"layers.0": build(batch)}, config, slot_mapping={"layers.0": batch.slot_mapping}):
            out = layer(q.contiguous(), *kv.chunk(2, 1))
        assert not out[sum(new) :].any()
        for i, rows in enumerate(itertools.starmap(slice, itertools.pairwise(batch.query_start_loc[:-1].tolist()))):
            history[i] = torch.cat([history[i], kv[rows]])
            dtypes = fp8 if layer.query_quant else None, fp8, fp8
            arrays = map(rounded, (q[rows], *history[i].chunk(2, 1)), scales, dtypes)
            if new[i]:
                expected = Reference(*arrays, is_causal=True, align="end", **meaning).out
                assert_close(rounded(out[rows], 1, None), expected, tolerance=2**-6)
