"""Trains a character-level GPT, and prints a sample of what it writes.

oarlock run --nproc_per_node 2 examples/train_gpt.py

Stop it with Ctrl-C, and the same command goes on from the last checkpoint.
"""

import argparse
import hashlib
from pathlib import Path

import torch
import torch.nn.functional as F
from corpus import (
    Progress,
    add_dtype_option,
    add_text_options,
    encode,
    global_batches,
    positive,
    read_text,
    say,
    uses_bfloat16,
)
from gpt import GPT

import oarlock
import oarlock.distributed as dist


def next_character_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    add_dtype_option(parser)
    parser.add_argument("--steps", type=positive, default=800)
    parser.add_argument(
        "--batch", type=positive, default=16, help="sequences a step, over all ranks"
    )
    parser.add_argument("--checkpoints", type=Path, default="checkpoints", metavar="FOLDER")
    parser.add_argument("--save_every", type=positive, default=20, metavar="STEPS")
    options = parser.parse_args()

    alphabet, tokens = encode(text := read_text(options))

    group = dist.init_parallel_env()
    device = dist.ParallelEnv().device
    oarlock.seed(0)
    model = GPT(len(alphabet)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / 50, 1, 3 * (1 - done / options.steps))
    )
    amp = {"enable": uses_bfloat16(options), "dtype": "bfloat16"}
    strategy = dist.Strategy({"auto_mode": "full", "amp": amp, "clip_norm": 1.0})
    step = dist.to_static(model, None, next_character_loss, optimizer, strategy)
    say(
        f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {len(tokens):,} "
        f"characters, with {group.nranks} {device.type} rank(s) over {group.backend.lower()}."
    )

    # Another text or schedule is another run, which must not resume from this one.
    run = hashlib.sha256(repr((text, options.steps, options.batch)).encode()).hexdigest()[:8]
    checkpointer = dist.Checkpointer(
        options.checkpoints / f"gpt-{run}", model=step, schedule=schedule
    )
    if done := checkpointer.resume():
        say(f"Resuming after step {done}. To start afresh, remove {checkpointer.folder}.")

    progress = Progress(options.steps, done)
    batches = global_batches(tokens, options.batch, model.context + 1, options.steps, done)
    for number, samples in enumerate(batches, done + 1):
        loss = step(samples[:, :-1], samples[:, 1:])
        schedule.step()
        if number == done + 1:
            say(f"\n{step.plan}\n")
        progress.update(loss, options.batch * model.context)
        checkpointer.maybe_save(number, every=1 if number == options.steps else options.save_every)

    model = step.gather_model()
    if dist.get_rank() == 0:
        start = torch.tensor([alphabet.index("\n") if "\n" in alphabet else 0], device=device)
        say("\nA sample:", "".join(alphabet[each] for each in model.generate(start, 500).tolist()))


if __name__ == "__main__":
    main()
