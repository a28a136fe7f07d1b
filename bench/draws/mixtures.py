"""A layer of 64 to 128 small experts: the router's choice and the experts, with all gradients."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from contest import DEVICE, Case, randn
from torch import Tensor

from hocket import ops

from .models import between

# The model's width, an expert's, how many there are, and how many a token takes, from narrow experts to wide ones. They
# are those by which SonicMoE is measured, and those of open models in Transformers. Of the largest, a GPU holds half.
MIXTURES = [
    [(768, 256, 128, 8), (1024, 256, 128, 8), (1536, 256, 128, 8), (1024, 384, 128, 8), (640, 640, 128, 4)],
    [(1536, 512, 64, 6), (2048, 512, 128, 8), (2560, 512, 64, 6), (2048, 768, 128, 8), (2816, 768, 128, 8)],
    [(2304, 896, 64, 8), (2048, 1024, 64, 8), (2304, 1024, 128, 8), (4096, 1024, 64, 8), (4096, 1280, 64, 8)],
    [(2048, 1408, 64, 6), (4096, 1408, 64, 8), (2048, 1536, 64, 4), (2560, 1536, 64, 6), (2880, 2880, 64, 4)],
]
MOST_WORK = 9e12  # of a layer with more than the fewest tokens


def with_hocket(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    weights, chosen = ops.route(logits, k)
    return ops.experts(x, chosen, weights, up, down)


def _sorted(logits: Tensor, k: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """The pairs of a token and an expert in sorted order, the ends of their groups, and a column of their weights."""
    best, chosen = logits.topk(k)
    experts, pairs = chosen.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(logits.shape[1], device=logits.device), right=True, out_int32=True)
    return pairs, ends, best.softmax(-1).flatten()[pairs, None].to(dtype)


def _inverse(pairs: Tensor) -> Tensor:
    return torch.empty_like(pairs).scatter_(0, pairs, torch.arange(len(pairs), device=pairs.device))


def _activated(rows: Tensor, up: Tensor, ends: Tensor) -> Tensor:
    gate, value = torch._grouped_mm(rows, up.mT, ends).chunk(2, -1)
    return F.silu(gate) * value


def by_gathering(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    """As Transformers does it, less its masks for expert parallelism."""
    pairs, ends, weights = _sorted(logits, k, x.dtype)
    results = torch._grouped_mm(_activated(x[pairs // k], up, ends), down.mT, ends) * weights
    return results[_inverse(pairs)].view(len(x), k, -1).sum(1)


def by_scattering(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    """Weighs the activations, which are narrower than the results, and adds those up by atomics."""
    pairs, ends, weights = _sorted(logits, k, x.dtype)
    results = torch._grouped_mm(_activated(x[pairs // k], up, ends) * weights, down.mT, ends)
    return torch.zeros_like(x).index_add(0, pairs // k, results)


def _sum_rows(x: Tensor, rows: Tensor) -> Tensor:
    return sum(x[column].float() for column in rows.unbind(1)).to(x.dtype)


class _Moved(torch.autograd.Function):
    """From tokens to sorted rows, or back. Each is the other's gradient, and neither needs atomics."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor, is_back: bool) -> Tensor:
        ctx.save_for_backward(tokens, rows)
        ctx.is_back = is_back
        return _sum_rows(x, rows) if is_back else x[tokens]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        tokens, rows = ctx.saved_tensors
        return outer[tokens] if ctx.is_back else _sum_rows(outer, rows), None, None, None


def with_own_gradients(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    """The fastest spelling that we know of, which no model has."""
    pairs, ends, weights = _sorted(logits, k, x.dtype)
    moves = pairs // k, _inverse(pairs).view(-1, k)
    activated = _activated(_Moved.apply(x, *moves, False), up, ends) * weights
    return _Moved.apply(torch._grouped_mm(activated, down.mT, ends), *moves, True)


def _one_by_one(x: Tensor, logits: Tensor, up: Tensor, down: Tensor, k: int) -> Tensor:
    best, chosen = logits.topk(k)
    weights, results, owners = best.softmax(-1), [], []
    for expert, (first, second) in enumerate(zip(up, down, strict=True)):
        tokens, places = torch.where(chosen == expert)
        gate, value = (x[tokens] @ first.T).chunk(2, -1)
        results.append((F.silu(gate) * value) @ second.T * weights[tokens, places, None])
        owners.append(tokens)
    return torch.zeros_like(x).index_add(0, torch.cat(owners), torch.cat(results))


def both_passes(layer: Callable[..., Tensor], k: int) -> Callable[..., tuple[Tensor, ...]]:
    def step(*inputs: Tensor) -> tuple[Tensor, ...]:
        *trained, d_out = inputs
        leaves = [x.detach().requires_grad_() for x in trained]
        out = layer(*leaves, k)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    return step


def _sampled(results: Any) -> Tensor:
    """Some of each result, scaled by the largest extent so that none drowns the others."""
    return torch.cat(
        [x.flatten()[:: x.numel() // 100_003 + 1].float() / (x.ndim**3 if x.ndim > 2 else 1) for x in results]
    )


def case_of(peers: Sequence[Callable[..., Tensor]], tokens: int, hidden: int, width: int, experts: int, k: int) -> Case:
    def make() -> tuple[Tensor, ...]:
        logits = torch.randn(tokens, experts, device=DEVICE) + 0.15 * torch.randn(experts, device=DEVICE)
        up, down = randn(experts, 2 * width, hidden) * hidden**-0.5, randn(experts, hidden, width) * width**-0.5
        return randn(tokens, hidden), logits, up, down, randn(tokens, hidden)

    return Case(
        f"{tokens} tokens of {hidden}, {k} of {experts} experts of {width}",
        18 * tokens * k * hidden * width,
        make,
        lambda *inputs: _sampled(both_passes(_one_by_one, k)(*(x.float() for x in inputs))),
        both_passes(with_hocket, k),
        {"torch.compile": [both_passes(torch.compile(peer, fullgraph=True, dynamic=False), k) for peer in peers]},
        part=_sampled,
        tolerance=2e-2,
    )


def sizes(rng: random.Random, number: int) -> tuple[int, ...]:
    hidden, width, experts, k = rng.choice(MIXTURES[number % len(MIXTURES)])
    most = min(max(MOST_WORK / (18 * k * hidden * width), 8192), 32768)
    return between(rng, 8192, most, 64), hidden, width, experts, k


def layer(rng: random.Random, number: int) -> Case:
    return case_of((by_gathering, by_scattering), *sizes(rng, number))


def beside_own_gradients(rng: random.Random, number: int) -> Case:
    return case_of((with_own_gradients,), *sizes(rng, number))
