"""Lets code that imports `cuda.tile` run on Hocket, unchanged.

`cuda` is a namespace package, whose other parts come from other distributions and are left as they are. A process
calls `alias_cutile`; one that cannot be made to, such as a child of the user's program, gets `SEARCH_PATH` at the head
of its PYTHONPATH. That folder adds one module to the namespace, which makes the call when it is imported.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path

SEARCH_PATH = Path(__file__).parent / "path"

_SUBMODULES = "compilation", "tune"


def alias_cutile() -> None:
    """Makes `cuda.tile` and its public submodules resolve to Hocket in this process, even if cuTile is installed.

    Call it before anything imports `cuda.tile`. If cuTile has been imported already, it raises ImportError.
    """
    hocket = sys.modules["hocket"]
    if sys.modules.setdefault("cuda.tile", hocket) is not hocket:
        raise ImportError("cuTile has been imported already; call hocket.alias_cutile() before `import cuda.tile`")
    vars(importlib.import_module("cuda"))["tile"] = hocket
    for name in _SUBMODULES:
        sys.modules[f"cuda.tile.{name}"] = getattr(hocket, name)
