"""PyTorch's tensors, streams and graphs on a real GPU."""

import pytest

import hocket as ct

from .kernels import copy, fresh, matmul, scale

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def integers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").to(torch.bfloat16)


def multiply(a, b, c, kernel=matmul):
    ct.launch(torch.cuda.current_stream(), (ct.cdiv(len(c), 64), ct.cdiv(c.shape[1], 64)), kernel, (a, b, c))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.bool, torch.int16, torch.float64], ids=str)
def test_views_of_each_dtype(dtype):
    x = integers(20, 9).to(dtype).requires_grad_(dtype == torch.bfloat16).T[1:]
    y = torch.zeros(x.shape, dtype=dtype, device="cuda")
    ct.launch(torch.cuda.current_stream(), (1, 2), copy, (x, y))
    assert torch.equal(x.float(), y.float())


def test_a_launch_is_ordered_with_the_work_of_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(10_000_000)
            a, b, c = integers(1000, 200), integers(136, 200).T, torch.empty(1000, 136, device="cuda")
            multiply(a, b, c)
            assert torch.equal(c, a.float() @ b.float())


def test_a_graph_sees_new_contents_and_may_hold_the_first_launch():
    operands = [(integers(200, 72), integers(72, 136), torch.empty(200, 136, device="cuda")) for _ in range(2)]
    kernel, graph = fresh(matmul), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for a, b, c in operands:
            multiply(a, b, c, kernel)
    for a, _, _ in operands:
        a.copy_(integers(200, 72))
    graph.replay()
    for a, b, c in operands:
        assert torch.equal(c, a.float() @ b.float())


def test_a_tensor_left_on_the_host_is_named():
    with pytest.raises(ValueError, match="`y` is on the host, but `x` is on GPU"):
        ct.launch(None, (1,), scale, (integers(16), torch.zeros(16), 2.0, 16))
