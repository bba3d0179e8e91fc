"""Trains the demo's GPT in each way of sharding. Every way prints the losses of one process.

It computes in float32, so that those can be compared to their last digits.

oarlock run --nproc_per_node 2 examples/train_sharded.py p_g_os
oarlock run --nproc_per_node 4 examples/train_sharded.py tensor
"""

import argparse

import torch
import torch.nn.functional as F
from corpus import Progress, add_text_options, encode, positive, read_text, windows_of
from gpt import GPT
from torch.utils.data import DataLoader, TensorDataset

import oarlock
import oarlock.distributed as dist
from oarlock.distributed import ProcessMesh, Replicate, Shard


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


def zero(model, loader, level):
    """Each rank runs its part of the batch, and keeps only its shard of the training state."""
    # This model is so small that by default all its weights would stay whole.
    model, optimizer, _ = dist.group_sharded_parallel(model, adamw(model), level, segment_size=0)
    return model, optimizer, dist.shard_dataloader(loader)


def tensor(model, loader):
    """The batch is sharded over pairs of ranks. Within a pair, each computes half of every MLP."""
    ranks = torch.arange(dist.get_world_size())
    mesh = ProcessMesh(ranks.view(-1, 1 if len(ranks) % 2 else 2).tolist(), ["dp", "tp"])

    def shard_fn(name, layer, mesh):
        # The first layer's outputs and the second's inputs are sharded: one sum joins them.
        if (dim := {"mlp.1": 0, "mlp.3": 1}.get(name[-5:])) is not None:
            layer.weight = dist.shard_tensor(layer.weight, mesh, [Replicate(), Shard(dim)])

    dist.shard_layer(model, mesh, shard_fn)
    loader = dist.shard_dataloader(loader, mesh, shard_dims="dp")
    return model, dist.shard_optimizer(adamw(model)), loader


def stages(model, loader):
    """The middle block lives on the last rank, and the rest of the model on the others."""
    last = dist.get_world_size() - 1
    outer, middle = ProcessMesh(list(range(last)) or [0]), ProcessMesh([last])
    dist.shard_layer(
        model.blocks[1],
        middle,
        input_fn=lambda inputs, mesh: dist.reshard(inputs[0], mesh, [Shard(0)]),
        output_fn=lambda output, _: dist.reshard(output, outer, [Shard(0)]),
    )
    dist.shard_layer(model, outer)
    loader = dist.shard_dataloader(loader, outer, shard_dims=0)
    return model, dist.shard_optimizer(adamw(model)), loader


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", choices=["os", "os_g", "p_g_os", "tensor", "stages"])
    add_text_options(parser)
    parser.add_argument("--steps", type=positive, default=100)
    options = parser.parse_args()

    dist.init_parallel_env()
    device = dist.ParallelEnv().device
    oarlock.seed(0)
    alphabet, tokens = encode(read_text(options))
    with oarlock.LazyGuard():  # each weight gets its values only as it is sharded
        model = GPT(len(alphabet)).to(device)
    windows = TensorDataset(windows_of(tokens, model.context + 1))
    sampler = torch.utils.data.RandomSampler(
        windows, replacement=True, num_samples=16 * options.steps
    )
    loader = DataLoader(windows, batch_size=16, sampler=sampler)
    progress, everyone = Progress(options.steps), ProcessMesh(range(dist.get_world_size()))

    by_hand = {"tensor": tensor, "stages": stages}.get(options.way)
    model, optimizer, loader = (
        by_hand(model, loader) if by_hand else zero(model, loader, options.way)
    )
    for (samples,) in loader:
        inputs, labels = samples[:, :-1].to(device), samples[:, 1:].to(device)
        loss = F.cross_entropy(model(inputs).flatten(0, 1), labels.flatten())
        if not by_hand:  # distributed tensors stand for the whole batch already
            loss = dist.weighted_mean(loss, labels.numel())
        loss.backward()
        dist.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if by_hand:  # a rank outside the loss's mesh could not read it
            loss = dist.reshard(loss.detach(), everyone, [Replicate()])
        progress.update(loss, 16 * model.context)


if __name__ == "__main__":
    main()
