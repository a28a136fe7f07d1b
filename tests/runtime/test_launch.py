"""Launches that run, on every backend, and those that are refused."""

import dataclasses
import signal

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import hocket as ct

from .kernels import copy, matmul, scale, sum_list

X = np.arange(40, dtype=np.float32)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_dtypes(launch, dtype):
    x = (np.arange(9 * 20).reshape(9, 20) % 7).astype(dtype)
    y = np.zeros_like(x)
    launch((2, 2), copy, x, y)
    assert y.tobytes() == x.tobytes()


VIEWS = {
    "transposed": lambda base: base.T[:9, :20],
    "one element in": lambda base: base[1:10, 1:21],
    "every other": lambda base: base[::2, ::2][:9, :20],
    "reversed": lambda base: base[::-1, ::-1][:9, :20],
    "every other row from the last": lambda base: base[::-2][:9, :32],
    "one row": lambda base: base[3:4, :20],
    "one column": lambda base: base[:9, 3:4],
    "empty": lambda base: base[:0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_written_and_nothing_around_them(launch, view):
    x = np.arange(48 * 48, dtype=np.int32).reshape(48, 48)
    y, expected = np.full_like(x, -1), np.full_like(x, -1)
    view(expected)[:] = view(x)
    launch((2, 2), copy, view(x), view(y))
    np.testing.assert_array_equal(y, expected)


def test_broadcast_and_overlapping_rows_are_read(launch):
    for x in np.broadcast_to(X[:16], (8, 16)), as_strided(X, (8, 16), (4, 4)):
        y = np.zeros((8, 16), np.float32)
        launch((1, 1), copy, x, y)
        np.testing.assert_array_equal(y, x)


def test_a_list_may_mix_the_signs_of_strides(launch):
    arrays, y = [X[:16], X[:-12:-1], X[::-3]], np.zeros(16, np.float32)
    launch((1,), sum_list, arrays, y)
    np.testing.assert_array_equal(y, sum(np.pad(x, (0, 16 - len(x))) for x in arrays))


def test_in_place(launch):
    x = X.copy()
    launch((3,), scale, x, x, 2.0, 16)
    np.testing.assert_array_equal(x, 2 * X)


def test_scalars_and_aggregates_arrive_in_order(launch):
    @dataclasses.dataclass(frozen=True)
    class Bundle:
        out: object
        flag: bool
        missing: object

    @ct.kernel
    def unpack(pair, bundle, wide: ct.ScalarInt64, real):
        ct.store(bundle.out, (0,), ct.full((1,), pair[0] + pair[1][0], ct.float64))
        ct.store(bundle.out, (1,), ct.full((1,), wide, ct.float64))
        if bundle.flag:
            ct.store(bundle.out, (2,), ct.full((1,), real, ct.float64))

    for flag in False, True:
        out = np.zeros(3)
        launch((1,), unpack, (-7, (2,)), Bundle(out, flag, None), -(2**40) - 1, 0.1)
        assert out.tolist() == [-5, -(2**40) - 1, np.float32(0.1) * flag]


def test_lists_of_arrays(launch):
    @ct.kernel
    def copy_each(sources, targets):
        i = ct.bid(0)
        ct.store(targets[i], (0,), ct.load(sources[i], (0,), (16,)))

    sources = [X[:16], X[1:6], X[:0], X[::4]]
    total, targets = np.zeros(16, np.float32), [np.zeros_like(source) for source in sources]
    launch((1,), sum_list, sources, total)
    np.testing.assert_array_equal(total, sum(np.pad(source, (0, 16 - source.size)) for source in sources))
    launch((4,), copy_each, sources, targets)
    np.testing.assert_array_equal(np.concatenate(targets), np.concatenate(sources))


def test_a_grid_taller_than_the_hardwares(launch):
    @ct.kernel(num_worker_warps=4)
    def note_last_blocks(out):
        if ct.bid(1) >= 65534:
            ct.store(out, (ct.bid(1) - 65534,), ct.full((1,), ct.num_blocks(1) + ct.bid(1), ct.int32))

    out = np.zeros(4, np.int32)
    launch((1, 65537), note_last_blocks, out)
    assert out.tolist() == [65537 + 65534, 65537 + 65535, 65537 + 65536, 0]


def test_an_empty_grid_runs_nothing(launch):
    y = np.zeros_like(X)
    launch((3, 0), scale, X, y, 2.0, 16)
    assert not y.any()


def test_a_grid_of_no_axes_is_one_block(launch):
    y = np.zeros_like(X)
    launch((), scale, X + 1, y, 2.0, 16)
    assert np.count_nonzero(y) == 16


def test_a_read_only_array_may_be_read_but_not_written(launch):
    @ct.kernel
    def write_either(first, second, which):
        out = first
        if which:
            out = second
        ct.store(out, (0,), ct.zeros((16,), out.dtype))

    @ct.kernel
    def write_list(arrays):
        ct.store(arrays[0], (0,), ct.zeros((16,), ct.float32))

    frozen, y = np.broadcast_to(X, X.shape), np.zeros_like(X)
    launch((3,), scale, frozen, y, 2.0, 16)
    np.testing.assert_array_equal(y, 2 * X)
    with pytest.raises(ValueError, match="`y` is read-only, but the kernel writes it"):
        launch((3,), scale, y, frozen, 2.0, 16)
    with pytest.raises(ValueError, match="`second` is read-only"):
        launch((1,), write_either, y, frozen, False)
    with pytest.raises(ValueError, match="`arrays` is read-only"):
        launch((1,), write_list, [y, frozen])


def nested(depth):
    return (nested(depth - 1),) if depth else 0


BAD_ARGUMENTS = [
    ((X, X, 2.0), TypeError, "<kernel scale> takes 4 arguments, but was given 3"),
    (X, TypeError, "must be in a tuple, not .*ndarray"),
    (({}, X, 2.0, 16), TypeError, "argument `x`: a kernel takes .*, not dict"),
    ((X, X, "two", 16), TypeError, "argument `factor`: .*annotate the parameter as ct.Constant"),
    ((X, X, 2.0, [16]), TypeError, "argument `TILE`: a constant is .*, not list"),
    ((X, X, 2.0, X), TypeError, "argument `TILE`: a constant is .*, not ndarray"),
    ((X, X, 2**31, 16), OverflowError, "`factor` does not fit int32; annotate it as ct.ScalarInt64"),
    ((X, X, nested(100), 16), TypeError, "argument `factor`: it nests more than 64 deep"),
    ((as_strided(X, (2,), (-(2**34),)), X, 2.0, 16), OverflowError, "`x` has an extent or stride of -4294967296"),
    ((X.astype(complex), X, 2.0, 16), TypeError, r"argument `x`: .*no dtype for its elements \(complex128\)"),
    ((X.astype(">f4"), X, 2.0, 16), TypeError, "argument `x`: .*no dtype for its elements"),
    ((X.astype(ml_dtypes.float4_e2m1fn), X, 2.0, 16), TypeError, "`x`: NumPy gives each 4-bit element a whole byte"),
    ((as_strided(X, (4,), (6,)), X, 2.0, 16), TypeError, "argument `x`: its strides .* are not whole elements"),
    ((X.view(np.uint8)[1:9].view(np.float32), X, 2.0, 16), ValueError, "`x` is not aligned to its elements"),
    ((np.broadcast_to(X[0], 2**31), X, 2.0, 16), OverflowError, "`x` .* annotate it as ct.IndexedWithInt64"),
    ((X, X, dataclasses.make_dataclass("Open", [])(), 16), TypeError, "argument `factor`: .*frozen dataclasses"),
    ((np.ma.masked_less(X, 1), X, 2.0, 16), TypeError, "argument `x`: .*masked array"),
    (([], X, 2.0, 16), ValueError, "`x` is an empty list"),
    (([X, 1], X, 2.0, 16), TypeError, "argument `x`: a list may hold only arrays"),
    (([X, X[None]], X, 2.0, 16), ValueError, "`x` mixes float32 arrays of rank 1 with float32 arrays of rank 2"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS, ids=range(len(BAD_ARGUMENTS)))
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        ct.launch(None, (1,), scale, arguments)


@pytest.mark.parametrize(
    ("grid", "error"),
    [(3, TypeError), (None, TypeError), ((1.0,), TypeError)]
    + [(grid, ValueError) for grid in ((1, 1, 1, 1), (-1,), (2**31,), (2**80,))],
)
def test_bad_grids(grid, error):
    with pytest.raises(error, match="the grid is"):
        ct.launch(None, grid, scale, (X, X.copy(), 2.0, 16))


def test_arguments_past_the_space_for_parameters_are_refused():
    first = ct.kernel(lambda arrays, out: ct.store(out, 0, ct.load(arrays[0], (0, 0, 0, 0), ())))
    many, out = tuple(np.ones((1000, 2, 2, 3, 3), np.float32)), np.zeros(1, np.float32)
    for attempt in lambda *args: ct.launch(None, (1,), first, args), lambda *args: ct.compile(first, args):
        with pytest.raises(ct.TileUnsupportedFeatureError, match=r"(?s)test_launch.py:\d+.*limit of 32764.*in a list"):
            attempt(many, out)
        attempt(list(many), out)
    ct.launch(None, (1,), first, (many[:818], out))
    assert out == 1


@pytest.mark.parametrize("stream", ["default", -1, 1.0, 2**64, True])
def test_bad_streams(stream):
    with pytest.raises(TypeError, match="the stream must be"):
        ct.launch(stream, (1,), scale, (X, X.copy(), 2.0, 16))


@pytest.mark.parametrize(
    "settings",
    [{"BACKEND": "gpu"}, {"STRICT": "yes"}, {"BOUNDED_WAITS": "2"}, {"BACKEND": "emulator", "EMULATED_SMS": "0"}],
)
def test_bad_settings(monkeypatch, settings):
    for name, value in settings.items():
        monkeypatch.setenv(f"HOCKET_{name}", value)
    with pytest.raises(ValueError, match=f'HOCKET_{name} is "{value}", but must be'):
        ct.launch(None, (1,), scale, (X, X.copy(), 2.0, 16))


def test_the_strict_interpreter_poisons_padding(monkeypatch):
    y = np.ones(48, np.float32)
    ct.launch(None, (3,), scale, (X, y, 2.0, 16))
    assert not y[40:].any()
    monkeypatch.setenv("HOCKET_STRICT", "1")
    ct.launch(None, (3,), scale, (X, y, 2.0, 16))
    assert np.isnan(y).tolist() == [False] * 40 + [True] * 8


@pytest.mark.backends("interpreter", "emulator")
@pytest.mark.as_written
def test_printing_and_faults_reach_python(launch, capsys):
    @ct.kernel
    def checked(n):
        ct.printf("n is %d\n", n)
        ct.assert_(n > 0, "n must be positive")

    launch((1,), checked, 3)
    assert capsys.readouterr().out == "n is 3\n"
    with pytest.raises(ct.TileAssertionError, match="n must be positive") as raised:
        launch((1,), checked, -3)
    assert raised.value.location[:2] == (__file__, checked._pyfunc.__code__.co_firstlineno + 3)


@pytest.mark.backends("interpreter", "emulator")
@pytest.mark.as_written
def test_a_stray_access_is_an_error_at_its_line(launch):
    @ct.kernel
    def stray(x, y):
        beyond = ct.gather(x, ct.arange(16, dtype=ct.int32) + 100_000_000, check_bounds=False)
        ct.store(y, (0,), beyond)

    with pytest.raises(ct.TileValueError) as raised:
        launch((1,), stray, X, X.copy())
    assert raised.value.location[:2] == (__file__, stray._pyfunc.__code__.co_firstlineno + 2)


def test_a_signal_ends_a_long_run_of_the_interpreter():
    def interrupt(*_):
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        with pytest.raises(KeyboardInterrupt):
            ct.launch(None, (2**24, 2**24), scale, (X, X.copy(), 2.0, 16))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_the_emulator_counts_by_role():
    a, b, c = (np.ones((128, 128), np.float16) for _ in range(3))
    counted = ct.emulate((2, 2), matmul, (a, b, c), target="sm_90a", sms=1, seed=5)
    assert (c == 128).all()
    assert list(counted.roles) == [role.name for role in ct.compile(matmul, (a, b, c), target="sm_90a").report.roles]
    blocks, steps, products_in_a_step, warps = 4, 2, 4, 4
    assert counted.total.products == blocks * steps * products_in_a_step * warps
    assert sum(role.instructions for role in counted.roles.values()) == counted.total.instructions
