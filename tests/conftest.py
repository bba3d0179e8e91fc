import compileall
from pathlib import Path

import pytest

import oarlock
from oarlock.testing.ranks import _PRELOADED

# Each rank would take seconds to import these itself.
_PRELOADED += [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama")]


@pytest.fixture(autouse=True, scope="session")
def cached_bytecode():
    """Where bytecode may not be written, every process that a test starts would compile oarlock."""
    compileall.compile_dir(Path(oarlock.__file__).parent, quiet=1)


@pytest.fixture(params=["shm", "gloo"])
def backend(request):
    return request.param


@pytest.fixture
def no_gpus(monkeypatch):
    """Processes that the test starts see a machine without GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
