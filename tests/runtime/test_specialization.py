"""What a launch tells the compiler of its arguments, and when it compiles anew."""

import dataclasses
import enum
import sys
from typing import Annotated, NamedTuple

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import hocket as ct
from hocket._frontend.signature import (
    ConstantArgument,
    DataclassArgument,
    Dimension,
    ScalarArgument,
    TupleArgument,
)

UNIT = Dimension(1)


@ct.kernel
def takes_anything(value):
    pass


@ct.kernel
def takes_a_constant(value: ct.Constant):
    pass


def describe(value, kernel=takes_anything):
    (description,), _ = kernel._dispatcher.describe(kernel, (value,))
    return description


def specializations(values, kernel=takes_anything):
    kernel = kernel.replace_hints()
    for value in values:
        ct.launch(None, (1,), kernel, (value,))
    return len(kernel._specializations.executables)


def aligned(shape, dtype=np.float32, offset=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    storage = np.zeros(size + 128, np.uint8)
    return storage[-storage.ctypes.data % 64 + offset :][:size].view(dtype).reshape(shape)


class Mode(enum.IntEnum):
    ONE = 1


@dataclasses.dataclass(frozen=True)
class Options:
    scale: object


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    count: int
    tile: ct.Constant[int]


class Pair(NamedTuple):
    first: object
    second: object


def len_of(x):
    return len(x)


def test_constants_differ_by_type_and_bits():
    numbers = [1, 1.0, True, Mode.ONE, 0, 0.0, -0.0, False, None, float("nan"), 2**70, 2**70 + 1, "1", ct.int8]
    values = [*numbers, *((number,) for number in numbers), *map(Options, numbers), (), ((), ()), (((),),)]
    assert specializations(values * 2, takes_a_constant) == len(values)


def test_constants_of_other_classes_differ_and_equal_ones_do_not():
    def values():
        twin = dataclasses.make_dataclass("Options", ["scale"], frozen=True)
        texts = "a" * 9, "a" * 8, "", "é", "\ud800"
        yield from (Options(1), Pair(1, 2), (1, 2), Options(Pair(1, 2)), np.float32(0.5), 2**80, len_of, *texts)
        yield twin(1)

    once = list(values())
    assert specializations([*once, *values()], takes_a_constant) == len(once) + 1  # the second twin is another class


def test_a_known_launch_calls_no_python():
    kernel = takes_anything.replace_hints()
    constant = Options((Mode.ONE, ct.int8, len_of, "text", Pair(1, 2.0), None))
    arguments = ((Layer((1, 2.0), 3, constant), Options(None)),)
    key_of = kernel._dispatcher.key_of
    key_of(kernel, None, arguments)
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        key_of(kernel, None, arguments)
    finally:
        sys.setprofile(None)
    assert "call" not in events


def test_a_constants_annotations_are_not_evaluated():
    value = dataclasses.make_dataclass("Local", [("size", "NoSuchName")], frozen=True)(3)
    assert describe(value, takes_a_constant) == ConstantArgument(value)
    with pytest.raises(TypeError, match="argument `value`: cannot evaluate the annotation 'NoSuchName'"):
        describe(value)


def test_numpy_scalars_are_python_numbers():
    assert type(describe(np.int64(3), takes_a_constant).value) is int
    scalars = describe((np.int64(3), np.float64(2), np.float16(2), np.bool_(True)))
    assert [scalar.dtype for scalar in scalars.items] == [ct.int32, ct.float32, ct.float32, ct.bool_]


def test_scalars_are_specialized_on_divisibility_alone():
    assert describe(-32) == ScalarArgument(ct.int32, 16)
    assert specializations([1, 2, 3, -7]) == specializations([0, 16, 4096]) == specializations([True, False]) == 1
    assert specializations([1, 16, 1.0, 16.0, True, None]) == 5


def test_exact_sizes_share_a_kernel():
    assert specializations(aligned((16 * rows, 16 * columns)) for rows in (1, 2, 9) for columns in (1, 3, 4)) == 1


@pytest.mark.parametrize(
    ("dtype", "divisors"),
    [
        (np.int8, {32: 16, 8: 4, 2: 1}),
        (ml_dtypes.bfloat16, {32: 16, 24: 8, 4: 2, 3: 1}),
        (np.float32, {16: 16, 8: 4, 2: 1}),
        (np.float64, {16: 16, 6: 2, 3: 1}),
    ],
)
def test_divisibility_by_16_elements_16_bytes_or_4_bytes(dtype, divisors):
    for columns, divisor in divisors.items():
        array = describe(aligned((3, columns), dtype))
        assert array.extents[1] == array.strides[0] == Dimension(None, divisor)
        assert array.strides[1] == UNIT


def test_alignment_is_16_bytes_4_bytes_or_the_elements():
    assert [describe(aligned(8, np.int8, offset)).alignment for offset in (32, 8, 4, 2, 1)] == [16, 4, 4, 1, 1]
    assert [describe(aligned(8, dtype, 8)).alignment for dtype in (np.float16, np.float64)] == [4, 8]
    assert specializations(aligned(16, np.float32, offset) for offset in (0, 16, 4, 8)) == 2


@pytest.mark.parametrize(
    ("shape", "strides", "unit_axis"),
    [
        ((1, 37), (37, 1), 1),
        ((1, 37), (1, 1), 1),
        ((37, 1), (1, 1), 0),
        ((37, 1), (16, 5), 1),
        ((1, 1), (3, 3), 1),
        ((5, 1, 32), (32, 7, 1), 2),
        ((0, 37), (0, 0), 1),
    ],
)
def test_axes_of_extent_one_leave_the_array_fit_for_tma(shape, strides, unit_axis):
    described = describe(as_strided(aligned(1024), shape, [4 * stride for stride in strides])).strides
    assert described == tuple(UNIT if axis == unit_axis else Dimension(None, 16) for axis in range(len(shape)))


def test_an_extent_of_zero_is_constant():
    assert describe(np.zeros((0, 3), np.int32)).extents == (Dimension(0), Dimension())


def test_a_list_has_the_facts_that_all_its_arrays_share():
    element = describe([aligned((16, 32)), aligned((0, 16)), aligned((1, 4), offset=4), aligned((4, 1))[:1]]).element
    assert (element.alignment, element.strides) == (4, (Dimension(None, 16), UNIT))
    assert element.extents == (Dimension(), Dimension())
    assert specializations([aligned(16)] * length for length in (1, 2, 16)) == 1


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 6)), min_size=1, max_size=2), max_size=6))
def test_alias_classes_are_the_components_of_overlap(groups):
    memory = np.zeros(48, np.int16)
    described = describe(tuple([memory[start : start + size] for start, size in group] for group in groups))

    covered = [{i for start, size in group for i in range(start, start + size)} for group in groups]
    labels = list(range(len(groups)))
    for i, j in np.ndindex(len(groups), len(groups)):
        if covered[i] & covered[j]:
            labels = [labels[i] if label == labels[j] else label for label in labels]
    order = list(dict.fromkeys(labels))
    assert [item.element.alias for item in described.items] == [order.index(label) for label in labels]


def test_views_of_different_classes_share_no_byte():
    rng, memory, interleaved = np.random.default_rng(0), aligned(1024, np.uint8), 0

    def view():
        size, rank = rng.choice([1, 2, 4]), rng.integers(0, 4)
        strides = rng.choice([0, 1, 2, 3, 8, 12, 16, 24], rank) * rng.choice([-1, 1], rank) * size
        return as_strided(
            memory[512 + size * rng.integers(0, 12) :][:4].view(f"u{size}"), rng.integers(1, 4, rank), strides
        )

    for _ in range(3000):
        x, y = view(), view()
        if describe((x, y)).items[1].alias == 1:
            assert not np.shares_memory(x, y)
            interleaved += np.may_share_memory(x, y)
    assert interleaved > 200


def test_the_usual_slices_of_one_buffer_are_told_apart():
    x = aligned((2, 6, 3, 4, 8))
    q, k, v = (x[:, :, i].swapaxes(1, 2) for i in range(3))
    flat = x.reshape(-1)
    for views in (q, k, v), (v, q[::-1], k[0, 1]), (x[..., :5], x[..., 5:]), (flat[1::2], flat[::2]):
        assert [item.alias for item in describe(views).items] == list(range(len(views)))
    assert [item.alias for item in describe((x[..., :5], x[..., 4:6], x[..., 6:])).items] == [0, 0, 1]


def test_loads_run_ahead_of_stores_to_other_columns(launch):
    @ct.kernel
    def scan(x, w, out):
        state = ct.zeros((64, 64), ct.float32)
        for c in range(x.shape[0] // 64):
            state = ct.mma(ct.load(x, (c, 0), (64, 64)), ct.load(w, (c, 0), (64, 64)), state)
            ct.store(out, (c, 0), state.astype(out.dtype))

    both, w = aligned((192, 128), np.float16), aligned((192, 64), np.float16)
    both[:], w[:] = (np.random.default_rng(0).integers(-2, 3, each.shape) for each in (both, w))
    x, out = both[:, :64], both[:, 64:]
    code = [ct.compile(scan, (x, w, each), target="sm_90a").cuda for each in (out, both.copy()[:, 64:], x)]
    assert code[0] == code[1] != code[2]
    expected = (x.reshape(3, 64, 64) @ w.reshape(3, 64, 64)).cumsum(0).reshape(192, 64)
    launch((1,), scan, x, w, out)
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "store",
    [
        lambda x, tile: x.get_raw_memory().store_offset(ct.arange(64, dtype=ct.int32) * 2 + 1, tile),
        lambda x, tile: ct.store(x.as_strided((127, 2), (2, 1)), (0, 1), tile[:, None]),
    ],
)
def test_a_kernel_that_ignores_strides_may_reach_an_interleaved_view(launch, store):
    @ct.kernel
    def through_gaps(x, y, out):
        before = ct.load(y, 0, 64)
        store(x, before + 1)
        ct.store(out, 0, ct.load(y, 0, 64) + before)

    both, out = np.zeros(256, np.float32), np.zeros(64, np.float32)
    launch((1,), through_gaps, both[::2], both[1::2], out)
    np.testing.assert_array_equal(out, 1)


def test_a_reversed_array_lies_below_its_first_element():
    x = aligned(48)
    assert [item.alias for item in describe((x[31:15:-1], x[:16], x[32:], x[16:17])).items] == [0, 1, 2, 0]


def test_the_sign_of_a_stride_compiles_anew():
    x = aligned((32, 16))
    assert describe(x[::-1]).strides == (Dimension(None, 16, nonnegative=False), UNIT)
    assert specializations([x[:16], x[::2], x[:15:-1], x[::-2]]) == 2


def test_overlap_compiles_anew():
    x, y = aligned(32), aligned(32)
    assert specializations([(x[:16], y[:16]), (y[:16], x[:16]), (x[:16], x[16:])]) == 1
    assert specializations([(x, y), (x, x), (y, y)]) == 2


def test_annotations_reach_into_tuples_and_dataclasses():
    @ct.kernel
    def mixed(value: tuple[ct.Constant[int], tuple[ct.ScalarInt64, ...]]):
        pass

    wide = TupleArgument((ScalarArgument(ct.int64, 16), ScalarArgument(ct.int64)))
    assert describe((3, (2**40, 1)), mixed) == TupleArgument((ConstantArgument(3), wide))
    fields = ConstantArgument(None), ScalarArgument(ct.int32), ConstantArgument(8)
    assert describe(Layer(None, 3, 8)) == DataclassArgument(Layer, fields)
    assert specializations([Layer(None, 3, 8), Layer(None, 5, 8), Layer(None, 3, 4), (None, 3, 8)]) == 3


def test_varying_axes_share_one_kernel():
    @ct.kernel
    def table(value: Annotated[ct.Array, ct.ArrayAnnotation(varying_shape_dims=(0, -1), varying_stride_dims=(0,))]):
        pass

    tables = [aligned((rows, columns)) for rows in (1, 3, 16) for columns in (1, 2, 4, 32)]
    assert specializations(tables, table) == 1
    assert specializations([*tables, aligned((0, 4))], table) == 2


def test_static_axes_are_constants():
    annotation = ct.ArrayAnnotation(index_dtype=ct.int64, static_shape_dims=(-1,), static_stride_dims=(0,))

    @ct.kernel
    def fixed(value: Annotated[ct.Array, annotation]):
        pass

    array = describe(aligned((1, 5)), fixed)
    assert (array.index_dtype, array.extents[1], array.strides[0]) == (ct.int64, Dimension(5), Dimension(5))
    assert specializations([aligned((3, 5)), aligned((5, 5)), aligned((3, 7))], fixed) == 2
    with pytest.raises(ValueError, match="`value` has rank 0, but its annotation names axis -1"):
        describe(np.zeros(()), fixed)
