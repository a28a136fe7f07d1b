"""The cases that Hocket is timed on, each with its peers. They need an H100, PyTorch and Triton."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton_peers
from contest import BF16, Call, Case, over_rows, product, randn, randoms, sdpa
from draws import plain
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from hocket import ops

Shape = tuple[int, int, int]

E4M3 = torch.float8_e4m3fn
SWEEP = [(8192, 8192, 256 << i) for i in range(7)]
SQUARES = [(n, n, n) for n in (1024, 2048, 4096)]
MODELS = [(4096, 14336, 4096), (4096, 4096, 14336), (3000, 5000, 4104), (16, 8192, 8192), (128, 14336, 4096)]
EXPERTS = [(8, 16384, 14336, 4096), (64, 32768, 1536, 4096), (128, 4096, 1536, 2048)]
BATCH, HEADS = 4, 32


def _product_case(shape: Shape, hocket: Call, peers: dict[str, Iterable[Call]], dtype: torch.dtype = BF16) -> Case:
    m, n, k = shape
    return Case(f"{m}x{n}x{k}", 2 * m * n * k, randoms((m, k), (n, k), dtype=dtype), product, hocket, peers)


def _tritons() -> dict[str, Iterable[Call]]:
    return {"Triton": [*triton_peers.gemms(specialize=False), *triton_peers.gemms(specialize=True)]}


def gemm() -> Iterator[Case]:
    for shape in SWEEP + SQUARES + MODELS:
        yield _product_case(shape, lambda a, b: ops.matmul(a, b.T), {"cuBLAS": [F.linear], **_tritons()})


def fp8() -> Iterator[Case]:
    one = torch.ones((), device="cuda")

    def scaled(op: Call, fast: bool, a: Tensor, b: Tensor) -> Tensor:
        return op(a, b.T, one, one, out_dtype=BF16, use_fast_accum=fast)

    for shape in SWEEP + SQUARES[2:]:
        peers = {"cuBLAS": [partial(scaled, torch._scaled_mm, fast) for fast in (True, False)], **_tritons()}
        yield _product_case(shape, partial(scaled, ops.scaled_mm, True), peers, E4M3)


def blockwise() -> Iterator[Case]:
    """FP8 with a scale for each 1x128 of A and each 128x128 of B."""

    def make(m: int, n: int, k: int) -> tuple[Tensor, ...]:
        scales = torch.rand(k // 128, m, device="cuda").T, torch.rand(n // 128, k // 128, device="cuda")
        return randn(m, k, dtype=E4M3), randn(n, k, dtype=E4M3), *scales

    def reference(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
        of_b = of_b.repeat_interleave(128, 0)
        return product(a.float() * of_a.repeat_interleave(128, 1), b.float() * of_b.repeat_interleave(128, 1))

    def scaled(op: Call, a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
        return op(a, b.T, of_a, of_b.T, out_dtype=BF16)

    for m, n, k in (4096, 7168, 2048), (4096, 4096, 7168), (8192, 8192, 8192):
        calls = partial(scaled, ops.scaled_mm), {"cuBLAS": [partial(scaled, torch._scaled_mm)]}
        yield Case(f"{m}x{n}x{k}", 2 * m * n * k, partial(make, m, n, k), reference, *calls)


def microscaled() -> Iterator[Case]:
    """Beside cuBLAS on the bfloat16 numbers that were quantized. The tolerance is what quantizing them costs."""

    def make(rows: int, kind: str) -> tuple[Tensor, ...]:
        a, b = randn(rows, 8192), randn(8192, 8192)
        return a, b, *ops.quantize(a, kind), *ops.quantize(b, kind)

    def weights(a: Tensor, *others: Tensor) -> Tensor:
        return ops.scaled_mm(a, others[3].T, None, others[4].T)

    def both(*x: Tensor) -> Tensor:
        return ops.scaled_mm(x[2], x[4].T, x[3], x[5].T, out_dtype=BF16)

    for rows, kind, call, tolerance in (16, "mxfp4", weights, 0.15), (8192, "mxfp8", both, 0.05):
        yield Case(
            f"{kind} {rows}x8192x8192",
            2 * rows * 8192**2,
            partial(make, rows, kind),
            lambda a, b, *_: product(a, b),
            call,
            {"cuBLAS in bf16": [lambda a, b, *_: F.linear(a, b)]},
            tolerance=tolerance,
            read=8192**2 // 2 if rows == 16 else None,
        )


def fused() -> Iterator[Case]:
    def swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(x @ gate.T) * (x @ up.T)

    for m, n, k in (8192, 4096, 1024), (4096, 14336, 4096):
        yield Case(
            f"bias and GELU {m}x{n}x{k}",
            2 * m * n * k,
            randoms((m, k), (n, k), (n,)),
            lambda x, w, bias: F.gelu(product(x, w) + bias, approximate="tanh"),
            partial(ops.linear, activation="gelu_tanh"),
            {"cuBLAS": [lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True)]},
        )
        yield Case(
            f"SwiGLU {m}x{n}x{k}",
            4 * m * n * k,
            randoms((m, k), (n, k), (n, k)),
            lambda x, gate, up: F.silu(product(x, gate)) * product(x, up),
            ops.swiglu,
            {"PyTorch": [swiglu], "torch.compile": [torch.compile(swiglu, dynamic=False)]},
        )


def _experts(groups: int, rows: int, n: int, k: int, multiple: int = 16) -> Iterator[Case]:
    cuts = torch.randint(0, rows // multiple, (groups - 1,), generator=torch.Generator().manual_seed(0))
    ends = [*(cuts.sort().values * multiple).tolist(), rows]
    spans = [slice(*span) for span in itertools.pairwise([0, *ends])]
    offs = torch.tensor(ends, device="cuda", dtype=torch.int32)
    calls = partial(ops.grouped_mm, offs=offs), {"PyTorch": [partial(torch._grouped_mm, offs=offs)]}
    yield Case(
        f"2Dx3D {groups} of {rows}x{n}x{k}",
        2 * rows * n * k,
        lambda: (randn(rows, k), randn(groups, n, k).mT),
        lambda a, b: torch.cat([a[span].float() @ each.float() for span, each in zip(spans, b, strict=True)]),
        *calls,
    )
    yield Case(
        f"2Dx2D {groups} of {rows}x{n}x{k}",
        2 * rows * n * k,
        lambda: (randn(rows, n).T, randn(rows, k)),
        lambda a, b: torch.stack([a[:, span].float() @ b[span].float() for span in spans]),
        *calls,
    )


def grouped() -> Iterator[Case]:
    """The forward pass of a mixture of experts, and the gradient of its weights, on uneven groups."""
    for experts in EXPERTS:
        yield from _experts(*experts)


def _quantized(x: Tensor, kind: Any, groups: int) -> tuple[Tensor, ...]:
    """Along its last axis. For NVFP4, a third result has a float32 for each group."""
    values, scales, *whole = ops.quantize(x.flatten(0, -2).contiguous(), kind)
    wholes = (each.expand(groups).contiguous() for each in whole)
    return values.unflatten(0, x.shape[:-1]), scales.unflatten(0, x.shape[:-1]), *wholes


def _microscaled_experts(case: Case, kind: str, groups: int) -> Case:
    assert isinstance(case.hocket, partial)
    (peer,), offs = case.peers["PyTorch"], case.hocket.keywords["offs"]

    def make() -> tuple[Tensor, ...]:
        a, b = case.make()
        return a, b, *_quantized(a, kind, groups), *_quantized(b.mT, kind, groups)

    def scaled(_a: Tensor, _b: Tensor, *both: Tensor) -> Tensor:
        (a, *of_a), (b, *of_b) = both[: len(both) // 2], both[len(both) // 2 :]
        return ops.scaled_grouped_mm(a, b.mT, of_a, [of_b[0].mT, *of_b[1:]], offs)

    peers: dict[str, Iterable[Call]] = {"PyTorch in bf16": [lambda a, b, *_: peer(a, b)]}
    tolerance = 0.05 if kind == "mxfp8" else 0.2
    return Case(
        f"{kind} {case.name}",
        case.work,
        make,
        lambda a, b, *_: case.reference(a, b),
        scaled,
        peers,
        tolerance=tolerance,
    )


def microscaled_groups() -> Iterator[Case]:
    """The grouped products, as `microscaled` times single ones."""
    for kind, experts in itertools.product(("mxfp8", "mxfp4", "nvfp4"), [(8, 16384, 4096, 4096), EXPERTS[2]]):
        for case in _experts(*experts, multiple=32):
            yield _microscaled_experts(case, kind, experts[0])


def _last_head(x: Tensor) -> Tensor:
    return x[-1:, -1:]


def _attention_case(length: int, size: int, causal: bool, products: int, use: Call = lambda f, *x: f(*x)) -> Case:
    """`use` applies an attention function to the inputs."""

    def through(attend: Call, *options: Any) -> Call:
        return partial(use, partial(attend, *options, is_causal=causal))

    return Case(
        f"S={length} D={size}{' causal' * causal}",
        products * BATCH * HEADS * length * length * size * (1 if causal else 2),
        randoms(*[(BATCH, HEADS, length, size)] * (3 if products == 2 else 4)),
        lambda *inputs: through(sdpa, SDPBackend.MATH)(*(_last_head(x).float() for x in inputs)),
        through(ops.attention),
        {"cuDNN": [through(sdpa, SDPBackend.CUDNN_ATTENTION)], "flash": [through(sdpa, SDPBackend.FLASH_ATTENTION)]},
        _last_head,
    )


def attention() -> Iterator[Case]:
    for size, causal, length in itertools.product((128, 64), (False, True), (1024, 4096, 16384)):
        case = _attention_case(length, size, causal, 2)
        yield dataclasses.replace(case, peers={**case.peers, "Triton": list(triton_peers.attentions(causal))})


def _training_step(attend: Call, *inputs: Tensor) -> Tensor:
    """Attention forward and backward. The gradient of the queries is what is checked."""
    qkv = [x.detach().requires_grad_() for x in inputs[:3]]
    return torch.autograd.grad(attend(*qkv), qkv, inputs[3])[0]


def training() -> Iterator[Case]:
    for causal in False, True:
        yield _attention_case(4096, 128, causal, 7, _training_step)


def backward() -> Iterator[Case]:
    """Attention's backward pass alone."""
    for causal, (heads, length) in itertools.product((False, True), ((128, 1024), (128, 4096), (16, 16384))):
        case = plain.backward_case(heads, length, 128, causal, (64, 128))
        name, [ours] = f"H={heads} S={length} D=128{' causal' * causal}", case.peers.pop("hocket.ops")
        yield dataclasses.replace(case, name=name, hocket=ours)


def deterministic() -> Iterator[Case]:
    """Attention's gradients in a fixed order, beside its usual ones."""

    def in_order(step: Call, *inputs: Tensor) -> Tensor:
        torch.use_deterministic_algorithms(True)
        try:
            return step(*inputs)
        finally:
            torch.use_deterministic_algorithms(False)

    for case in training():
        yield dataclasses.replace(case, hocket=partial(in_order, case.hocket), peers={"In any order": [case.hocket]})


def variants() -> Iterator[Case]:
    """Attention that no vendor's kernel covers: a causal window, with capped scores."""
    length, window, cap = 8192, 1024, 30.0
    at = torch.arange(length, device="cuda")

    def visible(batch: Any, head: Any, row: Tensor, column: Tensor) -> Tensor:
        return (row >= column) & (row - column < window)

    def reference(*inputs: Tensor) -> Tensor:
        q, k, v = (_last_head(x).float() for x in inputs)
        scores = cap * torch.tanh(q @ k.mT * 128**-0.5 / cap)
        return scores.masked_fill(~visible(0, 0, at[:, None], at), -torch.inf).softmax(-1) @ v

    flex = partial(
        torch.compile(flex_attention),
        block_mask=create_block_mask(visible, 1, 1, length, length),
        score_mod=lambda score, *_: cap * torch.tanh(score / cap),
    )
    yield Case(
        f"window and cap, S={length} D=128",
        4 * BATCH * HEADS * 128 * int(visible(0, 0, at[:, None], at).sum()),
        randoms(*[(BATCH, HEADS, length, 128)] * 3),
        reference,
        partial(ops.attention, is_causal=True, window=window, softcap=cap),
        {"FlexAttention": [flex]},
        _last_head,
    )


def fp8_attention() -> Iterator[Case]:
    """Beside cuDNN on the same numbers in bfloat16."""

    def make() -> tuple[Tensor, ...]:
        narrow = randoms(*[(BATCH, HEADS, 16384, 128)] * 3, dtype=E4M3)()
        return *(x.bfloat16() for x in narrow), *narrow

    wide = _attention_case(16384, 128, False, 2)
    yield dataclasses.replace(
        wide,
        make=make,
        reference=lambda *x: wide.reference(*x[:3]),
        hocket=lambda *x: ops.attention(*x[3:]),
        peers={"cuDNN in bf16": [lambda *x: sdpa(SDPBackend.CUDNN_ATTENTION, *x[:3])]},
    )


def decode() -> Iterator[Case]:
    """One query for each sequence, with 32 heads over 8. The work is the bytes of the keys and values."""
    grouped_sdpa = partial(sdpa, enable_gqa=True)
    for batch, length in (1, 32768), (32, 4096):
        yield Case(
            f"{batch} of {length} keys",
            4 * batch * 8 * length * 128,
            randoms((batch, 32, 1, 128), *[(batch, 8, length, 128)] * 2),
            lambda *inputs: grouped_sdpa(SDPBackend.MATH, *(x.float() for x in inputs)),
            partial(ops.attention, enable_gqa=True),
            {
                "cuDNN": [partial(grouped_sdpa, SDPBackend.CUDNN_ATTENTION)],
                "flash": [partial(grouped_sdpa, SDPBackend.FLASH_ATTENTION)],
            },
        )


def _row_case(name: str, shape: tuple[int, int], vectors: int, ours: Call, theirs: Call) -> Case:
    """The work is bytes."""
    peers = {"PyTorch": [theirs], "torch.compile": [torch.compile(theirs, dynamic=False)]}
    return Case(
        f"{name} {shape[0]}x{shape[1]}",
        4 * shape[0] * shape[1],
        randoms(shape, *[shape[1:]] * vectors),
        lambda *inputs: theirs(*(x.float() for x in inputs)),
        ours,
        {**peers, "a copy": [lambda x, *_: x.clone()]},
        unchecked=("a copy",),
    )


ROWS = [(32768, 1024), (16384, 8192), (4096, 32768)]


def rows() -> Iterator[Case]:
    for shape in ROWS:
        yield _row_case("softmax", shape, 0, ops.softmax, lambda x: x.softmax(-1))
        yield _row_case("rms_norm", shape, 1, over_rows(ops.rms_norm), over_rows(F.rms_norm))


def layer_norm() -> Iterator[Case]:
    for shape in ROWS:
        yield _row_case("layer_norm", shape, 2, over_rows(ops.layer_norm), over_rows(F.layer_norm))


_CHARTED = gemm, fp8, blockwise, fused, grouped, attention, training, variants, decode, rows
CHARTED = [family.__name__ for family in _CHARTED]
_OTHERS = microscaled, microscaled_groups, fp8_attention, backward, deterministic, layer_norm
FAMILIES = {family.__name__: family for family in (*_CHARTED, *_OTHERS)}
