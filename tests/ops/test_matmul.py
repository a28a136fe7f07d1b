"""matmul, linear and swiglu against NumPy in float64."""

import math

import numpy as np
import pytest

import hocket as ct
from hocket import ops
from hocket.ops._products import planning
from hocket.ops._products.places import Tiles
from hocket.ops._products.planning import Side, Work

from .product_reference import assert_close, bf16, normal, wide

pytestmark = pytest.mark.usefixtures("launched")
quick = pytest.mark.backends("interpreter", "gpu")
ROUGH = 2**-9  # the hardware's tanh


def names(launched):
    return [kernel.__name__ for kernel, _ in launched]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (normal(200, 136), normal(264, 136).T),
        (normal(136, 200).T, normal(136, 72)),
        (normal(70, 512, dtype=np.float16)[1:, 1:], normal(511, 66, dtype=np.float16)[::-1, ::2]),
        (normal(2, 1, 20, 72), normal(3, 72, 24)),
        (normal(40, 50, dtype=np.float32), normal(50, 33, dtype=np.float32)),
    ],
    ids=["k_major", "mn_major", "odd_views", "broadcast", "float32"],
)
def test_layouts(a, b):
    assert_close(ops.matmul(a, b), wide(a) @ wide(b), a.dtype)


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_float32_may_be_rounded(launched, orders):
    a, b = (
        np.asarray(normal(*shape, dtype=np.float32), order=x)
        for shape, x in zip([(72, 96), (96, 40)], orders, strict=True)
    )
    error = np.linalg.norm(ops.matmul(a, b, allow_tf32=True) - wide(a) @ wide(b)) / np.linalg.norm(wide(a) @ wide(b))
    assert 2**-13 < error < 2**-11


@pytest.mark.backends("emulator", "gpu")
def test_shares_of_float32_are_rounded_once(launched):
    if not ct.tune.limits().has_wide_sums:
        pytest.skip("the target has no quick sums in float64")
    a, b = normal(8, 2048, dtype=np.float32), normal(2048, 24, dtype=np.float32)
    np.testing.assert_array_equal(ops.matmul(a, b), (wide(a) @ wide(b)).astype(np.float32))
    assert names(launched) == ["product", "merge"]


@quick
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((9,), (9,)),
        ((9,), (2, 9, 5)),
        ((2, 3, 9), (9,)),
        ((2, 3, 4, 9), (9, 5)),
        ((4, 9), (2, 1, 3, 1, 9, 5)),
        ((4, 0), (0, 5)),
        ((0, 9), (9, 5)),
        ((0, 4, 9), (9, 5)),
        ((1, 1), (1, 1)),
    ],
    ids=str,
)
def test_ranks_and_empty_arrays(left, right):
    a, b = normal(*left, dtype=np.float64), normal(*right, dtype=np.float64)
    assert_close(ops.matmul(a, b), a @ b, np.float64)


@quick
def test_a_batch_that_shares_its_weights_is_one_product_if_its_rows_are_even(launched):
    x, w = normal(6, 8, 32), normal(40, 32)
    for view, rank in (x, 2), (x[:, :5], 3), (x.swapaxes(0, 1), 3):
        assert_close(ops.linear(view, w), wide(view) @ wide(w).T)
        assert launched[-1][1][4][0].array.ndim == rank


@pytest.mark.parametrize("shape", [(3, 130, 4104), (70, 5, 4104)], ids=str)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_a_split_depth_gives_the_same_bits_every_time(launched, monkeypatch, shape, target):
    """A cluster adds up the parts, or else a second kernel does."""
    monkeypatch.setenv("HOCKET_TARGET", target)
    monkeypatch.setattr(planning, "choose", planning.choose.__wrapped__)
    m, n, k = shape
    x, w, bias = normal(m, k), normal(n, k), normal(n)
    first = ops.linear(x, w, bias)
    assert names(launched) == (["product"] if target == "sm_90a" else ["product", "merge"])
    assert ("steps are divided" in str(ct.compile(*launched[0], target=target).report)) == (target == "sm_90a")
    assert_close(first, wide(x) @ wide(w).T + wide(bias), slack=1e-4)
    monkeypatch.setenv("HOCKET_EMULATOR_SEED", "1")
    assert ops.linear(x, w, bias).tobytes() == first.tobytes()


@pytest.mark.backends("interpreter")
def test_every_kind_of_plan_gives_the_product(monkeypatch):
    a, b, column = normal(2, 70, 640), normal(640, 2, 41).swapaxes(0, 1), normal(70, 1)
    found = planning.candidates(Work(Side(70, 2), Side(41, 2, True, 4), 640, batches=2), 132)
    plans = {(plan.swapped, plan.splits > 1, plan.copied): plan for plan in found}
    assert len(plans) == 8
    for plan in plans.values():
        monkeypatch.setattr(planning, "choose", lambda *_, plan=plan: plan)
        assert_close(ops.matmul(a, b, epilogue=added, extras=[column]), wide(a) @ wide(b) + wide(column))


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.backends("emulator", "gpu")
def test_the_last_tiles_end_at_the_edges(monkeypatch, launched, ranks):
    """They overlap their neighbours, and would race with them if any bit differed."""
    x, w, bias = normal(70, 384), normal(80, 384), normal(80)
    tiles = Tiles(64, 48, 64, overlaps=(True, True))
    plan = planning.Plan(tiles, swapped=True, schedule=ct.Schedule(split_k=ranks))
    monkeypatch.setattr(planning, "choose", lambda *_: plan)
    assert_close(ops.linear(x, w, bias), wide(x) @ wide(w).T + wide(bias), slack=1e-4)


@pytest.mark.parametrize("arrays", [None, 1])
def test_tiles_overlap_unless_an_epilogue_may_read_the_result(arrays):
    plans = planning.plans_for(Work(Side(798, 2), Side(2880, 2), 1024, epilogue_arrays=arrays), 132)
    assert any(any(plan.tiles.overlaps) for plan in plans) == (arrays is None)


def test_plans_fill_the_sms_that_there_are(monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_90a")  # for its tiles

    def blocks(m, n, k, sms):
        work = Work(Side(m, 2), Side(n, 2), k)
        plan = planning.choose(work, sms)
        return planning.count_blocks(work, plan) * (plan.schedule.split_k or 1)

    for sms in 46, 108, 132:
        for shape in (1, 4096, 8192), (16, 1024, 16384), (256, 256, 65536), (1024, 1024, 4096):
            assert blocks(*shape, sms) >= sms // 3
        large = planning.choose(Work(Side(8192, 2), Side(8192, 2), 8192), sms)
        assert large.splits == 1 and large.tiles.rows * large.tiles.columns >= 128 * 224


def test_shallow_products_store_whole_lines_where_rows_split_sectors():
    plan = planning.choose(Work(Side(472, 2), Side(472, 2), 64, batches=540), 132)
    assert plan.tiles.columns % 64 == 0 and not plan.swapped


def added(total, extra):
    return total + extra


def gated(total, alpha, residual, rows, flipped, threshold):
    y = alpha * total + residual * rows - flipped
    return ct.maximum(y, 0), y > threshold, total


def test_an_epilogue_with_several_extras_and_outputs():
    a, b, residual, rows, flipped = normal(72, 64), normal(64, 40), normal(72, 40), normal(72), normal(40, 72)
    rows = rows.astype(np.float32)
    extras = (
        0.5,
        residual,
        ops.Extra(rows).remap_modes[0, :],
        ops.Extra(flipped).remap_modes[1, 0],
        np.array(np.float32(1)),
    )
    relu, mask, total = ops.matmul(a, b, epilogue=gated, extras=extras, out_dtype=(None, np.bool_, np.float32))
    y = 0.5 * wide(a) @ wide(b) + wide(residual) * wide(rows)[:, None] - wide(flipped).T
    assert_close(relu, np.maximum(y, 0))
    assert_close(total, wide(a) @ wide(b), np.float32)
    np.testing.assert_array_equal(mask[abs(y - 1) > 1e-4], (y > 1)[abs(y - 1) > 1e-4])


@quick
@pytest.mark.parametrize("shape", [(), (5,), (4, 1), (3, 1, 1), (3, 1, 5), (3, 4, 5), (4, 5)], ids=str)
def test_extras_broadcast(shape):
    a, b, extra = normal(3, 4, 16), normal(16, 5), normal(*shape)
    assert_close(ops.matmul(a, b, epilogue=added, extras=[extra]), wide(a) @ wide(b) + wide(extra))


def test_remapped_modes_are_views():
    x = normal(2, 3)
    remapped = ops.Extra(x).remap_modes[1, :, 0]
    assert np.shares_memory(remapped, x) and np.array_equal(remapped, x.T[:, None, :])
    for modes in (0, 0), (0, slice(None)), (0, 1, slice(1)), (0, 1, None):
        with pytest.raises(ValueError, match="each of the array's 2 axes once"):
            ops.Extra(x).remap_modes[modes]


ALPHA = np.linspace(-2, 2, 41, dtype=np.float32)
ACTIVATIONS = {
    None: lambda y: y,
    "relu": lambda y: np.maximum(y, 0),
    "gelu": lambda y: y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2,
    "gelu_tanh": lambda y: y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
    "silu": lambda y: y / (1 + np.exp(-y)),
    "snake": lambda y: y + np.sin(ALPHA * y) ** 2 / np.where(ALPHA == 0, 1, ALPHA),
}


@quick
@pytest.mark.parametrize("dtype", [bf16, np.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear(activation, dtype):
    x, w, bias = (normal(*shape, dtype=dtype) for shape in [(2, 35, 8), (41, 8), (41,)])
    out = ops.linear(x, w, bias, activation=activation, alpha=ALPHA if activation == "snake" else None)
    assert_close(out, ACTIVATIONS[activation](wide(x) @ wide(w).T + wide(bias)), dtype, ROUGH * (dtype is bf16))


@pytest.mark.parametrize("shape", [(130, 72, 64), (2, 16, 8192)], ids=str)
def test_swiglu(shape):
    m, n, k = shape
    x, gate, up = (normal(m, k) / math.sqrt(k)).astype(bf16), normal(n, k), normal(n, k, seed=1)
    expected = ACTIVATIONS["silu"](wide(x) @ wide(gate).T) * (wide(x) @ wide(up).T)
    assert_close(ops.swiglu(x, gate, up), expected, slack=ROUGH)


X = normal(4, 8)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: ops.matmul(X, X), ValueError, r"cannot multiply the shapes \(4, 8\) and \(4, 8\)"),
        (lambda: ops.matmul(X, wide(X).T), TypeError, "b must be bfloat16, not float64"),
        (lambda: ops.matmul([[1]], X), TypeError, "a must be a PyTorch tensor or a NumPy array"),
        (lambda: ops.matmul(normal(2, 4, 8), normal(3, 8, 4)), ValueError, "do not broadcast"),
        (lambda: ops.matmul(X, X.T, extras=[1.0]), ValueError, "need an epilogue"),
        (lambda: ops.matmul(X, X.T, epilogue=added, extras=[X]), ValueError, r"\(4, 8\) does not broadcast"),
        (lambda: ops.matmul(X, X.T, epilogue=lambda y: (y, y)), ct.TileError, "2 results for 1 outputs"),
        (lambda: ops.linear(X, X.T), ValueError, r"weight \(N, K\)"),
        (lambda: ops.linear(X, X, activation="swish"), ValueError, "activation must be one of"),
        (lambda: ops.linear(X, X, activation="snake"), ValueError, "alpha goes with"),
        (lambda: ops.swiglu(X, X, X[:2]), ValueError, r"up has \(2, 8\)"),
    ],
)
def test_what_is_refused_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()
