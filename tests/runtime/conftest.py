import pytest

from .mock_driver import build_shim


@pytest.fixture(scope="session")
def mock_libcuda(tmp_path_factory):
    return build_shim(tmp_path_factory.mktemp("driver"))
