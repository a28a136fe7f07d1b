"""`pack_weight` and `unpack_weight`: from the formats in which models are stored to the one in packing.py, and back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import hocket as ct
from hocket.ops._arrays import dtype_name, empty, launch, reinterpreted, require
from hocket.ops._products import launches
from hocket.ops._products.operands import Operand
from hocket.ops._products.packing import RUN, PackedFloats, PackedIntegers, PackedSymmetric, Packing
from hocket.ops._products.scaled import levels_of

HALVES = {"bfloat16": ct.bfloat16, "float16": ct.float16}
WeightFormat = Literal["gptq", "gptq_v2", "awq", "mxfp4", "nvfp4"]
_FLOAT_FORMATS = {"mxfp4": ("float8_e8m0fnu", 32), "nvfp4": ("float8_e4m3fn", 16)}
_INTEGER_FORMATS = "gptq", "gptq_v2", "awq"
_LIFTED = {"bfloat16": PackedSymmetric, "uint8": PackedFloats}  # what has factors, by the dtype of its scales
_LONGEST_BLOCK = 128  # the scales of a longer group are repeated, so that every step has its own
_ROWS, _DEPTH = 16, 256
_ALIGNMENT = 16  # of rows of scales, for TMA
_LARGEST_EXPONENT = 254  # of a bfloat16
_E4M3_EXPONENT = 8  # its largest


class PackedWeight(NamedTuple):
    """A weight (N, K) of 4 bits, or G of them for experts, as `pack_weight` makes it.

    The fields may be saved, and moved between devices. What they hold is Hocket's own affair.
    """

    values: Any
    scales: Any
    zeros: Any = None
    factors: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.values.shape[:-1], self.values.shape[-1] * 8

    @property
    def ndim(self) -> int:
        return int(self.values.ndim)


def arrays_of(weights: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(x for weight in weights for x in (weight if isinstance(weight, PackedWeight) else (weight,)))


def rows_of(weight: PackedWeight, rows: slice) -> PackedWeight:
    """Of a matrix. The scales keep spare rows, as far as the whole has them."""
    first, count = rows.start or 0, len(weight.values[rows])
    spared = slice(first, first + ct.cdiv(count, _ALIGNMENT) * _ALIGNMENT)
    scales, zeros = (x if x is None else x[..., spared] for x in weight[1:3])
    return PackedWeight(weight.values[rows], scales, zeros, None if weight.factors is None else weight.factors[rows])


def operand_of(op: str, weight: PackedWeight, dtype: Any, settled: bool = False, is_part: bool = False) -> Operand:
    """To be decoded to that dtype. A part is what `rows_of` cut from a weight that has been checked."""
    values, scales, zeros, factors = weight
    if dtype_name(dtype) not in HALVES:
        raise TypeError(f"{op}: a packed weight goes with float16 or bfloat16, not {dtype}")
    require(op, "the values of a packed weight", values, ("int32",))
    require(op, "the scales of a packed weight", scales, tuple(HALVES) if factors is None else tuple(_LIFTED))
    kind = PackedIntegers if factors is None else _LIFTED[dtype_name(scales.dtype)]
    *batch, rows, depth = weight.shape if values.ndim in (2, 3) else (0, 0)
    block = depth // scales.shape[-2] if depth and scales.ndim == values.ndim and scales.shape[-2] else 0
    shapes = [tuple(x.shape) for x in weight[1:] if x is not None]
    wanted = (*batch, depth // max(block, 1), ct.cdiv(rows, _ALIGNMENT) * _ALIGNMENT)
    is_whole = all(shape == wanted for shape in shapes) if factors is None else shapes == [wanted, (*batch, rows)]
    blocks = (16, 32) if kind is PackedFloats else (16, 32, 64, _LONGEST_BLOCK)
    if not (is_whole or is_part) or block not in blocks or depth % max(block, RUN) != 0:
        raise ValueError(f"{op}: the arrays of a packed weight do not belong together; make it with pack_weight")
    packing = kind(block, HALVES[dtype_name(dtype)])
    scales, zeros = (x if x is None else x.swapaxes(-1, -2) for x in (scales, zeros))
    wholes = factors if factors is None else factors[..., None]
    return Operand(values, scales, packing, zeros=zeros, wholes=wholes, is_settled=bool(settled))


def unpack_weight(weight: PackedWeight, dtype: Any) -> Any:
    """The numbers that a packed weight stands for, in float16 or bfloat16."""
    if not isinstance(weight, PackedWeight):
        raise TypeError(f"unpack_weight: weight must come from pack_weight, and not be {type(weight).__name__}")
    operand = operand_of("unpack_weight", weight, dtype)
    if isinstance(operand.encoding, PackedFloats):  # whose factors may bring back what float16 would lose
        operand = operand_of("unpack_weight", weight, "bfloat16")
    return launches.copy_to(empty(weight.values, weight.shape, dtype_name(dtype)), operand)


def pack_weight(values: Any, scales: Any, zeros: Any = None, *, format: WeightFormat) -> PackedWeight:
    """Reorders a weight of 4 bits, once, for `linear`, `swiglu`, `qkv` and `grouped_mm`. Experts have an axis more.

    | format             | values            | scales                 | zeros                         |
    | "gptq", "gptq_v2"  | int32 (K / 8, N)  | 16 bits (groups, N)    | int32 (groups, N / 8) or None |
    | "awq"              | int32 (K, N / 8)  | The same               | The same                      |
    | "mxfp4"            | uint8 (N, K / 2)  | e8m0 (N, K / 32)       | None                          |
    | "nvfp4"            | The same          | e4m3 (N, K / 16)       | None                          |

    Args:
        scales: For "nvfp4" also a list, of those and then a float32 for the tensor or for each expert.
        zeros: None stands for 8, as in a model that was quantized symmetrically.
    """
    if format not in (*_INTEGER_FORMATS, *_FLOAT_FORMATS):
        raise ValueError(f"pack_weight: format must be one of {(*_INTEGER_FORMATS, *_FLOAT_FORMATS)}, not {format!r}")
    scales, whole = levels_of("pack_weight", "scales", scales)
    if whole is not None and format != "nvfp4":
        raise ValueError('pack_weight: only "nvfp4" has a second scale, for the tensor')
    if zeros is not None and format in _FLOAT_FORMATS:
        raise ValueError(f'pack_weight: "{format}" has no zeros')
    require("pack_weight", "values", values, ("uint8", "float4_e2m1fn_x2") if format in _FLOAT_FORMATS else ("int32",))
    if values.ndim not in (2, 3) or 0 in values.shape:
        raise ValueError(f"pack_weight: values must be a matrix or a stack of them, not of shape {tuple(values.shape)}")
    if format in _FLOAT_FORMATS:
        return _pack_floats(reinterpreted(values, "uint8"), scales, whole, format)
    return _pack_integers(values, scales, zeros, format)


def _require_shape(name: str, x: Any, shape: tuple[int, ...]) -> None:
    if tuple(x.shape) != shape:
        raise ValueError(f"pack_weight: with these values, {name} must have the shape {shape}, not {tuple(x.shape)}")


def _stacked(x: Any, rank: int = 3) -> Any:
    return x if x is None or x.ndim == rank else x[None]


def _packed_values(codes: Codes, shape: tuple[int, ...], packing: Packing, scales: Any = None) -> Any:
    *batch, rows, depth = shape
    if depth % RUN != 0:
        raise ValueError(f"pack_weight: K must be a multiple of {RUN}, not {depth}")
    out = empty(codes.array, (*batch, rows, depth // 8), "int32")
    grid = ct.cdiv(depth, _DEPTH), ct.cdiv(rows, _ROWS), math.prod(batch)
    launch(out, grid, pack_values, (codes, _stacked(scales), _stacked(out), packing))
    return out


def _pack_integers(values: Any, scales: Any, zeros: Any, format: str) -> PackedWeight:
    *batch, down, across = values.shape
    rows, depth = (across * 8, down) if format == "awq" else (across, down * 8)
    require("pack_weight", "scales", scales, tuple(HALVES))
    groups = scales.shape[-2] if scales.ndim == values.ndim else 1
    _require_shape("scales", scales, (*batch, groups, rows))
    if groups == 0 or depth % (16 * groups) != 0:
        raise ValueError(f"pack_weight: {groups} groups do not cut K = {depth} into equal multiples of 16")
    if zeros is not None:
        require("pack_weight", "zeros", zeros, ("int32",))
        _require_shape("zeros", zeros, (*batch, groups, ct.cdiv(rows, 8)))

    packing, is_awq = PackedIntegers(math.gcd(depth // groups, _LONGEST_BLOCK)), format == "awq"
    codes = Codes(_stacked(values), along_rows=is_awq, is_interleaved=is_awq)
    words = _packed_values(codes, (*batch, rows, depth), packing)
    shape = *batch, depth // packing.block, ct.cdiv(rows, _ALIGNMENT) * _ALIGNMENT
    own_scales, own_zeros = empty(scales, shape), None if zeros is None else empty(zeros, shape, "uint8")
    given = _stacked(scales), None if zeros is None else Codes(_stacked(zeros), True, is_awq, int(format == "gptq"))
    arguments = *given, _stacked(own_scales), _stacked(own_zeros), shape[-2] // groups
    launch(words, (ct.cdiv(rows, _DEPTH), shape[-2], math.prod(batch)), repeat_groups, arguments)
    if zeros is None and dtype_name(scales.dtype) == "bfloat16":
        return _lifted(words, own_scales.swapaxes(-1, -2), None, PackedSymmetric(packing.block))
    return PackedWeight(words, own_scales, own_zeros)


def _pack_floats(values: Any, scales: Any, whole: Any, format: str) -> PackedWeight:
    (*batch, rows, size), (dtype, block) = values.shape, _FLOAT_FORMATS[format]
    require("pack_weight", "scales", scales, (dtype, "uint8"))
    scales = reinterpreted(scales, dtype)
    _require_shape("scales", scales, (*batch, rows, ct.cdiv(2 * size, block)))
    if whole is not None:
        require("pack_weight", "the second scale", whole, ("float32",))
        if math.prod(whole.shape) not in (1, math.prod(batch)):
            raise ValueError(f"pack_weight: the second scale is one number for each matrix, not {tuple(whole.shape)}")
        whole = whole.reshape(-1)

    packing, codes = PackedFloats(block), Codes(_stacked(values).swapaxes(-1, -2), along_rows=False)
    words = _packed_values(codes, (*batch, rows, 2 * size), packing, scales if format == "nvfp4" else None)
    return _lifted(words, scales, whole, packing)


def _lifted(words: Any, scales: Any, whole: Any, packing: PackedFloats | PackedSymmetric) -> PackedWeight:
    """The scales are (..., row, block)."""
    *batch, rows, _ = words.shape
    shape = *batch, scales.shape[-1], ct.cdiv(rows, _ALIGNMENT) * _ALIGNMENT
    own_scales = empty(words, shape, "uint8" if isinstance(packing, PackedFloats) else "bfloat16")
    factors = empty(words, (*batch, rows), "float32")
    arguments = _stacked(scales), whole, _stacked(own_scales), _stacked(factors, 2), packing
    launch(words, (ct.cdiv(rows, _ROWS), math.prod(batch)), lift_scales, arguments)
    return PackedWeight(words, own_scales, None, factors)


@dataclasses.dataclass(frozen=True)
class Codes:
    """Fields of 4 bits in an array (matrix, depth, row), the first in the lowest bits.

    Attributes:
        along_rows: The fields of an element are neighbours along the rows, and not along the depth.
        is_interleaved: The even ones come first.
        less: They are stored so much too small.
    """

    array: Any
    along_rows: ct.Constant[bool]
    is_interleaved: ct.Constant[bool] = False
    less: ct.Constant[int] = 0

    def at(self, matrix: Any, depth: Any, row: Any) -> ct.Tile:
        whole, field = ct.divmod(row if self.along_rows else depth, self.array.dtype.bitwidth // 4)
        words = ct.gather(self.array, (matrix, depth, whole) if self.along_rows else (matrix, whole, row))
        field = field // 2 + field % 2 * 4 if self.is_interleaved else field
        return ((words.astype(ct.int32) >> 4 * field) + self.less & 15).astype(ct.uint32)


@ct.kernel
def pack_values(codes: Codes, scales: ct.Array | None, out: ct.Array, P: ct.Constant[Any]) -> None:
    """Packed scales cannot be negative or 0, so the elements take that over from any `scales` that can."""
    depth = ct.bid(0) * _DEPTH + ct.arange(_DEPTH, dtype=ct.int32)[None, :]
    row = ct.bid(1) * _ROWS + ct.arange(_ROWS, dtype=ct.int32)[:, None]
    found = codes.at(ct.bid(2), depth, row)
    if scales is not None:
        scale = ct.gather(scales, (ct.bid(2), row, depth // P.block)).astype(ct.float32)
        found = ct.where(scale == 0, 0, ct.where(scale < 0, found ^ 8, found))
    ct.store(out, (ct.bid(2), ct.bid(1), ct.bid(0)), ct.bitcast(P.pack(found), ct.int32)[None])


@ct.kernel
def repeat_groups(scales: ct.Array, zeros: Codes | None, to_scales: ct.Array, to_zeros: Any, times: int) -> None:
    matrix, group, row = ct.bid(2), ct.bid(1) // times, ct.bid(0) * _DEPTH + ct.arange(_DEPTH, dtype=ct.int32)
    ct.scatter(to_scales, (matrix, ct.bid(1), row), ct.gather(scales, (matrix, group, row)))
    if zeros is not None:
        ct.scatter(to_zeros, (matrix, ct.bid(1), row), zeros.at(matrix, group, row).astype(ct.uint8))


@ct.kernel
def lift_scales(
    scales: ct.Array, whole: ct.Array | None, out: ct.Array, factors: ct.Array, P: ct.Constant[Any]
) -> None:
    """Raises each row's scales to the top of bfloat16's range. Its factor undoes that, and is NaN if any scale is."""
    matrix, shape = ct.bid(1), (1, _ROWS, 64)

    def numbers(step: Any) -> ct.Tile:
        codes = ct.load(scales, (matrix, ct.bid(0), step), shape)
        is_live = step * shape[2] + ct.arange(shape[2], dtype=ct.int32) < scales.shape[2]
        return ct.where(is_live, codes.astype(ct.float32), 0)

    top = ct.zeros((1, _ROWS, 1), ct.float32)
    for step in range(ct.num_tiles(scales, 2, shape)):
        top = ct.maximum(top, ct.max(abs(numbers(step)), 2, keepdims=True, propagate_nan=True), propagate_nan=True)
    if scales.dtype == ct.float8_e4m3fn:
        top = top * 0 + 2.0**_E4M3_EXPONENT
    if scales.dtype == ct.bfloat16:  # so that no scale is rounded
        top = ct.bitcast(ct.maximum(ct.bitcast(top, ct.int32) >> 23, 1) << 23, ct.float32)
    for step in range(ct.num_tiles(scales, 2, shape)):
        lifted = P.pack_scales(numbers(step) / top * 2.0 ** (_LARGEST_EXPONENT - 127))
        ct.store(out, (matrix, step, ct.bid(0)), lifted.transpose(1, 2))
    factor = top * 2.0 ** (P.bias + 127 - _LARGEST_EXPONENT)
    if whole is not None:
        factor *= ct.load(whole, min(matrix, whole.shape[0] - 1), ())
    ct.store(factors, (matrix, ct.bid(0)), factor.reshape((1, _ROWS)))
