"""These tests need a GPU. `make gpu` runs them on emulated ones if the machine has none."""

import pytest
import torch


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU: see `make gpu`")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # for the ranks
    return torch.device("cuda", 0)


@pytest.fixture
def sharing_ranks(ranks):
    """These are two ranks over Gloo, which lets them share a GPU."""
    return ranks(2, "gloo", timeout=60)


@pytest.fixture(params=["nccl", "gloo"])
def gpu_ranks(request, ranks):
    """These are the same, or a rank on each of up to three GPUs over NCCL."""
    if request.param == "gloo":
        return request.getfixturevalue("sharing_ranks")
    return ranks(min(torch.cuda.device_count(), 3), "nccl", timeout=60)
