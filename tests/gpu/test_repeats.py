"""Each op of the library gives the same bits, call after call, while another stream competes for the SMs and memory."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

import hocket as ct
from hocket import ops

torch = pytest.importorskip("torch")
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


def grouped(make, *shapes):
    return make(ops.grouped_mm, *shapes, offs=int32(ENDS))


def scaled_grouped():
    a, b = normal(2048, 512, dtype=e4m3), normal(4, 2048, 512, dtype=e4m3).mT
    return functools.partial(ops.scaled_grouped_mm, a, b, scales(2048), scales(4, 2048), int32(ENDS))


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


def projections():
    cache = dict(zip(("keys", "values"), normal(2, 4, 8, 16, 128), strict=True))
    options = {"cos": normal(128), "sin": normal(128), "rms_norm": (normal(2048), 1e-5), "settled": True}
    return call(ops.qkv, (5, 2048), (4096, 2048), **cache, **options)


def layer_norm(x, weight, bias):
    return ops.layer_norm(x, weight.shape, weight, bias)


def rms_norm(x, weight):
    return ops.rms_norm(x, weight.shape, weight)


CASES = {
    "matmul": lambda: call(ops.matmul, (4000, 512), (512, 4096)),
    "matmul, deep": lambda: call(ops.matmul, (2048, 4096), (4096, 4096)),
    "matmul, few rows": lambda: call(ops.matmul, (16, 4096), (4096, 4096)),
    "matmul, split": lambda: call(ops.matmul, (128, 16384), (16384, 256)),
    "matmul, unaligned": lambda: call(ops.matmul, (1001, 515), (515, 1003), dtype=torch.float16),
    "matmul, batched": lambda: call(ops.matmul, (40, 300, 128), (40, 128, 256)),
    "matmul, float32": lambda: call(ops.matmul, (500, 256), (256, 512), dtype=torch.float32),
    "matmul, epilogue": fused,
    "linear": lambda: call(ops.linear, (4000, 512), (2048, 512), (2048,), activation="gelu"),
    "linear, backward": lambda: backward(ops.linear, (2000, 512), (1024, 512), (1024,), activation="silu"),
    "linear, served": lambda: call(ops.linear, (16, 8192), (4096, 8192), residual=normal(16, 4096), settled=True),
    "qkv": projections,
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
    "scaled_grouped_mm": scaled_grouped,
    "attention": attention,
    "attention, causal": lambda: attention(size=64, is_causal=True, return_lse=True),
    "attention, window": lambda: attention(size=256, is_causal=True, window=500, softcap=30.0),
    "attention, mask": lambda: attention(attn_mask=normal(1500, 1500) > 0),
    "attention, score_mod": lambda: attention(score_mod=alibi, score_args=(scales(8) / 64,)),
    "attention, fp8": lambda: attention(dtype=e4m3, is_causal=True),
    "attention, packed": lambda: packed(call),
    "attention, decoding": lambda: decoding((4, 2, 4096, 128)),
    "attention, paged": lambda: decoding((256, 2, 64, 128), page_table=int32(torch.randperm(256).view(4, 64))),
    "attention, backward": lambda: attention(backward, size=64),
    "attention, causal backward": lambda: attention(backward, is_causal=True),
    "attention, packed backward": lambda: packed(backward),
    "softmax": lambda: call(ops.softmax, (2000, 3000)),
    "softmax, long": lambda: call(ops.softmax, (150, 50000)),
    "softmax, columns": lambda: call(ops.softmax, (1000, 4096), dim=0),
    "softmax, backward": lambda: backward(ops.softmax, (2000, 3000)),
    "rms_norm": lambda: call(rms_norm, (2000, 4096), (4096,)),
    "rms_norm, backward": lambda: backward(rms_norm, (2000, 4096), (4096,)),
    "layer_norm": lambda: call(layer_norm, (2000, 3000), (3000,), (3000,)),
    "layer_norm, backward": lambda: backward(layer_norm, (2000, 3000), (3000,), (3000,)),
}


@pytest.fixture(scope="module")
def calls(request):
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
    return result if isinstance(result, tuple) else (result,)


def bits(x):
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


TEST = "test_every_call_gives_the_same_bits"


@pytest.mark.parametrize("name", CASES)
def test_every_call_gives_the_same_bits(calls, name, request):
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


def test_every_op_has_a_case():
    assert {name.partition(",")[0] for name in CASES} == set(ops.__all__) - {"Extra"}
