"""`to_static` brings a model that a script has left on the CPU to each rank's GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import oarlock
import oarlock.distributed as dist
from oarlock.cluster import probe


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def train_beside_one_process(model, optimizer_class=torch.optim.Adagrad, **settings):
    """Adagrad has state before its first step, and the loss has a buffer."""
    reference, weight = build(), torch.tensor([1.0, 2.0, 0.5])
    optimizer, plain = (optimizer_class(x.parameters(), 0.01, eps=1e-3) for x in (model, reference))
    batches = DataLoader(TensorDataset(torch.randn(17, 6), torch.randint(3, (17,))), 7)
    loader, loss = dist.shard_dataloader(batches), nn.CrossEntropyLoss(weight.clone())
    step = dist.to_static(model, loader, loss, optimizer, dist.Strategy(settings))
    for ours, (inputs, labels) in zip(loader, batches, strict=True):
        expected = nn.functional.cross_entropy(reference(inputs), labels, weight)
        expected.backward()
        plain.step()
        plain.zero_grad()
        assert_close(step(*ours).cpu(), expected.detach())
    assert_close(step.gather_model().cpu().state_dict(), reference.state_dict())
    return {each.device for each in model.state_dict().values()} == {dist.ParallelEnv().device}


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_model_on_the_cpu_trains_on_the_ranks_gpu(gpu_ranks, full_graph):
    assert all(gpu_ranks.run(lambda: train_beside_one_process(build(), full_graph=full_graph)))


def test_a_model_on_the_first_gpu_goes_to_the_ranks_own(gpu_ranks):
    assert all(gpu_ranks.run(lambda: train_beside_one_process(build().to("cuda:0"))))


def test_a_lazy_model_gets_the_values_that_it_would_have_on_the_cpu(gpu_ranks):
    def on_each_rank():
        with oarlock.LazyGuard():
            model = build()
        return train_beside_one_process(model, torch.optim.Adam)

    assert all(gpu_ranks.run(on_each_rank))


def test_a_model_that_would_fill_the_gpu_is_sharded_as_it_arrives(sharing_ranks):
    def on_each_rank():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(16)))
        reference, whole = copy.deepcopy(model), 16 * 256 * 256 * 4
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(probe, "memory_of", lambda _: whole)
            step = dist.to_static(model)
        assert torch.cuda.max_memory_allocated() - before < 0.7 * whole
        assert_close(step.gather_model().cpu().state_dict(), reference.state_dict())

    sharing_ranks.run(on_each_rank)


def test_parameters_that_share_memory_go_on_sharing_it(gpu_ranks):
    def on_each_rank():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
        model[1].weight.data = model[0].weight.data[2:]
        dist.to_static(model)
        model[0].weight.data.fill_(3)
        return model[1].weight.is_cuda, model[1].weight.unique().tolist()

    assert all(each == (True, [3]) for each in gpu_ranks.run(on_each_rank))
