"""What the ops need of an array library: a new array, and the stream that work on it goes to."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def _is_tensor(x: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def require_floats(op: str, name: str, x: Any) -> None:
    if not _is_tensor(x) and not isinstance(x, np.ndarray):
        raise TypeError(f"{op}: {name} must be a PyTorch tensor or a NumPy array, not {type(x).__name__}")
    if str(x.dtype).removeprefix("torch.") not in ("float16", "bfloat16", "float32", "float64"):
        raise TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, not {x.dtype}")


def empty_like(x: Any) -> Any:
    """A row-major array of x's kind, shape, dtype and device."""
    return x.new_empty(x.shape) if _is_tensor(x) else np.empty(x.shape, x.dtype)


def stream_of(x: Any) -> Any:
    return sys.modules["torch"].cuda.current_stream(x.device) if _is_tensor(x) and x.is_cuda else None
