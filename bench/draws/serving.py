"""`ops.attention` over a paged cache, beside FlashAttention-3, FlashInfer and FlashMLA.

The peers come from the packages `vllm` and `flashinfer-python`. Each plans a batch outside the timing, as a server does
once for all layers, while Hocket plans within every call. With an FP8 cache, FlashAttention-3 gets its queries already
in FP8, FlashInfer gets them in bfloat16, and Hocket gets them in FP8 only where a batch has prefill.
"""

import dataclasses
import functools
import itertools
import random
from typing import Any

import torch
from contest import BF16, DEVICE, Call, Case, randn
from torch import Tensor

from hocket import ops

from .libraries import library_of_vllm
from .models import MODELS, between

FP8 = torch.float8_e4m3fn
LATENT, ROTARY = 512, 64
MOST_BYTES = 1 << 30  # of a cache
CHECKED = 16  # queries, of each of a few sequences


@dataclasses.dataclass(frozen=True)
class Batch:
    """`queries` and `keys` have a count for each sequence."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: int
    key_heads: int
    size: int
    page: int
    dtype: torch.dtype = BF16
    window: int | None = None

    def __str__(self) -> str:
        lengths = f"B={len(self.keys)} Q={sum(self.queries)} K={sum(self.keys) // len(self.keys)}..{max(self.keys)}"
        notes = ["FP8"] * (self.dtype == FP8) + [f"window={self.window}"] * bool(self.window)
        return " ".join([lengths, f"H={self.heads}/{self.key_heads} D={self.size} page={self.page}", *notes])

    @property
    def has_prefill(self) -> bool:
        return len(set(self.queries)) > 1 or self.queries[0] > CHECKED

    @functools.cached_property
    def pages(self) -> list[int]:
        return [-(-count // self.page) for count in self.keys]

    @functools.cached_property
    def starts(self) -> Tensor:
        return _integers([0, *itertools.accumulate(self.queries)])

    @functools.cached_property
    def lengths(self) -> Tensor:
        return _integers(self.keys)

    @functools.cached_property
    def order(self) -> Tensor:
        return torch.randperm(sum(self.pages), dtype=torch.int32).to(DEVICE)

    @functools.cached_property
    def table(self) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(list(self.order.split(self.pages)), batch_first=True)

    @functools.cached_property
    def checked(self) -> dict[int, range]:
        """The last rows of a few sequences."""
        ends, count = list(itertools.accumulate(self.queries)), len(self.queries)
        chosen = sorted({0, count // 2, count - 1, self.keys.index(max(self.keys))})
        return {i: range(ends[i] - min(self.queries[i], CHECKED), ends[i]) for i in chosen}

    def part(self, out: Tensor) -> Tensor:
        return torch.cat([out[rows.start : rows.stop] for rows in self.checked.values()])

    def reference(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The caches are (page, position, head, size)."""
        results = []
        for i, rows in self.checked.items():
            own = (x[self.table[i].long()].flatten(0, 1)[: self.keys[i]].float().transpose(0, 1) for x in (k, v))
            keys, values = (x.repeat_interleave(self.heads // self.key_heads if len(x) > 1 else 1, 0) for x in own)
            at = torch.arange(self.keys[i], device=DEVICE)
            back = at[-len(rows) :, None] - at
            scores = q[rows.start : rows.stop].float().transpose(0, 1) @ keys.mT * self.size**-0.5
            scores = scores.masked_fill((back < 0) | (back >= (self.window or len(at))), -torch.inf)
            results.append((scores.softmax(-1) @ values).transpose(0, 1))
        return torch.cat(results)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **scales: Tensor) -> Tensor:
        bounds = {"max_seqlen_q": max(self.queries), "max_seqlen_k": max(self.keys), "window": self.window}
        tables = {"cu_seqlens_q": self.starts, "key_lengths": self.lengths, "page_table": self.table}
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        return ops.attention(q, k, v, is_causal=True, align="end", enable_gqa=True, **tables, **bounds, **scales)

    def flops(self, width: int) -> float:
        seen = (q * min(k - (q - 1) / 2, self.window or k) for q, k in zip(self.queries, self.keys, strict=True))
        return 2 * sum(seen) * self.heads * (self.size + width)


def _integers(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def _flash_attention(batch: Batch, scale: Tensor | None) -> Call:
    longest, window = (max(batch.queries), max(batch.keys)), (batch.window - 1, 0) if batch.window else (-1, -1)
    scales = [None if scale is None else scale.expand(len(batch.keys), batch.key_heads)] * 3

    @functools.cache
    def plan() -> Tensor:
        sizes = len(batch.keys), *longest, batch.heads, batch.key_heads, batch.size, batch.size, batch.dtype
        tables = batch.lengths, batch.starts, None, None, None, None, batch.page, 0
        return library_of_vllm("_vllm_fa3_C").get_scheduler_metadata(*sizes, *tables, True, *window, False, 0, None, 0)

    def attend(_: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        tables = batch.starts, None, None, None, batch.lengths, *longest, batch.table, *[None] * 5
        options = batch.size**-0.5, True, *window, 0.0, True, plan(), 0, None, 0, None, 1, 0, None
        return library_of_vllm("_vllm_fa3_C").fwd(q, k, v, *[None] * 4, *tables, *scales, *options)[0]

    return attend


def _flashinfer(batch: Batch, backend: str) -> Call:
    """Its decoding on tensor cores is this kernel too."""

    @functools.cache
    def planned() -> Any:
        from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

        wrapper = BatchPrefillWithPagedKVCacheWrapper(
            torch.zeros(1 << 28, dtype=torch.uint8, device=DEVICE), backend=backend
        )
        tables = _integers([0, *itertools.accumulate(batch.pages)]), batch.order, (batch.lengths - 1) % batch.page + 1
        sizes = batch.heads, batch.key_heads, batch.size, batch.page
        options = {"causal": max(batch.queries) > 1, "window_left": (batch.window or 0) - 1}
        wrapper.plan(batch.starts, *tables, *sizes, q_data_type=BF16, kv_data_type=batch.dtype, **options)
        return wrapper

    return lambda q, _, k, v: planned().run(q, (k, v))


def paged_case(batch: Batch) -> Case:
    scale = torch.ones((), device=DEVICE) if batch.dtype == FP8 else None
    scales = {} if scale is None else {"key_scale": scale, "value_scale": scale}

    def make() -> tuple[Tensor, ...]:
        q = randn(sum(batch.queries), batch.heads, batch.size, dtype=batch.dtype)
        shape = sum(batch.pages), batch.page, batch.key_heads, batch.size
        return q.to(BF16), q, randn(*shape, dtype=batch.dtype), randn(*shape, dtype=batch.dtype)

    return Case(
        f"paged {batch}",
        batch.flops(batch.size),
        make,
        lambda q, _, k, v: batch.reference(q, k, v),
        lambda q, narrow_q, k, v: batch.attend(narrow_q if batch.has_prefill else q, k, v, **scales),
        {"FA3": [_flash_attention(batch, scale)], "FlashInfer": [_flashinfer(batch, name) for name in ("fa2", "fa3")]},
        batch.part,
        tolerance=1e-2 if scale is None else 6e-2,  # FlashAttention-3 rounds the weights to FP8
    )


def latent_case(batch: Batch) -> Case:
    plan: list[Tensor | None] = [None, None]

    def flash_mla(q: Tensor, cache: Tensor) -> Tensor:
        arguments = cache, LATENT, batch.lengths, batch.table, batch.size**-0.5, True, *plan, None
        out, _, *plan[:] = library_of_vllm("_flashmla_C").dense_decode_fwd(
            q.unflatten(0, (len(batch.keys), -1)), *arguments
        )
        return out.flatten(0, 1)

    return Case(
        f"latent {batch}",
        batch.flops(LATENT),
        lambda: (
            randn(sum(batch.queries), batch.heads, batch.size),
            randn(sum(batch.pages), batch.page, 1, batch.size),
        ),
        lambda q, cache: batch.reference(q, cache, cache[..., :LATENT]),
        lambda q, cache: batch.attend(q, cache, cache[..., :LATENT]),
        {"FlashMLA": [flash_mla]},
        batch.part,
    )


def _contexts(rng: random.Random, count: int, typical: int, row_bytes: int) -> list[int]:
    """The longest may have 16 times the keys of the shortest."""
    typical = min(typical, MOST_BYTES // (2 * count * row_bytes))
    spread = rng.choice((1.2, 2, 4))
    return [between(rng, typical / spread, typical * spread) + 8 for _ in range(count)]


def paged(rng: random.Random, number: int) -> Case:
    """Many sequences that decode, a mixed batch, and a few that decode take turns. Every other three have FP8."""
    model, gpus = rng.choice([each for each in MODELS if each.head in (64, 128, 256)]), rng.choice((1, 1, 2, 4))
    gpus = gpus if model.key_heads % gpus == 0 else 1
    kind, dtype = number % 3, FP8 if number // 3 % 2 else BF16
    count = between(rng, *((16, 256), (4, 128), (1, 16))[kind])
    row_bytes = 2 * model.key_heads // gpus * model.head * dtype.itemsize
    keys = _contexts(rng, count, between(rng, 400, 16000 if kind == 2 else 6000), row_bytes)
    queries = [rng.choice((1, 1, 1, 1, 2, 4)) if kind != 1 else 1] * count
    for _ in range(rng.randint(1, 3) if kind == 1 else 0):
        queries.append(between(rng, 200, 3000))
        keys.append(queries[-1] + rng.choice((0, between(rng, 500, 8000))))
    page, window = rng.choice((1, 16, 16, 16, 32, 64, 128, 256)), rng.choice((None,) * 7 + (1024,))
    heads = model.heads // gpus, model.key_heads // gpus
    return paged_case(Batch(tuple(queries), tuple(keys), *heads, model.head, page, dtype, window))


def latent(rng: random.Random, number: int) -> Case:
    count = between(rng, 4, 128)
    keys = _contexts(rng, count, between(rng, 1000, 16000), 2 * (LATENT + ROTARY))
    queries = (rng.choice((1, 1, 2)),) * count
    return latent_case(Batch(queries, tuple(keys), (16, 128, 32, 64)[number % 4], 1, LATENT + ROTARY, 64))
