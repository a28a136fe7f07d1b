"""`matmul`, `linear` and `swiglu`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hocket.ops._arrays import FLOATS, ArrayT, broadcast_to, dtype_name, is_array, merges, output, require
from hocket.ops._products import epilogues, thin
from hocket.ops._products.kernels import Epilogue
from hocket.ops._products.launches import Product, multiply
from hocket.ops._products.operands import Operand
from hocket.ops._products.weights import PackedWeight, arrays_of, operand_of
from hocket.ops._replay import replayed
from hocket.ops._rows import rms_normalized
from hocket.ops._scalars import beside, real


@replayed
def matmul(
    a: Any,
    b: Any,
    *,
    epilogue: Epilogue | None = None,
    extras: Sequence[Any] = (),
    out_dtype: Any = None,
    out: Any = None,
    allow_tf32: bool = False,
) -> Any:
    """`a @ b`, with NumPy's rules for vectors and batches, at any strides. Sums are in float32 or float64.

    Args:
        epilogue: `epilogue(sums, *extras)` is tile code that works element by element, and gives the result or a tuple
            of results. Each function object is compiled anew, so define it once.
        extras: Numbers, and arrays that broadcast against the result. See also `Extra`.
        out_dtype: By default that of `a`. For a tuple of results, a tuple of dtypes.
        out: An array to write the result to, or a tuple of them. It may be one of the extras.
        allow_tf32: Lets float32 operands be rounded to the 11 bits of tfloat32, which is several times as fast.
    """
    _require_alike("matmul", a=a, b=b)
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul: cannot multiply the shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if epilogue is None and (len(extras) > 0 or isinstance(out_dtype, tuple)):
        raise ValueError("matmul: extras and a tuple of dtypes need an epilogue")
    right = b if b.ndim == 1 else b.swapaxes(-1, -2)
    dtypes = out_dtype if isinstance(out_dtype, tuple) else (out_dtype,)
    if out is not None and (isinstance(out, tuple) and len(out)) != (isinstance(out_dtype, tuple) and len(dtypes)):
        raise ValueError("matmul: out and out_dtype must be tuples of one length, or neither a tuple")
    outs = dense("matmul", a, (right,), epilogue, tuple(extras), dtypes, out=out, allow_tf32=bool(allow_tf32))
    return outs if isinstance(out_dtype, tuple) else outs[0]


@replayed
def linear(
    x: ArrayT,
    weight: Any,
    bias: Any = None,
    *,
    activation: epilogues.Activation | None = None,
    alpha: Any = None,
    rms_norm: tuple[Any, float] | None = None,
    residual: Any = None,
    settled: bool = False,
    out: Any = None,
) -> ArrayT:
    """`activation(x @ weight.T + bias) + residual`, rounded once.

    Args:
        activation: None, "relu", "gelu", "gelu_tanh", "silu", or "snake", which is `y + sin(alpha * y)**2 / alpha`.
        alpha: For "snake": a number, or one for each channel of the result.
        rms_norm: The `(weight, eps)` of an RMS norm, which each row of `x` goes through first.
        settled: Promises that no kernel which may still be running writes the weight or the norm's, as in a model that
            is served. They are then fetched while the kernel before this one runs.
        out: An array to write the result to. It may be the residual.
    """
    require_weights("linear", x, weight=weight)
    if activation not in (None, *epilogues.ACTIVATIONS):
        raise ValueError(
            f"linear: activation must be one of {tuple(epilogues.ACTIVATIONS)} or None, not {activation!r}"
        )
    if (alpha is None) == (activation == "snake"):
        raise ValueError('linear: alpha goes with activation="snake", and with no other')
    if bias is not None:
        require("linear", "bias", bias)
    function: Epilogue = epilogues.rescale if activation is None else epilogues.activate(activation, x.itemsize == 2)
    extras: tuple[Any, ...] = (None, None, bias, None) if activation is None else (bias, alpha)
    if residual is not None:
        require("linear", "residual", residual)
        function, extras = epilogues.with_residual(function), (residual, *extras)
    norm = norm_of("linear", "rms_norm", rms_norm, x.shape[-1])
    return dense("linear", x, (weight,), function, extras, norm=norm, settled=settled, out=out)[0]


@replayed
def swiglu(
    x: ArrayT, gate: Any, up: Any, *, rms_norm: tuple[Any, float] | None = None, settled: bool = False, out: Any = None
) -> ArrayT:
    """`silu(x @ gate.T) * (x @ up.T)`, rounded once. Neither product is written to memory.

    Args:
        rms_norm, settled, out: As for `linear`.
    """
    require_weights("swiglu", x, gate=gate, up=up)
    if gate.shape != up.shape:
        raise ValueError(f"swiglu: gate has the shape {tuple(gate.shape)}, but up has {tuple(up.shape)}")
    norm = norm_of("swiglu", "rms_norm", rms_norm, x.shape[-1])
    return dense("swiglu", x, (gate, up), epilogues.gate(x.itemsize == 2), (), norm=norm, settled=settled, out=out)[0]


def norm_of(op: str, name: str, given: Any, length: int) -> thin.Norm | None:
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{op}: {name} must be a pair (weight, eps), not {type(given).__name__}")
    require(op, f"the weight of {name}", given[0])
    if tuple(given[0].shape) != (length,):
        raise ValueError(f"{op}: the weight of {name} must have the shape {(length,)}, not {tuple(given[0].shape)}")
    return thin.Norm(given[0], real(op, f"the eps of {name}", given[1]))


def normalized(x: Any, norm: thin.Norm | None, weight: Operand) -> Any:
    """A product that fetches its weight early may start even before the kernel that made `x` has ended."""
    return x if norm is None else rms_normalized(x, x.shape[-1], norm.gain, norm.eps, is_prompt=weight.is_settled)


def _require_alike(op: str, **arrays: Any) -> None:
    dtypes: Sequence[str] = FLOATS
    for name, x in arrays.items():
        require(op, name, x, dtypes)
        dtypes = (dtype_name(x.dtype),)


def require_weights(op: str, x: Any, **weights: Any) -> None:
    are_packed = all(isinstance(weight, PackedWeight) for weight in weights.values())
    if not are_packed and any(isinstance(weight, PackedWeight) for weight in weights.values()):
        raise TypeError(f"{op}: {' and '.join(weights)} must both be packed, or neither")
    _require_alike(op, x=x, **({} if are_packed else weights))
    for name, weight in weights.items():
        if x.ndim == 0 or weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
            raise ValueError(
                f"{op}: x must be (..., K) and {name} (N, K), not {tuple(x.shape)} and {tuple(weight.shape)}"
            )


def dense(
    op: str,
    left: Any,
    rights: tuple[Any, ...],
    function: Epilogue | None,
    extras: tuple[Any, ...],
    dtypes: tuple[Any, ...] = (None,),
    *,
    norm: thin.Norm | None = None,
    settled: bool = False,
    out: Any = None,
    allow_tf32: bool = False,
) -> tuple[Any, ...]:
    """Every operand is (batch..., row, depth), or a vector."""
    try:
        batch = np.broadcast_shapes(left.shape[:-2], rights[0].shape[:-2]) if rights[0].ndim > 2 else left.shape[:-2]
    except ValueError:
        raise ValueError(f"{op}: the batches {left.shape[:-2]} and {rights[0].shape[:-2]} do not broadcast") from None
    batch = tuple(batch)
    shape = *batch, *left.shape[-2:-1], *rights[0].shape[-2:-1]
    given = out if isinstance(out, tuple) else (out,) * len(dtypes)
    results = tuple(
        output(
            op,
            own,
            left,
            shape,
            dtype and dtype_name(dtype),
            apart=(left, *arrays_of(rights), norm and norm.gain, *given[:i]),
            alike=extras,
        )
        for i, (own, dtype) in enumerate(zip(given, dtypes, strict=True))
    )
    extras = tuple(beside(x, left) for x in extras)

    # Vectors become matrices of one row, and the arrays of the result's shape gain the same axes.
    outs, extras = results, tuple(_fitted(op, x, shape) if is_array(x) else x for x in extras)
    if left.ndim == 1 or rights[0].ndim == 1:
        axes = ..., *(None if x.ndim == 1 else slice(None) for x in (left, rights[0]))
        outs, extras = (tuple(x[axes] if is_array(x) else x for x in arrays) for arrays in (outs, extras))
    left, *others = (_batched(x, batch) for x in (left, *rights))

    # A batch of left operands that meet the same right one is one tall matrix, if its rows are evenly spaced.
    if batch and rights[0].ndim <= 2 and all(merges(x, -1) for x in (left, *outs, *extras) if is_array(x)):
        left, outs, extras, batch = _tall(left), tuple(map(_tall, outs)), tuple(map(_tall, extras)), ()
    operands = tuple(
        operand_of(op, x, left.dtype, settled) if isinstance(x, PackedWeight) else Operand(x) for x in others
    )
    product = Product(
        Operand(left),
        operands,
        outs,
        batch,
        function,
        extras,
        fast=allow_tf32 and left.itemsize == 4,
        token_axis=None if op == "matmul" else -2,
    )
    if (settled or norm) and not batch and 0 not in shape and thin.takes(left, operands, norm):
        thin.multiply(
            left,
            norm,
            (thin.Stored(operands, function, product.spread_extras(), outs),),
            settled,
        )
    else:
        multiply(dataclasses.replace(product, left=Operand(normalized(left, norm, operands[0]))))
    return results


def _fitted(op: str, extra: Any, shape: tuple[int, ...]) -> Any:
    if extra.ndim > len(shape) or any(x not in (1, y) for x, y in zip(extra.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{op}: an array of shape {tuple(extra.shape)} does not broadcast to the result's, {shape}")
    return broadcast_to(extra, shape)


def _batched(x: Any, batch: tuple[int, ...]) -> Any:
    return x[None] if x.ndim == 1 else x if x.ndim == 2 else broadcast_to(x, (*batch, *x.shape[-2:]))


def _tall(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1]) if is_array(x) else x
