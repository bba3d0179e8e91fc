import pytest

from oarlock.testing.ranks import _PRELOADED

# Each rank would take seconds to import these itself.
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture
def no_gpus(monkeypatch):
    """Processes that the test starts see a machine without GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
