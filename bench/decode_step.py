"""One decode step of a Llama's layers, in a CUDA graph: bf16, random weights, 512 keys cached.

It prints a line of JSON for each case. `limit` is the time to read the weights and the cache once,
at a plain copy's rate.

    python bench/decode_step.py [MODEL:BATCH[:4] ...]

With `:4`, Hocket's weights have 4 bits. The peers and `limit` still read bf16.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timing import graph_burst, race, relative_error

from hocket import ops

KEYS = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# layers timed, hidden size, heads, groups, head size, inner size
MODELS = {"0.6B": (28, 1024, 16, 8, 128, 3072), "1B": (16, 2048, 32, 8, 64, 8192), "8B": (8, 4096, 32, 8, 128, 14336)}


class Layer(NamedTuple):
    gain_in: torch.Tensor
    qkv: torch.Tensor
    out: torch.Tensor
    gain_mid: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor


def randn(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16) * scale


def make_layer(batch: int, hidden: int, heads: int, groups: int, head: int, inner: int) -> Layer:
    def weight(n: int, k: int) -> torch.Tensor:
        return randn(n, k, scale=k**-0.5)

    return Layer(
        1 + randn(hidden, scale=0.1),
        weight((heads + 2 * groups) * head, hidden),
        weight(hidden, heads * head),
        1 + randn(hidden, scale=0.1),
        weight(2 * inner, hidden),
        weight(hidden, inner),
        randn(batch, groups, KEYS, head),
        randn(batch, groups, KEYS, head),
    )


def rotate_and_append(qkv: torch.Tensor, w: Layer, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    batch, groups, _, head = w.keys.shape
    qkv = qkv.view(batch, -1, 1, head)
    qk = qkv[:, :-groups]
    qk = qk * cos + torch.cat((-qk[..., head // 2 :], qk[..., : head // 2]), -1) * sin
    w.keys[:, :, -1:], w.values[:, :, -1:] = qk[:, -groups:], qkv[:, -groups:]
    return qk[:, :-groups]


def torch_layer(x: torch.Tensor, w: Layer, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    q = rotate_and_append(F.linear(F.rms_norm(x, x.shape[1:], w.gain_in, 1e-5), w.qkv), w, cos, sin)
    x = x + F.linear(F.scaled_dot_product_attention(q, w.keys, w.values, enable_gqa=True).flatten(1), w.out)
    gate, up = F.linear(F.rms_norm(x, x.shape[1:], w.gain_mid, 1e-5), w.gate_up).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, w.down)


def weights_of(w: Layer) -> list[Any]:
    return [w.qkv, w.out, *w.gate_up.chunk(2), w.down]


def packed_in_place_of(weight: torch.Tensor) -> Any:
    """A random weight of 4 bits in groups of 128. The peers get its numbers, in bf16."""
    n, k = weight.shape
    codes = torch.randint(-(2**31), 2**31, (k // 8, n), device=DEVICE, dtype=torch.int32)
    packed = ops.pack_weight(codes, randn(k // 128, n, scale=k**-0.5 / 4.6), format="gptq")
    weight.copy_(ops.unpack_weight(packed, torch.bfloat16))
    return packed


def hocket_layer(
    places: tuple[torch.Tensor, torch.Tensor],
    weights: list[Any],
    x: torch.Tensor,
    w: Layer,
    cos: torch.Tensor,
    sin: torch.Tensor,
) -> torch.Tensor:
    (slots, lengths), (qkv, out, gate, up, down) = places, weights
    cache = {"keys": w.keys, "values": w.values, "slots": slots}
    q = ops.qkv(x, qkv, cos=cos, sin=sin, **cache, rms_norm=(w.gain_in, 1e-5), settled=True)
    attended = ops.attention(q[:, :, None], w.keys, w.values, key_lengths=lengths, enable_gqa=True)
    x = ops.linear(attended.flatten(1), out, residual=x, settled=True)
    inner = ops.swiglu(x, gate, up, rms_norm=(w.gain_mid, 1e-5), settled=True)
    return ops.linear(inner, down, residual=x, settled=True)


def last_places(batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The slot of each sequence's new token, and its length."""
    slots = torch.arange(1, batch + 1, device=DEVICE, dtype=torch.int32) * KEYS - 1
    return slots, torch.full_like(slots, KEYS)


@torch.no_grad()
def play(model: str, batch: int, bits: int = 16) -> dict[str, object]:
    count, hidden, heads, groups, head, inner = MODELS[model]
    layers = [make_layer(batch, hidden, heads, groups, head, inner) for _ in range(count)]
    own = {id(w): [packed_in_place_of(x) if bits == 4 else x for x in weights_of(w)] for w in layers}
    places = last_places(batch)
    angles = randn(head // 2).repeat(2)
    inputs = (randn(batch, hidden), angles.cos(), angles.sin())

    def step(layer: Callable, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        for w in layers:
            x = layer(x, w, cos, sin)
        return x

    contenders = {
        "eager": torch_layer,
        "compiled": torch.compile(torch_layer, fullgraph=True, dynamic=False),
        "hocket": lambda x, w, *tables: hocket_layer(places, own[id(w)], x, w, *tables),
    }
    error = relative_error(step(contenders["hocket"], *inputs), step(torch_layer, *inputs).float())
    bursts = {name: graph_burst(partial(step, layer), [inputs]) for name, layer in contenders.items()}
    half = randn(count * sum(t.numel() for t in layers[0]) // 2)  # a copy moves each byte twice
    times = race(bursts | {"limit": graph_burst(torch.neg, [(half,)])}, rounds=7)
    return {
        "case": f"{model} batch {batch}" + ", 4 bits" * (bits == 4),
        "error": round(error, 4),
        "unit": "us a layer",
        **{name: round(seconds / count * 1e6, 1) for name, seconds in times.items()},
    }


if __name__ == "__main__":
    for case in sys.argv[1:] or ["0.6B:1", "1B:1", "1B:16", "8B:1", "8B:16", "8B:1:4", "8B:16:4"]:
        model, *numbers = case.split(":")
        print(json.dumps(play(model, *map(int, numbers))), flush=True)
