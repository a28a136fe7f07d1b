"""Times the compiler on kernels of growing length. It needs no GPU.

Each kernel is a number of copies of one piece. Growth is linear if the time for each copy stays level.
"""

import argparse
import os
import tempfile
import time

import numpy as np

import hocket as ct

Int = ct.Constant[int]


@ct.kernel
def arithmetic(x, out, COPIES: Int):
    tile = ct.load(x, (ct.bid(0), 0), (8, 128)).astype(ct.float32)
    for i in ct.static_iter(range(10 * COPIES)):
        tile = ct.where(tile > i, ct.exp2(-tile), tile * tile + i)
    ct.store(out, (ct.bid(0), 0), tile.astype(out.dtype))


@ct.kernel
def accesses(x, out, COPIES: Int):
    for i in ct.static_iter(range(5 * COPIES)):
        tile = ct.load(x, (ct.bid(0), i), (8, 128), padding_mode=ct.PaddingMode.ZERO)
        ct.store(out, (ct.bid(0), i), tile - ct.max(tile, 1, keepdims=True))


@ct.kernel
def branches(x, out, COPIES: Int):
    tile = ct.zeros((8, 128), x.dtype)
    for i in ct.static_iter(range(3 * COPIES)):
        if ct.load(x, (i, 0), ()) > 0:
            for j in range(i, x.shape[1] // 128):
                tile = max(tile, ct.load(x, (ct.bid(0), j), (8, 128)))
    ct.store(out, (ct.bid(0), 0), tile)


@ct.kernel
def products(x, out, COPIES: Int):
    for i in ct.static_iter(range(COPIES)):
        acc = ct.zeros((64, 64), ct.float32)
        for k in range(x.shape[1] // 16):
            acc = ct.mma(ct.load(x, (ct.bid(0), k), (64, 16)), ct.load(x, (k, i), (16, 64)), acc)
        ct.store(out, (ct.bid(0), i), acc.astype(out.dtype))


def seconds(kernel, copies):
    """The processor time of Hocket's own passes, and of NVRTC. A second compile finds NVRTC's work in the cache."""
    args = np.zeros((256, 256), np.float16), np.zeros((256, 256), np.float16), copies
    times = []
    for _ in range(2):
        start = time.process_time()
        ct.compile(kernel, args, target="sm_90a")
        times.append(time.process_time() - start)
    cold, warm = times
    return warm, cold - warm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("copies", nargs="*", type=int, default=[1, 3, 10], help="default: 1 3 10")
    options = parser.parse_args()
    print(f"{'kernel':>10} {'copies':>6} {'Hocket ms':>10} {'each':>6} {'NVRTC ms':>10} {'each':>6}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HOCKET_CACHE_DIR"] = cache
        seconds(arithmetic, 0)  # loads NVRTC
        for kernel in arithmetic, accesses, branches, products:
            for copies in options.copies:
                columns = (f"{1e3 * each:10.0f} {1e3 * each / copies:6.1f}" for each in seconds(kernel, copies))
                print(f"{kernel.__name__:>10} {copies:6}", *columns, flush=True)


if __name__ == "__main__":
    main()
