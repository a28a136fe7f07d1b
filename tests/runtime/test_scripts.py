"""A remembered call is played with no Python, and still keeps each promise of a launch."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import hocket as ct
from hocket import ops
from hocket._runtime import kernel as launching
from hocket.ops._arrays import empty, launch, reinterpreted
from hocket.ops._dispatch import dispatched
from hocket.ops._replay import replayed

from .mock_tensors import MockTensors
from .processes import on_mock_gpu

torch = pytest.importorskip("torch")

OFFSET = 0


@ct.kernel
def add(x, y, out):
    ct.store(out, 0, ct.load(x, 0, 4) + ct.load(y, 0, 4) + OFFSET)


@ct.kernel
def add_list(arrays, out):
    ct.store(out, 0, ct.load(arrays[0], 0, 4) + ct.load(arrays[1], 0, 4))


def aligned(values):
    """As on a GPU, since the alignment is part of a layout."""
    flat = torch.empty(values.numel() + 128, dtype=values.dtype)
    return flat[-flat.data_ptr() % 128 // flat.itemsize :][: values.numel()].view(values.shape).copy_(values)


def numbers(*shape, dtype=torch.float32):
    return aligned(torch.randint(-3, 4, shape).to(dtype))


def counted(body):
    """The op, and a list with an item for each time that its Python has run."""
    runs = []
    return replayed(lambda *args: runs.append(None) or body(*args)), runs


def plus(x, y):
    launch(x, (1,), add, (x, y, out := empty(x)))
    return out


def test_views_lie_at_their_offsets_into_each_calls_memory():
    def body(x):
        out = empty(x)
        launch(x, (1,), add, (x[4:], x[:4], out[4:]))
        launch(x, (1,), add_list, ([out[4:], x[4:]], out[:4]))
        return out[2:], None, [out.view(2, 4).T]

    op, runs = counted(body)
    for x, (tail, nothing, [whole]) in [(x, op(x)) for x in [numbers(8) for _ in range(3)]]:
        expected = torch.cat([x[:4] + 2 * x[4:], x[:4] + x[4:]])
        assert torch.equal(tail, expected[2:]) and nothing is None and torch.equal(whole, expected.view(2, 4).T)
    assert len(runs) == 1


def test_arguments_that_share_memory_are_told_apart_by_how_they_do():
    op, runs = counted(plus)
    for _ in range(2):
        x, y = (numbers(256) for _ in range(2))
        for a, b in (x, x), (x, y), (x, x[32:]), (x, x[64:]), (x[32:], x), (x, y[32:]):
            a, b = a[:128:32], b[:128:32]
            assert torch.equal(op(a, b), a + b)
    assert len(runs) == 5


def test_a_dtype_that_no_kernel_takes_may_be_reinterpreted():
    op, runs = counted(lambda x: plus(*[reinterpreted(x, "uint8")] * 2))
    for x in numbers(4, dtype=torch.uint8), numbers(4, dtype=torch.uint8):
        assert torch.equal(op(x.view(torch.float4_e2m1fn_x2)), 2 * x)
    assert len(runs) == 1


def test_a_call_that_copies_an_argument_is_not_remembered():
    copies = replayed(lambda x: plus(x, x + 1))
    for x in numbers(4), numbers(4):
        assert torch.equal(copies(x), 2 * x + 1)


def test_a_played_call_raises_the_version_of_what_it_overwrites():
    def double(x, out):
        launch(x, (1,), add, (x, x, out))
        return out

    op, runs = counted(double)
    for x, out in [(numbers(4), numbers(4)) for _ in range(2)]:
        versions = x._version, out._version
        assert op(x, out) is out and torch.equal(out, 2 * x)
        assert x._version == versions[0] and out._version > versions[1]
    assert len(runs) == 1


def test_a_changed_global_is_seen(monkeypatch):
    op, runs = counted(plus)
    x = numbers(4)
    for offset in 0, 0, 5, 5:
        monkeypatch.setitem(globals(), "OFFSET", offset)
        assert torch.equal(op(x, x), 2 * x + offset)
    assert len(runs) == 2


def test_a_tensor_whose_memory_does_not_hold_its_values_is_refused():
    op, x, freed = replayed(plus), numbers(4), numbers(4)
    op(x, numbers(4))
    with pytest.raises(TypeError, match="negation"):
        op(x, torch._neg_view(freed))
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="no memory"):
        op(x, freed)


def test_the_environment_and_the_tools_are_obeyed(monkeypatch):
    op, x, seen = replayed(plus), numbers(4), []
    op(x, x)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="HOCKET_BACKEND"):
        patch.setenv("HOCKET_BACKEND", "abacus")
        op(x, x)
    for owner, name in (launching, "interceptor"), (ct, "launch"):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, lambda *_, name=name, **__: seen.append(name))
            op(x, x)
    assert seen == ["interceptor", "launch"]


def test_deterministic_mode_fills_what_no_kernel_writes():
    op, x = replayed(plus), numbers(8)
    op(x, x)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(op(x, x)[4:].isnan().all() for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)


def test_pytorch_still_sees_a_call_that_is_remembered():
    x = numbers(16, 16)
    for _ in range(2):
        assert ops.matmul(x, x).grad_fn is None
    with torch.inference_mode():
        assert ops.matmul(x, x).is_inference()
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.matmul(x, x).dtype == torch.bfloat16
    assert torch.equal(ops.matmul(torch._neg_view(x), torch._neg_view(x)), x @ x)
    assert ops.matmul(x.requires_grad_(), x).grad_fn is not None


def test_attention_is_remembered_with_a_mask_and_with_slices_of_one_tensor(monkeypatch):
    def check():
        (q, k, v), mask = numbers(1, 2, 16, 3, 16).unbind(3), aligned(torch.rand(16, 16) < 0.9)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
        torch.testing.assert_close(ops.attention(q, k, v, mask), expected, atol=1e-4, rtol=1e-4)

    check()
    monkeypatch.delattr(ops._attention, "arranged")
    check()


def test_threads_and_a_forked_child_play_one_script():
    op = dispatched(replayed(plus))

    def is_right(x):
        return all(torch.equal(op(x, x), 2 * x) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [numbers(4) for _ in range(8)]))
    if (child := os.fork()) == 0:
        try:
            os._exit(not is_right(numbers(4)))
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(ct.gpu.is_available(), reason="importing torch loads the real driver before the mock")
@on_mock_gpu
def test_a_script_follows_the_addresses_the_stream_and_the_gpu(driver):
    tensors, (op, runs) = MockTensors(torch, driver), counted(ops._products.matmul.__wrapped__)

    def operands():
        a, b = numbers(128, 64, dtype=torch.float16), numbers(128, 64, dtype=torch.float16).T
        return (a, b), (a.float() @ b.float()).half()

    for tensors.gpu, tensors.stream in (0, 0), (0, 7), (1, 7):
        for _ in range(2):
            arguments, expected = operands()
            assert torch.equal(op(*arguments), expected)
            assert (driver.launches[-1].function.gpu, driver.launches[-1].stream) == (tensors.gpu, tensors.stream)
    assert len(runs) == 3 and driver.calls["cuTensorMapEncodeTiled"] > 0 and not driver.waits

    arguments, expected = operands()
    driver.begin_capture(tensors.stream)
    out = op(*arguments).zero_()
    driver.replay(driver.end_capture())
    assert torch.equal(out, expected) and len(runs) == 3
