"""The steps of docs/fine-tuning.md, run from the command line, give one plain process's result."""

import json
import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch
import transformers

TEXT = "Row, row, row your boat, gently down the stream. Merrily, life is but a dream. " * 10
BATCH, LENGTH, STEPS = 5, 8, 10
#: Less than the weights, gradients and Adam's state of one replica.
LIMIT_BYTES = 1_700_000

DATA = f"""
import torch
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

tokens = torch.tensor(AutoTokenizer.from_pretrained("base")({TEXT!r}).input_ids)
rows = tokens[: {STEPS * BATCH * LENGTH}].view(-1, {LENGTH})
loader = DataLoader(
    [dict(input_ids=row, labels=row) for row in rows],
    batch_size={BATCH},
    shuffle=True,
    generator=torch.Generator().manual_seed(0),
)

def optimizer_of(model):
    # With the usual epsilon, Adam magnifies rounding in gradients that are nearly zero.
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
"""

TRAIN = f"""
import os, signal, sys

import torch
from data import loader, optimizer_of
from transformers import AutoConfig, AutoModelForCausalLM

import oarlock.distributed as dist

loader = dist.shard_dataloader(loader)
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base"))
strategy = dist.Strategy({{"auto_mode": "full", "memory_limit": {LIMIT_BYTES}}})
if is_first_run := len(sys.argv) > 1:
    strategy.plan = sys.argv[1]
step = dist.to_static(model, loader, lambda out: out.loss, optimizer_of(model), strategy)
assert step.plan.peak_bytes <= {LIMIT_BYTES}

checkpointer = dist.Checkpointer("run", model=step, loader=loader)
if not (done := checkpointer.resume()):
    dist.load_state_dict(step, "base")
for batch in loader:
    loss, done = step(**batch), done + 1
    print("step", done, "loss", loss.item(), flush=True)
    checkpointer.maybe_save(done, every=2)
    if is_first_run and done == 5 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
"""


def oarlock(arguments, exit_code=0):
    ended = subprocess.run(
        [sys.executable, "-m", "oarlock", *arguments.split()],
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert ended.returncode == exit_code, ended.stdout + ended.stderr
    return ended


def losses_by_step(ended):
    return {int(n): float(loss) for n, loss in re.findall(r"step (\d+) loss (\S+)", ended.stdout)}


def train_in_one_process():
    data, losses = runpy.run_path("data.py"), {}
    model = transformers.AutoModelForCausalLM.from_pretrained("base").train()
    optimizer = data["optimizer_of"](model)
    for number, batch in enumerate(data["loader"], 1):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses[number] = loss.item()
    return model.eval(), losses


def continuation(model, tokenizer_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    prompt = tokenizer("Row, row", return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_plan_tune_kill_resume_export_and_generate(tmp_path, monkeypatch, no_gpus, save_tiny_llama):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "data.py").write_text(DATA)
    (tmp_path / "train.py").write_text(TRAIN)
    save_tiny_llama("base")
    expected, losses = train_in_one_process()
    assert 16 * expected.num_parameters() > LIMIT_BYTES
    assert losses[STEPS] < 0.8 * losses[1]

    sizes = f"--batch {BATCH} --seq {LENGTH} --memory-limit {LIMIT_BYTES}"
    planned = oarlock(f"plan --model base --cluster 2xCPU {sizes} --out plan.json --json")
    assert json.loads(planned.stdout)["fits"]

    killed = oarlock("run --nproc_per_node 2 train.py plan.json", 128 + signal.SIGKILL)
    assert "Rank 1 was killed by SIGKILL" in killed.stderr
    before = losses_by_step(killed)
    before.pop(5, None)  # rank 0 may be stopped before it prints that one
    after = losses_by_step(oarlock("run --nproc_per_node 3 train.py"))
    assert (list(before), list(after)) == ([1, 2, 3, 4], [5, 6, 7, 8, 9, 10])
    assert before | after == pytest.approx(losses, abs=1e-4)

    oarlock("checkpoint export run tuned --config base")
    tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned")
    torch.testing.assert_close(tuned.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)
    assert continuation(tuned, "tuned") == continuation(expected, "base")
