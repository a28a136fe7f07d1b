"""`grouped_mm`. Whichever axis `offs` cuts, it cuts the same one in the products that give the gradients."""

from __future__ import annotations

from typing import Any

import torch

from hocket.ops import _products
from hocket.torch._library import define
from hocket.torch._ops.sums import sum_over, summed_to


def grouped_shape(a: Any, b: Any, offs: Any) -> tuple[Any, ...]:
    groups = (a if offs is None else offs).shape[:1] if a.ndim == b.ndim else ()
    return *groups, *a.shape[-2:-1], *b.shape[-1:]


def _sums_of_groups(outer: Any, call: Any) -> Any:
    """(G, N): the sum of each column within each group, in float32 or float64."""
    wide = torch.promote_types(outer.dtype, torch.float32)
    if call.a.ndim == call.b.ndim:
        return sum_over(outer, [1], wide).squeeze(1)
    (rows, columns), groups = outer.shape, call.offs.shape[0]
    if call.a.ndim == 2:
        return product(outer.new_ones(1, rows), outer, call.offs, None, wide).squeeze(1)
    identity = outer.new_ones(groups, groups).tril().triu().unsqueeze(2)  # unlike torch.eye, of the kind of `outer`
    is_member = product(identity, outer.new_ones(1, columns), call.offs, None, None).bool()
    return torch.where(is_member, sum_over(outer, [0], wide), 0)


def gradients(call: Any, needs: Any, outer: Any) -> dict[str, Any]:
    narrow = outer.to(call.a.dtype)
    return {
        "a": product(narrow, call.b.mT, call.offs, None, None) if needs.a else None,
        "b": product(call.a.mT, narrow, call.offs, None, None) if needs.b else None,
        "bias": summed_to(_sums_of_groups(outer, call), call.bias) if needs.bias else None,
    }


product = define(
    "grouped_mm(Tensor a, Tensor b, Tensor? offs, Tensor? bias, ScalarType? dtype) -> Tensor",
    _products.grouped_mm,
    lambda a, b, offs, bias, dtype: a.new_empty(grouped_shape(a, b, offs), dtype=dtype),
    gradients=gradients,
    autocast=("a", "b"),
)
