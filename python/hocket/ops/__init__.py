"""Ready-made kernels, written in Hocket's public language.

They take PyTorch tensors or NumPy arrays, and return the kind that they were given.
"""

from hocket.ops._attention import attention
from hocket.ops._rows import layer_norm, rms_norm, softmax

__all__ = ["attention", "layer_norm", "rms_norm", "softmax"]
