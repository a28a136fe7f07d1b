"""What a user may suggest about how a kernel is compiled. Hints never change results."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

_T = TypeVar("_T")

_ALLOWED: dict[str, Sequence[int]] = {
    "num_ctas": (1, 2, 4, 8, 16),
    "occupancy": range(1, 33),
    "opt_level": range(4),
    "num_worker_warps": (4, 8),
}


class ByTarget(Generic[_T]):
    """A hint that depends on the GPU, as in `ByTarget(sm_90=2, sm_100=4, default=1)`."""

    def __init__(self, *, default: _T | None = None, **by_target: _T) -> None:
        for target in by_target:
            if not re.fullmatch(r"sm_\d+[af]?", target):
                raise ValueError(f"{target!r} is not the name of a GPU architecture, such as sm_90")
        self._default = default
        self._by_target = by_target

    def _for_target(self, target: str) -> _T | None:
        return self._by_target.get(target, self._by_target.get(target.rstrip("af"), self._default))

    def _values(self) -> list[_T | None]:
        return [self._default, *self._by_target.values()]

    def __repr__(self) -> str:
        entries = {**self._by_target, "default": self._default}
        return f"ByTarget({', '.join(f'{name}={value!r}' for name, value in entries.items())})"


Hint: TypeAlias = int | ByTarget[int] | None


def check_hints(hints: Mapping[str, Hint]) -> None:
    for name, hint in hints.items():
        if name not in _ALLOWED:
            raise TypeError(f"{name!r} is not a hint; the hints are {', '.join(_ALLOWED)}")
        allowed = _ALLOWED[name]
        for value in hint._values() if isinstance(hint, ByTarget) else [hint]:
            if value is not None and type(value) is not int:
                raise TypeError(f"{name} must be an integer, not {value!r}")
            if value is not None and value not in allowed:
                rule = f"from {allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else f"one of {allowed}"
                raise ValueError(f"{name} must be {rule}, not {value}")


def hints_for_target(hints: Mapping[str, Hint], target: str) -> dict[str, int]:
    chosen = {name: hint._for_target(target) if isinstance(hint, ByTarget) else hint for name, hint in hints.items()}
    return {name: value for name, value in chosen.items() if value is not None}
