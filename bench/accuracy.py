"""The errors of `ops.attention` against float64, over those of PyTorch's flash backend. Needs a GPU and PyTorch."""

import functools
import itertools

import torch
from families import Call, randn, sdpa
from torch.nn.attention import SDPBackend

from hocket import ops

CASES = [(2048, 2048, 1), (2048, 2048, 12), (512, 131072, 1), (512, 131072, 12)]  # queries, keys, gain of the scores


def with_gradients(attend: Call, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
    qkv = [x.detach().requires_grad_() for x in inputs[:3]]
    out = attend(*qkv, is_causal=qkv[0].shape == qkv[1].shape)
    return out.detach(), *torch.autograd.grad(out, qkv, inputs[3])


def main() -> None:
    torch.manual_seed(0)
    print("Root mean square (largest), for the output, dQ, dK and dV")
    for dtype, (queries, keys, gain) in itertools.product((torch.bfloat16, torch.float16), CASES):
        q, k, v, d_out = (randn(1, 2, length, 128, dtype=dtype) for length in (queries, keys, keys, queries))
        inputs = q * gain, k, v, d_out
        exact = with_gradients(functools.partial(sdpa, SDPBackend.MATH), *(x.double() for x in inputs))
        ours, theirs = (
            [got - right for got, right in zip(with_gradients(attend, *inputs), exact, strict=True)]
            for attend in (ops.attention, functools.partial(sdpa, SDPBackend.FLASH_ATTENTION))
        )
        ratios = (
            f"{a.norm() / b.norm():.2f} ({a.abs().max() / b.abs().max():.2f})"
            for a, b in zip(ours, theirs, strict=True)
        )
        print(f"{dtype!s:>14} {keys:6} keys, scores x {gain:2}:", *ratios, flush=True)


if __name__ == "__main__":
    main()
