"""The winners of earlier searches, in a JSON file for each model of GPU.

Like the cache of binaries, it never fails: what cannot be read is a miss, and what cannot be written is forgotten.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
from pathlib import Path
from typing import Any

from hocket import _core

_FORMAT = 1


class Store:
    def __init__(self, device: int) -> None:
        self._gpu = "host" if device == _core.HOST else _core.gpu_name(device)
        folder, name = os.fsdecode(_core.cache_folder()), re.sub(r"\W+", "-", self._gpu)
        self._path = Path(folder, "tuning", f"{name}.json") if folder else None

    def find(self, key: str) -> object:
        """The winner's number, unless the file has been damaged."""
        entry = self._entries().get(key)
        return entry.get("choice") if isinstance(entry, dict) else None

    def keep(self, key: str, choice: int, **notes: object) -> None:
        """The notes are for people who read the file. Writers take turns, and readers see a whole file or the last."""
        if self._path is None:
            return
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                entries = self._entries() | {key: {"choice": choice, **notes}}
                draft = self._path.with_suffix(".new")
                draft.write_text(json.dumps(self._header() | {"entries": entries}, indent=1))
                draft.replace(self._path)

    def _header(self) -> dict[str, object]:
        return {"format": _FORMAT, "hocket": _core.VERSION, "gpu": self._gpu}

    def _entries(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            match self._path and json.loads(self._path.read_text()):
                case {"entries": dict(entries), **header} if header == self._header():
                    return entries
        return {}
