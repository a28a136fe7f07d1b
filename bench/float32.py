"""The errors of float32 `ops.matmul` against float64, over those of cuBLAS. Needs a GPU and PyTorch.

Each element's error is taken relative to the sum of its terms' sizes, so that small elements count as large ones do.
"""

from collections.abc import Callable

import torch
from contest import randn
from torch import Tensor

from hocket import ops

SHAPES = [
    (2048, 2048, 2048),
    (2048, 2048, 1056),
    (2048, 2048, 256),
    (2048, 2048, 64),
    (512, 512, 16),
    (256, 256, 16384),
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


INPUTS: dict[str, Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]] = {
    "normal": lambda a, b: (a, b),
    "positive": lambda a, b: (a.abs(), b.abs()),
    "near one": lambda a, b: (1 + a / 100, 1 + b / 100),
    "sparse": lambda a, b: (a * (torch.rand_like(a) < 0.02), b),
    "very sparse": lambda a, b: (a * (torch.rand_like(a) < 0.001), b),
    "exponents to 8": lambda a, b: (_spread(a, 8), _spread(b, 8)),
    "exponents to 40": lambda a, b: (_spread(a, 40), _spread(b, 40)),
    "cancelling": _cancelling,
    "subnormal operands": lambda a, b: (a * 1e-40, b * 1e25),
    "subnormal results": lambda a, b: (a * 1e-21, b * 1e-21),
    "huge": lambda a, b: (a * 1e37, b * 1e-3),
    "not finite": _not_finite,
}


def errors(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Of the elements that should be finite. The others must be exactly what they are in float64."""
    exact, sizes = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    is_finite = exact.isfinite()
    torch.testing.assert_close(out[~is_finite].double(), exact[~is_finite], equal_nan=True)
    return ((out - exact) / sizes)[is_finite & (sizes > 0)]


def ratios(name: str, m: int, n: int, k: int) -> str:
    a, b = INPUTS[name](randn(m, k, dtype=torch.float32), randn(k, n, dtype=torch.float32))
    ours, theirs = (errors(multiply(a, b), a, b) for multiply in (ops.matmul, torch.matmul))
    return f"{ours.norm() / theirs.norm():.2f} ({ours.abs().max() / theirs.abs().max():.2f})"


def main() -> None:
    torch.manual_seed(0)
    print("Root mean square (largest), for", *("x".join(map(str, shape)) for shape in SHAPES))
    for name in INPUTS:
        print(f"{name:>20}:", *(ratios(name, *shape) for shape in SHAPES), flush=True)


if __name__ == "__main__":
    main()
