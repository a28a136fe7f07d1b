"""What rotating a loop is worth to chains of products that are not softmax attention. Needs a GPU and PyTorch."""

import functools

import timing
import torch

import hocket as ct

TILE = (128, 128)


@ct.kernel
def mlp(x, up, down, out):
    """silu(x @ up.T) @ down, whose hidden layer never leaves the registers."""
    rows, acc = ct.load(x, (ct.bid(0), 0), TILE), ct.zeros(TILE, ct.float32)
    for j in range(ct.num_tiles(up, 0, TILE)):
        half = 0.5 * ct.mma(rows, ct.load(up, (j, 0), TILE).transpose(), ct.zeros(TILE, ct.float32))
        hidden = half * ct.tanh(half, rounding_mode=ct.RoundingMode.APPROX) + half
        acc = ct.mma(hidden.astype(x.dtype), ct.load(down, (j, 0), TILE), acc)
    ct.store(out, (ct.bid(0), 0), acc.astype(out.dtype))


@ct.kernel
def kernel_sum(x, centres, weights, out):
    """A kernel machine: the sum of weights[j] / (1 + (x . centres[j])^2) over all j."""
    rows, acc = ct.load(x, (ct.bid(0), 0), TILE), ct.zeros(TILE, ct.float32)
    for j in range(ct.num_tiles(centres, 0, TILE)):
        dots = ct.mma(rows, ct.load(centres, (j, 0), TILE).transpose(), ct.zeros(TILE, ct.float32))
        near = ct.truediv(1, 1 + dots * dots, rounding_mode=ct.RoundingMode.APPROX, flush_to_zero=True)
        acc = ct.mma(near.astype(x.dtype), ct.load(weights, (j, 0), TILE), acc)
    ct.store(out, (ct.bid(0), 0), acc.astype(out.dtype))


def call(kernel, x, *others):
    out = torch.empty_like(x)
    ct.launch(torch.cuda.current_stream(), (len(x) // TILE[0],), kernel, (x, *others, out))
    return out


def main():
    torch.manual_seed(0)
    rows, hidden = 132 * 8 * TILE[0], 4096
    sets = timing.input_sets(
        lambda: tuple(torch.randn(n, 128, device="cuda").bfloat16() / 3 for n in (rows, hidden, hidden))
    )
    x, first, second = (array[:hidden].float() for array in sets[0])
    print(f"{torch.cuda.get_device_name()}, bf16, in TFLOP/s")
    for kernel, function in (mlp, torch.nn.functional.silu), (kernel_sum, lambda dots: 1 / (1 + dots * dots)):
        if "the loop is rotated" not in str(ct.compile(kernel, (*sets[0], torch.empty_like(sets[0][0]))).report):
            raise SystemExit(f"{kernel.__name__} is not rotated")
        if not timing.relative_error(call(kernel, *sets[0])[:hidden], function(x @ first.T) @ second) < 1e-2:
            raise SystemExit(f"{kernel.__name__} is wrong")
        schedules = {
            "rotated": ct.Schedule(),
            "not rotated": ct.Schedule(rotate=False),
            "and no turns": ct.Schedule(rotate=False, turns=False),
        }
        calls = {name: functools.partial(call, kernel.replace_hints(schedule=s)) for name, s in schedules.items()}
        seconds = timing.race({name: timing.graph_burst(one, sets) for name, one in calls.items()})
        print(
            f"{kernel.__name__:>10}:",
            ", ".join(f"{name} {4 * rows * hidden * 128 / time / 1e12:.0f}" for name, time in seconds.items()),
        )


if __name__ == "__main__":
    main()
