"""Every way to read and write arrays, and every kind of argument."""

import dataclasses
import enum
from typing import Annotated

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hocket as ct

ZERO = ct.PaddingMode.ZERO


def numbered(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def window(x, start, shape, fill=0):
    """The tile of this shape that starts at any element."""
    padded = np.pad(x, 64, constant_values=fill)
    return padded[tuple(slice(64 + first, 64 + first + extent) for first, extent in zip(start, shape, strict=True))]


def test_tiled_loads(launch):
    @ct.kernel
    def kernel(X, out, i):
        tiles = (
            ct.load(X, (0, 1), (4, 8), check_bounds=False, latency=3, allow_tma=False),
            ct.load(X, index=(i, 2), shape=(4, 8), padding_mode=ZERO),
            ct.load(X, (i, 2), (4, 8), padding_mode=ct.PaddingMode.NEG_INF),
            ct.load(X, (i, 2), (4, 8), padding_mode=ct.PaddingMode.POS_INF),
            ct.load(X, (i, 2), (4, 8), padding_mode=ct.PaddingMode.NAN),
            1 / ct.load(X, (9, -i), (4, 8), padding_mode=ct.PaddingMode.NEG_ZERO),
            ct.load(X, (3, 0), (4, 8), order="F", padding_mode=ZERO),
            ct.load_at(X, (-i, 15), (4, 8), padding_mode=ZERO),
            ct.full((4, 8), ct.load(X, (i, 5), ()), X.dtype),
            X.tiled_view((4, 8), padding_mode=ZERO, traversal_steps=(3, 5)).load((i, 3)),
            ct.load(X.slice(1, i, 12).slice(0, 2, 5), (0, 1), (4, 8), padding_mode=ZERO),
            ct.load(X.slice(1, 1, 19).slice(1, i, i), (0, 0), (4, 8), padding_mode=ZERO),
        )
        for row, tile in ct.static_iter(enumerate(tiles)):
            ct.store(out, (row, 0, 0), tile[None])

    x, out = numbered(6, 19), np.zeros((12, 4, 8), np.float32)
    launch((1,), kernel, x, out, 1)
    expected = [
        x[:4, 8:16],
        *(window(x, (4, 16), (4, 8), fill) for fill in (0, -np.inf, np.inf, np.nan)),
        np.full((4, 8), -np.inf),
        window(x.T, (12, 0), (4, 8)),
        window(x, (-1, 15), (4, 8)),
        np.full((4, 8), x[1, 5]),
        window(x, (3, 15), (4, 8)),
        window(x[2:5, 1:12], (0, 8), (4, 8)),
        np.zeros((4, 8)),
    ]
    assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint16, ml_dtypes.float8_e4m3fn, np.float64])
def test_a_permuted_copy_over_a_grid_stays_inside_its_array(launch, dtype):
    @ct.kernel
    def kernel(X, Y):
        index = (ct.bid(0), ct.bid(1), ct.bid(2))
        ct.store(Y, index, ct.load(X, index, (4, 2, 3), order=(2, 0, 1)))

    x = (numbered(3, 5, 7) % 5).astype(dtype)
    border = np.ones((9, 5, 7), dtype)
    expected = border.copy()
    expected[1:-1, 1:-1, 1:-1] = x.transpose(2, 0, 1)
    launch((2, 2, 2), kernel, x, border[1:-1, 1:-1, 1:-1])
    assert_array_equal(border.view(np.uint8), expected.view(np.uint8))


def test_tiled_stores(launch):
    @ct.kernel
    def kernel(Y, i):
        tile = ct.arange(8, dtype=ct.int16).reshape((2, 4)) + 1
        ct.store(Y, (2, i), tile, order=(1, 0))
        ct.store_at(Y, (-i, 9), tile)
        ct.store(Y, (i, 0), 99)
        ct.store(Y.slice(0, 3, 4).slice(1, i, 4), (0, 0), tile)
        Y.tiled_view((2, 2), traversal_steps=(5, 7)).store((0, i), ct.astile((50, 60), dtype=ct.int32))

    y, expected, tile = np.zeros((7, 11), np.int32), np.zeros((7, 11), np.int32), numbered(2, 4)
    launch((1,), kernel, y, 1)
    expected[4:, 4:6], expected[0, 9:], expected[1, 0] = tile.T[:3], tile[1, :2], 99
    expected[3, 1:4], expected[:2, 7:9] = tile[0, :3], (50, 60)
    assert_array_equal(y, expected)


def test_what_a_kernel_knows_of_arrays_and_the_grid(launch):
    @ct.kernel
    def kernel(X, out):
        tiles = (
            ct.num_tiles(X, 0, (2, 4)),
            ct.num_tiles(X, 0, (2, 4), "F"),
            X.tiled_view((2, 4), traversal_steps=(1, 5)).num_tiles(-1),
        )
        facts = (X.ndim, *X.shape, *X.strides, X.slice(1, 2, X.shape[1]).shape[1], *tiles, ct.num_blocks(1))
        ct.store(out, 0, ct.astile(facts, dtype=ct.int32))

    out = np.zeros(10, np.int32)
    launch((1, 3), kernel, numbered(10, 33)[::2, ::3], out)
    assert out.tolist() == [2, 5, 11, 66, 3, 9, 3, 6, 3, 3]


@pytest.mark.parametrize("index_dtype", [np.int8, np.uint32, np.int64])
def test_gather_and_scatter(launch, index_dtype):
    @ct.kernel
    def kernel(X, rows, gathered, scattered):
        row, column = ct.load(rows, 0, 4)[:, None], ct.arange(8, dtype=ct.int32) - 1
        tile = ct.gather(X, (row, column), mask=column != 2, padding_value=-column)
        ct.store(gathered, (0, 0), tile + ct.gather(X, (1, 1), check_bounds=False) * 0)
        ct.scatter(scattered, (row, column), tile * 2, mask=column != 0)

    x, gathered, scattered = numbered(5, 6), np.zeros((4, 8), np.float32), np.zeros((5, 6), np.float32)
    wild = 2**32 + 1 if index_dtype == np.int64 else 100
    launch((1,), kernel, x, np.array([3, -1, 0, wild]).astype(index_dtype), gathered, scattered)
    expected = np.tile(1.0 - np.arange(8), (4, 1))
    expected[[0, 2], 1:7], expected[:, 3] = x[[3, 0]], -2
    assert_array_equal(gathered, expected)
    assert_array_equal(scattered[[3, 0], 1:], 2 * expected[[0, 2], 2:7])
    assert not scattered[[1, 2, 4]].any() and not scattered[:, 0].any()


def test_advanced_indexing(launch):
    @ct.kernel
    def kernel(X, Y, start):
        rows = ct.astile((4, 0, 9, 2), dtype=ct.int32)
        tile = ct.load_advanced_indexing(X, (rows, ct.Slice(start, 8)), padding_mode=ZERO)
        ct.store_advanced_indexing(Y, (ct.Slice(1, 8), rows), tile.transpose())

    x, y, expected = numbered(5, 9), np.full((8, 10), -1, np.float32), np.full((8, 10), -1)
    launch((1,), kernel, x, y, 3)
    expected[1:, [4, 0, 9, 2]] = window(x, (0, 3), (10, 7))[[4, 0, 9, 2]].T
    assert_array_equal(y, expected)


def test_raw_memory_starts_at_the_first_element_of_a_slice(launch):
    @ct.kernel
    def kernel(X, out, row):
        memory, offsets = X.slice(0, row, 4).get_raw_memory(), ct.arange(8, dtype=ct.int32)
        tile = memory.load_offset(offsets, mask=offsets < 6, padding_value=-1)
        out.get_raw_memory().store_offset(7 - offsets, tile, mask=offsets != 0)
        ct.store(out, 8, memory.atomic_add_offset(1, 100))
        ct.store(out, 9, memory.atomic_cas_offset(2, 13, 0))

    x, out = numbered(4, 5, dtype=np.int32), np.zeros(10, np.int32)
    launch((1,), kernel, x[:, :3], out, 2)
    assert out.tolist() == [-1, -1, 16, 15, 14, 13, 12, 0, 12, 13]
    assert x[2].tolist() == [11, 112, 0, 14, 15]


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_integer_atomics(launch, dtype):
    atomics = (ct.atomic_add, ct.atomic_min, ct.atomic_max, ct.atomic_and, ct.atomic_or, ct.atomic_xor, ct.atomic_xchg)

    @ct.kernel
    def kernel(X, U, old, Y):
        column, update = ct.arange(8, dtype=ct.int32), ct.load(U, 0, 8)
        for row, atomic in ct.static_iter(enumerate(atomics)):
            ct.scatter(old, (row, column), atomic(X, (row, column), update))
        ct.scatter(old, (7, column), ct.atomic_cas(X, (7, column), update, 77))
        view = Y.tiled_view((1, 8))
        stores = view.atomic_store_add, view.atomic_store_min, view.atomic_store_max
        stores += view.atomic_store_and, view.atomic_store_or, view.atomic_store_xor
        for row, store in ct.static_iter(enumerate(stores)):
            store((row, 0), update)

    first, u = np.array([5, -3, 12, 0, 9, 6]).astype(dtype), np.array([5, 4, -7, 0, 3, 10, 1, 1]).astype(dtype)
    x, y, old = np.tile(first, (8, 1)), np.tile(first, (6, 1)), np.zeros((8, 6), dtype)
    launch((1,), kernel, x, u, old, y)
    functions = (np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor)
    expected = [function(first, u[:6]) for function in functions]
    assert_array_equal(x, [*expected, u[:6], np.where(first == u[:6], 77, first)])
    assert_array_equal(y, expected)
    assert_array_equal(old, np.tile(first, (8, 1)))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_atomic_add_counts_every_element_and_a_scalar_once(launch, dtype):
    @ct.kernel
    def kernel(counts):
        ct.atomic_add(counts, ct.arange(16, dtype=ct.int32) % 3, 0.5, memory_order=ct.MemoryOrder.RELAXED)
        ct.atomic_add(counts, 3, 1)

    counts = np.zeros(4, dtype)
    launch((4,), kernel, counts)
    assert counts.astype(float).tolist() == [12, 10, 10, 4]


def test_a_spin_lock_and_ordered_accesses(launch):
    @ct.kernel
    def kernel(lock, total):
        while ct.atomic_cas(lock, 0, 0, 1, memory_order=ct.MemoryOrder.ACQUIRE) == 1:
            pass
        seen = ct.load(total, 0, 8, memory_order=ct.MemoryOrder.RELAXED, memory_scope=ct.MemoryScope.DEVICE)
        ct.store(total, 0, seen + ct.bid(0))
        ct.store(lock, 0, 0, memory_order=ct.MemoryOrder.RELEASE, memory_scope=ct.MemoryScope.DEVICE)

    total = np.zeros(8, np.int32)
    launch((5,), kernel, np.zeros(1, np.int32), total)
    assert total.tolist() == [10] * 8


def test_a_list_of_arrays(launch):
    @ct.kernel
    def kernel(arrays, out):
        for i in range(len(arrays)):
            array = arrays[i]
            ct.store(out, i, ct.sum(ct.load(array, (0, 0), (4, 8), padding_mode=ZERO)) + array.shape[0] * 1000)

    arrays, out = [numbered(2, 3), numbered(4, 9)[:, 1:6], numbered(3, 2).T], np.zeros(3, np.float32)
    launch((1,), kernel, arrays, out)
    assert out.tolist() == [array.sum() + len(array) * 1000 for array in arrays]


def test_a_variable_holds_a_different_array_on_each_path(launch):
    @ct.kernel
    def kernel(X, Y, steps):
        source, target = (X, Y) if steps % 2 == 1 else (Y, X)
        for _ in range(steps):
            ct.store(target, 0, ct.load(source, 0, 4, padding_mode=ZERO) + 1)
            source, target = target, source.slice(0, 1, source.shape[0])

    x, y = np.zeros(4, np.int32), np.zeros(6, np.int32)
    launch((1,), kernel, x, y, 3)
    assert (x.tolist(), y.tolist()) == ([0, 2, 2, 2], [1, 3, 3, 3, 1, 0])


class Activation(enum.Enum):
    NONE = 0
    RELU = 1


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: ct.Array
    scale: float
    width: ct.Constant[int]
    bias: ct.Array | None = None

    def __call__(self, x):
        x = x * ct.load(self.weights, 0, self.width) * self.scale
        return x if self.bias is None else x + ct.load(self.bias, 0, self.width)


@pytest.mark.parametrize("has_bias", [False, True])
def test_kinds_of_argument(launch, has_bias):
    @ct.kernel
    def kernel(
        layer,
        pair: tuple[ct.Array, ct.Constant[str]],
        activation: ct.Constant,
        dtype: "ct.Constant",
        big: ct.ScalarInt64,
        flag,
        nothing,
        out: Annotated[ct.Array, ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(0,))],
    ):
        ct.static_assert((big.dtype, flag.dtype, out.strides[0].dtype, nothing) == (ct.int64, ct.bool_, ct.int64, None))
        x = layer(ct.load(pair[0], 0, out.shape[0]))
        if activation == Activation.RELU and pair[1] == "on" and flag:
            x = max(x, 0)
        ct.store(out, 0, x.astype(dtype) + (big >> 40))

    x, out = numbered(4) - 3, np.zeros(4, np.int64)
    layer = Layer(numbered(4), 2.0, 4, numbered(4) if has_bias else None)
    launch((1,), kernel, layer, (x, "on"), Activation.RELU, np.int32, 5 << 40, True, None, out)
    assert_array_equal(out, np.maximum(x * numbered(4) * 2 + has_bias * numbered(4), 0) + 5)


def test_dependent_launch_and_promises_change_no_result(launch):
    @ct.kernel
    def kernel(X, start):
        ct.grid_dependency_control_wait()
        ct.store_at(X, ct.assume_divisible_by(start, 4), ct.ones(4, X.dtype))
        ct.grid_dependency_control_launch_dependents()

    x = np.zeros(10, np.int32)
    launch((1,), kernel, x, 4)
    assert x.tolist() == [0] * 4 + [1] * 4 + [0] * 2
