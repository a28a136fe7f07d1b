"""Spares the host an op's checks and planning when it meets tensors like those it has met before.

What an op allocates and launches follows from the layouts of its arguments, and not from their contents. So the first
call with some layouts is recorded here, and later calls are played by a `ct.CallCache`, which only allocates, puts the
new addresses into the launches, and launches.

A call is recorded only if that premise is seen to hold: each argument is a tensor or cannot change, and each tensor
has gone to a kernel without being read on the host. A user's function counts as unchanging, since each play checks
what its trace read. An op takes any setting of the process as an argument.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import hocket as ct
from hocket.ops._arrays import Recording, is_tensor, recording

_P = ParamSpec("_P")
_R = TypeVar("_R")
_UNREPEATABLE = frozenset(["item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "random_"]) | {
    f"__{name}__" for name in ("array", "bool", "complex", "contains", "float", "index", "int")
}


@functools.cache
def _watcher_type() -> Any:
    class Watcher(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
        """Sees whether the contents of a tensor reach the host, or are drawn by PyTorch."""

        has_read = False

        def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            self.has_read |= getattr(function, "__name__", "") in _UNREPEATABLE
            return function(*args, **(kwargs or {}))

    return Watcher


def replayed(op: Callable[_P, _R]) -> Callable[_P, _R]:
    """For an op that touches memory only by the `empty` and `launch` of `_arrays`, and calls no other such op."""
    cache = ct.CallCache()

    @functools.wraps(op)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        if not args or not is_tensor(args[0]):
            return op(*args, **kwargs)
        if (result := cache.play(args, kwargs, False)) is not NotImplemented:
            return result

        token = recording.set(recorded := Recording())
        try:
            with _watcher_type()() as watcher:
                result = op(*args, **kwargs)
        finally:
            recording.reset(token)
        if not (watcher.has_read or sys.modules["torch"]._C._is_torch_function_all_disabled()):
            cache.remember(args, kwargs, recorded.launches, recorded.allocations, result)
        return result

    vars(call)["_cache"] = cache  # for `dispatched`
    return call
