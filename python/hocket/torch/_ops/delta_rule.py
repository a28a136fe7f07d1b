"""The gated delta rule. Its backward pass finds the states again, so nothing is kept but the inputs."""

from __future__ import annotations

from typing import Any

import torch

from hocket.ops import _delta_rule
from hocket.torch._library import define

_TRAINED = "q", "k", "v", "g", "beta", "initial"
_ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial, Tensor? bounds, float? scale"


def _run(q: Any, k: Any, v: Any, g: Any, beta: Any, initial: Any, bounds: Any, scale: float | None) -> Any:
    return _delta_rule.gated_delta_rule(q, k, v, g, beta, initial_state=initial, cu_seqlens=bounds, scale=scale)


def _fake(q: Any, k: Any, v: Any, g: Any, beta: Any, initial: Any, bounds: Any, scale: float | None) -> Any:
    states = v.shape[0] if bounds is None else bounds.shape[0] - 1, v.shape[2], q.shape[3], v.shape[3]
    return v.new_empty(v.shape), v.new_empty(states, dtype=torch.promote_types(v.dtype, torch.float32))


def _gradients(call: Any, _: Any, d_out: Any, d_final: Any) -> dict[str, Any]:
    d_out = torch.zeros_like(call.v) if d_out is None else d_out
    found = backward(d_out, d_final, *(getattr(call, name) for name in _TRAINED), call.bounds, call.scale)
    return dict(zip(_TRAINED, found, strict=False))


backward = define(
    f"gated_delta_rule_backward(Tensor d_out, Tensor? d_final, {_ARGUMENTS}) -> Tensor[]",
    _delta_rule.gradients,
    lambda _, __, *inputs: [x.new_empty(x.shape) for x in inputs[: len(_TRAINED)] if x is not None],
)
forward = define(
    f"gated_delta_rule({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake, gradients=_gradients, autocast=_TRAINED[:3]
)


def gated_delta_rule(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    *,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    scale: float | None = None,
) -> Any:
    return forward(q, k, v, g, beta, initial_state, cu_seqlens, None if scale is None else float(scale))
