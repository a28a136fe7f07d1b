"""Ways into the compiler that stop short of NVRTC, or start from machine IR."""

from hocket import _core


def generate_code(kernel, arguments, target):
    """What `ct.compile` does before NVRTC. The result has `machine` (IR text), `verdict` and `warnings`."""
    described, _ = kernel._dispatcher.describe(kernel, arguments)
    return _core.generate(kernel._trace(described, target), _core.CompileOptions(_core.HOST, target))


def kernel_of_machine_ir(kernel, text):
    """A kernel with the parameters of `kernel`, that runs this text unchecked."""
    other = kernel.replace_hints()
    other._trace = lambda arguments, target: _core.parse(text)
    return other
