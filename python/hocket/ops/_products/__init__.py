"""Matrix products.

dense, scaled, grouped     check the arguments, and describe a `Product`
launches, planning         choose tiles by `ct.tune.estimate`, and launch
kernels                    the one loop, made of `places`, `operands`, `encodings` and `epilogues`
"""

from hocket.ops._products.dense import linear, matmul, swiglu
from hocket.ops._products.epilogues import Extra
from hocket.ops._products.grouped import grouped_mm, scaled_grouped_mm
from hocket.ops._products.heads import qkv
from hocket.ops._products.quantizing import quantize, swizzle_scales
from hocket.ops._products.scaled import scaled_mm

__all__ = [
    "Extra",
    "grouped_mm",
    "linear",
    "matmul",
    "qkv",
    "quantize",
    "scaled_grouped_mm",
    "scaled_mm",
    "swiglu",
    "swizzle_scales",
]
