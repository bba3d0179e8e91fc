"""These need one GPU. With `GPU_TESTS_ON_CPU=1` a CPU stands in, which checks only the tests."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")  # for the ranks
        return torch.device("cuda", 0)
    if not os.environ.get("GPU_TESTS_ON_CPU"):
        pytest.skip("needs a GPU")
    return torch.device("cpu")


@pytest.fixture
def real_gpu(device):
    if device.type != "cuda":
        pytest.skip("no CPU can stand in")


@pytest.fixture
def sharing_ranks(ranks, device):
    """Two ranks over Gloo, which lets them share a GPU."""
    return ranks(2, "gloo", timeout=110)


@pytest.fixture(params=["nccl", "gloo"])
def gpu_ranks(request, ranks, device):
    """Those, or one rank over NCCL."""
    if request.param == "gloo":
        return request.getfixturevalue("sharing_ranks")
    return ranks(1, "nccl" if device.type == "cuda" else None, timeout=110)
