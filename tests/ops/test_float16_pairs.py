"""Large products of float32, whose operands are split beforehand."""

import numpy as np
import pytest

from hocket import ops
from hocket.ops._products import planning
from hocket.ops._products.places import Tiles
from hocket.ops._products.planning import Side, Work

from ..kernels.test_float32 import assert_close, chained_fmas, exactly, normal, with_elements

DEPTH = 2052
quick = pytest.mark.backends("interpreter", "gpu")


@pytest.fixture
def marks(launched, monkeypatch):
    """Gives those of the tiles that the last product has made again."""
    plan = planning.Plan(Tiles(64, 32, 64, is_in_pairs=True))
    monkeypatch.setattr(planning, "choose", lambda *_: plan)
    return lambda: launched[-1][1][2].marks.ravel().tolist()


def operands(rows=16):
    return normal((rows, DEPTH)), normal((DEPTH, 32), 1)


def test_rows_and_columns_of_any_size_err_less_than_a_chain_of_fmas(marks):
    a, b = operands()
    a, b = a * np.float32(2.0 ** np.arange(-40, 40, 5)[:, None]), b * np.float32(2.0 ** np.arange(-16, 16))
    a[3], b[:, 5] = 0, 0
    out, exact, sizes = ops.matmul(a, b), exactly(a, b), abs(a) @ abs(b) + 1e-38
    assert marks() == [0]
    assert_close(out, a, b)
    assert np.linalg.norm((out - exact) / sizes) < 0.5 * np.linalg.norm((chained_fmas(a, b) - exact) / sizes)


def sparse(a, b):
    a[1, 100:] = 0


def huge_last_term(a, b):
    a[1, -1] = 500


def huge_neighbours(a, b):
    a[1, -2:], b[-2:] = (1000, -1000), 1000


def lost_element(a, b):
    """Its row is dense, and so is its column, but they meet only where the row is too small for float16."""
    a[1, 1000:] *= np.float32(1e-25)
    b[:1000, 7] = 0


def not_finite(a, b):
    with_elements(b, np.inf, np.nan)


def out_of_range(a, b):
    a[1] *= np.float32(1e30)


@quick
@pytest.mark.parametrize("change", [sparse, huge_last_term, huge_neighbours, lost_element, not_finite, out_of_range])
def test_a_doubtful_tile_is_made_again(marks, change):
    a, b = operands()
    change(a, b)
    with np.errstate(invalid="ignore"):
        assert_close(ops.matmul(a, b), a, b)
    assert marks() == [1]


@quick
def test_an_epilogue_is_applied_once_though_it_reads_the_result(marks):
    (a, b), out = operands(70), np.full((70, 32), 1000, np.float32)
    huge_last_term(a, b)
    ops.matmul(a, b, epilogue=lambda sums, old: sums + old, extras=[out], out=out)
    assert marks() == [1, 0]
    np.testing.assert_allclose(out, exactly(a, b) + 1000, atol=1e-2)


@pytest.mark.parametrize(
    ("shape", "pays"), [((4096,) * 3, True), ((64, 4096, 4096), False), ((4096, 4096, 1024), False)]
)
def test_only_large_products_are_split_beforehand(monkeypatch, shape, pays):
    monkeypatch.setenv("HOCKET_TARGET", "sm_90a")
    work = Work(Side(shape[0], 4), Side(shape[1], 4), shape[2], itemsize=4, out_itemsize=4)
    assert planning.choose.__wrapped__(work, 132).tiles.is_in_pairs == pays
