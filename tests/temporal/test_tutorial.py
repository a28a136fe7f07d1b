"""The code in the documentation runs, and the tutorial's prints what the page shows."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import hocket as ct

pytestmark = pytest.mark.as_written

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


def without_numbers(text):
    return re.sub(r"[\d.]+", "#", text.strip())


def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tutorial.py").write_text("\n".join(blocks("tutorial.md", "python")))
    runpy.run_path("tutorial.py")
    printed = without_numbers(capsys.readouterr().out)
    for shown in blocks("tutorial.md", "text"):
        assert without_numbers(shown.splitlines()[0]) in printed


def test_the_example_of_the_reference(tmp_path):
    source = next(block for block in blocks("temporal.md", "python") if "ct.role" in block)
    (tmp_path / "reference.py").write_text(source)
    kernel = runpy.run_path(str(tmp_path / "reference.py"), {"ct": ct})["row_sums"]
    x, out = np.arange(6 * 1024, dtype=np.int32).reshape(6, 1024), np.zeros(6, np.int32)
    ct.launch(None, (1,), kernel, (x, out))
    np.testing.assert_array_equal(out, x.sum(1))
