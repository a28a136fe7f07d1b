"""Compiling kernels ahead of time."""

from __future__ import annotations

from typing import NoReturn

from hocket._errors import TileUnsupportedFeatureError

__all__ = ["export_kernel"]


def export_kernel(*args: object, **kwargs: object) -> NoReturn:
    """Raises TileUnsupportedFeatureError: Hocket does not export kernels."""
    raise TileUnsupportedFeatureError(
        "Hocket does not export kernels", "ct.compile(kernel, args) gives the CUDA C++, the PTX and the cubin"
    )
