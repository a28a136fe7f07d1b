"""Ops that normalize rows: their arguments and their launches."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import hocket as ct
from hocket.ops import _row_kernels as kernels
from hocket.ops._arrays import ArrayT, dtype_name, empty, is_row_major, launch, output, require, sm_count
from hocket.ops._elementwise import elementwise, widened
from hocket.ops._replay import replayed
from hocket.ops._row_plans import hinted, plan
from hocket.ops._scalars import extents, integer, real, sent
from hocket.ops._sums import add_rows

# In elements, for the kernel that finds both gradients of an RMS norm.
_TILE_IN_ONE_PASS, _LONGEST_IN_ONE_PASS, _HELD_BY_SM = 2048, 4096, 8192


def _normalize(
    kernel: ct.kernel,
    inputs: tuple[Any, ...],
    first: int,
    stop: int,
    *arguments: object,
    out: Any = None,
    is_prompt: bool = False,
) -> Any:
    """Runs a kernel over the axes from `first` up to `stop`. The result is like the first input."""
    x = inputs[0]
    out = output(kernel.__name__, out, x, x.shape, apart=(*inputs, *arguments))
    if not is_row_major(out):
        raise ValueError(f"{kernel.__name__}: out must be contiguous")
    outer, _, inner = shape = math.prod(x.shape[:first]), math.prod(x.shape[first:stop]), math.prod(x.shape[stop:])
    if 0 in shape:
        return out
    tiling, hints = plan(kernel, x, shape)
    tiling = dataclasses.replace(tiling, is_prompt=is_prompt)
    grid = ct.cdiv(outer, tiling.shape[0]), ct.cdiv(inner, tiling.shape[2])
    arrays = (array.reshape(-1 if tiling.skew else shape) for array in (*inputs, out))
    launch(x, grid, hinted(kernel, hints), (*arrays, *arguments, tiling), early=True)
    return out


def _only(dim: int, x: Any) -> tuple[int, int]:
    dim, rank = integer("softmax", "dim", dim), max(x.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"softmax: dim {dim} is out of range for an input of shape {tuple(x.shape)}")
    return dim % rank, dim % rank + 1


def _eps(eps: float | None, x: Any) -> float:
    return (2.0**-52 if x.itemsize == 8 else 2.0**-23) if eps is None else eps


def _norm(
    kernel: ct.kernel, x: Any, shape: int | Sequence[int], eps: float, out: Any, is_prompt: bool = False, **vectors: Any
) -> Any:
    op = kernel.__name__
    shape = tuple(integer(op, "each extent of normalized_shape", extent) for extent in extents(shape))
    if not shape or tuple(x.shape[-len(shape) :]) != shape:
        raise ValueError(f"{op}: normalized_shape {shape} must be the last axes of the input's shape {tuple(x.shape)}")
    for name, vector in vectors.items():
        if vector is not None:
            require(op, name, vector)
            if tuple(vector.shape) != shape:
                raise ValueError(f"{op}: {name} has shape {tuple(vector.shape)}, but normalized_shape is {shape}")
    flat = [None if vector is None else vector.reshape(math.prod(shape)) for vector in vectors.values()]
    arguments = *flat, sent(real(op, "eps", eps), x)
    return _normalize(kernel, (x,), x.ndim - len(shape), x.ndim, *arguments, out=out, is_prompt=is_prompt)


@replayed
def softmax(input: ArrayT, dim: int = -1, *, out: ArrayT | None = None) -> ArrayT:
    """exp(input) over its sum along `dim`, as `torch.softmax`."""
    require("softmax", "input", input)
    x: Any = input
    first, stop = _only(dim, x)
    result: ArrayT = _normalize(kernels.softmax, (x,), first, stop, math.prod(x.shape[first:stop]), out=out)
    return result


@replayed
def rms_norm(
    input: ArrayT,
    normalized_shape: int | Sequence[int],
    weight: ArrayT | None = None,
    eps: float | None = None,
    *,
    out: ArrayT | None = None,
) -> ArrayT:
    """input over its root mean square along its last axes, times `weight`, as `torch.nn.functional.rms_norm`.

    `eps` is added to the mean square. Its default is the machine epsilon of the dtype that the sum is made in.
    """
    require("rms_norm", "input", input)
    result: ArrayT = rms_normalized(input, normalized_shape, weight, eps, out)
    return result


def rms_normalized(
    x: Any, shape: int | Sequence[int], weight: Any, eps: float | None, out: Any = None, is_prompt: bool = False
) -> Any:
    """`rms_norm`, for other ops."""
    return _norm(kernels.rms_norm, x, shape, _eps(eps, x), out, is_prompt, weight=weight)


@replayed
def layer_norm(
    input: ArrayT,
    normalized_shape: int | Sequence[int],
    weight: ArrayT | None = None,
    bias: ArrayT | None = None,
    eps: float = 1e-5,
    *,
    out: ArrayT | None = None,
) -> ArrayT:
    """input with mean 0 and variance 1 along its last axes, times `weight` plus `bias`.

    As `torch.nn.functional.layer_norm`.
    """
    require("layer_norm", "input", input)
    result: ArrayT = _norm(kernels.layer_norm, input, normalized_shape, eps, out, weight=weight, bias=bias)
    return result


@replayed
def softmax_gradient(d_out: Any, out: Any, dim: int) -> Any:
    return _normalize(kernels.softmax_backward, (out, d_out), *_only(dim, out))


def _added(x: ct.Tile, y: ct.Tile) -> tuple[ct.Tile]:
    return (widened(x) + widened(y),)


@replayed
def norm_gradients(
    d_out: Any,
    x: Any,
    rank: int,
    weight: Any,
    eps: float | None,
    is_centred: bool,
    wants_weight: bool,
    addend: Any = None,
) -> tuple[Any, ...]:
    """That of the input of a norm over the last `rank` axes plus any `addend`, and if wanted that of the weight."""
    first = x.ndim - rank
    rows, columns = math.prod(x.shape[:first]), math.prod(x.shape[first:])
    wide = "float64" if x.itemsize == 8 else "float32"
    vector = None if weight is None else weight.reshape(columns)
    if wants_weight and not is_centred and rows > 0 and 0 < columns <= _LONGEST_IN_ONE_PASS:
        width = 1 << (columns - 1).bit_length()
        tile, d_x, d_weight = (max(_TILE_IN_ONE_PASS // width, 1), width), empty(x), empty(weight)
        blocks = min(ct.cdiv(rows, tile[0]), sm_count(x) * _HELD_BY_SM // math.prod(tile))
        x, d_out, addend, out = (y if y is None else y.reshape(rows, columns) for y in (x, d_out, addend, d_x))
        shares = empty(x, (blocks, columns), wide)
        arguments = x, d_out, vector, addend, out, shares, sent(_eps(eps, x), x), tile
        launch(x, (blocks,), kernels.rms_norm_backward, arguments, early=True)
        add_rows(shares, d_weight.reshape(1, columns))
        return d_x, d_weight
    moments = kernels.Moments(*(empty(x, (rows, 1, 1), wide) for _ in range(3 if is_centred else 1)))
    d_x = _normalize(kernels.norm_backward, (x, d_out), first, x.ndim, vector, moments, sent(_eps(eps, x), x))
    if addend is not None:
        (d_x,) = elementwise(_added, (d_x, addend), [dtype_name(x.dtype)])
    if not wants_weight:
        return (d_x,)
    d_weight, normalized = empty(weight), kernels.Normalized(x.reshape(rows, columns), moments)
    add_rows(d_out.reshape(rows, columns), d_weight.reshape(1, columns), normalized)
    return d_x, d_weight
