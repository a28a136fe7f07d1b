"""Tests of Hocket in PyTorch: on CPU tensors, which the interpreter runs, or with `--backend gpu` on CUDA tensors."""

import pytest


@pytest.fixture
def device(backend, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # its threads spin, and other tests have the other cores
    if backend == "gpu":
        return "cuda"
    monkeypatch.setenv("HOCKET_BACKEND", backend)
    return "cpu"
