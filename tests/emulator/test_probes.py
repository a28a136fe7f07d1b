"""The emulator against a recording of the same kernels on an H100. probes/record.py makes the recording."""

from pathlib import Path

import numpy as np
import pytest

from hocket import _core

from .harness import Launch, aligned, program
from .probes.cases import PROBES, SOURCE, Map

RECORDING = Path(__file__).parent / "probes" / "h100.npz"


@pytest.fixture(scope="module")
def recording():
    if not RECORDING.exists():
        pytest.skip("there is no recording")
    return dict(np.load(RECORDING))


def emulate(probe):
    copies = {id(array): aligned(array) for array in probe.arrays()}

    def argument(value):
        if not isinstance(value, Map):
            return copies.get(id(value), value)
        base, swizzle = copies[id(value.array)].ctypes.data, 0 if value.width == 16 else value.width
        return _core.encode_emulated_tensor_map(value.element, base, value.extents, value.strides, value.box, swizzle)

    launch = Launch(probe.kernel, probe.blocks, probe.threads, probe.shared, tuple(copies.values()))
    launch(program(SOURCE), *map(argument, probe.arguments))
    return probe.changes(copies.values())


@pytest.mark.parametrize("probe", PROBES, ids=lambda probe: probe.name)
def test_the_emulator_changes_the_same_bits_as_an_h100(probe, recording):
    np.testing.assert_array_equal(emulate(probe), recording[probe.name])


def test_every_probe_has_its_own_name():
    assert len({probe.name for probe in PROBES}) == len(PROBES)
