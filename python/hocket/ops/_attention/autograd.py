"""Attention for PyTorch's autograd. This imports torch."""

from __future__ import annotations

from typing import Any

import torch

from hocket.ops._attention import launches


class Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, q: Any, k: Any, v: Any, problem: launches.Problem) -> tuple[Any, Any]:
        out, lse = launches.attend(q, k, v, problem, wants_lse=True)
        context.set_materialize_grads(False)
        context.save_for_backward(q, k, v, out, lse)
        context.problem = problem
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, d_out: Any, d_lse: Any) -> tuple[Any, ...]:
        q, k, v, out, lse = context.saved_tensors
        if d_out is None or d_out.stride(-1) != 1:
            d_out = torch.zeros_like(out) if d_out is None else d_out.contiguous()
        return *launches.gradients(q, k, v, out, lse, d_out, d_lse, context.problem), None
