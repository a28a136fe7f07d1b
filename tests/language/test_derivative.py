"""`ct.derivative` against central differences in float64."""

import numpy as np
import pytest

import hocket as ct

FUNCTIONS = (
    *(ct.sqrt, ct.rsqrt, ct.exp, ct.exp2, ct.log, ct.log2, ct.log1p, ct.expm1, ct.sin, ct.cos, ct.tan),
    *(ct.sinh, ct.cosh, ct.tanh, ct.erf, ct.sigmoid, ct.floor),
    lambda x: abs(-x) * x - 3 / x + x % 0.4 + 2 % x,
    lambda x: x**1.5 + 2**x + ct.atan2(x, x * x + 1),
    lambda x: ct.where(x > 1, ct.maximum(x * x, 1.5), ct.minimum(0.5, x)),
    lambda x: x.astype(ct.int32) * x,
    lambda x: ct.ones(x.shape, x.dtype),
)


@ct.kernel
def slopes(xs, out):
    x = ct.load(xs, 0, 16)[None]
    for i, function in ct.static_iter(enumerate(FUNCTIONS)):
        ct.store(out, (2 * i, 0), ct.derivative(function(x), x))
        ct.store(out, (2 * i + 1, 0), (function(x + 1e-6) - function(x - 1e-6)) / ct.float64(2e-6))


def test_every_rule():
    out = np.empty((2 * len(FUNCTIONS), 16))
    ct.launch(None, (1,), slopes, (np.linspace(0.31, 1.43, 16), out))
    np.testing.assert_allclose(out[::2], out[1::2], 1e-6, 1e-8)


def test_only_elementwise_code_has_one():
    @ct.kernel
    def centred(xs):
        x = ct.load(xs, 0, 16)
        ct.store(xs, 0, ct.derivative(x - ct.sum(x), x))

    with pytest.raises(ct.TileTypeError, match=r"through the reduce at test_derivative\.py:\d+"):
        ct.launch(None, (1,), centred, (np.ones(16),))


@ct.kernel
def looked_up(table, rows, outer, total):
    at = ct.load(rows, (0, 0), (4, 1))
    y = ct.sin(ct.gather(table, at) * ct.load(table, 0, 8)) * ct.gather(table, 2)
    ct.add_gradient(total, y, ct.load(outer, (0, 0), (4, 8)), table)


def test_a_gradient_goes_back_to_where_each_load_read(launch):
    table, rows = np.linspace(0.2, 1.5, 8), np.int32([[1], [7], [1], [9]])
    outer, total = np.random.default_rng(0).standard_normal((4, 8)), np.ones(8)
    launch((1,), looked_up, table, rows, outer, total)

    def loss(x):
        return (np.sin(np.where(rows < 8, x[rows % 8], 0) * x) * x[2] * outer).sum()

    np.testing.assert_allclose(total - 1, [(loss(table + h) - loss(table - h)) / 2e-6 for h in 1e-6 * np.eye(8)], 1e-6)


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda x: ct.cumsum(ct.load(x, 0, 4), 0), "through the scan"),
        (lambda x: ct.load(x, 0, 4) if ct.bid(0) > 0 else ct.zeros(4, x.dtype), "through the if"),
        (lambda x: ct.load(x.slice(0, 1, 5), 0, 4), "reads another view of the array"),
    ],
)
def test_no_gradient_is_lost_in_silence(read, words):
    @ct.kernel
    def kernel(x, total):
        ct.add_gradient(total, read(x), ct.ones(4, x.dtype), x)

    with pytest.raises(ct.TileTypeError, match=words):
        ct.launch(None, (1,), kernel, (np.ones(8), np.ones(8)))
