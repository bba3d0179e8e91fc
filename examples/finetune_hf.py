"""Fine-tunes a Hugging Face language model, unmodified, and prints a sample of what it writes.

oarlock run --nproc_per_node 2 examples/finetune_hf.py --model distilbert/distilgpt2
"""

import argparse

import torch
from corpus import (
    Progress,
    add_dtype_option,
    add_text_options,
    own_share_of_batches,
    positive,
    read_text,
    say,
    uses_bfloat16,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import oarlock
import oarlock.distributed as dist


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_text_options(parser)
    add_dtype_option(parser)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=positive, default=20)
    parser.add_argument(
        "--batch", type=positive, default=4, help="sequences a step, over all ranks"
    )
    parser.add_argument("--length", type=positive, default=64, help="tokens in a sequence")
    parser.add_argument("--output", help="a folder in which to save the tuned model")
    options = parser.parse_args()

    text = read_text(options)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)

    dist.init_parallel_env()
    device = dist.ParallelEnv().device
    pretrained = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = dist.DataParallel(pretrained.to(device)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    oarlock.seed(dist.get_rank())  # or every rank would drop out the same units

    autocast = torch.autocast(device.type, torch.bfloat16, enabled=uses_bfloat16(options))
    progress = Progress(options.steps)
    for samples in own_share_of_batches(tokens, options.batch, options.length, options.steps):
        samples = samples.to(device)
        with autocast:  # These models cannot run on no samples at all, and need not.
            loss = model(input_ids=samples, labels=samples).loss if len(samples) else 0.0
        loss = dist.weighted_mean(loss, samples[:, 1:].numel())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.update(loss, options.batch * options.length)

    if dist.get_rank() == 0:
        if options.output:
            model.save_pretrained(options.output)
            tokenizer.save_pretrained(options.output)
        prompt = tokens[None, :8].to(device)
        sample = model.eval().generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=50, do_sample=True
        )
        say("\nA sample:\n" + tokenizer.decode(sample[0]))


if __name__ == "__main__":
    main()
