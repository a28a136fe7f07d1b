"""`scaled_mm`: tells each operand's format from its dtype and the shape of its scales."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import hocket as ct
from hocket.ops._arrays import FP8, dtype_name, empty, reinterpreted, require
from hocket.ops._products.encodings import ELEMENTS, Encoding
from hocket.ops._products.epilogues import rescale
from hocket.ops._products.launches import Product, multiply
from hocket.ops._products.operands import SCALED_DEPTH, Operand
from hocket.ops._products.quantizing import unswizzled
from hocket.ops._replay import replayed

_ELEMENT_OF = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "float4_e2m1fn_x2": "e2m1", "uint8": "e2m1"}
_BYTE_SCALES = {"float8_e8m0fnu": (ct.float8_e8m0fnu, 32), "float8_e4m3fn": (ct.float8_e4m3fn, 16)}


@replayed
def scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    *,
    elements: tuple[str | None, str | None] = (None, None),
) -> Any:
    """`(a * scale_a) @ (b * scale_b) + bias`, with the arguments of `torch._scaled_mm`.

    `a` is (M, K) and `b` is (K, N). Each is fastest with K contiguous. docs/products.md lists the formats.

    Args:
        scale_a, scale_b: A scale for the tensor, for each row of `a` or column of `b`, or for each block. Or None.
        bias: One for each column.
        scale_result: Multiplies a result of 8-bit floats, and no other.
        out_dtype: By default that of `a`, or bfloat16 if `a` is packed.
        use_fast_accum: Lets 8-bit floats with no scales along K be summed in less than float32 precision.
        elements: For `a` and `b`, what packed bytes hold: "e2m1", which is the default, "e2m3" or "e3m2".
    """
    for name, x in ("a", a), ("b", b):
        require("scaled_mm", name, x, (*_ELEMENT_OF, "bfloat16"))
        if x.ndim != 2:
            raise ValueError(f"scaled_mm: {name} must be a matrix, not of shape {tuple(x.shape)}")
    left, left_scale = _read("a", a, scale_a, elements[0])
    right, right_scale = _read("b", b, scale_b, elements[1])
    if left.depth != right.depth:
        raise ValueError(f"scaled_mm: a has {left.depth} elements along K, but b has {right.depth}")
    if bias is not None:
        require("scaled_mm", "bias", bias)
        if math.prod(bias.shape) != right.rows:
            raise ValueError(f"scaled_mm: bias must have {right.rows} elements, not the shape {tuple(bias.shape)}")
    if scale_result is not None:
        require("scaled_mm", "scale_result", scale_result, ("float32",))
        if math.prod(scale_result.shape) != 1:
            raise ValueError(f"scaled_mm: scale_result must have one element, not {math.prod(scale_result.shape)}")

    dtype = dtype_name(out_dtype or (a.dtype if dtype_name(a.dtype) in FP8 else "bfloat16"))
    out = empty(a, (left.rows, right.rows), dtype)
    extras = left_scale, right_scale, bias if bias is None else bias.reshape(-1), scale_result if dtype in FP8 else None
    left, right = _alike(left, right)
    multiply(Product(left, (right,), (out,), (), rescale, extras, bool(use_fast_accum)))
    return out


def _alike(left: Operand, right: Operand) -> tuple[Operand, Operand]:
    """Operands that differ in width meet in bfloat16."""
    if left.encoding is None and right.encoding is None and left.values.itemsize == right.values.itemsize:
        return left, right
    if left.has_factors or right.has_factors:
        raise ValueError("scaled_mm: float32 scales of blocks need a and b to be of one width, and no scales of 8 bits")
    return _as_encoded(left), _as_encoded(right)


def _as_encoded(x: Operand) -> Operand:
    if x.encoding is not None or x.values.itemsize > 1:
        return x
    return Operand(reinterpreted(x.values, "uint8"), None, Encoding(ELEMENTS[_ELEMENT_OF[dtype_name(x.values.dtype)]]))


def _read(name: str, x: Any, scale: Any, element: str | None) -> tuple[Operand, Any]:
    """The operand, and the scale that is left for the epilogue."""

    def along_rows(matrix: Any) -> Any:
        return matrix if name == "a" else matrix.T

    operand, dtype = Operand(along_rows(x)), dtype_name(x.dtype)
    if element is not None and (dtype != "uint8" or element not in ELEMENTS):
        raise ValueError(
            f"scaled_mm: elements says which of {tuple(ELEMENTS)} uint8 holds, but {name} is {element!r} in {dtype}"
        )
    if dtype not in (*FP8, "bfloat16"):
        operand = Operand(reinterpreted(operand.values, "uint8"), None, Encoding(ELEMENTS[element or "e2m1"]))
    if scale is None:
        return operand, None
    require("scaled_mm", f"scale_{name}", scale, ("float32", *(_BYTE_SCALES if x.itemsize == 1 else ())))
    rows, shape = operand.rows, tuple(scale.shape)[:: 1 if name == "a" else -1]

    if dtype_name(scale.dtype) in _BYTE_SCALES:
        operand, (kind, block) = _as_encoded(operand), _BYTE_SCALES[dtype_name(scale.dtype)]
        wanted, codes = [(rows, ct.cdiv(operand.depth, block))], reinterpreted(scale, "uint8")
        scales = along_rows(codes) if shape in wanted else unswizzled(codes, *wanted[0])
        if scales is not None and operand.encoding is not None:
            return Operand(operand.values, scales, Encoding(operand.encoding.element, kind, block)), None
    else:
        if math.prod(shape) == 1:
            return operand, scale.reshape(1, 1)
        if shape == (rows, 1):
            return operand, scale
        blocks = ct.cdiv(operand.depth, SCALED_DEPTH)
        wanted = [(rows, blocks), (ct.cdiv(rows, 128), blocks), (rows, 1), (1, 1)]
        if shape in wanted:
            return dataclasses.replace(
                operand, scales=along_rows(scale), scale_rows=1 if shape[0] == rows else 128
            ), None
    shapes = " or ".join(str(each[:: 1 if name == "a" else -1]) for each in dict.fromkeys(wanted))
    raise ValueError(f"scaled_mm: scale_{name} of {scale.dtype} must have the shape {shapes}, not {tuple(scale.shape)}")
