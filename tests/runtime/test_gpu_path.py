"""The way from ct.launch to the driver, against a mock of it."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import hocket as ct
from hocket.gpu import DeviceArray

from .kernels import copy, fresh, matmul, scale, sum_list
from .processes import on_mock_gpu

VALUES = np.arange(40, dtype=np.float32)
PROGRAMMATIC_STREAM_SERIALIZATION = 6


def launch_scale(stream=None, gpu=None, kernel=scale, **options):
    x, y = DeviceArray(VALUES, gpu), DeviceArray(np.zeros_like(VALUES), gpu)
    ct.launch(stream, (3,), kernel, (x, y, 2.0, 16), **options)
    np.testing.assert_array_equal(y.numpy(), 2 * VALUES)


def product_operands(seed, m=200, n=136, k=72):
    rng = np.random.default_rng(seed)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((m, k), (k, n)))
    return (DeviceArray(a), DeviceArray(b), DeviceArray(np.zeros((m, n), np.float16))), a @ b


def interface(array, **changes):
    data = array.ctypes.data, False
    description = {"shape": array.shape, "typestr": array.dtype.str, "data": data, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=description | changes)


@on_mock_gpu
def test_the_driver_starts_at_the_first_use_of_a_gpu(driver):
    ct.launch(None, (3,), scale, (VALUES, np.zeros_like(VALUES), 2.0, 16))
    ct.compile(scale, (VALUES, VALUES.copy(), 2.0, 16), target="sm_90a")
    assert not driver.calls
    if (child := os.fork()) == 0:
        try:
            launch_scale()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@on_mock_gpu
def test_a_cached_launch_makes_two_driver_calls(driver):
    driver.contexts.append(0)
    arguments = DeviceArray(VALUES), DeviceArray(VALUES), 2.0, 16
    ct.launch(None, (3,), scale, arguments)
    driver.calls.clear()
    ct.launch(None, (3,), scale, arguments)
    assert driver.calls == {"cuCtxGetCurrent": 1, "cuLaunchKernelEx": 1}
    launch_scale(kernel=fresh(scale))
    assert driver.calls["cuModuleLoadData"] == 0


@on_mock_gpu
def test_streams_of_every_kind(driver):
    streams = [
        (None, 0),
        (0x7F00_0000_1000, 0x7F00_0000_1000),
        (SimpleNamespace(cuda_stream=0x10), 0x10),
        (SimpleNamespace(ptr=0x20), 0x20),
        (SimpleNamespace(handle=ctypes.c_void_p(0x30)), 0x30),
        (SimpleNamespace(handle=ctypes.c_void_p()), 0),
        (SimpleNamespace(__cuda_stream__=lambda: (0, 0x40)), 0x40),
        (ctypes.c_void_p(0x50), 0x50),
        (np.uint64(0x60), 0x60),
        (2, 2),
    ]
    for stream, handle in streams:
        launch_scale(stream)
        assert driver.launches[-1].stream == handle


@on_mock_gpu
def test_a_launch_goes_to_the_gpu_of_its_arrays(driver):
    driver.contexts.append(0)
    launch_scale(gpu=1)
    launch_scale(gpu=0)
    assert [launch.function.gpu for launch in driver.launches] == [1, 0]
    assert driver.contexts == [0]
    with pytest.raises(ValueError, match="`y` is on GPU 1, but `x` is on GPU 0"):
        ct.launch(None, (3,), scale, (DeviceArray(VALUES, 0), DeviceArray(VALUES, 1), 2.0, 16))
    with pytest.raises(ValueError, match="`y` is on the host, but `x` is on GPU 0"):
        ct.launch(None, (3,), scale, (DeviceArray(VALUES), VALUES, 2.0, 16))
    assert len(driver.launches) == 2


@on_mock_gpu
def test_a_persistent_grid_fills_the_gpu_once(driver):
    driver.sms, driver.blocks_per_sm = 2, 2
    operands, expected = product_operands(0)
    assert ct.compile(matmul, operands).report.persistent
    ct.launch(None, (4, 3), matmul, operands)
    np.testing.assert_array_equal(operands[2].numpy(), expected)
    ct.launch(None, (1, 3), matmul, operands)
    assert [launch.grid for launch in driver.launches] == [(4, 1, 1), (3, 1, 1)]


@on_mock_gpu
def test_a_persistent_grid_fills_the_part_that_its_stream_is_confined_to(driver):
    driver.sms = 9
    streams = ct.gpu.partition(1, 4, gpu=1)
    assert [driver.parts[driver.confined[stream]].sms for stream in streams] == [range(2), range(2, 6), range(6, 9)]
    assert [ct.gpu.sm_count(stream, gpu=1) for stream in (*streams, None, 7)] == [2, 4, 3, 9, 9]
    assert ct.gpu.partition(1, 4, gpu=1) == streams and len(driver.parts) == 3
    driver.contexts.append(1)
    for stream in *streams[:2], None:
        operands, expected = product_operands(0)
        ct.launch(stream, (4, 3), matmul, operands)
        np.testing.assert_array_equal(operands[2].numpy(), expected)
    assert [launch.grid[0] for launch in driver.launches] == [2, 4, 9]

    driver.execute, paired = False, matmul.replace_hints(schedule=ct.Schedule(cluster=2))
    for stream in streams[2], None:
        ct.launch(stream, (4, 3), paired, operands)
    assert [launch.grid[0] for launch in driver.launches[3:]] == [2, 8]


@on_mock_gpu
def test_a_block_stays_whole_on_a_stream_that_may_lack_room_for_its_cluster(driver):
    driver.sms, driver.execute = 132, False
    streams = None, *ct.gpu.partition(120)
    assert [ct.gpu.largest_cluster(stream) for stream in streams] == [16, 8, 2]
    x, y, kernel = DeviceArray(VALUES), DeviceArray(VALUES), scale.replace_hints(num_ctas=8)
    for stream in streams:
        ct.launch(stream, (3,), kernel, (x, y, 2.0, 16))
    assert [launch.grid[0] for launch in driver.launches] == [24, 24, 3]


@on_mock_gpu
def test_the_default_stream_of_a_part_that_is_current_stays_in_it(driver):
    driver.execute, (operands, _) = False, product_operands(0)
    ct.launch(None, (4, 3), matmul, operands)
    driver.contexts.append(0)
    driver.confined[0] = driver.confined[ct.gpu.partition(2)[0]]
    driver.calls.clear()
    ct.launch(None, (4, 3), matmul, operands)
    assert driver.launches[-1].grid[0] == ct.gpu.sm_count() == 2 and not driver.calls["cuCtxPushCurrent_v2"]


@on_mock_gpu
def test_a_partition_that_cannot_be_made_leaves_nothing(driver):
    driver.sms = 6
    for counts, reason in [
        ((), "at least one"),
        ((2, 0), "must be positive"),
        ((6,), "left for the last stream"),
        ((2, 3), r"parts of \(2, 3\) SMs from the 6 of GPU 0: .* rounds each count up"),
    ]:
        with pytest.raises(ValueError, match=reason):
            ct.gpu.partition(*counts)
    assert not driver.parts


def overwrite(array, values):
    array._buffer.copy_from(np.ascontiguousarray(values, array.dtype).ctypes.data)


@on_mock_gpu
def test_a_replay_sees_new_contents(driver):
    x, y = DeviceArray(VALUES), DeviceArray(VALUES)
    ct.launch(None, (3,), scale, (x, y, 1.0, 16))
    driver.begin_capture(7)
    ct.launch(7, (3,), scale, (x, y, 2.0, 16))
    graph = driver.end_capture()
    for values in VALUES + 1, -VALUES:
        overwrite(x, values)
        driver.replay(graph)
        np.testing.assert_array_equal(y.numpy(), 2 * values)


@on_mock_gpu
def test_a_persistent_kernel_keeps_no_count_for_replays_or_streams_to_share(driver):
    operands, expected = product_operands(0)
    allocations = len(driver.memory)
    driver.begin_capture(7)
    ct.launch(7, (4, 3), matmul, operands)
    graph = driver.end_capture()
    for run in [lambda: driver.replay(graph)] * 2 + [lambda: ct.launch(8, (4, 3), matmul, operands)]:
        overwrite(operands[2], np.full(expected.shape, np.nan))
        run()
        np.testing.assert_array_equal(operands[2].numpy(), expected)
    assert len(driver.memory) == allocations


@on_mock_gpu
def test_captured_launches_keep_their_own_tensor_maps(driver):
    cases = [product_operands(seed, m=64, n=64) for seed in range(2)]
    driver.begin_capture(7)
    for operands, _ in cases:
        ct.launch(7, (1, 1), matmul, operands)
    graph = driver.end_capture()
    assert driver.calls["cuTensorMapEncodeTiled"] >= 4
    driver.replay(graph)
    for operands, expected in cases:
        np.testing.assert_array_equal(operands[2].numpy(), expected)


@on_mock_gpu
def test_a_list_lives_as_long_as_its_launch_or_its_graph(driver):
    arrays = [DeviceArray(np.full(16, i, np.float32)) for i in (1, 2, 4)]
    y, z = (DeviceArray(np.zeros(16, np.float32)) for _ in range(2))
    allocations = len(driver.memory)

    driver.begin_capture(7)
    ct.launch(7, (1,), sum_list, (arrays[:2], y))
    ct.launch(8, (1,), sum_list, (arrays, z))
    graph = driver.end_capture()
    assert (y.numpy()[0], z.numpy()[0], len(driver.memory)) == (0, 7, allocations + 1)
    for _ in range(2):
        driver.replay(graph)
        ct.launch(None, (1,), sum_list, (arrays[1:], z))
        assert (y.numpy()[0], z.numpy()[0]) == (3, 6)

    graph.destroy()
    ct.launch(None, (1,), sum_list, (arrays, z))
    assert len(driver.memory) == allocations


@on_mock_gpu
def test_a_long_list_does_not_wait_for_its_stream(driver):
    driver.execute, x = False, DeviceArray(VALUES)
    for length in 100, 5000:
        ct.launch(7, (1,), sum_list, ([x] * length, x))
    assert 7 not in driver.awaited and len(driver.memory) == 1


@on_mock_gpu
def test_device_arrays_come_and_go_during_a_capture(driver):
    driver.begin_capture(7)
    kept, _ = DeviceArray(VALUES), DeviceArray(VALUES).shape
    driver.end_capture()
    assert (kept.numpy() == VALUES).all() and len(driver.memory) == 1


@ct.kernel
def thirds(out):
    ct.store(out, 0, ct.bid(0) * 256 // 3)


@on_mock_gpu
def test_a_very_long_grid_gets_code_that_allows_for_overflow(driver):
    driver.execute = False
    out, modules = DeviceArray(np.zeros(1, np.int32)), []
    for extent in 5, 2**23, 2**23 + 1, 2**31 - 1:
        ct.launch(None, (extent,), thirds, (out,))
        modules.append(driver.calls["cuModuleLoadData"])
    assert [count - modules[0] for count in modules] == [0, 0, 1, 1]


@on_mock_gpu
def test_a_tall_grid_takes_several_launches_and_an_empty_one_none(driver):
    driver.execute = False
    x, y = (DeviceArray(np.zeros((8, 16), np.float32)) for _ in range(2))
    ct.launch(None, (2, 0), copy, (x, y))
    assert not driver.launches
    ct.launch(None, (2, 65536, 65537), copy, (x, y))
    parts = [(each.grid, *np.frombuffer(each.parameters[-1], np.int32)[3:]) for each in driver.launches]
    assert parts == [
        ((2, 65535, 65535), 0, 0, 0),
        ((2, 1, 65535), 0, 65535, 0),
        ((2, 65535, 2), 0, 0, 65535),
        ((2, 1, 2), 0, 65535, 65535),
    ]


@on_mock_gpu
def test_dependent_launch_is_asked_of_hopper_alone(driver):
    driver.capabilities[1] = 8, 0
    launch_scale()
    launch_scale(programmatic_dependent_launch=True)
    launch_scale(gpu=1, programmatic_dependent_launch=True)
    assert [launch.attributes for launch in driver.launches] == [{}, {PROGRAMMATIC_STREAM_SERIALIZATION: 1}, {}]


@on_mock_gpu
def test_an_older_code_path_is_compiled_for_the_card(driver):
    driver.capabilities[1] = 8, 6
    os.environ["HOCKET_TARGET"] = "sm_80"
    operands, expected = product_operands(0, m=64, n=64)
    ct.launch(None, (1, 1), matmul, operands)
    np.testing.assert_array_equal(operands[2].numpy(), expected)
    ptx = driver.launches[0].function.ptx
    assert ".target sm_90a" in ptx and "wgmma" not in ptx

    os.environ["HOCKET_TARGET"] = "sm_90a"
    with pytest.raises(ct.TileRuntimeError, match=r"(?s)GPU 1 \(Mock GPU\) is sm_86.*sm_90a.*unset HOCKET_TARGET"):
        launch_scale(gpu=1)
    del os.environ["HOCKET_TARGET"]
    assert ct.compile(scale, (DeviceArray(VALUES, 1), DeviceArray(VALUES, 1), 2.0, 16)).report.target == "sm_86"


@on_mock_gpu
def test_a_blackwell_leaves_the_portable_path_only_if_told_to(driver):
    driver.capabilities = [(12, 0), (12, 1)]
    for target, has_tma in (("sm_120", False), ("sm_120a", True)):
        operands, expected = product_operands(0, m=64, n=64)
        ct.launch(None, (1, 1), matmul, operands)
        np.testing.assert_array_equal(operands[2].numpy(), expected)
        ptx = driver.launches[-1].function.ptx
        assert f".target {target}\n" in ptx and ("cp.async.bulk.tensor" in ptx) == has_tma
        os.environ["HOCKET_TARGET"] = "sm_120a"
    with pytest.raises(ct.TileRuntimeError, match="is sm_121, and cannot run the code for sm_120a"):
        launch_scale(gpu=1)


@on_mock_gpu
def test_the_cuda_array_interface(driver):
    x, y = (driver.allocate(8 * 32 * 4, 1).view(np.float32).reshape(8, 32) for _ in range(2))
    x[:], y[:] = np.arange(256).reshape(8, 32), 0
    every_other = interface(x[:, ::2], strides=(128, 8), stream=9)
    ct.launch(7, (1, 1), copy, (every_other, interface(y, stream=7)))
    np.testing.assert_array_equal(y[:, :16], x[:, ::2])
    assert driver.waits == [(7, 9)]
    with pytest.raises(ValueError, match="`y` is read-only"):
        ct.launch(None, (1, 1), copy, (every_other, interface(y, data=(y.ctypes.data, True))))


@on_mock_gpu
def test_threads_make_the_first_launch_together(driver):
    x, outputs = DeviceArray(VALUES), {stream: DeviceArray(VALUES) for stream in range(10, 14)}
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda stream: ct.launch(stream, (3,), scale, (x, outputs[stream], 2.0, 16)), outputs))
    assert all((y.numpy() == 2 * VALUES).all() for y in outputs.values())
    assert sorted(launch.stream for launch in driver.launches) == [10, 11, 12, 13]
    assert driver.calls["cuModuleLoadData"] == 1


@on_mock_gpu
def test_tuning_uses_the_gpus_clock_and_spares_a_capture(driver):
    driver.execute = False
    x, y = DeviceArray(VALUES), DeviceArray(VALUES)

    def search():
        return ct.tune.exhaustive_search([8, 32], 7, lambda t: (ct.cdiv(40, t),), scale, lambda t: (x, y, 2.0, t))

    assert [round(measured.mean_us) for measured in search().successes] == [5, 2]
    driver.begin_capture(7)
    with pytest.raises(ValueError, match="tune before the capture begins"):
        search()
    assert not driver.end_capture().launches


@ct.kernel
def mistaken(x, MISTAKE: ct.Constant[str]):
    tile = ct.load(x, 0, 16)
    ct.store(x, 0, tile + 1)
    if MISTAKE == "shape":
        tile += ct.load(x, 0, 8)
    elif MISTAKE == "dtype":
        tile = tile.astype(ct.float64)
    ct.store(x, 0, tiel if MISTAKE == "name" else tile)  # noqa: F821


@on_mock_gpu
def test_a_mistake_in_a_kernel_is_found_before_any_launch(driver):
    x = DeviceArray(VALUES)
    messages = {"shape": r"\(16,\) and \(8,\)", "dtype": "float64 .* float32", "name": "did you mean `tile`"}
    for mistake, message in messages.items():
        with pytest.raises(ct.TileError, match=rf"(?s)test_gpu_path.py:\d+:.*{message}"):
            ct.launch(None, (1,), mistaken, (x, mistake))
    assert "cuLaunchKernelEx" not in driver.calls


@on_mock_gpu
def test_refusals_give_the_cause_and_a_remedy(driver):
    driver.version = 12080
    with pytest.raises(ct.TileRuntimeError, match=r"(?s)for CUDA 12\.8.*needs CUDA 13\.0.*release 580"):
        launch_scale()
    assert not ct.gpu.is_available()

    driver.version, driver.failing = 13000, {"cuInit": 3}
    with pytest.raises(ct.TileRuntimeError, match=r"(?s)cannot start the CUDA driver.*CUDA_ERROR_3.*forked"):
        launch_scale()

    driver.failing, driver.capabilities[1] = {"cuLaunchKernelEx": 719}, (7, 5)
    with pytest.raises(ct.TileRuntimeError, match=r"(?s)cannot launch scale.*an earlier kernel failed"):
        launch_scale()
    with pytest.raises(ct.TileRuntimeError, match="is sm_75, but Hocket needs sm_80"):
        launch_scale(gpu=1)
    assert driver.contexts == []

    driver.max_shared_bytes = 1024
    with pytest.raises(ct.TileRuntimeError, match="bytes of shared memory, but Mock GPU has 1024"):
        ct.launch(None, (4, 3), matmul, product_operands(0)[0])
