"""The README's script, which names no device, trains on the GPUs of its host."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

README = (Path(__file__).parents[2] / "README.md").read_text()
REPORT = """
devices = {str(each.device) for each in model.parameters()}
print("trained on", *devices, "over", dist.get_backend().lower())
"""


@pytest.mark.timeout(300)
def test_each_rank_trains_on_its_own_gpu(tmp_path, save_tiny_llama):
    diff = re.search(r"```diff\n(.*?)```", README, re.DOTALL)[1]
    script = "\n".join(line[1:] for line in diff.splitlines() if not line.startswith("-"))
    (tmp_path / "train.py").write_text(script + REPORT)
    save_tiny_llama(tmp_path / re.search(r'name = "(.*)"', script)[1])
    size = min(torch.cuda.device_count(), 2)
    command = [sys.executable, "-m", "oarlock", "run", "--nproc_per_node", str(size), "train.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=280)
    logs = "".join(each.read_text() for each in tmp_path.glob("log/**/workerlog.*"))
    for rank in range(size):
        assert f"trained on cuda:{rank} over nccl" in output + logs
    losses = [float(each) for each in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0]
