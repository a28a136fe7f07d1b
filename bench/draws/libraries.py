"""Peers that come as compiled libraries."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import torch


@functools.cache
def library_of_vllm(name: str) -> Any:
    """Without importing vLLM, which needs a PyTorch of its own."""
    found = importlib.util.find_spec("vllm")
    if found is None or found.origin is None:
        raise ModuleNotFoundError("vllm")
    torch.ops.load_library(next(Path(found.origin).parent.rglob(f"{name}.*so")))
    return getattr(torch.ops, name.removesuffix("_stable_libtorch"))
