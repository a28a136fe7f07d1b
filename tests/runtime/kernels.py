"""The kernels that the runtime's tests launch."""

import hocket as ct


@ct.kernel
def scale(x, y, factor, TILE: ct.Constant[int]):
    i = ct.bid(0)
    ct.store(y, (i,), (ct.load(x, (i,), (TILE,)) * factor).astype(y.dtype))


@ct.kernel
def copy(x, y):
    index = ct.bid(0), ct.bid(1)
    ct.store(y, index, ct.load(x, index, (8, 16)))


@ct.kernel
def sum_list(arrays, y):
    total = ct.zeros((16,), y.dtype)
    for i in range(len(arrays)):
        total = total + ct.load(arrays[i], (0,), (16,), padding_mode=ct.PaddingMode.ZERO)
    ct.store(y, (0,), total)


@ct.kernel
def matmul(a, b, c):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 64)):
        x = ct.load(a, (i, k), (64, 64), padding_mode=ct.PaddingMode.ZERO)
        y = ct.load(b, (k, j), (64, 64), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(c, (i, j), acc.astype(c.dtype))


def fresh(kernel):
    """The same kernel, with nothing compiled yet."""
    return kernel.replace_hints()
