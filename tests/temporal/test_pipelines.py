"""Whole schedules by hand, of kinds that the compiler does not make."""

import numpy as np
import pytest

import hocket as ct

from ..kernels.support import Output, integers, product


@pytest.fixture(params=["sm_90a", "sm_80"])
def launch_on_each_path(request, launch, monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", request.param)
    return launch


@ct.kernel
def ping_pong(a, b, c):
    """Two roles share the tiles of B, and hand each other the tensor cores."""
    steps = a.shape[1] // 32
    lefts = tuple(ct.channel(2) for _ in ct.static_iter(range(2)))
    tokens = tuple(ct.channel(1) for _ in ct.static_iter(range(2)))
    right = ct.channel(3)
    with ct.role("producer"):
        for i, _, _ in ct.blocks():
            for k in range(steps):
                right.put(ct.load_async(b, (k, 0), (32, 64)))
                for half in ct.static_iter(range(2)):
                    lefts[half].put(ct.load_async(a, (2 * i + half, k), (64, 32)))
    for half in ct.static_iter(range(2)):
        with ct.role(f"consumer {half}"):
            if half == 1:
                tokens[0].put()
            for i, _, _ in ct.blocks():
                acc = ct.zeros((64, 64), ct.float32)
                for _ in range(steps):
                    tokens[half].get()
                    tokens[half].consumed()
                    future = ct.mma_async(lefts[half].get(), right.get(), acc)
                    tokens[1 - half].put()
                    acc = future.wait()
                    lefts[half].consumed()
                    right.consumed()
                ct.store(c, (2 * i + half, 0), acc)


def test_ping_pong(launch_on_each_path):
    a, b, out = integers((640, 128)), integers((128, 64)), Output((640, 64))
    launch_on_each_path((5,), ping_pong, a, b, out.array)
    out.check(product(a, b))


@ct.kernel
def assembly_line(a, w, counts, out):
    """One role converts, the next multiplies, and the last multiplies that. The first says when to stop."""
    converted, hidden = ct.channel(2), ct.channel(2)
    with ct.role("convert"):
        count = ct.load(counts, (ct.bid(0),), ())
        ahead = ct.load_async(a, (0, 0), (64, 64))
        for k in range(count):
            converted.put(ahead.wait().astype(ct.float16), k + 1 < count)
            if k + 1 < count:
                ahead = ct.load_async(a, (k + 1, 0), (64, 64))
    with ct.role("first"):
        weights, more = ct.load(w, (0, 0), (64, 64)), ct.load(counts, (ct.bid(0),), ()) > 0
        while more:
            x, more = converted.get()
            y = ct.mma(x, weights, ct.zeros((64, 64), ct.float32))
            converted.consumed()
            hidden.put(ct.maximum(y, 0).astype(ct.float16))
    with ct.role("second"):
        acc = ct.zeros((64, 64), ct.float32)
        for _ in range(ct.load(counts, (ct.bid(0),), ())):
            y = hidden.get()
            acc = ct.mma_async(y.transpose(), y, acc).wait()
            hidden.consumed()
        ct.store(out, (ct.bid(0), 0), acc)


def test_computed_operands_and_a_count_that_comes_by_channel(launch_on_each_path):
    a, w, out = integers((5 * 64, 64), np.int8), integers((64, 64), np.float16), Output((3 * 64, 64))
    counts = np.array([5, 0, 1], np.int32)
    launch_on_each_path((3,), assembly_line, a, w, counts, out.array)
    hidden = np.maximum(product(a, w), 0)
    out.check(np.concatenate([hidden[: 64 * n].T @ hidden[: 64 * n] for n in counts]))


def test_a_carried_load_is_put(launch_on_each_path):
    @ct.kernel
    def kernel(x, out):
        ring = ct.channel(2)
        with ct.role("producer"):
            ahead = ct.load_async(x, (0,), (256,))
            for k in range(1, 4):
                ring.put(ahead)
                ahead = ct.load_async(x, (k,), (256,))
            ring.put(ahead)
        with ct.role("consumer"):
            for k in range(4):
                ct.store(out, (k,), ring.get())
                ring.consumed()

    x, out = integers((1024,), np.float32), Output((1024,))
    launch_on_each_path((1,), kernel, x, out.array)
    out.check(x)
