"""Fine-tunes a Hugging Face language model under a memory limit. No rank ever holds all of it.

oarlock run --nproc_per_node 2 examples/finetune_auto.py --memory_limit 1.5GiB
oarlock checkpoint export checkpoints/finetune tuned --config HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import re
from pathlib import Path

import torch
from corpus import (
    Progress,
    add_dtype_option,
    add_text_options,
    positive,
    read_text,
    say,
    uses_bfloat16,
)
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import oarlock.distributed as dist


class Paragraphs(torch.utils.data.Dataset):
    """Each is tokenized by the rank that reads it."""

    def __init__(self, text, tokenizer, most_tokens):
        paragraphs = (each.strip() for each in re.split(r"\n\s*\n", text))
        self._paragraphs = [each for each in paragraphs if len(each.split()) > 1]
        self._tokenizer, self._most_tokens = tokenizer, most_tokens
        if not self._paragraphs:
            raise SystemExit("The text has no paragraph of two words or more.")

    def __len__(self):
        return len(self._paragraphs)

    def __getitem__(self, index):
        text = self._paragraphs[index]
        return self._tokenizer(text, truncation=True, max_length=self._most_tokens)


def loader_for(options):
    """The collator pads each batch to its own longest paragraph."""
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return DataLoader(
        Paragraphs(read_text(options), tokenizer, options.length),
        options.batch,
        shuffle=True,
        collate_fn=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        generator=torch.Generator().manual_seed(0),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    add_dtype_option(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory_limit", help="for each rank, such as 1.5GiB")
    parser.add_argument("--plan", help="a file from `oarlock plan --out`, for as many ranks")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=96, help="a paragraph's most tokens")
    parser.add_argument("--checkpoints", type=Path, default="checkpoints/finetune")
    parser.add_argument("--save_every", type=positive, default=10)
    options = parser.parse_args()

    dist.init_parallel_env()
    loader = dist.shard_dataloader(loader_for(options))
    model = dist.from_pretrained(
        options.model, AutoModelForCausalLM, dtype=torch.float32, use_cache=False
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    amp = {"enable": uses_bfloat16(options), "dtype": "bfloat16"}
    strategy = dist.Strategy(
        {"auto_mode": "full", "amp": amp, "memory_limit": options.memory_limit}
    )
    strategy.plan = options.plan
    largest = {"input_ids": [options.batch, options.length]}
    step = dist.to_static(model, loader, lambda out: out.loss, optimizer, strategy, largest)
    say(step.plan)
    checkpointer = dist.Checkpointer(options.checkpoints, model=step, loader=loader, keep=1)
    done = checkpointer.resume()

    progress = Progress(options.steps, done)
    while done < options.steps:
        for batch in loader:
            progress.update(step(**batch), batch["input_ids"].numel())
            checkpointer.maybe_save(done := done + 1, options.save_every)
            if done == options.steps:
                break
    if done not in checkpointer.steps():
        checkpointer.save(done)


if __name__ == "__main__":
    main()
