"""The code in IPython's magics, such as `%%time`. It keeps one only as a call, with that code in strings."""

from __future__ import annotations

import ast
import contextlib
import linecache
import re
import sys
import textwrap
from collections.abc import Callable, Iterator

_CALL = re.compile(r"get_ipython\(\)\.run_(?:cell|line)_magic(\(.*\))")
_OPTIONS = re.compile(r"^(?:\s*-[nrpv]\s*\w+|\s*--?[a-z-]+)*\s*")


def bodies_of_magics() -> Iterator[str]:
    """Each as IPython has compiled it. The latest comes first."""
    if "IPython" not in sys.modules or (shell := sys.modules["IPython"].get_ipython()) is None:
        return
    for entry in reversed(list(linecache.cache.values())):
        for call in _CALL.finditer("".join(entry[2]) if len(entry) > 1 else ""):
            with contextlib.suppress(SyntaxError, ValueError, TypeError):
                yield _body(shell.transform_cell, *ast.literal_eval(call[1]))


def _body(transform: Callable[[str], str], magic: str, line: str, cell: str = "") -> str:
    statement = _OPTIONS.sub("", line)
    if magic == "timeit":  # which runs its line and its cell within a function
        return "def inner():\n" + textwrap.indent(transform(statement) + transform(cell), " ")
    return transform(cell or statement)
