import itertools

import pytest


@pytest.fixture(params=["QueueDataset", "InMemoryDataset"])
def kind(request):
    return request.param


@pytest.fixture
def write(tmp_path):
    """Puts each text in a new file, and returns their paths."""
    numbers = itertools.count()

    def write(*texts, suffix=".txt"):
        paths = [tmp_path / f"part-{next(numbers)}{suffix}" for _ in texts]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode() if isinstance(text, str) else text)
        return paths

    return write


@pytest.fixture
def small_chunks(monkeypatch):
    """So that a few lines are enough to meet the ends of chunks."""
    monkeypatch.setattr("oarlock.data.sources.CHUNK_BYTES", 100)
