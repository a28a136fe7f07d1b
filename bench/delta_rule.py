"""Times the gated delta rule's forward pass beside flash-linear-attention's. Needs a GPU and the package fla-core."""

import argparse
import random
import statistics

import timing
import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule

from hocket import ops

Shape = tuple[int, int, int, int]  # batch, tokens, heads of the keys, heads of the values


def draw(seed: int, count: int) -> list[Shape]:
    """About 32,000 tokens in each case, with the heads of open hybrid models."""
    rng = random.Random(seed)
    batches = [1, 4, *(rng.randint(1, 4) for _ in range(count))][:count]
    return [(batch, rng.randint(28_000, 33_000) // batch, 16, rng.choice((16, 32, 48))) for batch in batches]


def make_inputs(batch: int, tokens: int, groups: int, heads: int) -> timing.Inputs:
    q, k = torch.nn.functional.normalize(torch.randn(2, batch, tokens, groups, 128, device="cuda"), dim=-1).bfloat16()
    g, beta = torch.rand(2, batch, tokens, heads, device="cuda")
    return q, k, torch.randn(batch, tokens, heads, 128, device="cuda").bfloat16(), -0.1 * g, beta.bfloat16()


def peer(*inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return chunk_gated_delta_rule(*inputs, output_final_state=True)


def ratio_on(shape: Shape) -> float:
    inputs = make_inputs(*shape)
    for ours, theirs in zip(ops.gated_delta_rule(*inputs), peer(*inputs), strict=True):
        assert timing.relative_error(ours, theirs.float()) < 0.02
    contenders = {"hocket": ops.gated_delta_rule, "peer": peer}
    times = timing.race({name: timing.graph_burst(call, [inputs]) for name, call in contenders.items()}, rounds=7)
    ratio = times["peer"] / times["hocket"]
    print(f"{shape}: {1e6 * times['hocket']:.0f} us against {1e6 * times['peer']:.0f}: {ratio:.2f}", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=6)
    options = parser.parse_args()
    ratios = [ratio_on(shape) for shape in draw(options.seed, options.count)]
    print(f"{torch.cuda.get_device_name()}: mean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
