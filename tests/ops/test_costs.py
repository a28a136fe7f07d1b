"""Guards the speed of every kernel of the library where there is no GPU.

Each call below is made at full size, and each kernel that it would launch is compiled for an H100. It must be proved,
must not spill, and must draw no note from ptxas, such as that wgmma was serialized or `setmaxnreg` ignored. Its counts
may be only a little above those in costs.txt. After a change that is meant to move them, record them again:

    python -m tests.ops.test_costs
"""

import ast
import re
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

import hocket as ct
from hocket import ops
from hocket.ops._attention.backward import Unrounded
from hocket.ops._bounds import rising_bounds
from hocket.ops._embedding import table_gradient
from hocket.ops._products import fp8_layers, layers

from ..through_explicit import kernel_in
from . import sass
from .product_reference import bf16, e4m3, e8m0

pytestmark = pytest.mark.as_written

RECORD = Path(__file__).with_name("costs.txt")
SLACK = 1.05
SPILL_BYTES = {"float32.0.product": 16}  # words of the producer, across its loops
M, K = 8192, 2048


def zeros(*shape, dtype=bf16):
    return np.zeros(shape, dtype)


def ends(groups, total):
    return np.arange(1, groups + 1, dtype=np.int32) * (total // groups)


def fp8(scale_a, scale_b, **options):
    scales = (zeros(*shape[::-1], dtype=np.float32).T for shape in (scale_a, scale_b))
    return ops.scaled_mm(zeros(M, K, dtype=e4m3), zeros(M, K, dtype=e4m3).T, *scales, out_dtype=bf16, **options)


def microscaled(kind, rows, *batch):
    """Values, and plain scales."""
    bits, dtype, block = {"fp8": (8, e8m0, 32), "fp6": (6, e8m0, 32), "fp4": (4, e8m0, 32), "nvfp4": (4, e4m3, 16)}[
        kind
    ]
    values = zeros(*batch, rows, K * bits // 8, dtype=e4m3 if bits == 8 else np.uint8)
    return values, zeros(*batch, rows, K // block + 16, dtype=dtype)[..., :-16]


def both_scaled(left, right, **options):
    (a, a_scales), (b, b_scales) = microscaled(left, 2048), microscaled(right, 4096)
    return ops.scaled_mm(a, b.T, a_scales, b_scales.T, out_dtype=bf16, **options)


def scaled_groups(kind, *batch):
    """The scales of `b` are swizzled."""
    (a, a_scales), (b, b_scales) = microscaled(kind, 2048), microscaled(kind, 1024, *batch)
    return ops.scaled_grouped_mm(a, b.mT, a_scales, b_scales.reshape(len(b), -1).copy(), ends(8, 2048))


def packed(*batch, rows=4096, depth=4096):
    groups = *batch, depth // 128, rows
    return ops.PackedWeight(
        zeros(*batch, rows, depth // 8, dtype=np.int32), zeros(*groups), zeros(*groups, dtype=np.uint8)
    )


def attention(size, length=4096, dtype=bf16, **options):
    return ops.attention(*(zeros(1, 32, length, size, dtype=dtype) for _ in range(3)), **options)


def served(sequences, queries, keys):
    """A paged cache, whose pages are all the same few."""
    cache, table = zeros(4, 8, 64, 128), zeros(sequences, keys // 64, dtype=np.int32)
    options = {"key_lengths": np.full(sequences, keys, np.int32), "page_table": table, "is_causal": True}
    return ops.attention(zeros(sequences, 32, queries, 128), cache, cache, enable_gqa=True, align="end", **options)


def projections(tokens):
    options = {"cos": zeros(128), "sin": zeros(128), "keys": zeros(1, 8, K, 128), "values": zeros(1, 8, K, 128)}
    return ops.qkv(zeros(tokens, K), zeros(6144, K), **options, settled=True)


def gradients(op, *shapes):
    """Only the backward pass is guarded."""
    inputs = [torch.from_numpy(zeros(*shape, dtype=np.int16)).view(torch.bfloat16).requires_grad_() for shape in shapes]
    with mock.patch.object(ct, "launch"):
        out = op(*inputs)
    torch.autograd.grad(out, inputs, torch.zeros_like(out))


def fp8_mlp_gradients():
    x, weights, scales = zeros(K, 512), (zeros(512, 512),) * 3, zeros(K, dtype=np.float32)
    return fp8_layers.gated_mlp_backward(x, x, x, x, weights, zeros(512), scales, (True,) * 5, True, "silu")


def fp8_mlp():
    weights, gain = (zeros(K, K),) * 3, zeros(K)
    return fp8_layers.gated_mlp(zeros(2 * K, K), weights, None, True, gain, 1e-5, "silu", "bfloat16")


def mixture():
    """Both passes of a router and its experts."""
    shapes = (K, 1024), (K, 32), (32, 1024, 1024), (32, 1024, 512)
    x, logits, up, down = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    weights, chosen = ops.route(logits, 8)
    out = ops.experts(x, chosen, weights, up, down, torch.zeros(32, 1024, requires_grad=True))
    out.backward(torch.zeros_like(out))


def unrotate(d_queries):
    d_outs, tables = (d_queries, *[zeros(2, M // 2, 4, 128)] * 2), [zeros(M, 128)] * 2
    return layers.rotation_gradients(
        zeros(M, dtype=np.float32), d_outs, [zeros(M, 512)] * 3, [None] * 3, *tables, (), (), K
    )


CALLS = {
    "square": lambda: ops.matmul(zeros(M, K), zeros(K, M)),
    "skinny": lambda: ops.matmul(zeros(16, M), zeros(1024, M).T),
    "deep": lambda: ops.matmul(zeros(128, 32768), zeros(128, 32768).T),
    "paired": lambda: ops.matmul(zeros(3000, 4104), zeros(5000, 4104).T),
    "unaligned": lambda: ops.matmul(zeros(M, K + 1), zeros(K + 1, M)),
    "float32": lambda: ops.matmul(np.ones((M, 1536), np.float32), np.ones((1536, M), np.float32)),
    "float32_pairs": lambda: ops.matmul(np.ones((K, K), np.float32), np.ones((K, K), np.float32)),
    "gelu": lambda: ops.linear(zeros(M, K), zeros(M, K), zeros(M), activation="gelu_tanh"),
    "snake": lambda: ops.linear(zeros(M, K), zeros(M, K), zeros(M), activation="snake", alpha=zeros(M)),
    "swiglu": lambda: ops.swiglu(zeros(M, K), zeros(M, K), zeros(M, K)),
    "thin_gate": lambda: ops.swiglu(zeros(16, K), zeros(M, K), zeros(M, K), rms_norm=(zeros(K), 1e-5), settled=True),
    "thin_qkv": lambda: projections(1),
    "qkv": lambda: projections(K),
    "sample": lambda: ops.sample(zeros(16, 16000), 0, top_k=50, top_p=0.9),
    "fp8_fast": lambda: fp8((), (), use_fast_accum=True),
    "fp8_rows": lambda: fp8((M, 1), (1, M)),
    "fp8_blocks": lambda: fp8((M, K // 128), (K // 128, M // 128)),
    "mxfp4_weights": lambda: ops.scaled_mm(
        zeros(16, M), zeros(M, M // 2, dtype=np.uint8).T, None, zeros(M, M // 32 + 16, dtype=e8m0)[:, :-16].T
    ),
    "mxfp8": lambda: both_scaled("fp8", "fp8"),
    "mxfp6": lambda: both_scaled("fp6", "fp4", elements=("e2m3", None)),
    "nvfp4": lambda: both_scaled("nvfp4", "nvfp4"),
    "mxfp8_groups": lambda: scaled_groups("fp8", 8),
    "mxfp4_depth_groups": lambda: scaled_groups("fp4"),
    "int4_weights": lambda: ops.linear(zeros(16, 4096), packed()),
    "thin_int4": lambda: ops.linear(
        zeros(1, 4096), packed()._replace(zeros=None, factors=zeros(4096, dtype=np.float32)), settled=True
    ),
    "int4_experts": lambda: ops.grouped_mm(
        zeros(16, 2048), packed(16, rows=1024, depth=2048), np.full(16, 16, np.int32)
    ),
    "pack_int4": lambda: ops.pack_weight(zeros(K // 8, K, dtype=np.int32), zeros(K // 128, K), format="gptq"),
    "pack_nvfp4": lambda: ops.pack_weight(*microscaled("nvfp4", K), format="nvfp4"),
    "row_groups": lambda: ops.grouped_mm(zeros(M, 1024), zeros(8, 4096, 1024).mT, ends(8, M)),
    "depth_groups": lambda: ops.grouped_mm(zeros(M, 4096).T, zeros(M, 4096), ends(8, M)),
    "to_fp8": lambda: ops.quantize(zeros(M, K), "fp8_1x128"),
    "fp8_mlp": fp8_mlp,
    "fp8_mlp_gradients": fp8_mlp_gradients,
    "to_mxfp4": lambda: ops.quantize(zeros(M, K), "mxfp4"),
    "attention": lambda: attention(128, 1024),
    "causal": lambda: attention(128, is_causal=True),
    "narrow_heads": lambda: attention(64, is_causal=True),
    "window": lambda: attention(128, is_causal=True, window=1024, softcap=30.0),
    "dense_mask": lambda: attention(128, 1024, attn_mask=np.ones((1024, 1024), bool)),
    "fp8_attention": lambda: attention(128, 4096, e4m3),
    "decoding": lambda: ops.attention(zeros(1, 32, 1, 128), *[zeros(1, 8, 32768, 128)] * 2, enable_gqa=True),
    "bounds": lambda: rising_bounds(ends(5, 2048)),
    "served_in_clusters": lambda: served(4, 1, 1024),
    "served_in_runs": lambda: served(136, 1, 64),
    "served_from_queue": lambda: served(1, 192, 256),
    "attention_gradients": lambda: gradients(ops.attention, *[(1, 64, 1024, 128)] * 3),
    "grouped_gradients": lambda: gradients(
        lambda *x: ops.attention(*x, is_causal=True, enable_gqa=True), (1, 8, 1024, 128), *[(1, 2, 1024, 128)] * 2
    ),
    "wide_gradients": lambda: gradients(ops.attention, *[(1, 8, 512, 256)] * 3),
    "learned_scores": lambda: gradients(
        lambda *x: ops.attention(*x[:4], 0.1, sinks=x[4]), *[(2, 16, 512, 64)] * 3, (16, 512, 512), (16,)
    ),
    "delta_rule": lambda: ops.gated_delta_rule(*[zeros(1, K, 32, 128)] * 3, *[zeros(1, K, 32, dtype=np.float32)] * 2),
    "delta_rule_gradients": lambda: gradients(
        lambda *x: ops.gated_delta_rule(*x)[0], *[(1, 512, 32, 128)] * 3, *[(1, 512, 32)] * 2
    ),
    "experts": mixture,
    "softmax": lambda: ops.softmax(zeros(M, M)),
    "rms_norm": lambda: ops.rms_norm(zeros(M, M), M, zeros(M)),
    "layer_norm": lambda: ops.layer_norm(zeros(M, M), M, zeros(M), zeros(M)),
    "few_layer_norms": lambda: ops.layer_norm(zeros(16, K), K, zeros(K), zeros(K)),
    "softmax_vocabulary": lambda: ops.softmax(zeros(512, 50257)),
    "long_layer_norm": lambda: ops.layer_norm(zeros(256, 131072), 131072, zeros(131072), zeros(131072)),
    "softmax_gradients": lambda: gradients(ops.softmax, (K, M)),
    "loss_gradients": lambda: gradients(
        lambda x: ops.cross_entropy(x, torch.zeros(256, dtype=torch.int64)), (256, 32000)
    ),
    "loss": lambda: ops.cross_entropy(zeros(256, 32000), zeros(256, dtype=np.int64)),
    "norm_gradients": lambda: gradients(lambda x, weight: ops.rms_norm(x, 2 * K, weight), (512, 2 * K), (2 * K,)),
    "layer_norm_gradients": lambda: gradients(lambda x, weight: ops.layer_norm(x, M, weight), (512, M), (M,)),
    "layer_loss": lambda: ops.linear_cross_entropy(zeros(K, 256), zeros(M, 256), zeros(K, dtype=np.int64)),
    "trained_norm": lambda: layers.split_norm(zeros(M, K), zeros(K), 1e-5, "bfloat16"),
    "trained_norms": lambda: layers.added_norm(zeros(M, K), zeros(K), 1e-5, zeros(M, K), zeros(K), 1e-5),
    "trained_embedding": lambda: table_gradient(zeros(M, K), zeros(M, dtype=np.int64), 2 * M, -1),
    "trained_gate": lambda: layers.gate_gradients(
        zeros(M, 256), zeros(256, K), (), zeros(M, K), zeros(M, K), zeros(M, dtype=np.float32), "silu"
    ),
    "trained_rotation": lambda: unrotate(zeros(2, M // 2, 4, 128)),
    "trained_rotation_of_sums": lambda: unrotate(Unrounded(zeros(2, M // 2, 4, 128, dtype=np.float32), 0.1, 128)),
    "gelu_gradients": lambda: gradients(lambda *x: ops.linear(*x, activation="gelu_tanh"), (2 * K, K), (K, K)),
}


class Costs(NamedTuple):
    """The emulator's counts are for the first few blocks of the grid, and of PTX, which ptxas rearranges."""

    sass_per_step: int
    emulated_instructions: int
    bank_conflicts: int


def launches_of(call):
    """The grid, kernel and arguments of each launch, by a name. None of them is run."""
    aligned = mock.patch("hocket.ops._products.launches.address_of", return_value=0)  # as a GPU's allocations are
    cleared = mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # a kernel may branch on a workspace
    with aligned, cleared, mock.patch.object(np, "empty", np.zeros), mock.patch.object(ct, "launch") as launch:
        CALLS[call]()
    found = [each.args[1:] for each in launch.call_args_list]
    return {f"{call}.{number}.{each[1].__name__}": each for number, each in enumerate(found)}


def costs_of(compiled, grid, kernel, args):
    counted = ct.emulate((min(grid[0], 4),), kernel, args, target="sm_90a", sms=2, seed=0).total
    step = sass.step_length(*sass.disassembled(compiled.cubin)) if "wgmma" in compiled.ptx else 0
    return Costs(step, counted.instructions, counted.bank_conflicts)


def recorded():
    rows = (line.split() for line in RECORD.read_text().splitlines()[1:])
    return {name: Costs(*map(int, counts)) for name, *counts in rows}


@pytest.mark.parametrize("call", CALLS)
def test_a_call_costs_what_it_did(call):
    launches, record = launches_of(call), recorded()
    assert list(launches) == [name for name in record if name.startswith(f"{call}.")]
    for name, (grid, kernel, args) in launches.items():
        compiled = ct.compile(kernel, args, target="sm_90a")
        report = compiled.report
        assert (report.verdict, report.notes) == ("proved", []), str(report)
        assert report.spill_bytes <= SPILL_BYTES.get(name, 0), str(report)
        assert not re.search(r"mma\.sync\S*\.[fs]32", compiled.ptx) or call.startswith("thin"), str(report)
        if record[name].sass_per_step:
            is_hinted = any("no roles" in line and "blocks that are asked for" in line for line in report.fallbacks)
            assert (report.roles or is_hinted) and "wgmma" in compiled.ptx, str(report)
            assert kernel_in(compiled.explicit).__name__ == kernel.__name__
        costs = costs_of(compiled, grid, kernel, args)
        assert all(now <= SLACK * then for now, then in zip(costs, record[name], strict=True)), (name, costs)


def kernels_missing_from(kernels):
    """The file and name of each other kernel of the library."""
    written = {
        (str(path), node.name)
        for path in Path(ops.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(d).startswith("ct.kernel") for d in node.decorator_list)
    }
    codes = (kernel.__wrapped__.__code__ for kernel in kernels)
    return sorted(written - {(code.co_filename, code.co_name) for code in codes})


def test_every_kernel_is_guarded():
    assert kernels_missing_from(kernel for call in CALLS for _, kernel, _ in launches_of(call).values()) == []


def test_a_step_is_the_shortest_way_through_the_products():
    code = ["MOV", "@P0 BRA `(skip)", "HGMMA", "@P1 BRA `(store)", "STSM", "IADD", "@P2 BRA `(head)", "EXIT"]
    labels = {"head": 1, "skip": 3, "store": 5}
    assert sass.step_length([*code, "BRA `(skip)"], labels) == 5


def record():
    rows = [("launch", *Costs._fields)]
    for call in CALLS:
        for name, (grid, kernel, args) in launches_of(call).items():
            rows.append((name, *costs_of(ct.compile(kernel, args, target="sm_90a"), grid, kernel, args)))
    RECORD.write_text("".join("{:44} {:>13} {:>21} {:>14}\n".format(*row) for row in rows))


if __name__ == "__main__":
    record()
