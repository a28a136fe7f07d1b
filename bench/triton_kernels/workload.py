"""A Triton kernel with all that is needed to check and time it."""

import dataclasses
from collections.abc import Callable, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Config = dict[str, int]


@dataclasses.dataclass(frozen=True)
class Workload:
    """Attributes:
    run: Takes the inputs, and a configuration as keywords.
    make: Takes a size, and gives fresh inputs.
    configs: What an author would give `triton.autotune`.
    sizes: The first is small enough for the emulator, and the others are timed.
    draw: Gives another size to time, of the same kind.
    has_products: In a loop.
    """

    kernel: Any
    run: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    make: Callable[..., tuple[Any, ...]]
    configs: Sequence[Config]
    sizes: Sequence[tuple[int, ...]]
    draw: Callable[[Random], tuple[int, ...]]
    has_products: bool = True
    tolerance: float = 1e-2

    @property
    def name(self) -> str:
        return self.run.__name__


def configs(names: str, *rows: tuple[int, ...]) -> list[Config]:
    """Each row has a value for each name, and then the warps and the stages."""
    return [dict(zip([*names.split(), "num_warps", "num_stages"], row, strict=True)) for row in rows]


def sizes_among(*choices: Sequence[int]) -> Callable[[Random], tuple[int, ...]]:
    """Draws each number of a size for itself."""
    return lambda random: tuple(map(random.choice, choices))


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=DEVICE).to(dtype)


def empty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=dtype)


def lengths_up_to(longest: int, count: int) -> Tensor:
    """The same for equal arguments, so that every set of inputs is as much work."""
    return torch.randint(longest // 4, longest + 1, (count,), generator=torch.Generator().manual_seed(0))
