"""The errors of float32 `ops.matmul` against float64, over those of cuBLAS. Needs a GPU and PyTorch.

Each element's error is taken relative to the sum of its terms' sizes, so that small elements count as large ones do.
It fails if any root mean square is greater than cuBLAS's. With --speed it times each kind of input instead, and
fails if any is under 0.9 of cuBLAS.
"""

import argparse
import sys
from collections.abc import Callable

import timing
import torch
from contest import randn
from torch import Tensor

from hocket import ops

Change = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

LEAST_SPEED = 0.9
TIMED = 2048, 4096
SHAPES = [
    (2048, 2048, 2048),
    (2048, 2048, 1056),
    (2048, 2048, 256),
    (2048, 2048, 64),
    (512, 512, 16),
    (256, 256, 16384),
    (640, 2560, 10240),  # for which cuBLAS divides K many ways
    (200, 4096, 4096),
    (1, 4096, 4096),
]


def _spread(x: Tensor, bits: int) -> Tensor:
    return torch.ldexp(x, torch.randint_like(x, -bits, bits + 1))


def _cancelling(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The second half of each sum takes back all but a thousandth of the first."""
    half = len(b) // 2
    return torch.cat([a[:, :half], a[:, half:] / 1000 - a[:, :half]], 1), b[:half].repeat(2, 1)


def _not_finite(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    a[0, 0], b[0, 0], b[1, 1], b[2, 2], b[3, 3] = 0, torch.inf, torch.inf, -torch.inf, torch.nan
    return a, b


def _bands(x: Tensor, beside: float, lowest: int, highest: int) -> Tensor:
    """The diagonal, wrapped around, and some bands beside it that are so much smaller."""
    rows, columns = (torch.arange(extent, device=x.device) for extent in x.shape)
    band = columns - rows[:, None] % len(columns)
    return x * torch.where(band == 0, 1, beside * ((band >= lowest) & (band <= highest)))


def _one_hot(x: Tensor) -> Tensor:
    return x * (x == x.amax(1, keepdim=True))


def _outlier(x: Tensor, column: int) -> Tensor:
    x[:, column] *= 1e5
    return x


def _huge_neighbours(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two terms of each sum cancel exactly."""
    a[:, 5], b[5] = -_outlier(a, 4)[:, 4], b[4]
    return a, b


def _mirrored(change: Change) -> Change:
    def on_the_right(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        right, left = change(b.T, a.T)
        return left.T, right.T

    return on_the_right


# Inputs on which a chain of fmas rounds only once or twice.
ON_THE_LEFT: dict[str, Change] = {
    "identity": lambda a, b: (_bands(torch.ones_like(a), 0, 0, 0), b),
    "diagonal": lambda a, b: (_bands(a, 0, 0, 0), b),
    "one-hot": lambda a, b: (_one_hot(a), b),
    "faint band": lambda a, b: (_bands(a, 1e-4, -1, 0), b),
    "faint triangle": lambda a, b: (_bands(a, 1e-5, -len(b), 0), b),
    "sparse": lambda a, b: (a * (torch.rand_like(a) < 0.02), b),
    "very sparse": lambda a, b: (a * (torch.rand_like(a) < 0.001), b),
    "first is huge": lambda a, b: (_outlier(a, 0), b),
    "last is huge": lambda a, b: (_outlier(a, -1), b),
    "huge neighbours": _huge_neighbours,
}

INPUTS: dict[str, Change] = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "near one": lambda a, b: (1 + a / 100, 1 + b / 100),
    "exponents to 8": lambda a, b: (_spread(a, 8), _spread(b, 8)),
    "exponents to 40": lambda a, b: (_spread(a, 40), _spread(b, 40)),
    "cancelling": _cancelling,
    "subnormal operands": lambda a, b: (a * 1e-40, b * 1e25),
    "subnormal results": lambda a, b: (a * 1e-21, b * 1e-21),
    "huge": lambda a, b: (a * 1e37, b * 1e-3),
    "not finite": _not_finite,
    "zeros": lambda a, b: (a * 0, b),
    "padding rows": lambda a, b: (a * (torch.arange(len(a), device=a.device) < 0.7 * len(a))[:, None], b),
    "after ReLU": lambda a, b: (a.relu(), b),
    "upper triangle": lambda a, b: (a.triu(), b),
    **{f"left: {name}": change for name, change in ON_THE_LEFT.items()},
    **{f"right: {name}": _mirrored(change) for name, change in ON_THE_LEFT.items()},
}


def errors(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Of the elements that should be finite. The others must be exactly what they are in float64."""
    exact, sizes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    is_finite = exact.isfinite()
    torch.testing.assert_close(out[~is_finite].double(), exact[~is_finite], equal_nan=True)
    assert not out[sizes == 0].any()
    return ((out - exact) / sizes)[is_finite & (sizes > 0)]


def ratios(name: str, m: int, n: int, k: int) -> tuple[float, float]:
    """Of the root mean squares, and of the largest. No error over none counts as 1."""
    a, b = INPUTS[name](randn(m, k, dtype=torch.float32), randn(k, n, dtype=torch.float32))
    ours, theirs = (errors(multiply(a, b), a, b) for multiply in (ops.matmul, torch.matmul))
    if ours.numel() == 0:
        return 1.0, 1.0
    sizes = ((ours.norm(order), theirs.norm(order)) for order in (2, torch.inf))
    mean, largest = (1.0 if own == other else float(own / other) for own, other in sizes)
    return mean, largest


def speed(name: str, size: int) -> float:
    inputs = tuple(x.contiguous() for x in INPUTS[name](*(randn(size, size, dtype=torch.float32) for _ in range(2))))
    calls = {"Hocket": ops.matmul, "cuBLAS": torch.matmul}
    times = timing.race({who: timing.graph_burst(call, [inputs]) for who, call in calls.items()}, rounds=3)
    return times["cuBLAS"] / times["Hocket"]


def report_speeds() -> bool:
    print("Speed over cuBLAS's, for squares of", *TIMED)
    found = []
    for name in INPUTS:
        found.append([speed(name, size) for size in TIMED])
        print(f"{name:>22}:", *(f"{x:.2f}" for x in found[-1]), flush=True)
    return min(map(min, found)) >= LEAST_SPEED


def report_errors() -> bool:
    print("Root mean square (largest), for", *("x".join(map(str, shape)) for shape in SHAPES))
    worst = 0.0
    for name in INPUTS:
        found = [ratios(name, *shape) for shape in SHAPES]
        worst = max(worst, *(mean for mean, _ in found))
        print(f"{name:>22}:", *(f"{mean:.2f} ({largest:.2f})" for mean, largest in found), flush=True)
    print(f"The worst ratio of root mean squares is {worst:.6f}")
    return worst <= 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", action="store_true")
    report = report_speeds if parser.parse_args().speed else report_errors
    torch.manual_seed(0)
    sys.exit(not report())


if __name__ == "__main__":
    main()
