"""Attention and its gradients in float64, straight from the definition."""

import dataclasses
import inspect

import ml_dtypes
import numpy as np

from hocket.ops import _attention

bf16 = ml_dtypes.bfloat16


def normal(shape, dtype=bf16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def inputs(queries, keys, depth=64, heads=(1, 1), batch=1, dtype=bf16, width=None):
    shapes = (heads[0], queries, depth), (heads[1], keys, depth), (heads[1], keys, width or depth)
    return tuple(normal((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes))


def with_gradients(*arrays, d_out, d_lse=None, in_order=False, wanted=(), **options):
    """The result and the backward pass of `ops.attention`, which only PyTorch's autograd would otherwise call."""
    call = inspect.signature(_attention.attention).bind(*arrays, **options)
    call.apply_defaults()
    del call.arguments["return_lse"], call.arguments["out"]
    state = np.random.get_state()
    out, _, *statistics = _attention.attention_with_statistics(**call.arguments)
    np.random.set_state(state)  # for dropout
    how = {"in_order": in_order, "wanted": wanted}
    return out, *_attention.attention_gradients(d_out, d_lse, out, *statistics, **how, **call.arguments)


@dataclasses.dataclass
class Reference:
    """Arrays are (sequence, head, position, size). `score` maps (scores, batch, head, query, key) in NumPy.

    `gains` multiply the weights, as dropout does.
    """

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    attn_mask: np.ndarray | None = None
    is_causal: bool = False
    scale: float | None = None
    align: str = "start"
    window: int | None = None
    softcap: float | None = None
    key_lengths: np.ndarray | None = None
    enable_gqa: bool = False
    score: object = None
    sinks: np.ndarray | None = None
    gains: np.ndarray | float = 1.0

    def __post_init__(self):
        self.group = self.q.shape[1] // self.k.shape[1]
        self.q = self.q.astype(np.float64)
        self.k, self.v = (np.nan_to_num(x.astype(np.float64)).repeat(self.group, 1) for x in (self.k, self.v))
        self.products = self.q @ self.k.mT
        scores = np.where(self.visible(), self.scores(self.products), -np.inf)
        sinks = -np.inf if self.sinks is None else self.sinks.astype(np.float64)[:, None, None]
        top = np.maximum(scores.max(-1, keepdims=True, initial=-1e300), sinks)
        weights = np.exp(scores - top)
        total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
        self.weights, self.sunk = (x / np.where(total == 0, 1, total) for x in (weights, np.exp(sinks - top)))
        self.out = self.weights * self.gains @ self.v
        with np.errstate(divide="ignore"):
            self.lse = (top + np.log(total))[..., 0]

    def scores(self, products):
        scores = products * (self.q.shape[-1] ** -0.5 if self.scale is None else self.scale)
        if self.softcap:
            scores = self.softcap * np.tanh(scores / self.softcap)
        if self.score:
            scores = self.score(scores, *np.indices(scores.shape, sparse=True))
        adds = self.attn_mask is not None and self.attn_mask.dtype != bool
        return scores + self.attn_mask.astype(np.float64) if adds else scores

    def visible(self):
        *_, queries, keys = self.products.shape
        row, column = np.indices((queries, keys), sparse=True)
        length = keys if self.key_lengths is None else self.key_lengths[:, None, None, None]
        row = row + (length - queries if self.align == "end" else 0)
        visible = (column < length) & ((column <= row) | (not self.is_causal))
        visible = visible & (abs(row - column) < (self.window or 1 << 40))
        return visible & self.attn_mask if self.attn_mask is not None and self.attn_mask.dtype == bool else visible

    def deltas(self, d_out, d_lse):
        return ((d_out.astype(np.float64) * self.out).sum(-1) - d_lse)[..., None]

    def score_gradients(self, d_out, d_lse=0.0):
        return self.weights * (d_out.astype(np.float64) @ self.v.mT * self.gains - self.deltas(d_out, d_lse))

    def sink_gradients(self, d_out, d_lse=0.0):
        return -(self.sunk * self.deltas(d_out, d_lse)).sum((0, 2, 3))

    def gradients(self, d_out, d_lse=0.0):
        d_out, d_scores = d_out.astype(np.float64), self.score_gradients(d_out, d_lse)
        above, below = (np.nan_to_num(self.scores(self.products + step)) for step in (1e-5, -1e-5))
        d_products = d_scores * (above - below) / 2e-5
        d_k, d_v = d_products.mT @ self.q, (self.weights * self.gains).mT @ d_out
        return d_products @ self.k, *(
            x.reshape(len(x), x.shape[1] // self.group, self.group, *x.shape[2:]).sum(2) for x in (d_k, d_v)
        )


def assert_close(got, expected, tolerance=None, slack=1):
    """Each row is right to a few roundings of its dtype, beside the typical row."""
    tolerance = tolerance or slack * {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2e-5}[got.dtype.name]
    assert got.shape == expected.shape
    error, size = (np.linalg.norm(x, axis=-1) for x in (got.astype(np.float64) - expected, expected))
    assert (error <= tolerance * (size + size.mean() / 4)).all(), np.nanmax(error / (size + size.mean() / 4))
