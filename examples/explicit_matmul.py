"""The matrix product of matmul.py, with its roles, its channel and its waits written out.

With a GPU it runs there. Without one it runs on the interpreter, and is compiled for an H100 all the same.
"""

import numpy as np

import hocket as ct

ZERO = ct.PaddingMode.ZERO
BANDS = ct.BlockOrder(band=16)  # blocks that run together then share rows of A and columns of B in L2


@ct.kernel
def matmul(a, b, c, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    steps = ct.cdiv(a.shape[1], TK)
    operands = ct.channel(depth=4)

    with ct.role("producer"):
        for i, j, _ in ct.blocks(order=BANDS):
            for k in range(steps):
                x = ct.load_async(a, (i, k), (TM, TK), padding_mode=ZERO)
                y = ct.load_async(b, (k, j), (TK, TN), padding_mode=ZERO)
                operands.put(x, y)

    with ct.role("consumer", warp_groups=2):
        for i, j, _ in ct.blocks(order=BANDS):
            acc: ct.Tile | ct.Future = ct.zeros((TM, TN), ct.float32)
            for k in range(steps):
                x, y = operands.get()
                previous, acc = acc, ct.mma_async(x, y, acc)
                previous.wait()  # the tensor cores already have this step's product to go on with
                if k > 0:
                    operands.consumed()  # the previous step's slot
            result = acc.wait()
            if steps > 0:
                operands.consumed()
            ct.store(c, (i, j), result.astype(c.dtype))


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
