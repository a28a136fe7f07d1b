"""The ops of a decoding step where PyTorch watches: with gradients, and compiled."""

import pytest

from hocket import ops

torch = pytest.importorskip("torch")

from .cases import Case, assert_close, compiled, exactly, results_and_gradients  # noqa: E402

pytestmark = pytest.mark.backends("interpreter", "gpu")
F = torch.nn.functional


def test_a_norm_and_a_residual_have_gradients(device):
    def ours(x, gain, gate, up, down):
        return ops.linear(ops.swiglu(x, gate, up, rms_norm=(gain, 0.1), settled=True), down, residual=x, settled=True)

    def theirs(x, gain, gate, up, down):
        normalized = F.rms_norm(x, gain.shape, gain, 0.1)
        return x + F.linear(F.silu(F.linear(normalized, gate)) * F.linear(normalized, up), down)

    inputs = (case := Case(ours, theirs, [(3, 16), (16,), (24, 16), (24, 16), (16, 24)])).inputs(device)
    assert_close(results_and_gradients(ours, inputs), exactly(case, inputs), 1e-5)


def decoding_step(x, w, gain, keys, values, seed, out):
    q = ops.qkv(x, w, cos=gain[:16], sin=gain[16:32], keys=keys, values=values, rms_norm=(gain, 0.1), settled=True)
    inner = ops.swiglu(q.flatten(1), w[:64], w[32:], settled=True)
    ops.linear(inner, w[:64], residual=x, settled=True, out=out)
    return ops.sample(out, seed, top_k=5)


def decoding_inputs(device):
    torch.manual_seed(0)
    x, w, gain = (torch.randn(shape, device=device).bfloat16() / 4 for shape in [(2, 64), (96, 64), 64])
    keys, values = x.new_zeros(1, 1, 4, 16), x.new_zeros(1, 1, 4, 16)
    return x, w, gain, keys, values, torch.tensor(7, device=device), torch.zeros_like(x)


def test_a_compiled_step_writes_its_cache_and_its_buffer(device):
    found, expected = decoding_inputs(device), decoding_inputs(device)
    assert torch.equal(compiled(decoding_step, device)(*found), decoding_step(*expected))
    assert all(map(torch.equal, found, expected)) and all(x.any() for x in found)
