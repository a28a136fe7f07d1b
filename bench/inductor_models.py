"""Steps of work for torch.compile: training Transformers models, and small functions. A generator draws their sizes."""

import functools
from collections.abc import Callable
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

Step = Callable[[], object]


def _training(model: torch.nn.Module, **inputs: Tensor) -> Step:
    compiled = torch.compile(model.bfloat16())
    return lambda: compiled(**inputs).loss.backward()


def _of_text(kind: str, family: str, draw: Random) -> Step:
    import transformers

    heads, width = draw.choice([8, 12, 16, 24]), draw.choice([64, 80, 96, 128])
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=heads // draw.choice([1, 2, 4]),
        hidden_size=heads * width,
        intermediate_size=256 * draw.randint(12, 32),
        vocab_size=draw.choice([32000, 30522, 50257, 49152]),
        max_position_embeddings=1024,  # some families count positions from 2
        pad_token_id=0,
        use_cache=False,
    )
    tokens = torch.randint(30000, (draw.choice([2, 4, 8]), draw.choice([384, 500, 512])))
    return _training(getattr(transformers, f"AutoModelFor{kind}").from_config(config), input_ids=tokens, labels=tokens)


def _of_images(family: str, draw: Random, **config: Any) -> Step:
    import transformers

    model = transformers.AutoModelForImageClassification.from_config(
        transformers.AutoConfig.for_model(family, num_labels=1000, **config)
    )
    count = draw.choice([16, 24, 32, 64])
    return _training(model, pixel_values=torch.randn(count, 3, 224, 224).bfloat16(), labels=torch.randint(9, (count,)))


def _functions(draw: Random, dynamic: bool) -> Step:
    rows, cols = 8 * draw.randint(200, 1000), 8 * draw.randint(64, 512)
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    x, y = torch.randn(2, rows, cols).to(dtype)
    odd = torch.randn(rows, draw.randint(300, 3000)).to(dtype)
    images = torch.randn(draw.choice([8, 16]), 32 * draw.randint(2, 8), *[draw.choice([28, 40, 56])] * 2).to(dtype)
    places = torch.randint(rows, (rows,))
    calls: list[Step] = [
        lambda: (x * y).sum(0),
        lambda: torch.var_mean(odd, 0),
        lambda: x.float().square().sum(),
        lambda: odd.softmax(1),
        lambda: x.argmax(1),
        lambda: x.view(-1, 8).sum(1),
        lambda: x.cumsum(1),
        lambda: (x.T + 1).contiguous(),
        lambda: F.layer_norm(x + y, [x.shape[1]], y[0], y[1]),
        lambda: F.gelu(odd + odd[0]),
        lambda: F.dropout(x, 0.1) + y,
        lambda: torch.cat([x.relu(), odd], 1),
        lambda: torch.stack([-x[:, 1::2], x[:, ::2]], -1).flatten(1) * y,
        lambda: x[places] * y,
        lambda: y.index_add(0, places, x),
        lambda: x - 0.1 * y / (y.square().lerp(x.abs(), 0.9).sqrt() + 1e-8),
        lambda: F.silu(F.group_norm(images, 32)),
        lambda: F.avg_pool2d(images, 3, 2, 1),
        lambda: F.interpolate(images, scale_factor=2),
        lambda: F.pad(images, (1, 1, 1, 1)).permute(0, 2, 3, 1).contiguous(),
    ]
    if dynamic:
        for tensor in (x, y, odd, images, places):
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.ndim)))
        calls = calls[::2]
    return lambda: [torch.compile(call)() for call in calls]


def _flex_attention(draw: Random) -> Step:
    batch, heads, length, width = (
        draw.choice([2, 4]),
        draw.choice([16, 32]),
        128 * draw.randint(8, 32),
        draw.choice([64, 128]),
    )
    window, documents = 128 * draw.randint(2, 6), torch.randint(6, (length,)).sort().values
    q, k, v = (torch.randn(batch, each, length, width).bfloat16().requires_grad_() for each in (heads, 8, 8))
    variants = [
        (lambda b, h, i, j: i >= j, None),
        (lambda b, h, i, j: (i >= j) & (i - j < window), lambda score, b, h, i, j: score - (i - j) * 0.01 * h),
        (lambda b, h, i, j: documents[i] == documents[j], lambda score, *_: 30 * torch.tanh(score / 30)),
    ]
    masks = [create_block_mask(mask, None, None, length, length) for mask, _ in variants]
    attend = torch.compile(flex_attention, dynamic=False)

    def step() -> None:
        for mask, (_, change) in zip(masks, variants, strict=True):
            attend(q, k, v, change, mask, enable_gqa=True).sum().backward()
        attend(q.detach()[:, :, :1].contiguous(), k.detach(), v.detach(), enable_gqa=True)

    return step


_CAUSAL = "llama qwen3 gpt_neox gemma2 olmo2 gpt2 phi3 starcoder2 cohere stablelm opt nemotron bloom gptj persimmon"
_MASKED = "bert electra albert roformer mpnet"
_OF_IMAGES: dict[str, dict[str, Any]] = {  # with what cuts each down to a layer or two
    "resnet": {"depths": [1], "hidden_sizes": [256]},
    "regnet": {"depths": [1], "hidden_sizes": [256]},
    "vit": {"num_hidden_layers": 1},
    "dinov2": {"num_hidden_layers": 1},
    "beit": {"num_hidden_layers": 1},
    "convnext": {"num_stages": 1, "depths": [1], "hidden_sizes": [96]},
    "poolformer": {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [96]},
    "segformer": {"num_encoder_blocks": 1, "depths": [1], "hidden_sizes": [64]},
    "swin": {"depths": [2], "num_heads": [3]},
}

MODELS: dict[str, Callable[[Random], Step]] = {
    **{family: functools.partial(_of_text, "CausalLM", family) for family in _CAUSAL.split()},
    **{family: functools.partial(_of_text, "MaskedLM", family) for family in _MASKED.split()},
    **{family: functools.partial(_of_images, family, **config) for family, config in _OF_IMAGES.items()},
    "functions": functools.partial(_functions, dynamic=False),
    "dynamic": functools.partial(_functions, dynamic=True),
    "flex": _flex_attention,
}
KEPT_BACK = ["bloom", "gptj", "persimmon", "mpnet", "segformer", "swin"]  # whoever tunes on one puts another here
TUNED_ON = [name for name in MODELS if name not in KEPT_BACK]
