"""Each .ir file states one rule. Its first line names the pass, and FileCheck lines say what comes out."""

import subprocess
import sys
from pathlib import Path

import pytest

from hocket._command import main


@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("*.ir")), ids=lambda file: file.stem)
def test_pass(file, capsys):
    name = file.read_text().splitlines()[0].removeprefix("// PASS: ")
    assert main(["opt", str(file), "--pass", name, "--target", "sm_90a"]) == 0, capsys.readouterr().err
    output = capsys.readouterr().out
    checked = subprocess.run([sys.executable, "-m", "filecheck", file], input=output, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr + output
