"""Times the host's part of a launch beside a call of torch.mm. Needs a GPU and PyTorch."""

import dataclasses
import functools

import timing
import torch
from matmul import make_inputs, matmul

import hocket as ct

TILES = 128, 256, 64


@dataclasses.dataclass(frozen=True)
class Operand:
    values: object
    scales: object = None
    padding: ct.Constant[ct.PaddingMode] = ct.PaddingMode.ZERO


@dataclasses.dataclass(frozen=True)
class Tiles:
    rows: int
    columns: int
    depth: int


@ct.kernel
def structured(left, rights, outs, tiles: ct.Constant[Tiles], name: ct.Constant[str], dtype: ct.Constant):
    """The same product, with arguments of the kinds that a library passes."""
    ct.grid_dependency_control_wait()
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((tiles.rows, tiles.columns), dtype)
    for k in range(ct.cdiv(left.values.shape[1], tiles.depth)):
        x = ct.load(left.values, (i, k), (tiles.rows, tiles.depth), padding_mode=left.padding)
        y = ct.load(rights[0].values, (k, j), (tiles.depth, tiles.columns), padding_mode=rights[0].padding)
        acc = ct.mma(x, y, acc)
    ct.store(outs[0], (i, j), acc.astype(outs[0].dtype))


def main():
    a, b, c = make_inputs(256, 256, 64, "[N,K]")
    stream, grid = torch.cuda.current_stream(), (2, 1)
    plain = a, b, c, *TILES
    nested = Operand(a), (Operand(b),), (c,), Tiles(*TILES), "product", ct.float32
    launch = functools.partial(functools.partial, ct.launch)
    calls = [
        ("torch.mm", functools.partial(torch.mm, a, b, out=c)),
        ("torch.mm, making its result", functools.partial(torch.mm, a, b)),
        ("tensors and numbers", launch(stream, grid, matmul, plain)),
        ("  with an empty grid, so no driver", launch(stream, (0,), matmul, plain)),
        ("dataclasses and tuples", launch(stream, grid, structured, nested)),
        ("  with an empty grid, so no driver", launch(stream, (0,), structured, nested)),
        ("  as a dependent launch", launch(stream, grid, structured, nested, programmatic_dependent_launch=True)),
        ("  on a part of the GPU", launch(ct.gpu.partition(64)[0], grid, structured, nested)),
    ]
    print(f"{torch.cuda.get_device_name()}, microseconds on the host for a call")
    for title, call in calls:
        print(f"{title:36} {1e6 * timing.host_seconds(call):5.1f}")


if __name__ == "__main__":
    main()
