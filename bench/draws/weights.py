"""Products of 1 to 64 tokens with weights of 4 bits, beside Marlin, Machete and PyTorch's own.

The first two come from the package `vllm`. Each peer reads Hocket's arrays as if they were in its own order, so it
moves the same bytes, but its result is not checked. Marlin gets its lists of tokens for experts made outside the
timing.
"""

import functools
import random
from typing import Any

import torch
from contest import BF16, DEVICE, Case, randn
from torch import Tensor

from hocket import ops

from .libraries import library_of_vllm
from .models import between, weight

GROUP = 128

# vLLM's numbers for the types of their elements.
TYPES = {"gptq": 1125899907892224, "awq": 1125899906843648, "mxfp4": 562949953487106, "nvfp4": 562949953487106}
SCALES = {"mxfp4": torch.float8_e8m0fnu, "nvfp4": torch.float8_e4m3fn}

# The count of experts, those of a token, and the hidden and inner sizes.
MIXTURES = [
    (8, 2, 4096, 14336),
    (16, 1, 5120, 8192),
    (32, 4, 2944, 2944),
    (60, 4, 2048, 1408),
    (64, 8, 2048, 1024),
    (128, 8, 2048, 768),
    (128, 8, 4096, 1536),
    (256, 8, 7168, 256),
]


def _bits(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=DEVICE)


def packed(format: str, *shape: int) -> ops.PackedWeight:
    *batch, n, k = shape
    if format in SCALES:
        scales = torch.rand(*batch, n, k // (32 if format == "mxfp4" else 16), device=DEVICE) / 64 + 1 / 64
        return ops.pack_weight(_bits(*batch, n, k // 8).view(torch.uint8), scales.to(SCALES[format]), format=format)
    scales = randn(*batch, k // GROUP, n) / 64
    if format == "gptq":
        return ops.pack_weight(_bits(*batch, k // 8, n), scales, format=format)
    return ops.pack_weight(_bits(*batch, k, n // 8), scales, _bits(*batch, k // GROUP, n // 8), format=format)


@functools.cache
def _filled(value: int, dtype: torch.dtype, count: int) -> Tensor:
    return torch.full((count,), value, dtype=dtype, device=DEVICE)


def _for_marlin(format: str, w: ops.PackedWeight) -> tuple[Any, ...]:
    """The values, a bias, the scales, those of whole matrices, the zeros, and locks."""
    *batch, n, k = w.shape
    wholes = _filled(1, torch.float32, batch[0] if batch else 1) if format == "nvfp4" else None
    zeros = w.zeros
    if zeros is not None:
        zeros = zeros.flatten()[: zeros.numel() // 2].view(torch.int32).view(*batch, -1, n // 8)
    scales = w.scales.view(SCALES.get(format, BF16))
    return w.values.view(*batch, k // 16, 2 * n), None, scales, wholes, zeros, _filled(0, torch.int32, 1024)


def _marlin(format: str, x: Tensor, w: ops.PackedWeight, _: Tensor) -> Tensor:
    arguments = *_for_marlin(format, w), TYPES[format], len(x), *w.shape, False, True, False
    return library_of_vllm("_C_stable_libtorch").marlin_gemm(x, None, *arguments)


def _machete(format: str, x: Tensor, w: ops.PackedWeight, pairs: Tensor) -> Tensor:
    zeros = None if w.zeros is None else pairs.view(2, *w.scales.shape)[0]
    arguments = TYPES[format], None, w.scales, zeros, GROUP, None, None, None
    return library_of_vllm("_C_stable_libtorch").machete_mm(x, w.values.T, *arguments)


def _pytorch(x: Tensor, w: ops.PackedWeight, pairs: Tensor) -> Tensor:
    return torch._weight_int4pack_mm(x, w.values.view(w.shape[0] // 8, -1, 32, 4), GROUP, pairs)


def _tokens(rng: random.Random) -> int:
    return rng.choice((1, between(rng, 2, 16), between(rng, 2, 16), between(rng, 16, 64)))


def dense(rng: random.Random, number: int) -> Case:
    format, tokens = list(TYPES)[number % len(TYPES)], _tokens(rng)
    n, k = (-(-extent // GROUP) * GROUP for extent in weight(rng))
    peers = {"Marlin": [functools.partial(_marlin, format)]}
    if format not in SCALES:
        peers |= {"Machete": [functools.partial(_machete, format)], "PyTorch": [_pytorch]}
    return Case(
        f"{format} {tokens}x{n}x{k}",
        n * k / 2,
        lambda: (randn(tokens, k), packed(format, n, k), randn(k // GROUP, n, 2)),
        lambda x, w, _: x.float() @ ops.unpack_weight(w, BF16).float().T,
        lambda x, w, _: ops.linear(x, w),
        peers,
        unchecked=tuple(peers),
        read=n * k // 2,
    )


def experts(rng: random.Random, number: int) -> Case:
    format, tokens = list(TYPES)[number % len(TYPES)], _tokens(rng)
    count, each, hidden, inner = rng.choice(MIXTURES)
    n, k = rng.choice(((2 * inner, hidden), (hidden, inner)))
    chosen = sorted(expert for _ in range(tokens) for expert in rng.sample(range(count), each))
    groups = [[row for row, own in enumerate(chosen) if own == expert] for expert in range(count)]
    rows, size = len(chosen), len(set(chosen)) * n * k // 2
    ends = torch.tensor(list(map(len, groups)), device=DEVICE).cumsum(0).int()

    def marlin(block: int) -> Any:
        padded = [group + [rows] * (-len(group) % block) for group in groups]
        owners = [expert for expert, group in enumerate(padded) for _ in group[::block]]
        lists = [row for group in padded for row in group], owners, [block * len(owners)]
        tables = [torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in lists]
        options = _filled(1, torch.float32, rows), block, 1, False, TYPES[format], rows, n, k, False, True, False
        return lambda x, w: library_of_vllm("_moe_C_stable_libtorch").moe_wna16_marlin_gemm(
            x, None, *_for_marlin(format, w), *tables, *options, -1, -1, -1
        )

    def reference(x: Tensor, w: ops.PackedWeight) -> Tensor:
        matrices = ops.unpack_weight(w, BF16)
        return torch.cat([x[group].float() @ matrices[i].float().T for i, group in enumerate(groups) if group])

    return Case(
        f"{format} {tokens} tokens, {each} of {count} experts {n}x{k}",
        size,
        lambda: (randn(rows, k), packed(format, count, n, k)),
        reference,
        lambda x, w: ops.grouped_mm(x, w, ends),
        {"Marlin": [marlin(block) for block in (8, 16, 32)]},
        unchecked=("Marlin",),
        read=size,
    )
