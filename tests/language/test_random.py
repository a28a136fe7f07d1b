"""Philox against its published vectors, and the streams that are made of it."""

import math
import re

import numpy as np
import pytest

import hocket as ct

# Counter, key and result: the known answers that Random123 gives for Philox 4x32-10.
KNOWN_ANSWERS = """
00000000 00000000 00000000 00000000  00000000 00000000  6627e8d5 e169c58d bc57ac4c 9b00dbd8
ffffffff ffffffff ffffffff ffffffff  ffffffff ffffffff  408f276d 41c83b0e a20bc7c6 6d5451fd
243f6a88 85a308d3 13198a2e 03707344  a4093822 299f31d0  d16cfe09 94fdcceb 5001e420 24126ea1
"""
VECTORS = np.uint32([int(word, 16) for word in KNOWN_ANSWERS.split()]).reshape(3, 10)


def philox(counter, key):
    (a, b, c, d), (k, m) = ([np.asarray(word, np.uint64) for word in words] for words in (counter, key))
    for _ in range(10):
        low, high = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = high >> 32 ^ b ^ k, high % 2**32, low >> 32 ^ d ^ m, low % 2**32
        k, m = (k + 0x9E3779B9) % 2**32, (m + 0xBB67AE85) % 2**32
    return np.stack([a, b, c, d], -1)


def stream(seed, offsets):
    counters = (offsets >> 2).astype(np.uint64)
    words = philox((counters % 2**32, counters >> 32, 0, 0), (seed % 2**32, seed % 2**64 >> 32))
    return np.take_along_axis(words, (offsets & 3)[..., None], -1)[..., 0]


def test_philox_gives_the_known_answers(launch):
    @ct.kernel
    def encrypt(inputs, out):
        words = tuple(ct.load(inputs, (0, i), (3, 1)) for i in ct.static_iter(range(6)))
        ct.store(out, (0, 0), ct.cat(ct.philox(words[:4], words[4:]), 1))

    out = np.zeros((3, 4), np.uint32)
    launch((1,), encrypt, VECTORS, out)
    np.testing.assert_array_equal(out, VECTORS[:, 6:])
    np.testing.assert_array_equal(philox(VECTORS.T[:4], VECTORS.T[4:6]), VECTORS[:, 6:])


@ct.kernel
def draw(bits, uniform, normal, seed: ct.ScalarInt64, first: ct.ScalarInt64, size: ct.Constant):
    offsets = first + ct.bid(0) * size + ct.arange(size, dtype=ct.int64)
    ct.store(bits, ct.bid(0), ct.random_bits(seed, offsets))
    ct.store(uniform, ct.bid(0), ct.rand(seed, offsets))
    ct.store(normal, ct.bid(0), ct.randn(seed, offsets))


def drawn(launch, count, seed, first, size):
    outputs = [np.zeros(count, dtype) for dtype in (np.uint32, np.float32, np.float32)]
    launch((count // size,), draw, *outputs, seed, first, size)
    return outputs


@pytest.mark.parametrize(("seed", "first", "size"), [(7, 0, 128), (-(2**62) - 5, 2**34 - 64, 128), (0, -101, 32)])
def test_an_element_depends_on_its_seed_and_offset_alone(launch, seed, first, size):
    bits, uniform, normal = drawn(launch, 256, seed, first, size)
    offsets = first + np.arange(256)
    np.testing.assert_array_equal(bits, stream(seed, offsets))
    np.testing.assert_array_equal(uniform, (bits >> 8) / 2**24)
    radius = np.sqrt(-2 * np.log((stream(seed, offsets & ~1) + 0.5) / 2**32))
    angle = stream(seed, offsets | 1) / 2**31 * np.pi
    np.testing.assert_allclose(normal, radius * np.where(offsets & 1, np.sin(angle), np.cos(angle)), atol=4e-6)


@pytest.mark.backends("interpreter")
def test_the_distributions_are_uniform_and_normal(launch):
    count = 1 << 16
    _, uniform, normal = drawn(launch, count, 1, 0, 4096)
    ranks = (np.arange(count) + 0.5) / count
    for quantiles in (np.sort(uniform), [(1 + math.erf(x / math.sqrt(2))) / 2 for x in np.sort(normal)]):
        assert np.abs(quantiles - ranks).max() < 1.63 / math.sqrt(count)  # Kolmogorov's test, at 1%
    for x in (uniform, normal, normal**2):
        assert abs(np.corrcoef(x[::2], x[1::2])[0, 1]) < 0.02


def test_four_neighbours_share_their_rounds():
    @ct.kernel
    def dropout(x, out, seed):
        rows, columns = ct.arange(4, dtype=ct.int32)[:, None], ct.arange(128, dtype=ct.int32)
        keep = ct.rand(seed, (ct.bid(0) * 4 + rows) * x.shape[1] + columns) > 0.1
        ct.store(out, (ct.bid(0), 0), ct.where(keep, ct.load(x, (ct.bid(0), 0), (4, 128)), 0))

    x = np.zeros((4, 128), np.float32)
    ptx = ct.compile(dropout, (x, x.copy(), 1), target="sm_90a").ptx
    products = re.findall(r"mul\.(?:wide|hi|lo)\.\w+\s.*(?:3528531795|3449720151|766435501|845247145)", ptx)
    assert 16 <= len(products) <= 24  # about 20 for each counter, and a thread has 4 elements
