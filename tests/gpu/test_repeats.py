"""Each op of the library gives the same bits, call after call, while another stream competes for the SMs and memory."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers

import hocket as ct
from hocket import ops
from hocket.torch import accelerate

from ..ops.test_costs import kernels_missing_from

pytestmark = pytest.mark.backends("gpu")
e4m3 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def scales(*shape):
    return torch.rand(shape, device="cuda") + 0.5


def int32(values):
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


# ---- Each of these makes the arguments of a call, and returns a function that makes the call.


def call(op, *shapes, dtype=torch.bfloat16, **options):
    return functools.partial(op, *(normal(*shape, dtype=dtype) for shape in shapes), **options)


def backward(op, *shapes, **options):
    """It gives the gradient of each array."""
    inputs = [normal(*shape).requires_grad_() for shape in shapes]
    out = op(*inputs, **options)
    return functools.partial(torch.autograd.grad, out, inputs, torch.randn_like(out), retain_graph=True)


def with_residual(sums, residual):
    return sums + residual, sums > 0


def fused():
    options = {"epilogue": with_residual, "extras": (normal(3000, 2048),), "out_dtype": (None, torch.bool)}
    return call(ops.matmul, (3000, 256), (256, 2048), **options)


def scaled(left, right, rows=2000, **options):
    x, (b, b_scales, *whole) = normal(rows, 1024), ops.quantize(normal(4096, 1024), right)
    a, *a_scales = ops.quantize(x, left) if left else (x, None)
    return functools.partial(ops.scaled_mm, a, b.T, a_scales, [b_scales.T, *whole], **options)


def quantized(format):
    return call(ops.quantize, (2000, 1024), format=format)


ENDS = 300, 300, 1037, 2000


def weight_of_4_bits(*batch, format="gptq"):
    if format == "nvfp4":
        values, *all_scales = quantized(format)()
        return functools.partial(ops.pack_weight, values, all_scales, format=format)
    values = torch.randint(-(2**31), 2**31, (*batch, 1024 // 8, 2048), dtype=torch.int32, device="cuda")
    return functools.partial(ops.pack_weight, values, normal(*batch, 1024 // 128, 2048), format=format)


def grouped(make, *shapes):
    return make(ops.grouped_mm, *shapes, offs=int32(ENDS))


def scaled_grouped():
    a, b = normal(2048, 512, dtype=e4m3), normal(4, 2048, 512, dtype=e4m3).mT
    return functools.partial(ops.scaled_grouped_mm, a, b, scales(2048), scales(4, 2048), int32(ENDS))


def scaled_groups_of_blocks():
    (a, a_scales), (b, b_scales) = (ops.quantize(normal(rows, 512), "mxfp8") for rows in (2048, 4 * 1024))
    operands = a, b.view(4, 1024, 512).mT, a_scales, ops.swizzle_scales(b_scales).view(4, -1)
    return functools.partial(ops.scaled_grouped_mm, *operands, int32(ENDS), swizzled=(False, True))


def experts(x, logits, up, down, bias):
    weights, chosen = ops.route(logits, 4)
    return ops.experts(x, chosen, weights, up, down, bias)


def mixture(make):
    return make(experts, (2000, 512), (2000, 16), (16, 1024, 512), (16, 512, 512), (16, 1024))


def delta_rule(make):
    def rule(q, k, v, g, beta):
        return ops.gated_delta_rule(q, k / 16, v, -g.abs(), beta.sigmoid())[0]

    return make(rule, *[(2, 1000, 8, 128)] * 3, *[(2, 1000, 8)] * 2)


def loss(make, op, *shapes, **options):
    return make(op, *shapes, target=torch.randint(8000, shapes[0][:1], device="cuda"), **options)


def attention(make=call, size=128, **options):
    return make(ops.attention, (2, 8, 1500, size), (2, 2, 1500, size), (2, 2, 1500, size), enable_gqa=True, **options)


def alibi(score, batch, head, query, key, slopes):
    return score - ct.gather(slopes, head) * abs(query - key)


def packed(make):
    options = {"cu_seqlens_q": int32((0, 700, 700, 2013, 3000)), "max_seqlen_q": 1313, "is_causal": True}
    return make(ops.attention, *[(3000, 8, 128)] * 3, **options)


def decoding(cache, **options):
    lengths = int32((4096, 1, 1777, 3000))
    return call(ops.attention, (4, 16, 1, 128), cache, cache, enable_gqa=True, key_lengths=lengths, **options)


def paged(sequences, queries, keys):
    table = torch.randperm(sequences * keys // 64).view(sequences, -1)
    lengths, cache = torch.randint(queries, keys + 1, (sequences,)), (table.numel(), 8, 64, 128)
    options = {"key_lengths": int32(lengths), "page_table": int32(table), "is_causal": True, "align": "end"}
    return call(ops.attention, (sequences, 32, queries, 128), cache, cache, enable_gqa=True, **options)


def learned_scores(q, k, v, bias, sinks):
    return ops.attention(q, k, v, bias, 0.1, sinks=sinks)


def projections(tokens):
    cache = dict(zip(("keys", "values"), normal(2, 1, 8, 2048, 128), strict=True))
    options = {"cos": normal(128), "sin": normal(128), "rms_norm": (normal(2048), 1e-5), "settled": True}
    return call(ops.qkv, (tokens, 2048), (4096, 2048), **cache, **options)


def training(name, **options):
    """The gradients of an accelerated layer, whose kernels no op of the library shows."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=1, vocab_size=8000, **sizes)
    model = accelerate(transformers.AutoModelForCausalLM.from_config(config).to("cuda", torch.bfloat16), **options)
    tokens, weights = torch.randint(8000, (2, 1000), device="cuda"), list(model.model.parameters())
    return lambda: torch.autograd.grad(model.train()(tokens, labels=tokens).loss, weights)


def layer_norm(x, weight, bias):
    return ops.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x, weight):
    return ops.rms_norm(x, weight.shape, weight)


CASES = {
    "matmul": lambda: call(ops.matmul, (4000, 512), (512, 4096)),
    "matmul, deep": lambda: call(ops.matmul, (2048, 4096), (4096, 4096)),
    "matmul, few rows": lambda: call(ops.matmul, (16, 4096), (4096, 4096)),
    "matmul, split": lambda: call(ops.matmul, (128, 16384), (16384, 256)),
    "matmul, split and merged": lambda: call(ops.matmul, (64, 131072), (131072, 64)),
    "matmul, unaligned": lambda: call(ops.matmul, (1001, 515), (515, 1003), dtype=torch.float16),
    "matmul, batched": lambda: call(ops.matmul, (40, 300, 128), (40, 128, 256)),
    "matmul, float32": lambda: call(ops.matmul, (500, 256), (256, 512), dtype=torch.float32),
    "matmul, float32 in pairs": lambda: call(ops.matmul, (1000, 2048), (2048, 2048), dtype=torch.float32),
    "matmul, epilogue": fused,
    "linear": lambda: call(ops.linear, (4000, 512), (2048, 512), (2048,), activation="gelu"),
    "linear, backward": lambda: backward(ops.linear, (2000, 512), (1024, 512), (1024,), activation="silu"),
    "linear, served": lambda: call(ops.linear, (16, 8192), (4096, 8192), residual=normal(16, 4096), settled=True),
    "linear, 4 bits": lambda: call(ops.linear, (16, 1024), weight=weight_of_4_bits()()),
    "pack_weight": weight_of_4_bits,
    "pack_weight, nvfp4": lambda: weight_of_4_bits(format="nvfp4"),
    "unpack_weight": lambda: functools.partial(ops.unpack_weight, weight_of_4_bits()(), torch.bfloat16),
    "qkv": lambda: projections(5),
    "qkv, prefill": lambda: projections(2000),
    "sample": lambda: call(ops.sample, (40, 128256), seed=1, top_k=500, top_p=0.9),
    "swiglu": lambda: call(ops.swiglu, (2000, 512), (2048, 512), (2048, 512)),
    "swiglu, backward": lambda: backward(ops.swiglu, (1000, 512), (1024, 512), (1024, 512)),
    "scaled_mm, tensors": lambda: scaled("fp8_tensor", "fp8_tensor", use_fast_accum=True),
    "scaled_mm, rows": lambda: scaled("fp8_row", "fp8_row"),
    "scaled_mm, blocks": lambda: scaled("fp8_1x128", "fp8_128x128"),
    "scaled_mm, mxfp8": lambda: scaled("mxfp8", "mxfp8"),
    "scaled_mm, mxfp6": lambda: scaled("mxfp6_e2m3", "mxfp6_e3m2", elements=("e2m3", "e3m2")),
    "scaled_mm, nvfp4": lambda: scaled("nvfp4", "nvfp4"),
    "scaled_mm, mxfp4 weights": lambda: scaled(None, "mxfp4", rows=16),
    "quantize, tensor": lambda: quantized("fp8_tensor"),
    "quantize, blocks": lambda: quantized("fp8_1x128"),
    "quantize, mxfp4": lambda: quantized("mxfp4"),
    "swizzle_scales": lambda: functools.partial(ops.swizzle_scales, quantized("mxfp8")()[1]),
    "grouped_mm, rows": lambda: grouped(call, (2048, 512), (4, 512, 2048)),
    "grouped_mm, columns": lambda: grouped(call, (4, 2048, 512), (512, 2048)),
    "grouped_mm, depth": lambda: grouped(call, (1024, 2048), (2048, 1024)),
    "grouped_mm, backward": lambda: grouped(backward, (2048, 512), (4, 512, 1024)),
    "grouped_mm, 4 bits": lambda: call(ops.grouped_mm, (64, 1024), b=weight_of_4_bits(4)(), offs=int32((9, 9, 40, 64))),
    "scaled_grouped_mm": scaled_grouped,
    "scaled_grouped_mm, mxfp8": scaled_groups_of_blocks,
    "route": lambda: call(ops.route, (2000, 64), k=8),
    "experts": lambda: mixture(call),
    "experts, backward": lambda: mixture(backward),
    "gated_delta_rule": lambda: delta_rule(call),
    "gated_delta_rule, backward": lambda: delta_rule(backward),
    "cross_entropy": lambda: loss(call, ops.cross_entropy, (1000, 8000)),
    "cross_entropy, backward": lambda: loss(backward, ops.cross_entropy, (1000, 8000)),
    "linear_cross_entropy": lambda: loss(call, ops.linear_cross_entropy, (3000, 256), (8000, 256), reduction="none"),
    "attention": attention,
    "attention, causal": lambda: attention(size=64, is_causal=True, return_lse=True),
    "attention, window": lambda: attention(size=256, is_causal=True, window=500, softcap=30.0),
    "attention, mask": lambda: attention(attn_mask=normal(1500, 1500) > 0),
    "attention, score_mod": lambda: attention(score_mod=alibi, score_args=(scales(8) / 64,)),
    "attention, fp8": lambda: attention(dtype=e4m3, is_causal=True),
    "attention, packed": lambda: packed(call),
    "attention, decoding": lambda: decoding((4, 2, 4096, 128)),
    "attention, fp8 and long": lambda: call(ops.attention, *[(1, 4, 4096, 128)] * 3, dtype=e4m3),
    "attention, split keys": lambda: call(ops.attention, (1, 4, 100, 128), *[(1, 4, 16384, 128)] * 2),
    "attention, paged": lambda: paged(4, 1, 4096),
    "attention, paged and many": lambda: paged(136, 1, 64),
    "attention, paged prefill": lambda: paged(3, 200, 2048),
    "attention, learned backward": lambda: backward(learned_scores, *[(2, 8, 500, 64)] * 3, (8, 500, 500), (8,)),
    "attention, wide backward": lambda: attention(backward, size=256),
    "attention, backward": lambda: attention(backward, size=64),
    "attention, causal backward": lambda: attention(backward, is_causal=True),
    "attention, long backward": lambda: backward(ops.attention, *[(2, 32, 1024, 128)] * 3),
    "attention, packed backward": lambda: packed(backward),
    "softmax": lambda: call(ops.softmax, (2000, 3000)),
    "softmax, long": lambda: call(ops.softmax, (150, 50000)),
    "softmax, read twice": lambda: call(ops.softmax, (3, 1_100_000)),
    "softmax, columns": lambda: call(ops.softmax, (1000, 4096), dim=0),
    "softmax, backward": lambda: backward(ops.softmax, (2000, 3000)),
    "rms_norm": lambda: call(rms_norm, (2000, 4096), (4096,)),
    "rms_norm, backward": lambda: backward(rms_norm, (2000, 4096), (4096,)),
    "layer_norm": lambda: call(layer_norm, (2000, 3000), (3000,), (3000,)),
    "layer_norm, backward": lambda: backward(layer_norm, (2000, 3000), (3000,), (3000,)),
    "accelerate": lambda: training("qwen3"),
    "accelerate, norms after": lambda: training("gemma3_text"),
    "accelerate, fp8": lambda: training("llama", fp8=True),
}


@pytest.fixture(scope="module")
def launched():
    """The kernels that the cases have launched so far."""
    kernels, launch = set(), ct.launch

    def record(stream, grid, kernel, *args, **options):
        kernels.add(kernel)
        return launch(stream, grid, kernel, *args, **options)

    with mock.patch.object(ct, "launch", record):
        yield kernels


@pytest.fixture
def deterministic(name):
    """In a model, the loose gradient of attention's queries would reach all the others."""
    torch.use_deterministic_algorithms(name.startswith("accelerate"), warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def calls(request, launched):
    """The chosen cases, as futures of their functions. A first call has compiled each, all at the same time."""

    def prepare(name):
        run = CASES[name]()
        run()
        return run

    chosen = [item.callspec.params["name"] for item in request.session.items if item.originalname == TEST]
    with ThreadPoolExecutor() as threads:
        return {name: threads.submit(prepare, name) for name in chosen}


class Competitor:
    """Keeps a stream busy, by turns with the tensor cores and with memory."""

    def __init__(self):
        self.stream = torch.cuda.Stream()
        self.matrices, self.buffers = normal(2, 3072, 3072), normal(2, 1 << 25)
        torch.cuda.synchronize()

    def add_work(self, turn):
        with torch.cuda.stream(self.stream):
            if turn % 2:
                torch.mm(self.matrices[0], self.matrices[0], out=self.matrices[1])
            else:
                self.buffers[1].copy_(self.buffers[0])


def tensors(result):
    return [x for x in result if x is not None] if isinstance(result, tuple) else [result]


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


TEST = "test_every_call_gives_the_same_bits"


@pytest.mark.parametrize("name", CASES)
def test_every_call_gives_the_same_bits(calls, name, deterministic, request):
    run, competitor = calls.pop(name).result(), Competitor()
    firsts = tensors(run())
    # The one documented exception: the gradient of attention's queries is summed in no fixed order.
    is_loose = [index == 0 and name.startswith("attention") and "backward" in name for index in range(len(firsts))]
    assert all(bits(first).any() and not (first.itemsize > 1 and first.isnan().any()) for first in firsts)
    verdicts = []
    for turn in range(request.config.getoption("repeats")):
        competitor.add_work(turn)
        for result, first, loose in zip(tensors(run()), firsts, is_loose, strict=True):
            same = torch.isclose(result, first, rtol=2**-7, atol=2**-16) if loose else bits(result) == bits(first)
            verdicts.append(same.all())
            bits(result).fill_(0x7F)  # a later call gets this memory, and must not pass for what it finds there
    wrong = torch.stack(verdicts).view(-1, len(firsts)).logical_not().sum(0).tolist()
    assert not any(wrong), f"for each result, the calls that differ from the first: {wrong}"


def test_every_kernel_is_repeated(launched, request):
    if sum(item.originalname == TEST for item in request.session.items) < len(CASES):
        pytest.skip("only some cases were chosen")
    assert kernels_missing_from(launched) == []
