"""Times memory-bound kernels beside a plain copy of the same bytes and PyTorch. Needs a GPU and PyTorch."""

import functools

import timing
import torch
import torch.nn.functional as F

import hocket as ct
from hocket import ops

SHAPES = [(32768, 1024), (16384, 8192), (4096, 32768)]
TOLERANCE = 3e-3  # rounding to bf16 alone gives 1.7e-3


@ct.kernel
def add(x, y, out, TILE: ct.Constant[int]):
    at = ct.bid(0) * TILE + ct.arange(TILE, dtype=ct.int32)
    ct.scatter(out, at, ct.gather(x, at) + ct.gather(y, at))


def gather_add(x, y):
    out = torch.empty_like(x)
    ct.launch(torch.cuda.current_stream(), (ct.cdiv(len(x), 1024),), add, (x, y, out, 1024))
    return out


def normalize_rows(norm, x, *vectors):
    return norm(x, x.shape[1:], *vectors, eps=1e-6)


def compare(name, shapes, ours, theirs, passes=2):
    """`passes` is how many arrays of the first input's size are read or written."""
    random = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    sets = timing.input_sets(lambda: tuple(random(shape) for shape in shapes))
    error = timing.relative_error(ours(*sets[0]), theirs(*(x.float() for x in sets[0])))
    if not error < TOLERANCE:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2e}")
    calls = {"hocket": ours, "torch": theirs, "copy": lambda x, *_: x.clone()}
    seconds = timing.race({who: timing.graph_burst(call, sets) for who, call in calls.items()})
    rate = {who: (2 if who == "copy" else passes) * sets[0][0].nbytes / time / 1e12 for who, time in seconds.items()}
    print(f"{name:>24}", *(f"{value:7.2f}" for value in rate.values()), f"{rate['hocket'] / rate['copy']:7.3f}")


def main():
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, bf16, in TB/s")
    print(f"{'':>24} {'Hocket':>7} {'PyTorch':>7} {'copy':>7} {'of copy':>7}")
    for m, n in SHAPES:
        compare(f"softmax {m}x{n}", [(m, n)], ops.softmax, lambda x: x.softmax(-1))
        for name, vectors in ("rms_norm", 1), ("layer_norm", 2):
            ours, theirs = (functools.partial(normalize_rows, getattr(lib, name)) for lib in (ops, F))
            compare(f"{name} {m}x{n}", [(m, n)] + [n] * vectors, ours, theirs)
    for n in 1 << 27, (1 << 27) - 3:
        compare(f"gather add {n}", [n, n], gather_add, torch.add, passes=3)


if __name__ == "__main__":
    main()
