"""Chooses among configurations of a kernel by timing them."""

from hocket.tune._autotune import TunedKernel, autotune, space
from hocket.tune._results import Measurement, TuningResult, TuningWarning, WrongResult
from hocket.tune._search import exhaustive_search

__all__ = [
    "Measurement",
    "TunedKernel",
    "TuningResult",
    "TuningWarning",
    "WrongResult",
    "autotune",
    "exhaustive_search",
    "space",
]
