"""Chains of dependent launches: what goes ahead of the wait, and what the emulator makes of it."""

import numpy as np
import pytest

import hocket as ct

from .support import ZERO, Output, bf16, integers, product

PREFILLED = "fills its ring while the previous kernel runs"


@ct.kernel
def project(x, w, order, y, WAY: ct.Constant[str]):
    ct.grid_dependency_control_launch_dependents()
    if WAY != "in the loop":
        ct.grid_dependency_control_wait(settled=ct.static_eval({"weights": w, "all": (w, order)}.get(WAY)))
    j = ct.bid(0) if order is None else ct.load(order, ct.bid(0), ())
    acc = ct.zeros((64, 16), ct.float32)
    for k in range(ct.cdiv(x.shape[1], 64)):
        weights = ct.load(w, (j, k), (64, 64), padding_mode=ZERO)
        if WAY == "in the loop":
            ct.grid_dependency_control_wait()
        acc = ct.mma(weights, ct.load(x, (0, k), (16, 64), padding_mode=ZERO).transpose(), acc)
    ct.store(y, (0, j), acc.transpose().astype(y.dtype))


@ct.kernel
def copy(source, out, WAITS_FIRST: ct.Constant[bool]):
    if not WAITS_FIRST:
        ct.grid_dependency_control_launch_dependents()
    ct.grid_dependency_control_wait()
    ct.store(out, (0, 0), ct.load(source, (0, 0), (128, 128)))


def follow(kernel, *args, grid=(1,), is_dependent=True):
    ct.launch(None, grid, kernel, args, programmatic_dependent_launch=is_dependent)


@pytest.mark.as_written
@pytest.mark.parametrize(
    ("way", "gathers", "prefills"), [("weights", False, True), ("weights", True, False), ("all", True, True)]
)
def test_settled_loads_go_ahead_unless_their_places_have_to_wait(launch, way, gathers, prefills):
    x, w, out = integers((3, 1200)), integers((128, 1200)), Output((3, 128))
    arguments = x, w, np.int32([1, 0]) if gathers else None, out.array, way
    launch((2,), project, *arguments)
    out.check(product(x, w.T))

    report = ct.compile(project, arguments, target="sm_90a").report
    assert (PREFILLED in str(report)) == ("prefiller" in [role.name for role in report.roles]) == prefills
    assert report.shared_bytes <= 113 << 10 and not report.persistent


def test_a_load_above_the_wait_starts_before_it():
    arguments = integers((3, 128)), integers((128, 128)), None, integers((3, 128), seed=1), "in the loop"
    producer = ct.compile(project, arguments, target="sm_90a").explicit.split("with ct.role(")[-1]
    assert [part.count(".put(") for part in producer.split("grid_dependency_control_wait")] == [1, 1]


@pytest.mark.parametrize(
    ("way", "between", "races"),
    [
        ("nothing", None, False),
        ("weights", None, True),
        ("in the loop", None, True),
        ("weights", "a kernel that lets the next start at once", True),
        ("weights", "a kernel that waits first", False),
        ("weights", "a plain launch", False),
    ],
)
def test_weights_that_are_still_being_written(way, between, races):
    x, source, w, y = integers((3, 128)), integers((128, 128)), np.zeros((128, 128), bf16), np.zeros((3, 128), bf16)
    other = np.zeros_like(w)

    def chain():
        with ct.emulated_stream():
            follow(copy, source, w, False)
            if between is not None:
                follow(copy, source, other, "waits first" in between, is_dependent="plain" not in between)
            follow(project, x, w, None, y, way, grid=(2,))

    if races:
        with pytest.raises(ct.TileProtocolError, match="earlier kernel hocket_copy may still be writing"):
            chain()
    else:
        chain()
        np.testing.assert_array_equal(y, product(x, source.T).astype(bf16))


def test_a_store_above_the_wait_races_with_an_earlier_reader():
    @ct.kernel
    def clear(out):
        ct.store(out, (5, 5), ct.zeros((), out.dtype))
        ct.grid_dependency_control_wait()

    source, other = integers((128, 128)), integers((128, 128), seed=1)
    with ct.emulated_stream(), pytest.raises(ct.TileProtocolError, match="may still be reading"):
        follow(copy, source, other, True)
        follow(clear, source)


def test_only_arrays_are_settled():
    @ct.kernel
    def wrong(x):
        ct.grid_dependency_control_wait(settled=(x, 3))

    with pytest.raises(ct.TileTypeError, match="settled takes arrays"):
        follow(wrong, integers(4))
