import pytest


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture
def no_gpus(monkeypatch):
    """Processes that the test starts see a machine without GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
