"""A kernel runs the code that Python imported, whatever has become of its file."""

import ast
import importlib
import itertools
import linecache
import os
import subprocess
import sys

import numpy as np
import pytest

import hocket as ct

HELPER = "def factor():\n    return 2\n"
KERNEL = "import hocket as ct\n@ct.kernel\ndef scale(x):\n    ct.store(x, 0, ct.load(x, 0, 4) * factor() + 1)\n"
NUMBERS = itertools.count()


@pytest.fixture
def module_of(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        file = tmp_path / f"edited_{next(NUMBERS)}.py"
        file.write_bytes(text.encode())
        importlib.invalidate_caches()
        return importlib.import_module(file.stem), file

    return load


def result_of(kernel):
    ct.launch(None, (1,), kernel, (x := np.ones(4, np.float32),))
    return x[0]


def edit(file, old, new):
    """It keeps the file's time."""
    status = file.stat()
    file.write_text(file.read_text().replace(old, new))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "a constant": lambda file: edit(file, "2", "7"),
    "its type": lambda file: edit(file, "2", "2.0"),
    "its name": lambda file: edit(file, "def factor", "def other"),
    "broken": lambda file: edit(file, ":", ""),
    "removed": lambda file: file.unlink(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_kernel_keeps_the_text_of_its_file(module_of, change):
    module, file = module_of(HELPER + KERNEL)
    change(file)
    assert result_of(module.scale) == 3


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_function_of_another_file_is_refused(module_of, change):
    helpers, file = module_of(HELPER)
    module, _ = module_of(f"from {helpers.__name__} import factor\n{KERNEL}")
    change(file)
    with pytest.raises(ct.TileSyntaxError, match=r"factor has changed in .*edited_|cannot read the source of factor"):
        result_of(module.scale)


def test_a_function_that_has_only_moved_is_found(module_of):
    helpers, file = module_of(f"{HELPER}pair = lambda: 10, lambda: 20\n")
    module, _ = module_of(f"from {helpers.__name__} import *\n{KERNEL.replace('+ 1', '+ pair[1]()')}")
    edit(file, "def factor", "def factor():\n    return 5\nfirst = lambda: 30\n\ndef factor")
    assert result_of(module.scale) == 22


def test_a_reload_gives_the_new_code_and_leaves_the_old(module_of):
    module, file = module_of(HELPER + KERNEL)
    old = module.scale
    edit(file, "+ 1", "+ 5")
    assert (result_of(importlib.reload(module).scale), result_of(old)) == (7, 3)


def test_a_file_saved_on_windows(module_of):
    module, _ = module_of(f"\ufeff# é\n{HELPER}{KERNEL}".replace("\n", "\r\n"))
    assert result_of(module.scale) == 3


def test_cells_that_are_compiled_by_the_statement_under_one_name(monkeypatch):
    def run_cell(text):
        monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>"))
        namespace = {}
        for statement in ast.parse(text).body:
            exec(compile(ast.Module([statement], []), "<cell>", "exec"), namespace)
        return namespace["scale"]

    kernels = [run_cell(HELPER.replace("2", digit) + KERNEL) for digit in "24"]
    assert list(map(result_of, kernels)) == [3, 5]


def test_a_function_that_pytest_has_rewritten():
    @ct.kernel
    def fill(x):
        if ct.static_eval(False):
            assert x
        ct.store(x, 0, 9.0)

    assert result_of(fill) == 9


def test_timed_cells(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        "import numpy as np\nx = np.ones(4, np.float32)",
        f"%%time\n\n{HELPER}%env SOME=thing\n{KERNEL}first = scale",
        f"%%time\n{KERNEL.replace('+ 1', '+ 4')}ct.launch(None, (1,), scale, (x,))",
        "ct.launch(None, (1,), first, (x,))\nprint('gives', x)",
        f"%%timeit -n1 -r 1 offset = 5\n{KERNEL.replace('+ 1', '+ offset')}ct.launch(None, (1,), scale, (x,))",
        "%time ct.launch(None, (1,), ct.kernel(lambda x: ct.store(x, 0, 7.0)), (x,))",
        "%timeit -q -n 1 ct.launch(None, (1,), ct.kernel(lambda x: ct.store(x, 1, 8.0)), (x,))\nprint('and then', x)",
        f"%%time\n{KERNEL.replace('ct.load', 'ct.lode')}ct.launch(None, (1,), scale, (x,))",
    ]
    program = f"from IPython import InteractiveShell\nfor cell in {cells}: InteractiveShell.instance().run_cell(cell)"
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    output = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stdout
    assert "gives [13. 13. 13. 13.]" in output
    assert "and then [ 7.  8. 31. 31.]" in output
    assert "<timed exec>:4:" in output and "lode" in output
