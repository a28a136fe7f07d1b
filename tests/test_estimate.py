"""The model of time ranks launches as an H100 does, and bench/fit_rates.py finds the rates that made some times."""

import sys
from pathlib import Path

import numpy as np
import pytest

import hocket as ct
from hocket.ops._products import planning
from hocket.tune import Transfer

sys.path.append(str(Path(__file__).parents[1] / "bench"))

import fit_rates

pytestmark = pytest.mark.as_written


@pytest.fixture(autouse=True)
def on_hopper(monkeypatch):
    monkeypatch.setenv("HOCKET_TARGET", "sm_90a")


def seconds(shape, rows, columns, alignment=128, **hints):
    (m, n, k), down, across = shape, ct.cdiv(shape[0], rows), ct.cdiv(shape[1], columns)
    return ct.tune.estimate(
        blocks=down * across,
        steps=k / 64,
        products=[(ct.bfloat16, rows, columns, 64)],
        loads=[Transfer(rows, 128, alignment, m / down / rows), Transfer(columns, 128, live=n / across / columns)],
        stores=[Transfer(rows, 2 * columns)],
        footprint=2 * (m + n) * k,
        schedule=ct.Schedule(**hints),
    )


def test_large_products_run_near_the_peak_and_thin_ones_at_the_speed_of_memory():
    assert 700e12 < 2 * 8192**3 / seconds((8192, 8192, 8192), 128, 256) < 900e12
    assert 2.5e12 < 2 * 16384 * 8192 / seconds((16384, 8, 8192), 128, 8) < 3.35e12


def test_a_split_pays_only_where_sms_idle_and_the_target_has_clusters(monkeypatch):
    few, many = (512, 512, 16384), (4096, 4096, 4096)
    assert seconds(few, 128, 128, split_k=4) < seconds(few, 128, 128) / 2
    assert seconds(many, 128, 128, split_k=4) > seconds(many, 128, 128)
    monkeypatch.setenv("HOCKET_TARGET", "sm_80")
    assert seconds(few, 128, 128, split_k=4) == seconds(few, 128, 128)


def test_rows_past_the_edge_cost_more_than_those_within():
    assert seconds((8, 4096, 4096), 64, 32) > 1.2 * seconds((64, 4096, 4096), 64, 32)


def test_loads_are_slower_the_less_they_are_aligned():
    times = [seconds((2048, 2048, 2048), 128, 128, alignment) for alignment in (128, 64, 16, 4, 2)]
    assert times == sorted(set(times))


def test_a_fit_follows_a_gpu_with_other_rates():
    table = {name: float(value) for _, name, value in fit_rates.RATE.findall(fit_rates.TABLE.read_text())}
    start, other = (np.array(list(x.values())) for x in (table, table | {"cached_bytes": 7000, "streamed_bytes": 4800}))
    samples = []
    for m, n, k in (4, 8192, 4096), (300, 4096, 2048), (2000, 5120, 4096):
        work = planning.Work(planning.Side(m, 2), planning.Side(n, 2), k)
        for plan in list(planning.candidates(work, 132))[::13]:
            sample = fit_rates.sample_of(fit_rates.record_of(str(m), work, plan, 132, 1.0))
            samples.append(sample._replace(seconds=np.exp(fit_rates.errors([sample], other)[0])))
    assert abs(fit_rates.errors(samples, start)).mean() > 0.08
    assert abs(fit_rates.errors(samples[1::2], fit_rates.fitted(samples[::2], start))).mean() < 0.02


def test_a_chain_and_uneven_blocks_take_longer():
    work = {"blocks": 264, "steps": 8, "products": [(ct.bfloat16, 128, 128, 128)] * 2, "instructions": 4 * 128 * 128}
    plain, chain = ct.tune.estimate(**work), ct.tune.estimate(**work, waits=1)
    sorted_blocks, unsorted = (ct.tune.estimate(**work, waits=1, longest=16, latest=latest) for latest in (4, 16))
    assert plain < chain < sorted_blocks < unsorted


def test_limits_follow_the_target(monkeypatch):
    assert ct.tune.limits()[:3] == (227 << 10, 64, True)
    monkeypatch.setenv("HOCKET_TARGET", "sm_120a")
    assert ct.tune.limits()[:3] == (99 << 10, 16, False)
