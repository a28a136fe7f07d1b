"""Chooses among configurations of a kernel by timing them, or by a model of their time."""

from hocket.tune._autotune import TunedKernel, autotune, space
from hocket.tune._estimate import Limits, Transfer, estimate, limits
from hocket.tune._results import Measurement, TuningResult, TuningWarning, WrongResult
from hocket.tune._search import exhaustive_search

__all__ = [
    "Limits",
    "Measurement",
    "Transfer",
    "TunedKernel",
    "TuningResult",
    "TuningWarning",
    "WrongResult",
    "autotune",
    "estimate",
    "exhaustive_search",
    "limits",
    "space",
]
