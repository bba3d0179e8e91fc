"""Fine-tunes a Hugging Face language model under a memory limit. No rank ever holds all of it.

oarlock run --nproc_per_node 2 examples/finetune_auto.py --memory_limit 1.5GiB
oarlock checkpoint export checkpoints/finetune tuned --config HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
from pathlib import Path

import torch
from corpus import Progress, add_text_options, global_batches, positive, read_text, say
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import oarlock.distributed as dist

CHARACTERS_A_TOKEN = 16  # at most, so that no more of a long text is tokenized than can be used


def folder_of(model):
    if Path(model).is_dir():
        return model
    return snapshot_download(model, allow_patterns="model*.safetensors*")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--memory_limit", help="for each rank, such as 1.5GiB")
    parser.add_argument("--plan", help="a file from `oarlock plan --out`, for as many ranks")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=64)
    parser.add_argument("--checkpoints", type=Path, default="checkpoints/finetune")
    parser.add_argument("--save_every", type=positive, default=10)
    options = parser.parse_args()

    text = read_text(options)[: options.steps * options.batch * options.length * CHARACTERS_A_TOKEN]
    tokens = torch.tensor(
        AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    )
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(options.model, use_cache=False)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    batches = [
        {"input_ids": rows, "labels": rows}
        for rows in global_batches(tokens, options.batch, options.length, options.steps)
    ]

    strategy = dist.Strategy({"auto_mode": "full", "memory_limit": options.memory_limit})
    strategy.plan = options.plan
    step = dist.to_static(model, batches, lambda outputs: outputs.loss, optimizer, strategy)
    say(step.plan)
    checkpointer = dist.Checkpointer(options.checkpoints, model=step, keep=1)
    if not (done := checkpointer.resume()):
        dist.load_state_dict(step, folder_of(options.model))

    progress = Progress(options.steps, options.batch * options.length, done)
    for batch in batches[done:]:
        progress.update(step(**batch))
        checkpointer.maybe_save(done := done + 1, options.save_every)
    if done not in checkpointer.steps():
        checkpointer.save(done)


if __name__ == "__main__":
    main()
