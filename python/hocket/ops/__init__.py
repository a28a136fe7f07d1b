"""Ready-made kernels, written in Hocket's public language.

They take PyTorch tensors or NumPy arrays, and return the kind that they were given.
"""

from hocket.ops._attention import attention
from hocket.ops._products import (
    Extra,
    grouped_mm,
    linear,
    matmul,
    quantize,
    scaled_grouped_mm,
    scaled_mm,
    swiglu,
    swizzle_scales,
)
from hocket.ops._rows import layer_norm, rms_norm, softmax

__all__ = [
    "Extra",
    "attention",
    "grouped_mm",
    "layer_norm",
    "linear",
    "matmul",
    "quantize",
    "rms_norm",
    "scaled_grouped_mm",
    "scaled_mm",
    "softmax",
    "swiglu",
    "swizzle_scales",
]
