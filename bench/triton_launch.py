"""Times the host's part of a Triton launch, through Hocket and through Triton's own back end. Needs a GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import timing
import torch
import triton
import triton.language as tl

import hocket.triton

ROUNDS = 9


@triton.jit
def few(x, y, n, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    tl.store(y + at, tl.load(x + at), at < n)


@triton.jit
def many(a, b, c, d, e, f, s0, s1, s2, s3, s4, s5, s6, s7, shift, A: tl.constexpr, B: tl.constexpr):
    total = tl.load(b + s2 * s3) + tl.load(c + s4) + tl.load(d + s5) + tl.load(e + s6) + tl.load(f + s7)
    tl.store(a + s0 * s1, total + shift)


def seconds() -> dict[str, float]:
    x = [torch.zeros(4096, device="cuda") for _ in range(6)]
    calls = {
        "4 arguments": lambda: few[(1,)](x[0], x[1], 100, 128),
        "17 arguments": lambda: many[(1,)](*x, 16, 3, 32, 5, 64, 7, 48, 9, 0.5, 1, 2),
    }
    return {name: timing.host_seconds(call) for name, call in calls.items()}


def main() -> None:
    """Each side has a process of its own, and they take turns."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, hocket.triton.enable) as ours, ProcessPoolExecutor(1, context) as theirs:
        rounds = [[side.submit(seconds).result() for side in (ours, theirs)] for _ in range(ROUNDS)]
    for name in rounds[0][0]:
        mine, stock = (1e6 * min(each[side][name] for each in rounds) for side in (0, 1))
        print(f"{name}: {mine:.1f} us, and {stock:.1f} us under Triton's own back end")


if __name__ == "__main__":
    main()
