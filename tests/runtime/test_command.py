"""The `hocket` command, and the example of the README."""

import io
import runpy
from pathlib import Path

import pytest

from hocket._command import main

TEXT = "tile kernel f(%n: i32) {\n  %sum = add %n, %n : i32\n}\n"


def test_opt_prints_what_it_reads(tmp_path, capsys, monkeypatch):
    file = tmp_path / "ядро 1.ir"
    file.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr("sys.stdin", io.StringIO(TEXT))
    assert main(["opt", str(file)]) == main(["opt", "-"]) == 0
    assert capsys.readouterr().out == TEXT * 2


def test_opt_runs_a_pass(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO(TEXT))
    assert main(["opt", "-", "--pass", "simplify"]) == 0
    assert "add" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (TEXT.replace("add", "addd").encode(), [], "kernel.ir:2:"),
        (TEXT.encode(), ["--pass", "polish"], "polish"),
        (b"\xff", [], "utf-8"),
        (None, [], "No such file"),
    ],
)
def test_opt_reports_bad_input(tmp_path, capsys, content, options, message):
    file = tmp_path / "kernel.ir"
    if content is not None:
        file.write_bytes(content)
    assert main(["opt", str(file), *options]) == 1
    assert message in capsys.readouterr().err


def test_the_example(capsys, monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_90a")
    monkeypatch.setattr("hocket.gpu.is_available", lambda: False)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "matmul.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert "matches NumPy's" in output and "channels:" in output
