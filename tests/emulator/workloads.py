"""Runs the kernels of kernels/ in the emulator. Each function returns its worst error against NumPy."""

import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

from .harness import Launch, aligned, program, tensor_map
from .inline_ptx import wgmma

BF16 = ml_dtypes.bfloat16
FLOAT32_MAP = 7
DEVICE = "__device__ __forceinline__ void"
U64 = "unsigned long long"
# Copies a kernel's `launch_facts` out.
FACTS = """
extern "C" __global__ void facts(u32* out) { for (u32 fact : launch_facts) *out++ = fact; }
"""


def build(name, macros, wrappers, edits=(), suffix=""):
    text = (Path(__file__).parent / "kernels" / name).read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    defines = "".join(f"#define {key} {json.dumps(value)}\n" for key, value in macros.items())
    return program(f'{defines}{wrappers}\n#line 1 "{name}"\n{text}{suffix}')


def launch_facts(kernels):
    facts = np.zeros(5, np.uint32)
    Launch("facts", threads=1)(kernels, facts)
    return facts.tolist()


def normal(random, shape, dtype):
    return aligned(random.standard_normal(shape, np.float32).astype(dtype))


def unset(shape, dtype):
    return aligned(np.full(shape, np.nan, dtype))


def row_error(got, expected):
    norms = np.linalg.norm(expected, axis=-1)
    errors = np.linalg.norm(got.astype(np.float32) - expected, axis=-1) / (norms + norms.mean())
    return float(np.nan_to_num(errors, nan=np.inf).max())


# ---- GEMM

GEMM = {
    "DTYPE": 0,
    "BM": 128,
    "BN": 256,
    "STAGES": 4,
    "CONSUMERS": 2,
    "PINGPONG": 0,
    "SPECIALIZE": 1,
    "SETMAXNREG": 1,
    "IN_FLIGHT": 1,
    "CLUSTER_M": 2,
    "CLUSTER_N": 1,
    "GROUP": 8,
    "EPILOGUE": 2,
    "STORE_ROWS": 16,
    "STORE_BUFS": 2,
    "EVICT_FIRST": 0,
    "A_MN": 0,
    "B_MN": 0,
    "PROMOTE": 0,
    "PDL": 0,
    "WATCHDOG": 0,
}


def padded(values):
    """A view of `values` whose rows start on 16 bytes, with NaN between them; and the array that holds it."""
    whole = unset((len(values), values.shape[1] // 16 * 16 + 16), values.dtype)
    whole[:, : values.shape[1]] = values
    return whole[:, : values.shape[1]], whole


def gemm(m, n, k, seed=0, edits=(), clusters=1, **overrides):
    """Also returns the launch's statistics."""
    c = GEMM | overrides
    name, dtype = [("bf16", BF16), ("f16", np.float16), ("e4m3", ml_dtypes.float8_e4m3fn)][c["DTYPE"]]
    instruction = wgmma(c["BN"], (name, name), accumulates="accumulate", transposes=("A_MN", "B_MN"))
    kernels = build(
        "gemm.cu", c, f"{DEVICE} wgmma(float* d, {U64} a, {U64} b, int accumulate) {{{instruction}}}", edits
    )

    random = np.random.default_rng(seed)
    a, b = normal(random, (m, k), dtype), normal(random, (n, k), dtype)
    stored = [padded(a.T if c["A_MN"] else a), padded(b.T if c["B_MN"] else b)]
    out, whole_out = padded(unset((m, n), np.float16 if name == "f16" else BF16))
    rows = [(64 if c["A_MN"] else c["BM"]) // c["CLUSTER_N"], (64 if c["B_MN"] else c["BN"]) // c["CLUSTER_M"]]
    maps = [tensor_map(view, (128 // view.itemsize, count)) for (view, _), count in zip(stored, rows, strict=True)]
    blocks = clusters * c["CLUSTER_M"] * c["CLUSTER_N"]
    consumer_warps = 4 * c["CONSUMERS"]
    statistics = Launch(
        blocks=blocks,
        threads=32 * consumer_warps + c["SPECIALIZE"] * (128 if c["SETMAXNREG"] else 32),
        shared=c["STAGES"] * ((c["BM"] + c["BN"]) * 128 + 16) + c["CONSUMERS"] * c["STORE_BUFS"] * 8192 + 16,
        memory=[whole for _, whole in stored],
        roles=[("consumer", 0, consumer_warps), ("producer", consumer_warps, 4)],
        sms=blocks,
        seed=seed,
    )(kernels, *maps, tensor_map(out, (64, c["STORE_ROWS"])), whole_out, whole_out.shape[1], m, n, k, 1.0)
    return row_error(out, a.astype(np.float32) @ b.astype(np.float32).T), statistics


# ---- Attention


def attention_wrappers(n, name):
    lines = []
    for suffix, constraint, keep in (("", "+f", 1), ("_init", "=f", 0)):
        shared = wgmma(n, (name, name), accumulates=keep, constraint=constraint)
        held = wgmma(
            n, (name, name), in_registers=True, accumulates="keep", constraint=constraint, transposes=(0, "TB")
        )
        lines += [
            f"{DEVICE} wgmma_ss{suffix}(float (&d)[{n // 2}], {U64} a, {U64} b) {{{shared}}}",
            f"template <int TB> {DEVICE} wgmma_rs{suffix}(float (&d)[{n // 2}], const unsigned* a, {U64} b,"
            f" int keep = {keep}) {{{held}}}",
        ]
    return "\n".join(lines) + "\n"


def softmax_of_scores(q, k, causal):
    """The weights and each row's log-sum-exp."""
    scores = q @ k.mT / np.float32(math.sqrt(q.shape[-1]))
    if causal:
        scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    total = np.log(np.exp(scores).sum(-1))
    return np.exp(scores - total[..., None]), total


def attention(heads, length, seed=0, resident=2, **macros):
    dim = macros.get("HEAD_DIM", 128)
    name, dtype = ("f16", np.float16) if macros.get("FP16") else ("bf16", BF16)
    wrappers = "".join(attention_wrappers(n, name) for n in sorted({dim, macros.get("BLOCK_N", 128)}))
    kernels = build("attention.cu", macros, wrappers, suffix=FACTS)
    threads, shared, rows, key_rows, persistent = launch_facts(kernels)

    random = np.random.default_rng(seed)
    q, k, v = (normal(random, (heads, length, dim), dtype) for _ in range(3))
    out, ticket = unset(q.shape, dtype), np.zeros(1, np.uint32)
    maps = [tensor_map(x, (64, box, 1)) for x, box in ((q, rows), (k, key_rows), (v, key_rows), (out, 16))]
    scale = dim**-0.5
    rest = struct.pack("2Q3i2f", out.ctypes.data, ticket.ctypes.data, length, heads, 2, scale, scale / math.log(2))
    tiles = heads * -(-length // rows)
    blocks = min(tiles, resident) if persistent else tiles
    launch = Launch("attention", blocks, threads, shared, (q, k, v, out, ticket), sms=resident, seed=seed)
    launch(kernels, b"".join([*maps, rest]).ljust(576, b"\0"))
    assert ticket[0] == 0

    q, k, v = (x.astype(np.float32) for x in (q, k, v))
    return row_error(out, softmax_of_scores(q, k, macros.get("CAUSAL"))[0] @ v)


def backward_wrappers(n):
    def method(template, head, **options):
        fresh, kept = (
            wgmma(n, ("bf16", "bf16"), accumulates=keep, constraint=constraint, **options)
            for keep, constraint in ((0, "=f"), (1, "+f"))
        )
        return (
            f"template <{template}> static {DEVICE} {head}, {U64} b, bool fresh) {{ if (fresh) {fresh} else {kept} }}"
        )

    shared = method("int TA, int TB", f"ss(float* d, {U64} a", transposes=("TA", "TB"))
    held = method("int TB", "rs(float* d, const unsigned* a", in_registers=True, transposes=(0, "TB"))
    return f"template <> struct Wgmma<{n}> {{\n{shared}\n{held}\n}};\n"


def attention_backward(heads, length, seed=0, resident=2, **macros):
    wrappers = "".join(map(backward_wrappers, sorted({64, 128, macros.get("BLOCK_M", 64)})))
    kernels = build("backward.cu", macros, "template <int N> struct Wgmma;\n" + wrappers, suffix=FACTS)
    threads, shared, rows, persistent, _ = launch_facts(kernels)

    random = np.random.default_rng(seed)
    inputs = [normal(random, (heads, length, 128), BF16) for _ in range(4)]
    q, k, v, d_out = (x.astype(np.float32) for x in inputs)
    p, total = softmax_of_scores(q, k, macros.get("CAUSAL"))
    out, total = aligned((p @ v).astype(BF16)), aligned(total)
    scale = 128**-0.5
    ds = p * (d_out @ v.mT - (out.astype(np.float32) * d_out).sum(-1, keepdims=True)) * scale

    steps = -(-length // rows)
    dq, dk, dv = (unset(q.shape, BF16) for _ in range(3))
    total2, delta = (unset((heads, steps * rows), np.float32) for _ in range(2))
    sums, ticket = unset((heads, steps * rows, 128), np.float32), np.zeros(1, np.uint32)
    mapped, boxes = (*inputs, dk, dv), (rows, 128, 128, rows, 16, 16)
    pointed = (out, inputs[3], total, total2, delta, sums, dq, ticket)
    parts = [tensor_map(x, (64, box, 1)) for x, box in zip(mapped, boxes, strict=True)]
    parts += [tensor_map(sums, (32, 16, 1), FLOAT32_MAP), struct.pack("8Q", *(x.ctypes.data for x in pointed))]
    parts += [struct.pack("4i2f", length, steps * rows, heads, 2, scale, scale / math.log(2))]
    tiles = heads * -(-length // 128)
    for shape in [
        ("prepare", heads * steps, 256),
        ("backward", min(tiles, resident) if persistent else tiles, threads, shared),
        ("finish", heads * steps, 256),
    ]:
        Launch(*shape, memory=mapped + pointed, sms=resident, seed=seed)(kernels, b"".join(parts).ljust(1024, b"\0"))
    return max(row_error(dq, ds @ k), row_error(dk, ds.mT @ q), row_error(dv, p.mT @ d_out))
