"""Attention over a cache, as servers call it."""

import dataclasses
import itertools

import ml_dtypes
import numpy as np
import pytest

import hocket as ct
from hocket import ops

from .attention_reference import Reference, assert_close, bf16, inputs, normal

e4m3 = ml_dtypes.float8_e4m3fn
CAUSAL = {"is_causal": True, "align": "end"}


@pytest.fixture(autouse=True)
def _few_sms(monkeypatch):
    """The host would run a block for each of an H100's."""
    monkeypatch.setattr("hocket.ops._attention.launches.sm_count", lambda x: 12)


@dataclasses.dataclass
class Batch:
    """Pages are shuffled, keys and values lie side by side in one array, and every row that is not in use holds NaN."""

    queries: tuple[int, ...]
    keys: tuple[int, ...]
    heads: tuple[int, int] = (4, 2)
    size: int = 64
    page: int = 16
    dtype: type = bf16
    cache_dtype: type | None = None
    latent: int | None = None
    padding: int = 0  # rows of queries after the last sequence's
    room: int = 0  # positions in the table, beyond those of the longest

    def __post_init__(self):
        self.q = normal((sum(self.queries) + self.padding, self.heads[0], self.size), self.dtype)
        self.starts, self.lengths = np.int32([0, *itertools.accumulate(self.queries)]), np.int32(self.keys)
        counts = [ct.cdiv(length, self.page) for length in self.keys]
        columns = self.size if self.latent else 2 * self.size
        self.cache = np.full(
            (sum(counts) + 1, self.heads[1], self.page, columns), np.nan, self.cache_dtype or self.dtype
        )
        self.table = np.full((len(counts), max(counts) + self.room // self.page), 2**30, np.int32)
        order, self.own = np.random.default_rng(0).permutation(len(self.cache)), []
        for i, (length, first) in enumerate(zip(self.keys, itertools.accumulate([0, *counts]), strict=False)):
            self.table[i, : counts[i]] = order[first : first + counts[i]]
            self.own.append(normal((length, self.heads[1], columns), self.cache.dtype, i + 1))
            self.cache[self.places(i, np.arange(length))] = self.own[-1]

    def places(self, sequence, positions):
        return self.table[sequence, positions // self.page], slice(None), positions % self.page

    def split(self, x):
        return (x, x[..., : self.latent]) if self.latent else (x[..., : self.size], x[..., self.size :])

    def attend(self, **options):
        tables = {"cu_seqlens_q": self.starts, "key_lengths": self.lengths, "page_table": self.table}
        return ops.attention(self.q, *self.split(self.cache), enable_gqa=True, **tables, **options)

    def expected(self, query_scale=1, key_scale=1, value_scale=1, **options):
        outs, sums = [], []
        for first, end, own in zip(self.starts, self.starts[1:], self.own, strict=False):
            q, (k, v) = self.q[first:end].astype(np.float64), self.split(own.astype(np.float64))
            q = q * np.repeat(np.broadcast_to(query_scale, self.heads[1]), self.heads[0] // self.heads[1])[:, None]
            k, v = k * np.reshape(key_scale, (-1, 1)), v * np.reshape(value_scale, (-1, 1))
            found = Reference(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), **options)
            outs.append(found.out[0].swapaxes(0, 1))
            sums.append(found.lse[0].T)
        outs.append(np.zeros((self.padding, *outs[0].shape[1:])))
        return np.concatenate(outs), np.concatenate(
            [*sums, np.full((self.padding, self.heads[0]), options.get("sinks", -np.inf))]
        )

    def check(self, **options):
        (out, lse), (expected, expected_lse) = self.attend(return_lse=True, **options), self.expected(**options)
        assert_close(out, expected)
        np.testing.assert_allclose(lse, expected_lse, rtol=2e-3, atol=2e-2)


SCALES = {"key_scale": np.float32([0.5, 2]), "value_scale": 3e4}
LATENT = {"size": 576, "page": 64, "latent": 512, "room": 4096}
MIXED = (70, 1, 0, 3, 5), (90, 600, 9, 0, 5)
on_host = pytest.mark.backends("interpreter", "gpu")  # each form that is emulated takes seconds to compile


@pytest.mark.parametrize(
    ("batch", "options", "kernels"),
    [
        (lambda: Batch(*MIXED, size=128, padding=3), {}, 3),
        (lambda: Batch((40, 1), (90, 200), heads=(2, 1), room=256), {}, 1),
        (lambda: Batch((1, 1), (300, 3), page=128, padding=1), {}, 1),
        (lambda: Batch((1, 2), (400, 30), cache_dtype=e4m3, page=1, room=1 << 16), SCALES, 2),
    ],
    ids=["mixed", "a short prefill", "in clusters", "fp8"],
)
def test_batch(launched, batch, options, kernels):
    batch().check(**CAUSAL, **options)
    assert len(launched) == kernels or not ct.tune.limits().is_asynchronous  # whose tiles lead to other plans


FORMS = {
    "pages of 3": ({"page": 3}, CAUSAL),
    "pages of 48": ({"page": 48}, CAUSAL),
    "pages of 256, and a window": ({"page": 256}, CAUSAL | {"window": 40}),
    "a window both ways": ({}, {"align": "end", "window": 300}),
    "all keys": ({"dtype": np.float16}, {"scale": -0.2}),
    "aligned at the start": ({}, {"is_causal": True}),
    "cap and sinks": ({}, CAUSAL | {"softcap": 2.0, "sinks": np.float32([3, -np.inf, 0, 90])}),
    "groups of 7": ({"heads": (14, 2), "size": 80}, CAUSAL),
    "no groups": ({"heads": (3, 3), "size": 20}, CAUSAL),
    "float32": ({"dtype": np.float32}, CAUSAL),
    "fp8 cache": ({"cache_dtype": e4m3}, CAUSAL | SCALES),
    "fp8 queries too": ({"dtype": ml_dtypes.float8_e5m2}, CAUSAL | SCALES | {"query_scale": np.float32([0.3])}),
    "huge scores": ({}, CAUSAL | {"scale": 1e20}),
    "heads of 512": ({"size": 512, "heads": (2, 1)}, CAUSAL),
    "latent": ({"heads": (16, 1), **LATENT}, CAUSAL),
    "latent in fp8": (
        {"heads": (2, 1), "cache_dtype": e4m3, **LATENT},
        CAUSAL | {"key_scale": 0.5, "value_scale": 0.5},
    ),
}


@on_host
@pytest.mark.parametrize(
    "lengths", [((19, 1, 0, 3), (30, 600, 9, 0)), ((1, 1, 1), (520, 0, 17))], ids=["mixed", "decoding"]
)
@pytest.mark.parametrize("name", FORMS)
def test_form(launched, name, lengths):
    settings, options = FORMS[name]
    Batch(*lengths, padding=2, **{"room": 1 << 14} | settings).check(**options)


@on_host
@pytest.mark.parametrize(
    "hints", [{"max_seqlen_q": 1, "max_seqlen_k": 1}, {"max_seqlen_q": 1}, {"max_seqlen_q": 10**6}]
)
def test_wrong_hints_change_no_result(launched, hints):
    batch = Batch(*MIXED, padding=20, room=1 << 16)
    assert_close(batch.attend(**CAUSAL, **hints), batch.expected(**CAUSAL)[0])


@on_host
def test_more_sequences_than_the_queue_looks_at_at_once(launched):
    Batch((1,) * 300, (*[2] * 298, 700, 3), heads=(1, 1), size=32).check(**CAUSAL)


@pytest.mark.backends("interpreter")
def test_the_queue_has_each_piece_once_and_the_long_ones_first(launched):
    """A prefill's tiles grow from one step to five, so those of the two sequences have to alternate."""
    Batch((600, 1, 620), (600, 300, 620), heads=(1, 1), size=32, page=128).check(**CAUSAL)
    queue = launched[0][1][1]
    pieces = [tuple(record[:4]) for record in queue.pieces[: queue.counts[0]].tolist()]
    parts = {(sequence, tile): count for sequence, tile, _, count in pieces}
    assert sorted(pieces) == [(*tile, part, count) for tile, count in sorted(parts.items()) for part in range(count)]
    order = [piece[:2] for piece in pieces]
    assert max(order.index((0, 4)), order.index((2, 4))) < min(order.index((0, 0)), order.index((2, 0)))


@on_host
def test_a_few_queries_of_many_heads_read_their_keys_side_by_side(launched):
    batch = Batch((2, 2), (70, 200), heads=(64, 1), **LATENT)
    assert_close(batch.attend(**CAUSAL, max_seqlen_q=2), batch.expected(**CAUSAL)[0])
    tiling = launched[-1][1][0].T
    assert (tiling.positions, tiling.heads) == (2, 32)


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("queries", "longest", "ranks", "keys"), [((4, 4), 600, 2, 64), ((4, 4), 1700, 4, 64), ((4,), 6200, 8, 128)]
)
def test_ranks_of_many_steps_share_their_sms_or_take_longer_ones(launched, queries, longest, ranks, keys):
    batch = Batch(queries, (longest, 70)[: len(queries)], heads=(7 * len(queries), len(queries)))
    assert_close(batch.attend(**CAUSAL, max_seqlen_q=4), batch.expected(**CAUSAL)[0])
    assert launched[-1][0]._hints["schedule"].split_k == ranks
    assert launched[-1][1][0].T.keys == keys


@on_host
def test_a_hostile_sequence_harms_no_other(launched):
    batch = Batch((2, 2, 2), (600, 600, 600), room=1 << 16)
    clean = batch.attend(**CAUSAL)
    batch.q[2], batch.cache[batch.places(1, np.arange(5, 9))] = np.inf, np.nan
    assert (batch.attend(**CAUSAL)[[0, 1, 4, 5]] == clean[[0, 1, 4, 5]]).all()


@on_host
@pytest.mark.parametrize(
    ("queries", "room", "kernel"),
    [((40, 1, 40, 1), 0, "list_pieces"), ((1, 1, 1), 0, "attention_in_clusters"), ((1,) * 3, 1 << 16, "merge_runs")],
)
def test_a_bound_counts_as_no_less_than_those_before_it(launched, queries, room, kernel):
    batch = Batch(queries, (200,) * len(queries), room=room)
    batch.starts[1:3] = batch.starts[2], -1
    found = batch.attend(max_seqlen_q=max(queries), **CAUSAL)
    batch.starts[2] = batch.starts[1]
    assert_close(found, batch.expected(**CAUSAL)[0])
    assert kernel in {each.__name__ for each, _ in launched}


@on_host
def test_bad_bounds_and_pages_stay_within_the_arrays(launched):
    batch = Batch((40, 1, 40, 1), (40, 20, 50, 20))
    batch.cache[np.isnan(batch.cache)] = 0
    batch.starts[:], batch.lengths[:], batch.table[2, 1] = (0, 99, -5, 80, 82), (2**31 - 1, -4, 50, 20), -7
    assert np.isfinite(batch.attend(**CAUSAL)[-2:].astype(np.float32)).all()


@on_host
def test_a_packed_table_lists_each_position(launched):
    batch = Batch(*MIXED, page=1)
    table = np.concatenate([row[:length] for row, length in zip(batch.table, batch.keys, strict=True)])
    tables = {"cu_seqlens_q": batch.starts, "cu_seqlens_k": np.int32([0, *batch.lengths.cumsum()]), "page_table": table}
    out = ops.attention(batch.q, *batch.split(batch.cache), enable_gqa=True, **CAUSAL, **tables)
    assert_close(out, batch.expected(**CAUSAL)[0])


def test_any_batch_is_served_by_a_few_kernels(monkeypatch):
    seen, rng = set(), np.random.default_rng(0)
    monkeypatch.setattr(
        ct,
        "launch",
        lambda _, __, kernel, args, **___: seen.add(repr((kernel, kernel._dispatcher.describe(kernel, args)[0]))),
    )
    monkeypatch.setattr("hocket.ops._attention.launches.sm_count", lambda x: 132)
    cache = np.zeros((4, 8, 16, 128), bf16)
    for _ in range(300):
        sequences, pages, longest = (int(rng.choice(2 ** rng.integers(1, n))) + 1 for n in (9, 12, 10))
        q = np.zeros((sequences + longest - 1, 32, 128), bf16)
        tables = {"cu_seqlens_q": sequences + 1, "key_lengths": sequences, "page_table": (sequences, pages)}
        ops.attention(
            q,
            cache,
            cache.copy(),
            enable_gqa=True,
            **CAUSAL,
            **{name: np.zeros(shape, np.int32) for name, shape in tables.items()},
        )
    assert 8 < len(seen) <= 28


@on_host
def test_in_deterministic_mode_a_request_keeps_its_bits(device):
    torch = pytest.importorskip("torch")
    batch = Batch((1, 30, 1), (1500, 40, 2000), dtype=np.float16, room=1 << 14)
    q, cache, starts, lengths, table = (
        torch.from_numpy(x).to(device) for x in (batch.q, batch.cache, batch.starts, batch.lengths, batch.table)
    )

    def first(count, pages):
        tables = {
            "cu_seqlens_q": starts[: count + 1],
            "key_lengths": lengths[:count],
            "page_table": table[:count, :pages],
        }
        return ops.attention(q[: batch.starts[count]], *batch.split(cache), enable_gqa=True, **CAUSAL, **tables)[0]

    shapes = (1, 94), (1, 1000), (3, 1000)
    unordered = [first(*shape) for shape in shapes]  # which are remembered
    torch.use_deterministic_algorithms(True)
    try:
        ordered = [first(*shape) for shape in shapes]
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(x.equal(ordered[0]) for x in ordered) and not all(x.equal(unordered[0]) for x in unordered)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key_scale": 0.0}, ValueError, "key_scale must be positive"),
        ({"value_scale": np.ones(3, np.float32)}, ValueError, "one for each of 2 key heads"),
        ({"query_scale": np.ones(2)}, TypeError, "query_scale must be float32"),
        ({"dropout_p": 0.5}, NotImplementedError, "dropout_p cannot be used with cu_seqlens_q with"),
        ({"cu_seqlens_k": np.int32([0, 5])}, NotImplementedError, "cu_seqlens_k and key_lengths cannot"),
    ],
)
def test_refused(options, error, message):
    with pytest.raises(error, match=message):
        Batch((1,), (5,)).attend(**options)


@on_host
@pytest.mark.parametrize(("queries", "lengths"), [(5, None), (2, np.int32([900, 3])), (70, None)])
def test_out_may_have_any_strides(launched, queries, lengths):
    q, k, v = inputs(queries, 1100, heads=(4, 1), batch=2)
    around = np.full((2, queries + 1, 4, 72), 7, bf16)
    out = around[:, 1:, :, 8:].swapaxes(1, 2)
    assert ops.attention(q, k, v, key_lengths=lengths, out=out) is out
    assert_close(out, Reference(q, k, v, key_lengths=lengths).out)
    assert (around[:, 0] == 7).all() and (around[..., :8] == 7).all()
    with pytest.raises(ValueError, match="out may overlap another argument"):
        ops.attention(q, k, v, out=q)
