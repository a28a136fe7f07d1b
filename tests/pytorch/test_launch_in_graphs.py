"""`torch.compile` traces `ct.launch`, and the launches of tuned kernels."""

import dataclasses
import enum
import typing

import numpy as np
import pytest

import hocket as ct

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend  # noqa: E402

pytestmark = pytest.mark.backends("interpreter", "gpu")

Int = ct.Constant[int]


@pytest.fixture
def compiled(backend, device):
    """`compiled.graphs` counts those that are made. Inductor needs a C++ compiler and many seconds on a CPU."""
    torch.compiler.reset()

    def compiled(function, **options):
        return torch.compile(function, backend=compiled.graphs, **{"fullgraph": True} | options)

    compiled.graphs = CompileCounterWithBackend("inductor" if backend == "gpu" else "aot_eager")
    return compiled


def ramp(device, *shape):
    return torch.arange(float(np.prod(shape)), device=device).reshape(shape)


@ct.kernel
def scale(x, y, factor, TILE: Int):
    ct.store(y, ct.bid(0), factor * ct.load(x, ct.bid(0), TILE))


def scaled(x, factor=2.0, tile=64, stream=None):
    y = torch.empty_like(x)
    ct.launch(stream, (ct.cdiv(x.shape[0], tile),), scale, (x, y, factor, tile))
    return y


def test_one_graph_serves_every_size_and_integer(compiled, device):
    layer = compiled(lambda x, factor: scaled(x + 1, factor) + 1, dynamic=True)
    for size, factor in (100, 3), (256, 16), (1001, -5):
        assert torch.equal(layer(x := ramp(device, size), factor), factor * (x + 1) + 1)
    assert compiled.graphs.frame_count == 1


def test_floats_and_constants_may_change(compiled, device):
    layer, x = compiled(scaled), ramp(device, 200)
    for factor, tile in (0.5, 64), (1.5, 32), (2.5, 128):
        assert torch.equal(layer(x, factor, tile), factor * x)


def test_floats_may_come_from_sizes_and_values(compiled, device):
    def layer(x):
        return scaled(scaled(x, x.shape[0] ** -0.5), x.max().item())

    graph = compiled(layer, dynamic=True)
    for size in 100, 333:
        x = ramp(device, size)
        assert torch.equal(graph(x), layer(x))
    assert compiled.graphs.frame_count == 1
    with pytest.raises(Exception, match="depends on a tensor's values"):
        compiled(lambda x: scaled(x, tile=x.argmax().item()))(x)


def test_hints_may_be_replaced(compiled, device, monkeypatch):
    def layer(x, depth):
        hinted = scale.replace_hints(occupancy=2).replace_hints(schedule=ct.Schedule(depth=depth))
        ct.launch(None, (1,), hinted, (x, x, 2.0, 8))

    graph, x, seen = compiled(layer), ramp(device, 8), []
    monkeypatch.setattr("hocket._runtime.kernel.interceptor", lambda *launch: seen.append(launch[2]._hints))
    for depth in 2, 3:
        graph(x, depth)
    assert seen == [{"occupancy": 2, "schedule": ct.Schedule(depth=depth)} for depth in (2, 3)]
    assert torch.equal(x, 4 * ramp(device, 8))
    with pytest.raises(Exception, match="depth must be from 1"):
        graph(x, -1)


def test_a_constant_may_be_a_shape(compiled, device):
    def layer(x):
        ct.launch(None, (1,), scale, (x, y := torch.empty_like(x), 2, x.shape))
        return y

    graph = compiled(layer, dynamic=True)
    for size in 8, 32:
        assert torch.equal(graph(x := ramp(device, size)), 2 * x)
    assert ct.compile(scale, (x.to("meta"), x.to("meta"), 2, x.shape)).report.between_blocks == "disjoint"


def test_writes_keep_their_place_among_other_operations(compiled, device):
    def layer(x, out):
        y = x + 1
        before = y.clone()
        ct.launch(None, (1,), scale, (y, y, 2.0, 64))
        between = y + 0.5
        ct.launch(None, (1,), scale, (y[:32], out[1::2], 3.0, 32))
        y.mul_(7)
        return before, between, y

    x, expected_out, out = ramp(device, 64), -ramp(device, 64), -ramp(device, 64)
    torch.testing.assert_close((compiled(layer)(x, out), out), (layer(x, expected_out), expected_out), rtol=0, atol=0)


@ct.kernel
def twice(source, target):
    for _ in range(2):
        ct.store(target, 0, ct.load(source, 0, 32) + 1)


def test_arguments_that_overlap_still_do(compiled, device):
    def layer(x):
        y = x * 1
        ct.launch(None, (1,), twice, (y[:32], y[16:48]))
        return y

    assert torch.equal(compiled(layer)(x := ramp(device, 64)), layer(x))


@ct.kernel
def count_in_both(a, b):
    ct.store(a, 0, ct.load(a, 0, 16) + 1)
    ct.store(b, 0, ct.load(b, 0, 16) + 2)


@pytest.mark.parametrize(
    "views",
    [
        lambda y: (y.view(torch.int16)[:16], y[32:]),
        lambda y: (y.view(torch.int32)[4:40:2], y[8:]),
        lambda y: (y.detach()[:16], y[8:]),
    ],
    ids=["apart", "overlapping", "detached"],
)
def test_views_with_bases_of_their_own_keep_their_writes(compiled, device, views):
    def layer(x):
        ct.launch(None, (1,), count_in_both, views(y := x + 1))
        return y

    assert torch.equal(compiled(layer)(x := ramp(device, 64)), layer(x))


def test_only_written_tensors_count_as_changed(compiled, device):
    def layer(x):
        saved = x.exp()
        return saved * scaled(saved)

    x, reference = (ramp(device, 8).requires_grad_() for _ in range(2))
    compiled(layer)(x).sum().backward()
    layer(reference).sum().backward()
    torch.testing.assert_close(x.grad, reference.grad)


def test_a_kernel_updates_a_parameter(compiled, device):
    weight = torch.nn.Parameter(ramp(device, 64))
    compiled(lambda weight: ct.launch(None, (1,), scale, (weight, weight, 0.5, 64)))(weight)
    assert torch.equal(weight, ramp(device, 64) / 2)


def test_both_passes_of_a_function_launch(compiled, device):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return scaled(x)

        @staticmethod
        def backward(_, gradient):
            return scaled(gradient.contiguous())

    x = ramp(device, 100).requires_grad_()
    compiled(lambda x: Doubled.apply(x).square().sum())(x).backward()
    assert torch.equal(x.grad, 8 * x)


class Side(enum.Enum):
    LEFT, RIGHT = range(2)


class Pair(typing.NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclasses.dataclass(frozen=True)
class Job:
    terms: list
    bias: object
    SIDE: ct.Constant[Side]


@ct.kernel
def total(job, outs, F: ct.Constant, DTYPE: ct.Constant, WORD: ct.Constant, flag):
    tile = ct.zeros(8, DTYPE)
    for i in range(len(job.terms)):
        tile += ct.load(job.terms[i], 0, 8).astype(DTYPE)
    if job.bias is None and WORD == "yes" and flag:
        ct.store(outs[0] if job.SIDE is Side.LEFT else outs[1], 0, F(tile).astype(ct.float32))


def test_every_kind_of_argument(compiled, device):
    def layer(x, side, function, dtype):
        outs = Pair(torch.zeros_like(x), torch.zeros_like(x))
        ct.launch(None, [1], total, [Job([x, x + 0.75], None, side), outs, function, dtype, "yes", True])
        return outs

    x, graph = ramp(device, 8), compiled(layer)
    for args in (
        (Side.LEFT, ct.negative, ct.int32),
        (Side.RIGHT, ct.negative, ct.int32),
        (Side.RIGHT, ct.negative, ct.float32),
        (Side.RIGHT, lambda tile: tile + 1, torch.float32),
    ):
        torch.testing.assert_close(graph(x, *args), layer(x, *args), rtol=0, atol=0)


@ct.kernel
def fill(x, y, WHICH: Int):
    ct.store(x if WHICH == 2 else y, 0, ct.ones(8, ct.float32))


def test_a_constant_may_choose_what_is_written(compiled, device):
    def layer(x, which):
        a, b = x * 2, x * 3
        ct.launch(None, (1,), fill, (a, b, which))
        return a, b

    x, graph = ramp(device, 8), compiled(layer, dynamic=True)
    for which in 2, 3:
        torch.testing.assert_close(graph(x, which), layer(x, which))


def test_a_global_that_changes_what_is_written_is_refused(compiled, device):
    setting = {"which": 3}

    @ct.kernel
    def kernel(x, y):
        ct.store(x if setting["which"] == 2 else y, 0, ct.full(8, setting["which"], ct.float32))

    graph, x, y = compiled(lambda x, y: ct.launch(None, (1,), kernel, (x, y))), ramp(device, 8), ramp(device, 8)
    for setting["which"] in 3, 4:
        graph(x, y)
        assert y.tolist() == [setting["which"]] * 8
    setting["which"] = 2
    with pytest.raises(RuntimeError, match="now writes a tensor that it only read"):
        graph(x, y)


def test_each_kernel_has_its_graph(compiled, device):
    def times(factor):
        return ct.kernel(lambda x: ct.store(x, 0, factor * ct.load(x, 0, 8)))

    graph, x = compiled(lambda kernel, x: ct.launch(None, (1,), kernel, (x,))), ramp(device, 8)
    graph(times(2), x)
    graph(times(3), x)
    assert torch.equal(x, 6 * ramp(device, 8))


def test_a_tuned_kernel_searches_when_the_graph_runs(compiled, device, tmp_path, monkeypatch):
    monkeypatch.setenv("HOCKET_CACHE_DIR", str(tmp_path))
    tuned = ct.autotune([{"TILE": 64}, {"TILE": 16, "occupancy": 2}], quiet=True)(scale)

    def layer(x):
        y = x + 1
        tuned.launch(None, lambda config: (ct.cdiv(x.shape[0], config["TILE"]),), (y, y, 3))
        return y + 1

    graph = compiled(layer, dynamic=True)
    for size in 100, 333:
        assert torch.equal(graph(x := ramp(device, size)), 3 * x + 4)
        assert len(tuned.last_result.successes) == 2
    assert compiled.graphs.frame_count == 1


def test_a_graph_may_run_as_it_stands(device):
    assert torch.equal(torch.compile(scaled, backend="eager", fullgraph=True)(x := ramp(device, 100)), 2 * x)


def test_an_error_in_the_kernel_is_shown(compiled, device):
    with pytest.raises(Exception, match="argument `factor`"):
        compiled(scaled)(ramp(device, 8), "two")


@pytest.mark.backends("interpreter")
def test_other_arrays_break_the_graph(compiled):
    y = np.zeros(8, np.float32)

    def layer(x):
        ct.launch(None, (1,), scale, (x + 1, y, 2.0, 8))

    with pytest.raises(Exception, match="no arrays but tensors"):
        compiled(layer)(ramp("cpu", 8))
    compiled(layer, fullgraph=False)(ramp("cpu", 8))
    np.testing.assert_array_equal(y, 2 * np.arange(1, 9))


def test_a_stream_of_the_host_is_none(compiled, device):
    assert torch.equal(compiled(scaled)(x := ramp(device, 8), stream=torch.Stream("cpu")), 2 * x)


@pytest.mark.backends("gpu")
def test_streams(compiled, device):
    x, side = ramp(device, 100), torch.cuda.Stream()
    assert torch.equal(compiled(lambda x: scaled(x, stream=torch.cuda.current_stream()))(x), 2 * x)
    assert torch.equal(compiled(lambda x: scaled(x, stream=torch.cuda.current_stream().cuda_stream))(x), 2 * x)
    with pytest.raises(Exception, match="on the current stream"):
        compiled(scaled)(x, stream=side)
    torch.cuda.synchronize()
    y = compiled(lambda x: scaled(x, stream=side), fullgraph=False)(x)
    side.synchronize()
    assert torch.equal(y, 2 * x)


@pytest.mark.backends("gpu")
def test_cuda_graphs(device):
    graph = torch.compile(lambda x: scaled(x + 1) + 1, mode="reduce-overhead", fullgraph=True)
    for step in range(4):
        assert torch.equal(graph(x := ramp(device, 100) + step), 2 * x + 3)
