"""The kernels that bench/triton_race.py times are right, and get the schedules that their speed rests on."""

import sys
from pathlib import Path

import pytest

import hocket.triton

sys.path.append(str(Path(__file__).parents[2] / "bench"))

import timing
from triton_kernels import WORKLOADS, workload


@pytest.mark.parametrize("each", WORKLOADS, ids=lambda each: each.name)
def test_a_workload_is_right(each, backend, device):
    if device != workload.DEVICE:
        pytest.skip("the workloads make their tensors on the GPU, where there is one")
    inputs = each.make(*each.sizes[0])
    assert timing.relative_error(each.run(*inputs, **each.configs[0]), each.reference(*inputs)) < each.tolerance
    if backend != "interpreter":
        assert {report.verdict for report in hocket.triton.report(each.kernel)} == {"proved"}


@pytest.mark.backends("interpreter")
@pytest.mark.parametrize(
    ("name", "by_tma"),
    [("linear", 3), ("weight_gradient", 3), ("key_gradients", 6), ("paged_attention", 2)],
)
def test_pointers_go_by_tma(name, by_tma, device):
    each = next(each for each in WORKLOADS if each.name == name)
    each.run(*each.make(*each.sizes[0][:-1], 128), **each.configs[0])
    report = hocket.triton.report(each.kernel)[-1]
    assert sum(choice.endswith("uses TMA") for choice in report.choices) >= by_tma, str(report)
    if name == "paged_attention":  # its products are thin, so blocks share an SM, and the GPU deals them out
        assert not report.persistent and 2 * report.shared_bytes <= 227 * 1024
    else:
        assert report.persistent
