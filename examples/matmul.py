"""A textbook matrix product, which Hocket turns into a warp-specialized kernel.

With a GPU it runs there. Without one it runs on the interpreter, and is compiled for an H100 all the same.
"""

import numpy as np

import hocket as ct


@ct.kernel
def matmul(a, b, c, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ct.PaddingMode.ZERO)
        y = ct.load(b, (k, j), (TK, TN), padding_mode=ct.PaddingMode.ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(c, (i, j), acc.astype(c.dtype))


def main():
    m, n, k = 400, 528, 320
    tiles = 128, 256, 64
    rng = np.random.default_rng(0)
    a = rng.standard_normal((m, k)).astype(np.float16)
    b = rng.standard_normal((k, n)).astype(np.float16)
    c = np.full((m, n), np.nan, np.float16)
    expected = a.astype(np.float64) @ b.astype(np.float64)

    on_gpu = ct.gpu.is_available()
    arrays: list = [ct.gpu.DeviceArray(x) if on_gpu else x for x in (a, b, c)]
    grid = ct.cdiv(m, tiles[0]), ct.cdiv(n, tiles[1])
    ct.launch(None, grid, matmul, (*arrays, *tiles))

    np.testing.assert_allclose(arrays[2].numpy() if on_gpu else c, expected, rtol=1e-3, atol=1e-3)
    print(f"The {m}x{n}x{k} product on the {'GPU' if on_gpu else 'CPU'} matches NumPy's.\n")
    print(ct.compile(matmul, (*arrays, *tiles)).report)


if __name__ == "__main__":
    main()
