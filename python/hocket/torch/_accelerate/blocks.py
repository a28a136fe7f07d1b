"""Products, norms and gated MLPs. They have gradients, so they serve in training too.

A finder gives None for a module that does not look like its kind, and raises `Differs` for one that only looks so.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from hocket import ops
from hocket.torch._accelerate.probing import (
    Replacement,
    are_like,
    first_that_agrees,
    may_bypass,
    parameters_of,
    require_untouched,
)

Found = Mapping[Any, Replacement]


def _has_one_input(module: Any) -> bool:
    return [x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD) for x in parameters_of(module)] == [True]


def _own_ranks(module: Any) -> dict[str, int] | None:
    """Those of the parameters of a module of one input, which has nothing else."""
    if next(module.children(), None) is not None or next(module.buffers(), None) is not None:
        return None
    return {name: x.ndim for name, x in module.named_parameters()} if _has_one_input(module) else None


class Product(Replacement):
    def __init__(self, module: Any, is_transposed: bool = False) -> None:
        super().__init__(module)
        self.is_transposed = is_transposed

    @property
    def weight(self) -> Any:
        return self.module.weight.T if self.is_transposed else self.module.weight

    @property
    def bias(self) -> Any:
        return getattr(self.module, "bias", None)

    def suits(self, x: Any) -> bool:
        return are_like(x, self.module.weight, self.bias)

    def run(self, x: Any) -> Any:
        return ops.linear(x, self.weight, self.bias)


def find_product(module: Any, _: Found) -> Replacement | None:
    if type(module) is torch.nn.Linear:
        require_untouched(module)
        return Product(module)
    if isinstance(module, torch.nn.Embedding) or _own_ranks(module) not in ({"weight": 2}, {"weight": 2, "bias": 1}):
        return None
    guesses = [Product(module, is_transposed) for is_transposed in (False, True)]
    fitting: list[Replacement] = [x for x in guesses if x.bias is None or x.bias.shape == x.weight.shape[:1]]
    return first_that_agrees(module, lambda guess: guess.weight.shape[1], fitting)


class _Norm(Replacement):
    def suits(self, x: Any) -> bool:
        """Under autocast, PyTorch's norms give another dtype."""
        return are_like(x, *self.module.parameters()) and not torch.is_autocast_enabled(x.device.type)


class LayerNorm(_Norm):
    def run(self, x: Any) -> Any:
        return ops.layer_norm(x, self.module.normalized_shape, self.module.weight, self.module.bias, self.module.eps)


class RmsNorm(_Norm):
    def __init__(self, module: Any, eps_name: str) -> None:
        super().__init__(module)
        self.eps_name = eps_name

    @property
    def pair(self) -> tuple[Any, float]:
        return self.module.weight, getattr(self.module, self.eps_name)

    def run(self, x: Any) -> Any:
        return ops.rms_norm(x, self.module.weight.shape, *self.pair)


def find_norm(module: Any, _: Found) -> Replacement | None:
    if type(module) is torch.nn.LayerNorm:
        require_untouched(module)
        return LayerNorm(module)
    if _own_ranks(module) != {"weight": 1}:
        return None
    guesses: list[Replacement] = [RmsNorm(module, name) for name, x in vars(module).items() if type(x) is float]
    return first_that_agrees(module, lambda _: len(module.weight), guesses) if guesses else None


class Composite(Replacement):
    """A replacement that does the work of some descendants of its module, and so does not call them."""

    def __init__(self, module: Any, found: Found) -> None:
        super().__init__(module)
        self._family = [
            (parent, name, child, found.get(child))
            for parent in module.modules()
            for name, child in parent.named_children()
        ]

    def is_intact(self) -> bool:
        """Whether no descendant has since been exchanged, wrapped or given a hook."""
        return all(
            getattr(parent, name) is child and may_bypass(child) and child.__dict__.get("forward") is forward
            for parent, name, child, forward in self._family
        )


class GatedMlp(Composite):
    """Attributes:
    inner: The products of the gate and of the other factor, or one that has both end to end.
    """

    def __init__(self, module: Any, found: Found, inner: tuple[Product, ...], down: Product) -> None:
        super().__init__(module, found)
        self.inner, self.down = inner, down

    @property
    def has_gained_bias(self) -> bool:
        return any(each.bias is not None for each in self.inner)

    def suits(self, x: Any) -> bool:
        return self.is_intact() and not self.has_gained_bias and all(each.suits(x) for each in (*self.inner, self.down))

    def gated(self, x: Any, **options: Any) -> Any:
        weights = [each.weight for each in self.inner]
        return ops.swiglu(x, *(weights if len(weights) == 2 else weights[0].chunk(2)), **options)

    def run(self, x: Any) -> Any:
        return self.down.run(self.gated(x))


def children_of_kind(module: Any, found: Found, kind: type) -> list[Any]:
    return [found[child] for child in module.children() if isinstance(found.get(child), kind)]


def find_mlp(module: Any, found: Found) -> Replacement | None:
    products = children_of_kind(module, found, Product)
    if len(products) not in (2, 3) or not _has_one_input(module):
        return None

    def fits(*inner: Product, down: Product) -> bool:
        rows, width = 2 * down.weight.shape[1] // len(inner), inner[0].weight.shape[1]
        return all(x.bias is None and x.weight.shape == (rows, width) for x in inner)

    orders = [(tuple(inner), down) for *inner, down in itertools.permutations(products) if fits(*inner, down=down)]
    guesses: list[Replacement] = [GatedMlp(module, found, *order) for order in orders]
    return first_that_agrees(module, lambda guess: guess.inner[0].weight.shape[1], guesses) if guesses else None


FINDERS = find_product, find_norm, find_mlp
