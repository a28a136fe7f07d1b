"""Quicker forms of two things that Triton does at each launch. They pay for what Hocket reads of the arguments."""

from __future__ import annotations

from typing import Any

from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import jit

_runtime = knobs.runtime
_stock_metadata = CompiledKernel.launch_metadata
_stock_key: Any = getattr(jit, "compute_cache_key", None)  # Triton 3.4 has none, and so never calls ours


def install() -> None:
    CompiledKernel.launch_metadata = _launch_metadata
    jit.compute_cache_key = _cache_key


def _launch_metadata(kernel: CompiledKernel, *arguments: Any) -> Any:
    """Triton's makes its answer even if no hook is there to read it."""
    before, after = _runtime.launch_enter_hook, _runtime.launch_exit_hook
    is_read = getattr(before, "calls", before) or getattr(after, "calls", after)
    return _stock_metadata(kernel, *arguments) if is_read else None


def _cache_key(known: dict[object, str], specialization: list[object], options: dict[str, object]) -> Any:
    """Triton's prints the options to look them up, which only those that cannot be hashed need."""
    key = (*specialization, *options.items())
    try:
        return known[key]
    except KeyError:
        return known.setdefault(key, _stock_key(known, specialization, options))
    except TypeError:
        return _stock_key(known, specialization, options)
