"""Gradients of the loader's local batches are one process's, without `weighted_mean`."""

import contextlib
import copy
import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import oarlock.distributed as dist
from oarlock import OarlockError

_GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(16, 4, generator=_GENERATOR), torch.randn(16, 2, generator=_GENERATOR)


class Job:
    """The same script, as one process or on the ranks."""

    def __init__(self, way):
        torch.manual_seed(0)
        self.way, self.gradients = way, []
        self.model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if way == "replicated":
            self.model = dist.DataParallel(self.model)
        elif way != "alone":
            self.model, self.optimizer, _ = dist.group_sharded_parallel(
                self.model, self.optimizer, way, segment_size=0
            )

    def loader(self, size=7, data=None, **options):
        """By default three ranks get 3, 2 and 2 samples twice, and then 1, 1 and none."""
        plain = DataLoader(data or TensorDataset(X, Y), size, **options)
        return plain if self.way == "alone" else dist.shard_dataloader(plain)

    def loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])

    def step(self, loss=None):
        if loss is not None:
            loss.backward()
        gradients = (dist.unshard_dtensor(each.grad) for each in self.model.parameters())
        self.gradients.append([each.clone() for each in gradients])
        self.optimizer.step()
        self.optimizer.zero_grad()


def plainly(job):
    for batch in job.loader():
        job.step(job.loss(batch))


def reading_ahead(job):
    for batch, _ in itertools.pairwise(itertools.chain(job.loader(), [None])):
        job.step(job.loss(batch))


def from_stored_batches(job):
    for batch in reversed(list(job.loader())):
        job.step(job.loss(batch))


def evaluating_in_between(job):
    held_out = job.loader(5)
    for batch in job.loader(6):
        loss = job.loss(batch)
        with torch.no_grad():
            job.loss(next(iter(held_out)))
        job.step(loss)


def accumulating(job):
    for index, batch in enumerate(job.loader()):
        is_local = index < 2 and job.way != "alone"
        with job.model.no_sync() if is_local else contextlib.nullcontext():
            (job.loss(batch) / 3).backward()
    job.step()


def adding_losses(job):
    total = 0
    for batch in job.loader():
        total += job.loss(batch)
    job.step(total)
    job.step(torch.stack([*map(job.loss, job.loader(5))]).mean())


def with_two_loaders(job):
    for first, second in zip(job.loader(6), job.loader(), strict=True):
        job.step(job.loss(first) + 0.5 * job.loss(second))


def concatenating(job):
    for first, second in zip(job.loader(6), job.loader(), strict=True):
        job.step(job.loss([torch.cat(each) for each in zip(first, second, strict=True)]))


def with_a_penalty_and_a_scaler(job):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0)
    for batch in job.loader():
        penalty = sum(each.square().sum() for each in job.model.parameters())
        job.step(scaler.scale(0.1 * penalty + job.loss(batch)))


def making_tensors_in_the_loop(job):
    for indices in job.loader(data=range(16), collate_fn=list):
        job.step(job.loss((X[indices], Y[indices])))


def with_a_tensor_that_outlives_the_batch(job):
    scale = torch.ones(4)
    for x, y in job.loader():
        job.step(job.loss((x * scale.to(x), y)))
    job.step(job.loss((X[:2] * scale, Y[:2])) if job.way == "alone" else own_samples(job, scale))


def own_samples(job, scale):
    rows = [[0], [1], [0, 1]][dist.get_rank()]
    return job.loss((X[rows] * scale, Y[rows]))


def checkpointing(job):
    for batch in job.loader():
        job.step(F.mse_loss(checkpoint(job.model, batch[0], use_reentrant=False), batch[1]))


class MeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(context, errors):
        context.save_for_backward(errors)
        return errors.square().mean()

    @staticmethod
    def backward(context, gradient):
        (errors,) = context.saved_tensors
        return gradient * 2 * errors / errors.numel()


def with_a_custom_function_on_even_batches(job):
    for x, y in job.loader(6, drop_last=True):
        job.step(MeanSquare.apply(job.model(x) - y))


def with_a_batch_of_its_own(job):
    noise = X[:6].flip(1) if job.way == "alone" else X[:6].flip(1).chunk(3)[dist.get_rank()]
    for batch in job.loader():
        job.step(job.loss(batch))
        job.step(job.model(noise).square().mean())
        job.step(job.loss(batch) + job.model(noise).square().mean())
        job.step(MeanSquare.apply(job.model(noise)))


def from_stored_batches_without_tensors(job):
    for indices in reversed(list(job.loader(data=range(16), collate_fn=list))):
        job.step(job.loss((X[indices], Y[indices])))


def with_a_learned_scale(job):
    for batch in job.loader():
        scale = next(job.model.parameters()).sum() / 10
        job.step(torch.exp(-scale) * job.loss(batch) + scale)


def with_a_state_from_the_last_batch(job):
    batches, state = list(job.loader()), torch.zeros(1)
    for x, y in batches * 2:
        outputs = job.model(x + state)
        state = outputs.detach().sum(0)[:1] * 0
        job.step(F.mse_loss(outputs, y))


def with_a_sum(job):
    for x, y in job.loader():
        loss = (job.model(x) - y).square().sum() / 7
        job.step(loss if job.way == "alone" else 3 * dist.weighted_mean(loss, 1))


def weighting_by_hand(job):
    for x, y in job.loader():
        errors = (job.model(x) - y)[y > -0.5].square()
        loss = (
            errors.mean() if job.way == "alone" else dist.weighted_mean(errors.mean(), len(errors))
        )
        job.step(loss + job.loss((x, y)))


def dropping_samples(job):
    def collate(samples):
        return torch.utils.data.default_collate([x for x in samples if x[1][0] > -0.7])

    for batch in job.loader(collate_fn=collate):
        job.step(job.loss(batch))


def compiled(job):
    model = torch.compile(job.model, backend="aot_eager")
    for x, y in job.loader():
        job.step(F.mse_loss(model(x), y))


def with_a_compiled_loss(job):
    loss = torch.compile(lambda out, y: (out - y).square().mean(), backend="aot_eager")
    for x, y in job.loader():
        job.step(loss(job.model(x), y))


def gradients(script, way):
    script(job := Job(way))
    return job.gradients


@pytest.mark.parametrize(
    "script",
    [
        *(plainly, reading_ahead, from_stored_batches, evaluating_in_between, accumulating),
        *(adding_losses, with_two_loaders, concatenating, with_a_penalty_and_a_scaler),
        *(making_tensors_in_the_loop, with_a_tensor_that_outlives_the_batch, checkpointing),
        *(with_a_custom_function_on_even_batches, with_a_state_from_the_last_batch, with_a_sum),
        *(with_a_batch_of_its_own, from_stored_batches_without_tensors, with_a_learned_scale),
        *(weighting_by_hand, dropping_samples),
        *(pytest.param(x, marks=pytest.mark.thorough) for x in (compiled, with_a_compiled_loss)),
    ],
)
def test_data_parallel(ranks, script):
    expected = gradients(script, "alone")
    assert_close(ranks(3, "shm").run(gradients, script, "replicated"), [expected] * 3)


@pytest.mark.parametrize("level", ["os", "os_g", "p_g_os"])
@pytest.mark.parametrize("script", [plainly, accumulating, adding_losses, with_a_batch_of_its_own])
@pytest.mark.quick_with(script=plainly)
def test_zero(ranks, level, script):
    assert_close(ranks(3, "shm").run(gradients, script, level), [gradients(script, "alone")] * 3)


def test_a_split_dataset(ranks, backend):
    def on_each_rank():
        job, rows = Job("replicated"), [slice(6), slice(6, 6), slice(6, 8)][dist.get_rank()]
        own = DataLoader(TensorDataset(X[rows], Y[rows]), 4)
        for batch in dist.shard_dataloader(own, is_dataset_splitted=True):
            job.step(job.loss(batch))
        return job.gradients

    alone = Job("alone")
    for rows in ([0, 1, 2, 3, 6, 7], [4, 5]):
        alone.step(alone.loss((X[rows], Y[rows])))
    assert_close(ranks(3, backend).run(on_each_rank), [alone.gradients] * 3)


@pytest.mark.parametrize("way", ["replicated", "p_g_os"])
def test_slot_files_of_different_lengths(ranks, tmp_path, way):
    def on_each_rank():
        job, rows = Job(way), [range(4), range(4, 5), range(5, 7)][dist.get_rank()]
        lines = (" ".join(map(str, [4, *X[i].tolist(), 2, *Y[i].tolist()])) for i in rows)
        (file := tmp_path / f"part-{dist.get_rank()}").write_text("\n".join(lines))
        dataset = dist.QueueDataset()
        dataset.init(batch_size=4, use_var=[dist.Slot("x", [4]), dist.Slot("y", [2])])
        dataset.set_filelist([file])
        for batch in dataset:
            job.step(job.loss((batch["x"], batch["y"])))
        return job.gradients

    (alone := Job("alone")).step(alone.loss((X[:7], Y[:7])))
    assert_close(ranks(3, "shm").run(on_each_rank), [alone.gradients] * 3)


def test_batches_that_the_script_made_keep_their_plain_mean(ranks):
    def on_each_rank():
        job = Job("replicated")
        for _ in job.loader():
            break
        job.step(own_samples(job, 1.0))
        return job.gradients

    (alone := Job("alone")).step(alone.loss((X[:2], Y[:2])))
    assert_close(ranks(3, "shm").run(on_each_rank), [alone.gradients] * 3)


def labels(y):
    return y.argmax(1).masked_fill(y[:, 0] > 0.5, -100)


MEANS = {
    "sum over its length": lambda out, y: (out - y).square().sum() / len(y),
    "divided first": lambda out, y: ((out - y).square() / len(y)).sum(),
    "mean of sums": lambda out, y: (out - y).square().sum(1).mean(),
    "sum of means": lambda out, y: (out - y).square().mean(0).sum(),
    "mean again": lambda out, y: F.l1_loss(out, y)[None].mean(),
    "masked": lambda out, y: (out - y)[y > -0.5].square().mean(),
    "ignored labels": lambda out, y: F.cross_entropy(out, labels(y)),
    "smoothed labels": lambda out, y: F.cross_entropy(out, y.argmax(1), label_smoothing=0.1),
    "soft labels": lambda out, y: F.cross_entropy(out, y.softmax(1)),
    "batchmean": lambda out, y: F.kl_div(out, y.softmax(1), reduction="batchmean"),
    "guarded": lambda out, y: F.huber_loss(out, y) if len(y) else out.sum() * 0,
}
#: The ranks multiply these by their number, as the wrapper averages.
SUMS = {
    "sum": lambda out, y: (out - y).square().sum() / 7,
    "weighted": lambda out, y: (out * y.abs()).sum(),
    "of a loss function": lambda out, y: F.cross_entropy(out, labels(y), reduction="sum"),
    "sum of means": lambda out, y: (out - y).square().mean(1).sum(),
    "mean of sums": lambda out, y: (out - y).square().sum(0).mean(),
    "mean weighted by hand": lambda out, y: F.mse_loss(out, y) * len(y) / 7,
}


def test_means_are_weighted_and_sums_are_not(ranks):
    def train(way):
        results = {}
        times = 1 if way == "alone" else 3
        for mean, total in [
            *((x, None) for x in MEANS),
            *((None, x) for x in SUMS),
            ("masked", "sum"),
        ]:
            job = Job(way)
            for x, y in job.loader():
                out = job.model(x)
                loss = MEANS[mean](out, y) if mean else 0
                job.step(loss + times * SUMS[total](out, y) if total else loss)
            results[mean, total] = job.gradients
        return results

    assert_close(ranks(3, "shm").run(train, "replicated"), [train("alone")] * 3)


UNKNOWN = {
    "custom function": lambda errors: MeanSquare.apply(errors),
    "root of a mean": lambda errors: errors.square().mean().sqrt(),
    "square of a mean": lambda errors: errors.mean(0).square().sum(),
    "normalised weights": lambda errors: (errors[:, 0] * errors[:, 1].detach().softmax(0)).sum(),
    "uniform weights": lambda errors: (errors * torch.full_like(errors, 1 / errors.numel())).sum(),
    "maximum": lambda errors: errors.max(),
    "over tokens": lambda errors: errors.sum() / (5 + dist.get_rank()),
    "sample by sample": lambda errors: sum(each.sum() for each in errors) / len(errors),
    "class lost": lambda errors: errors.mean().as_subclass(torch.Tensor),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_a_loss_that_is_not_known_to_be_a_mean_or_a_sum_is_refused(ranks, kind):
    def on_each_rank():
        job = Job("replicated")
        x, y = next(iter(job.loader()))
        with pytest.raises(OarlockError, match="weighted_mean"):
            UNKNOWN[kind](job.model(x) - y).backward()

    ranks(3, "shm").run(on_each_rank)


def test_a_guarded_division_is_not_taken_for_a_sum(ranks):
    def on_each_rank():
        job = Job("replicated")
        x, _ = next(iter(job.loader(2)))
        with pytest.raises(OarlockError, match="weighted_mean"):
            (job.model(x).sum() / max(len(x), 1)).backward()

    ranks(3, "shm").run(on_each_rank)


def test_a_local_batch_acts_as_a_plain_tensor(ranks):
    def on_each_rank():
        x, _ = next(iter(Job("replicated").loader(6)))
        torch.save(x, file := io.BytesIO())
        copies = torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x), torch.tensor(x.numpy())
        assert [repr(each) for each in copies] == [repr(x)] * 3
        dist.all_gather(local_batches := [], x)
        torch.distributed.all_reduce(total := x.sum(0))
        assert_close((torch.cat(local_batches), total), (X[:6], X[:6].sum(0)))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_model_that_computes_its_own_loss(ranks, hugging_face):
    def train(is_alone):
        torch.manual_seed(0)
        model, texts = hugging_face("llama"), torch.randint(11, (11, 5))
        loader = DataLoader([{"input_ids": each, "labels": each} for each in texts], 7)
        if not is_alone:
            model, loader = dist.DataParallel(model), dist.shard_dataloader(loader)
        for batch in loader:
            model(**{key: each.to("cpu") for key, each in batch.items()}).loss.backward()
        return [each.grad for each in model.parameters()]

    assert_close(ranks(3, "shm").run(train, False), [train(True)] * 3)
