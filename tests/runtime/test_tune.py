import numpy as np
import pytest

import hocket as ct
from hocket.tune import exhaustive_search

from .kernels import scale

X = np.arange(16, dtype=np.float32)


def search(space, kernel=scale, **options):
    """A configuration is a tile size and a number of blocks, most of which do no useful work."""
    y = np.zeros_like(X)
    return exhaustive_search(space, None, lambda c: (c[1],), kernel, lambda c: (X, y, 2.0, c[0]), **options)


def test_the_fastest_wins_and_failures_are_recorded(capsys):
    result = search(iter([(16, 20_000), (16, 1), (-1, 1)]))
    assert result.best.config == (16, 1)
    assert [measured.config for measured in result.successes] == [(16, 20_000), (16, 1)]
    assert all(m.num_samples >= 5 and m.mean_us > 0 and m.error_margin_us >= 0 for m in result.successes)
    ((config, error_class, message),) = result.failures
    assert config == (-1, 1) and issubclass(error_class, ct.TileError) and "kernels.py" in message
    summary = result.summary().splitlines()
    assert summary[0] == "2 succeeded, 1 failed" and summary[1].endswith("(16, 1)")
    assert sorted(capsys.readouterr().err.splitlines()) == sorted(summary[1:])


def test_kernels_and_hints_may_depend_on_the_configuration(capsys):
    result = search([(16, 1), (16, 33)], lambda _: scale, hints_fn=lambda c: {"occupancy": c[1]}, quiet=True)
    assert result.failures == (((16, 33), ValueError, "occupancy must be from 1 to 32, not 33"),)
    assert not capsys.readouterr().err


def test_nothing_to_choose_from():
    with pytest.raises(ValueError, match="empty"):
        search([])
    with pytest.raises(ValueError, match=r"every configuration failed; \(16, 1\) raised TimeoutError"):
        search([(16, 1)], single_run_timeout_sec=1e-9)
