"""Tests at the sizes of real work, which only a GPU runs in reasonable time. Their arrays are PyTorch's."""

import pytest


@pytest.fixture(autouse=True)
def _on_gpu(backend):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    yield
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
