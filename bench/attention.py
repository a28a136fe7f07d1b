"""Times `ops.attention` beside cuDNN, and measures its errors beside those of PyTorch's flash backend.

    python bench/attention.py [forward] [training] [decode] [fp8] [window] [errors]

Needs a GPU and PyTorch.
"""

import functools
import itertools
import sys

import timing
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from hocket import ops

BATCH, HEADS = 4, 32
TOLERANCE = 1e-2


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def through(backend, *arrays, **options):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*arrays, **options)


cudnn = functools.partial(through, SDPBackend.CUDNN_ATTENTION)
flash = functools.partial(through, SDPBackend.FLASH_ATTENTION)


def with_gradients(attend, q, k, v, d_out, **options):
    arrays = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*arrays, **options)
    return out.detach(), *torch.autograd.grad(out, arrays, d_out)


def compare(name, work, make, ours, theirs, tolerance=TOLERANCE):
    """Prints work / second / 1e12 for both, and the ratio."""
    sets = timing.input_sets(make)
    error = timing.relative_error(ours(*sets[0]), theirs(*sets[0]).float())
    if not error < tolerance:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}")
    seconds = timing.race({"ours": timing.graph_burst(ours, sets), "theirs": timing.graph_burst(theirs, sets)}, 5)
    rates = [work / time / 1e12 for time in seconds.values()]
    print(f"{name:>34} {rates[0]:7.4g} {rates[1]:7.4g} {rates[0] / rates[1]:6.3f}", flush=True)


def square(length, size, count=3):
    return lambda: tuple(random(BATCH, HEADS, length, size) for _ in range(count))


def products(length, size, causal):
    return 2 * BATCH * HEADS * length * length * size / (2 if causal else 1)


def forward():
    for size, causal, length in itertools.product((128, 64), (False, True), (1024, 4096, 16384)):
        both = (functools.partial(attend, is_causal=causal) for attend in (ops.attention, cudnn))
        name = f"forward S={length} D={size}{' causal' * causal}"
        compare(name, 2 * products(length, size, causal), square(length, size), *both)


def training():
    def d_query(attend, causal, *arrays):
        return with_gradients(attend, *arrays, is_causal=causal)[1]

    for causal in False, True:
        both = (functools.partial(d_query, attend, causal) for attend in (ops.attention, cudnn))
        compare(
            f"training S=4096 D=128{' causal' * causal}", 7 * products(4096, 128, causal), square(4096, 128, 4), *both
        )


def decode():
    def make(batch, length):
        return random(batch, 32, 1, 128), random(batch, 8, length, 128), random(batch, 8, length, 128)

    for shape in (1, 32768), (32, 4096):
        both = (functools.partial(attend, enable_gqa=True) for attend in (ops.attention, cudnn))
        compare(
            f"decode {shape[0]} x {shape[1]}, TB/s",
            4 * 8 * 128 * shape[0] * shape[1],
            functools.partial(make, *shape),
            *both,
        )


def fp8():
    def make():
        narrow = [x.to(torch.float8_e4m3fn) for x in square(16384, 128)()]
        return *narrow, *(x.bfloat16() for x in narrow)

    both = (lambda *x: ops.attention(*x[:3]), lambda *x: ops.attention(*x[3:]))
    compare("FP8 S=16384, beside our bf16", 2 * products(16384, 128, False), make, *both, tolerance=0.06)


def window():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, span, cap = 8192, 1024, 30.0
    blocks = create_block_mask(lambda b, h, row, column: (row >= column) & (row - column < span), 1, 1, length, length)
    flex = functools.partial(
        torch.compile(flex_attention), block_mask=blocks, score_mod=lambda s, *_: cap * torch.tanh(s / cap)
    )
    ours = functools.partial(ops.attention, is_causal=True, window=span, softcap=cap)
    work = 4 * BATCH * HEADS * 128 * (length * span - span * (span - 1) / 2)
    compare("window and cap, beside Flex", work, square(length, 128), ours, flex)


def errors():
    print("\nError against float64, over that of flash: root mean square (largest), for the output, dQ, dK and dV")
    cases = [(2048, 2048, 1), (2048, 2048, 12), (512, 131072, 1), (512, 131072, 12)]
    for dtype, (queries, keys, gain) in itertools.product((torch.bfloat16, torch.float16), cases):
        q, k, v, d_out = (random(1, 2, length, 128, dtype=dtype) for length in (queries, keys, keys, queries))
        arrays, options = (q * gain, k, v, d_out), {"is_causal": queries == keys}
        exact = with_gradients(functools.partial(through, SDPBackend.MATH), *(x.double() for x in arrays), **options)
        ours, theirs = (
            [got - right for got, right in zip(with_gradients(attend, *arrays, **options), exact, strict=True)]
            for attend in (ops.attention, flash)
        )
        ratios = (
            f"{a.norm() / b.norm():.2f} ({a.abs().max() / b.abs().max():.2f})"
            for a, b in zip(ours, theirs, strict=True)
        )
        print(f"{dtype!s:>14} {keys:6} keys, scores x {gain:2}:", *ratios, flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {part.__name__: part for part in (forward, training, decode, fp8, window, errors)}
    print(f"{torch.cuda.get_device_name()}, in TFLOP/s\n{'':>34} {'Hocket':>7} {'peer':>7} {'ratio':>6}")
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
