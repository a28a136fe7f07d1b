"""Views of one memory that functionalization cannot keep together.

It gives an op a copy of the `_base` of each tensor that the op writes. But a view in another dtype, or a detached one,
is its own base, or has a base in which its strides mean something else. Two such copies would not overlap as the
tensors do, and writing one back would undo what was written to the other. So those tensors move to a common buffer.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base

_WIDEST_ELEMENT = 16


@dataclass(frozen=True)
class Piece:
    """A tensor within a buffer of bytes."""

    buffer: Any
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def tensor(self) -> Any:
        return self.buffer.view(self.dtype).as_strided(self.shape, self.strides, self.offset)


def stay_together(tensors: Sequence[Any]) -> bool:
    """Of tensors that have one storage."""
    bases = [tensor if (base := get_base(tensor)) is None else base for tensor in tensors]
    return all(base is bases[0] and base.dtype == tensor.dtype for base, tensor in zip(bases, tensors, strict=True))


def moved_together(tensors: Sequence[Any]) -> list[Piece]:
    """Copies in a new buffer, each at the place that it has in their storage."""
    size = functools.reduce(torch.sym_max, map(_end, tensors))
    buffer = tensors[0].new_empty((size // _WIDEST_ELEMENT + 1) * _WIDEST_ELEMENT, dtype=torch.uint8)
    for x in tensors:
        buffer = buffer.view(x.dtype).as_strided_scatter(x, x.shape, x.stride(), x.storage_offset()).view(torch.uint8)
    return [Piece(buffer, x.dtype, tuple(x.shape), x.stride(), x.storage_offset()) for x in tensors]


def _end(tensor: Any) -> Any:
    """In bytes from the start of its storage."""
    steps = [torch.sym_max(size - 1, 0) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return (tensor.storage_offset() + sum(steps) + 1) * tensor.element_size()
