"""Ways into the compiler that stop short of NVRTC, or start from machine IR."""

from hocket import _core


def generate_code(kernel, arguments, target):
    """What `ct.compile` does before NVRTC. The result has `machine` (IR text), `verdict` and `warnings`."""
    described, _ = kernel._dispatcher.describe(kernel, arguments)
    return _core.generate(kernel._trace(described, target), _core.CompileOptions(_core.HOST, target))
