"""A call like an earlier one skips the planning, and still works on its own tensors."""

import math

import pytest

from hocket import ops
from hocket.ops._products import planning

torch = pytest.importorskip("torch")


def integers(*shape):
    """Aligned as on a GPU, since the alignment is part of a layout."""
    flat = torch.randint(-2, 3, (math.prod(shape) + 64,)).to(torch.float16)
    return flat[-flat.data_ptr() % 128 // 2 :][: math.prod(shape)].reshape(shape)


def test_a_second_call_is_not_planned(monkeypatch):
    def check():
        x, weight, bias = integers(2, 3, 2048), integers(10, 2048)[1:], integers(9)
        expected = x.double() @ weight.double().T + bias
        torch.testing.assert_close(ops.linear(x, weight, bias), expected.half(), rtol=0, atol=0)

    check()
    monkeypatch.delattr(planning, "choose")
    check()


def test_calls_that_differ_are_told_apart():
    x, y = integers(16, 16), integers(16, 16)
    for a, b in (x, x), (x, y), (y, x), (x, y.T), (x.T, y), (x[:8], y), (x.float(), y.float()), (x, x):
        assert torch.equal(ops.matmul(a, b), (a.float() @ b.float()).to(a.dtype))

    def scaled(sums, factor):
        return 1 / ((sums * sums + 1) * factor)

    for factor in 0.0, -0.0:
        assert (ops.matmul(x, y, epilogue=scaled, extras=[factor]) == 1 / torch.tensor(factor)).all()
