"""The ops of a decoding step. Where gradients are wanted, a product with a norm or a residual is taken in its parts."""

from __future__ import annotations

from typing import Any

import torch

from hocket.ops import _products, _sampling
from hocket.ops._products import PackedWeight
from hocket.torch._library import define
from hocket.torch._ops import fused, rows
from hocket.torch._ops.arguments import into, joined, split
from hocket.torch._ops.products import fake_linear

Norm = tuple[Any, float] | None


def _taken_apart(norm: Norm) -> tuple[Any, float]:
    if norm is not None and (not isinstance(norm, (tuple, list)) or len(norm) != 2):
        raise TypeError(f"a norm must be a pair (weight, eps), not {type(norm).__name__}")
    return (None, 0.0) if norm is None else (norm[0], float(norm[1]))


def _norm(gain: Any, eps: float) -> Norm:
    return None if gain is None else (gain, eps)


def _normalized(x: Any, gain: Any, eps: float) -> Any:
    return x if gain is None else rows.rms_norm(x, x.shape[-1:], gain, eps)


def _needs_parts(x: Any, *others: Any) -> bool:
    """Autocast writes a copy of the weight, which so is not settled. Only the parts have rules for sharding, and
    take packed weights."""
    is_unusual = (hasattr(each, "placements") or isinstance(each, PackedWeight) for each in (x, *others))
    return torch.is_autocast_enabled(x.device.type) or any(is_unusual)


def _linear_in_parts(
    x: Any, weight: Any, bias: Any, residual: Any, gain: Any, eps: float, activation: str | None, alpha: Any = None
) -> Any:
    y = fused.linear(_normalized(x, gain, eps), weight, bias, activation=activation, alpha=alpha)
    return y if residual is None else (y + residual.expand(y.shape)).to(y.dtype)


served_linear = define(
    "served_linear(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, Tensor? gain, float eps, str? activation,"
    " bool settled) -> Tensor",
    lambda x, weight, bias, residual, gain, eps, activation, settled: _products.linear(
        x, weight, bias, activation=activation, rms_norm=_norm(gain, eps), residual=residual, settled=settled
    ),
    fake_linear,
    trains_as=lambda *arguments: _linear_in_parts(*arguments[:-1]),
)


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    alpha: Any = None,
    rms_norm: Norm = None,
    residual: Any = None,
    settled: bool = False,
    out: Any = None,
) -> Any:
    arguments = x, weight, bias, residual, *_taken_apart(rms_norm), activation
    if (rms_norm is None and residual is None and not settled) or alpha is not None or _needs_parts(x, weight):
        return into("linear", out, _linear_in_parts(*arguments, alpha))
    return into("linear", out, served_linear(*arguments, bool(settled)))


def _swiglu_in_parts(x: Any, gate: Any, up: Any, gain: Any, eps: float) -> Any:
    return fused.swiglu(_normalized(x, gain, eps), gate, up)


served_swiglu = define(
    "served_swiglu(Tensor x, Tensor gate, Tensor up, Tensor? gain, float eps, bool settled) -> Tensor",
    lambda x, gate, up, gain, eps, settled: _products.swiglu(x, gate, up, rms_norm=_norm(gain, eps), settled=settled),
    fake_linear,
    trains_as=lambda *arguments: _swiglu_in_parts(*arguments[:-1]),
)


def swiglu(x: Any, gate: Any, up: Any, *, rms_norm: Norm = None, settled: bool = False, out: Any = None) -> Any:
    arguments = x, gate, up, *_taken_apart(rms_norm)
    if (rms_norm is None and not settled) or _needs_parts(x, gate):
        return into("swiglu", out, _swiglu_in_parts(*arguments))
    return into("swiglu", out, served_swiglu(*arguments, bool(settled)))


def _qkv(
    x: Any,
    weights: list[Any],
    biases: list[Any],
    cos: Any,
    sin: Any,
    keys: Any,
    values: Any,
    slots: Any,
    gains: list[Any],
    eps: list[float],
    settled: bool,
    packings: list[Any],
) -> Any:
    if packings:
        weights = [PackedWeight(values, *packings[3 * i : 3 * i + 3]) for i, values in enumerate(weights)]
    weight, bias = (each[0] if len(each) == 1 else tuple(each) for each in (weights, biases))
    norms: dict[str, Any] = dict(zip(("rms_norm", "query_norm", "key_norm"), map(_norm, gains, eps), strict=True))
    return _products.qkv(
        x, weight, bias, cos=cos, sin=sin, keys=keys, values=values, slots=slots, settled=settled, **norms
    )


def _fake_queries(x: Any, weights: list[Any], biases: Any, cos: Any, sin: Any, keys: Any, *_: Any) -> Any:
    heads = sum(weight.shape[0] for weight in weights) // keys.shape[-1] - 2 * keys.shape[1]
    return x.new_empty((*x.shape[:-1], heads, keys.shape[-1]))


projected = define(
    "qkv(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor cos, Tensor sin, Tensor(a!) keys, Tensor(b!) values,"
    " Tensor? slots, Tensor?[] gains, float[] eps, bool settled, Tensor?[] packings) -> Tensor",
    _qkv,
    _fake_queries,
)


def qkv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    cos: Any,
    sin: Any,
    keys: Any,
    values: Any,
    slots: Any = None,
    rms_norm: Norm = None,
    query_norm: Norm = None,
    key_norm: Norm = None,
    settled: bool = False,
    out: Any = None,
) -> Any:
    weight = [weight] if isinstance(weight, PackedWeight) else weight
    weights, biases = (list(each) if isinstance(each, (tuple, list)) else [each] for each in (weight, bias))
    packings = []
    if all(isinstance(each, PackedWeight) for each in weights):
        weights, packings = [each.values for each in weights], [x for each in weights for x in each[1:]]
    norms = [_taken_apart(norm) for norm in (rms_norm, query_norm, key_norm)]
    gains, eps = [norm[0] for norm in norms], [norm[1] for norm in norms]
    arguments = x, weights, biases, cos, sin, keys, values, slots, gains, eps, bool(settled), packings
    return into("qkv", out, projected(*arguments))


def _sample(logits: Any, tensors: list[Any], scalars: list[Any], kinds: str) -> Any:
    seed, temperature, top_k, top_p = joined(tensors, scalars, kinds)
    return _sampling.sample(logits, seed, temperature=temperature, top_k=top_k, top_p=top_p)


sampled = define(
    "sample(Tensor logits, Tensor[] tensors, SymInt[] scalars, str kinds) -> Tensor",
    _sample,
    lambda logits, *_: logits.new_empty(logits.shape[:-1], dtype=torch.int64),
)


def sample(
    logits: Any, seed: Any, *, temperature: Any = 1.0, top_k: Any = None, top_p: Any = None, out: Any = None
) -> Any:
    return into("sample", out, sampled(logits, *split("sample: options", (seed, temperature, top_k, top_p))))
