"""grouped_mm and scaled_grouped_mm against a loop over the groups in float64."""

import numpy as np
import pytest

from hocket import ops
from hocket.ops._products import grouped, launches, planning

from .product_reference import assert_close, bf16, e4m3, normal, uniform, wide

pytestmark = pytest.mark.usefixtures("launched")
quick = pytest.mark.backends("interpreter", "gpu")
FORMS = ["2dx3d", "3dx2d", "2dx2d"]


def operands(form, groups, cut, dtype=bf16, m=72, n=40, k=48):
    """`cut` is the extent that the groups share."""
    if form == "2dx3d":
        return normal(cut, k, dtype=dtype), normal(groups, n, k, dtype=dtype).mT
    if form == "3dx2d":
        return normal(groups, m, k, dtype=dtype), normal(cut, k, dtype=dtype).T
    if form == "2dx2d":
        return normal(cut, m, dtype=dtype).T, normal(cut, n, dtype=dtype)
    return normal(groups, m, k, dtype=dtype), normal(groups, n, k, dtype=dtype).mT


def reference(a, b, ends, scale_a=1, scale_b=1, bias=0):
    """The scales and the bias broadcast against (group, row, column)."""
    a, b = wide(a), wide(b)
    index = np.arange(a.shape[1] if a.ndim == b.ndim else a.shape[0] if a.ndim == 2 else b.shape[1])
    if a.ndim == b.ndim == 3:
        return a @ b * scale_a * scale_b + bias
    member = np.array([(start <= index) & (index < stop) for start, stop in zip([0, *ends], ends, strict=False)])
    if a.ndim == b.ndim:
        return np.stack([a[:, inside] @ b[inside] for inside in member]) * scale_a * scale_b + bias
    return ((a @ b * scale_a * scale_b + bias) * (member[:, :, None] if a.ndim == 2 else member[:, None, :])).sum(0)


def ends_of(*sizes):
    return np.cumsum(sizes, dtype=np.int32)


@pytest.mark.parametrize("form", FORMS)
def test_uneven_and_empty_groups(form):
    a, b = operands(form, 5, 448)
    for ends in ends_of(5, 0, 130, 300, 13), ends_of(128, 0, 128, 0, 0), ends_of(0, 0, 0, 0, 0):
        assert_close(ops.grouped_mm(a, b, ends), reference(a, b, ends))


@quick
@pytest.mark.parametrize("form", [*FORMS, "3dx3d"])
@pytest.mark.parametrize("sizes", [(2200, 0, 3), (3,) * 40, (0, 0)], ids=["long", "many", "empty"])
def test_bias_and_other_counts(form, sizes):
    a, b = operands(form, len(sizes), sum(sizes), n=300)
    ends, bias = None if form == "3dx3d" else ends_of(*sizes), normal(len(sizes), b.shape[-1])
    expected = reference(a, b, ends, bias=wide(bias)[:, None])
    assert_close(ops.grouped_mm(a, b, ends, bias, np.float32), expected, np.float32)


@pytest.mark.parametrize("form", FORMS)
def test_large_results_of_one_step_are_stored_by_threads(form, monkeypatch):
    plans, choose = [], planning.choose.__wrapped__
    monkeypatch.setattr(planning, "_HALF_OF_L2", 0)
    monkeypatch.setattr(planning, "choose", lambda *about: plans.append(choose(*about)) or plans[-1])
    ends = ends_of(70, 0, 19, 39)
    a, b = operands(form, len(ends), ends[-1], n=64)
    assert_close(ops.grouped_mm(a, b, ends), reference(a, b, ends))
    assert [plan.tiles.stores_by_tma for plan in plans] == [False]


def test_long_products_draw_their_tiles_from_a_counter(monkeypatch):
    monkeypatch.setattr(launches, "_FEWEST_DRAWN_STEPS", 0)
    monkeypatch.setattr(launches, "sm_count", lambda _: 2)
    (a, b), ends = operands("2dx3d", 4, 448, n=256), ends_of(5, 0, 130, 300)
    assert_close(ops.grouped_mm(a, b, ends), reference(a, b, ends))


@pytest.mark.parametrize("form", FORMS)
def test_a_group_never_sees_its_neighbours(form):
    (a, b), ends = operands(form, 5, 448), ends_of(5, 150, 20, 0, 0)
    expected = reference(a, b, ends)
    for x in {"2dx3d": [a], "3dx2d": [b.T], "2dx2d": [a.T, b]}[form]:
        x[:5] = x[155:] = np.nan
    out, second = ops.grouped_mm(a, b, ends), {"2dx3d": np.s_[5:155], "3dx2d": np.s_[:, 5:155], "2dx2d": 1}[form]
    assert_close(out[second], expected[second])


@pytest.mark.parametrize("form", FORMS)
def test_bad_ends_write_all_of_the_output_and_nothing_else(form, monkeypatch):
    memory = np.full(40_000, 7e30, bf16)

    def in_the_middle(op, out, like, shape, dtype, apart):
        return memory[4096:][: np.prod(shape)].reshape(shape)

    monkeypatch.setattr(grouped, "output", in_the_middle)
    a, b = operands(form, 5, 448)
    for ends in [-7, 400, 3, 448, 9], [2**31 - 1, -(2**31), 449, 0, 2**31 - 1]:
        memory[:] = 7e30
        size = ops.grouped_mm(a, b, np.array(ends, np.int32)).size
        np.testing.assert_array_equal(np.flatnonzero(memory < 1e30), 4096 + np.arange(size))


@quick
@pytest.mark.parametrize("form", [*FORMS, "3dx3d"])
def test_scales(form):
    a, b = operands(form, 3, 144, e4m3)
    ends = None if form == "3dx3d" else ends_of(130, 0, 14)
    scale_a = uniform(*(3,) * (form != "2dx3d"), a.shape[-2])
    scale_b = uniform(*(3,) * (form != "3dx2d"), b.shape[-1], seed=1)
    given = (x.reshape(-1) if form == "2dx2d" else x for x in (scale_a, scale_b))
    expected = reference(a, b, ends, wide(scale_a)[..., None], wide(scale_b)[..., None, :])
    assert_close(ops.scaled_grouped_mm(a, b, *given, ends), expected, slack=2**-9)


A, B = operands("2dx3d", 2, 8)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.grouped_mm(A, B), ValueError, "offs is needed"),
        (lambda: ops.grouped_mm(A, B, np.array([1, 8])), TypeError, "offs must be int32"),
        (lambda: ops.grouped_mm(A, B, ends_of(8)), ValueError, "numbers of groups differ"),
        (lambda: ops.grouped_mm(A.T, B, ends_of(4, 4)), ValueError, "cannot multiply"),
        (lambda: ops.grouped_mm(A, B, ends_of(4, 4), normal(8)), ValueError, r"bias must be \(2, 40\)"),
        (
            lambda: ops.scaled_grouped_mm(A.astype(e4m3), B.astype(e4m3), uniform(8), uniform(40), ends_of(4, 4)),
            ValueError,
            r"scale_b must have the shape \(2, 40\)",
        ),
    ],
)
def test_what_is_refused_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
