"""`DataParallel` on several ranks against one process on the same global batches."""

import contextlib
import copy
import functools
import gc
import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import oarlock.distributed as dist
from oarlock import CollectiveMismatchError
from oarlock.comm.world import transport_of

# These models then have several buckets, some with one gradient and some with more.
TINY_BUCKETS = {"comm_buffer_size": 0.0012, "last_comm_buffer_size": 0.0001}


@pytest.fixture(params=["shm", "shm with overlap", "gloo"])
def run(request, ranks):
    def on_each_rank(function):
        from oarlock.parallel.data_parallel import direct_write

        direct_write._SMALLEST_BYTES = 0  # so that these small layers take that path too
        transport_of(None).overlaps = request_param != "shm"
        torch.manual_seed(0)
        return function()

    request_param = request.param
    return lambda size, function: ranks(size, request_param.split()[0]).run(on_each_rank, function)


class LanguageModel(nn.Module):
    """Has tied weights, a frozen layer, and a layer of another dtype."""

    def __init__(self, sparse=False, tied=True):
        super().__init__()
        self.embed = nn.Embedding(11, 8, sparse=sparse)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.precise = nn.Linear(8, 8).double()
        self.hidden = nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8))
        self.head = nn.Linear(8, 11, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.precise(self.frozen(self.embed(tokens)).double()).float()
        return {"logits": self.head(x + self.hidden(x))}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(12, 12) for _ in range(4))

    def forward(self, x, route):
        for index in route:
            x = self.experts[index](x).tanh()
        return x


def wrapped(reference, **options):
    return dist.DataParallel(copy.deepcopy(reference), **TINY_BUCKETS, **options)


def loss_of(model, tokens, labels):
    return F.cross_entropy(model(tokens)["logits"].flatten(0, 1), labels.flatten())


def own_samples(tensor, counts):
    return tensor.split(counts)[dist.get_rank()]


def assert_same_gradients(model, reference):
    for (name, expected), ours in zip(
        reference.named_parameters(), model.parameters(), strict=True
    ):
        assert (ours.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            assert ours.grad.layout == expected.grad.layout, name
            assert_close(ours.grad.to_dense(), expected.grad.to_dense(), rtol=1e-4, atol=1e-5)


@pytest.mark.quick_with(counts=[4, 1, 2])
@pytest.mark.parametrize("counts", [[6], [3, 3], [4, 1, 2], [2, 0, 3]], ids=str)
def test_twenty_steps_equal_one_process(run, counts):
    def on_each_rank():
        reference = LanguageModel()
        model = wrapped(reference)
        optimizers = [
            torch.optim.AdamW(each.parameters(), 0.01, fused=True) for each in (reference, model)
        ]
        for step in range(20):
            tokens, labels = torch.randint(11, (2, sum(counts), 5))
            labels[torch.rand(labels.shape) < 0.3] = -100
            expected = loss_of(reference, tokens, labels)
            expected.backward()
            tokens, labels = own_samples(tokens, counts), own_samples(labels, counts)
            loss = dist.weighted_mean(loss_of(model, tokens, labels), (labels != -100).sum())
            loss.backward()
            assert_close(loss, expected)
            assert_same_gradients(model, reference)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=step % 3 > 0)
        assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-4)
        return model.state_dict()

    first, *others = run(len(counts), on_each_rank)
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize("skips_sync", [True, False])
def test_accumulation(run, skips_sync):
    def on_each_rank():
        reference = LanguageModel()
        model = wrapped(reference)
        for index, (tokens, labels) in enumerate(torch.randint(11, (3, 2, 6, 5))):
            loss_of(reference, tokens, labels).backward()
            local = skips_sync and index < 2
            with model.no_sync() if local else contextlib.nullcontext():
                with model.no_sync():
                    pass
                loss = loss_of(model, own_samples(tokens, 2), own_samples(labels, 2))
            loss.backward()  # outside the block: it is the forward that counts
            assert local != torch.allclose(
                model.head.weight.grad, reference.head.weight.grad, atol=1e-4
            )
        assert_same_gradients(model, reference)

    run(3, on_each_rank)


def test_unused_parameters_and_gradients_in_different_orders(run):
    def on_each_rank():
        reference = Experts()
        model = wrapped(reference, find_unused_parameters=True)
        for routes in ([[0, 1], [1, 0], [2]], [[3], [], [3, 3]], [[0, 1, 2, 3], [3, 2, 1, 0], [1]]):
            x = torch.randn(3, 12, requires_grad=True)
            (sum(map(reference, x, routes)).sum() / 3).backward()
            model(x[dist.get_rank()], routes[dist.get_rank()]).sum().backward()
            assert_same_gradients(model, reference)
            model.zero_grad()
            reference.zero_grad()

    run(3, on_each_rank)


def test_a_parameter_used_only_under_no_sync_is_averaged(run):
    def on_each_rank():
        reference, x = Experts(), torch.randn(2, 12)
        model = wrapped(reference)
        with model.no_sync():
            model(x[dist.get_rank()], [0, 1]).sum().backward()
        model(x[dist.get_rank()], [2, 3]).sum().backward()
        ((reference(x, [0, 1]) + reference(x, [2, 3])).sum() / 2).backward()
        assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_an_unexpected_unused_parameter_is_an_error_on_every_rank(run):
    def on_each_rank():
        model = wrapped(Experts())
        output = model(torch.ones(12), [0, 1, 2] if dist.get_rank() else [0, 1, 2, 3])
        with pytest.raises(RuntimeError, match=r"experts.3.weight \(on rank 1\).*find_unused_para"):
            output.sum().backward()

    run(2, on_each_rank)


@pytest.mark.parametrize("kind", ["declared", "undeclared", "tied to a dense layer"])
def test_sparse_gradients(run, kind):
    def on_each_rank():
        reference = LanguageModel(sparse=kind != "undeclared", tied=kind.startswith("tied"))
        model = wrapped(reference)
        reference.embed.sparse = True
        if kind == "undeclared":
            model.embed.forward = lambda ids: F.embedding(ids, model.embed.weight, sparse=True)
        for tokens, labels in torch.randint(11, (2, 2, 4, 2)):  # the second adds to the first
            loss_of(reference, tokens, labels).backward()
            tokens, labels = own_samples(tokens, [3, 0, 1]), own_samples(labels, [3, 0, 1])
            loss = loss_of(model, tokens, labels) if len(tokens) else 0
            dist.weighted_mean(loss, labels.numel()).backward()
            assert_same_gradients(model, reference)

    run(3, on_each_rank)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_segments_that_share_weights(run, reentrant):
    class Checkpointed(Experts):
        def forward(self, x):
            for index in (0, 3, 1, 2, 3):
                x = checkpoint(self.experts[index], x, use_reentrant=reentrant).tanh()
            return x

    def on_each_rank():
        reference, x = Checkpointed(), torch.randn(3, 12, requires_grad=True)
        model = wrapped(reference)
        reference(x).mean().backward()
        model(x[dist.get_rank()]).mean().backward()
        assert_same_gradients(model, reference)

    run(3, on_each_rank)


def test_a_gradient_penalty(run):
    def on_each_rank():
        reference, x = Experts(), torch.randn(2, 12, requires_grad=True)
        model = wrapped(reference)
        for each, rows in ((reference, x), (model, own_samples(x, 1))):
            output = each(rows, range(4))
            (slope,) = torch.autograd.grad(output.sum(), rows, create_graph=True)
            (output.mean() + slope.square().mean()).backward()
        assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_parameters_may_be_frozen_unfrozen_and_converted_after_wrapping(run):
    def on_each_rank():
        reference = Experts()
        reference.experts[0].requires_grad_(False)
        model = wrapped(reference)
        changes = [
            lambda each: each.experts[1].requires_grad_(False),
            lambda each: each.requires_grad_(True),
            lambda each: each.double(),
        ]
        for change in changes:
            for each in (reference, model):
                change(each)
                each.zero_grad()
            x = torch.randn(2, 12, dtype=reference.experts[0].weight.dtype)
            reference(x, range(4)).mean().backward()
            model(x[dist.get_rank()], range(4)).mean().backward()
            assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_channels_last_gradients_keep_their_layout(run):
    def on_each_rank():
        reference = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        model, x = wrapped(reference), torch.randn(2, 3, 4, 4)
        reference(x).mean().backward()
        model(own_samples(x, 1)).mean().backward()
        assert_same_gradients(model, reference)
        assert model.weight.grad.stride() == model.weight.stride()

    run(2, on_each_rank)


def test_training_goes_on_after_a_backward_that_raised(run):
    def on_each_rank():
        reference, x = Experts(), torch.randn(2, 12)
        model, faulty = wrapped(reference), x.clone().requires_grad_()
        faulty.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(faulty, range(4)).sum().backward()
        model.zero_grad()
        reference(x, range(4)).mean().backward()
        model(x[dist.get_rank()], range(4)).mean().backward()
        assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_wrapping_copies_state_from_the_first_rank_of_the_group(run):
    def on_each_rank():
        rank, layer = dist.get_rank(), nn.BatchNorm1d(2)
        for tensor in layer.state_dict().values():
            tensor.fill_(rank)
        layer.bias.no_sync = True
        model = dist.DataParallel(layer, group=dist.new_group([1, 2]))
        state = [each.flatten()[0].item() for each in model.state_dict().values()]
        (model.eval()(torch.ones(1, 2)).sum() * rank).backward()
        return state, layer.bias.grad[0].item()

    assert run(3, on_each_rank) == [([0] * 5, 0), ([1] * 5, 1), ([1, 2, 1, 1, 1], 2)]


def test_different_models_are_refused_by_name(run):
    def on_each_rank():
        with pytest.raises(
            CollectiveMismatchError, match=r"weight: trainable float32\[2, 2\] where"
        ):
            dist.DataParallel(nn.Linear(2, 2 + dist.get_rank()))
        with pytest.raises(ValueError, match="no trainable parameter"):
            dist.DataParallel(nn.ReLU())
        with pytest.raises(RuntimeError, match="no values yet"):
            dist.DataParallel(nn.LazyLinear(2))

    run(2, on_each_rank)


def test_a_copy_syncs_by_itself_and_an_unwrapped_model_not_at_all(run):
    def on_each_rank():
        x = torch.full((1,), float(dist.get_rank()))
        model = dist.DataParallel(nn.Linear(1, 1))
        twin, inner = copy.deepcopy(model), model._layers
        torch.save(model, io.BytesIO())
        del model
        gc.collect()
        twin(x).backward()
        inner(x).backward()
        return twin.weight.grad.item(), inner.weight.grad.item()

    assert run(2, on_each_rank) == [(0.5, 0), (0.5, 1)]


def test_gradients_live_in_shared_memory_over_shm(ranks):
    def on_each_rank():
        model = dist.DataParallel(nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        address = model.weight.grad.data_ptr()
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return line
        return ""

    assert all("memfd:oarlock" in line for line in ranks(2, "shm").run(on_each_rank))


def test_state_has_the_inner_keys():
    dist.destroy_process_group()  # an earlier test may have left one in this process
    model = dist.DataParallel(nn.Sequential(nn.Linear(1, 1)))
    assert not dist.is_initialized()
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert list(model.state_dict(structured_name_prefix="a.")) == ["a.0.weight", "a.0.bias"]
    assert model.state_dict(include_sublayers=False) == {}
    assert next(model.named_parameters())[0] == "_layers.0.weight"
    model.set_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.ones(1)})
    assert model(torch.ones(1)) == 2

    outer = nn.ModuleDict({"inner": dist.DataParallel(nn.Sequential(nn.Linear(1, 1)))})
    outer.load_state_dict(nn.ModuleDict({"inner": model}).state_dict())
    assert list(outer.state_dict()) == ["inner.0.weight", "inner.0.bias"]
    assert outer["inner"](torch.ones(1)) == 2


class TestWeightedMean:
    @pytest.mark.parametrize("idle", ["divides by zero", "skips the model", "makes up a loss"])
    def test_a_rank_with_nothing_adds_nothing(self, run, idle):
        def on_each_rank():
            reference, x = Experts(), torch.randn(3, 2, 12)
            bystander, model = wrapped(reference), wrapped(reference)
            mask = torch.tensor([[0.0, 0], [1, 1], [0, 1]])

            def masked_mean(each, x, mask):
                return (each(x, range(4)).sum(-1) * mask).sum() / mask.sum()

            for local in (True, False):
                (expected := masked_mean(reference, x, mask)).backward()
                rank = dist.get_rank()
                if rank or idle == "divides by zero":
                    with model.no_sync() if local else contextlib.nullcontext():
                        loss = masked_mean(model, x[rank], mask[rank])
                else:
                    loss = torch.zeros((), requires_grad=idle == "makes up a loss")
                (loss := dist.weighted_mean(loss, mask[rank].sum())).backward()
                assert_close(loss, expected)
            assert_same_gradients(model, reference)
            assert all(each.grad is None for each in bystander.parameters())

        run(3, on_each_rank)

    def test_an_empty_term_does_not_silence_another(self, run):
        def on_each_rank():
            reference, x, rank = Experts(), torch.randn(2, 12), dist.get_rank()
            model = wrapped(reference)
            expected = reference(x, range(4))
            (expected.mean() + expected[1].square().sum()).backward()
            output = model(x[rank], range(4))
            rare = dist.weighted_mean((output.square().sum() * rank) / torch.tensor(rank), rank)
            (dist.weighted_mean(output.mean(), 1) + rare).backward()
            assert_same_gradients(model, reference)

        run(2, on_each_rank)

    def test_metrics_and_batches_that_are_empty_everywhere(self, run):
        def on_each_rank():
            with torch.no_grad():
                assert dist.weighted_mean([1.0, 5.0][dist.get_rank()], [3, 1][dist.get_rank()]) == 2
            model = dist.DataParallel(nn.Linear(1, 1))
            (loss := dist.weighted_mean(model(torch.ones(0, 1)).mean(), 0)).backward()
            assert loss.isnan()
            assert model.bias.grad == 0
            for loss, count in ((torch.ones(2), 1), (torch.ones(()), -1), (1.0, torch.ones(2))):
                with pytest.raises(ValueError, match="must be one"):
                    dist.weighted_mean(loss, count)

        run(2, on_each_rank)


class TestGradientsWrittenDirectly:
    """Square batches and weights, where every product in backward has the weight's shape."""

    class Square(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(4, 4) / 2 for _ in range(3))

        def forward(self, x, segment=lambda function, x: function(x)):
            plain, transposed, shared = self.weights
            x = segment(lambda x: F.linear(x, shared).tanh(), x)
            x = F.linear((x.T.contiguous().T @ plain).tanh(), transposed, x[0])
            return F.linear(x.tanh(), shared)

    @pytest.mark.parametrize("reentrant", [None, True, False])
    def test_equal_one_process(self, run, reentrant):
        def on_each_rank():
            reference, x = self.Square(), torch.randn(2, 4, 4, requires_grad=True)
            model = wrapped(reference)
            segment = [functools.partial(checkpoint, use_reentrant=reentrant)]
            for loss in (torch.sum, torch.norm):
                (sum(loss(reference(each)) for each in x) / 2).backward()
                loss(model(x[dist.get_rank()], *segment * (reentrant is not None))).backward()
                assert_same_gradients(model, reference)
                model.zero_grad()
                reference.zero_grad()

        run(2, on_each_rank)

    def test_gradients_that_the_user_holds_are_not_overwritten(self, run):
        def on_each_rank():
            model, x, seen = wrapped(self.Square()), torch.randn(2, 4, 4), []
            model.weights[0].register_hook(lambda each: seen.append((each, each.clone())))
            for each in torch.autograd.grad(model(x[0]).norm(), list(model.weights)):
                seen.append((each, each.clone()))
            model(x[dist.get_rank()]).norm().backward()
            assert all(torch.equal(*pair) for pair in seen)

        run(2, on_each_rank)

    def test_no_gradient_is_allocated(self, ranks):
        def on_each_rank():
            transport_of(None).overlaps = False
            model = dist.DataParallel(nn.Linear(1024, 1024))
            loss = model(torch.randn(2, 1024)).norm()
            with torch.profiler.profile(profile_memory=True) as profile:
                loss.backward()
            return max(event.self_cpu_memory_usage for event in profile.events())

        assert max(ranks(2, "shm").run(on_each_rank)) < 2**20


@pytest.mark.parametrize("second_rank", ["skips a layer", "has no samples"])
def test_two_wrappers_in_one_backward(run, second_rank):
    def on_each_rank():
        references, x, rank = [Experts(), Experts()], torch.randn(2, 12), dist.get_rank()
        models = [wrapped(each, find_unused_parameters=True) for each in references]
        counts = [1, int(second_rank == "skips a layer")]

        def loss_on(pair, rank):
            return pair[1](pair[0](x[rank], range(4)), range(4 - rank)).sum()

        (
            sum(loss_on(references, each) * counts[each] for each in range(2)) / sum(counts)
        ).backward()
        dist.weighted_mean(loss_on(models, rank) if counts[rank] else 0, counts[rank]).backward()
        for model, reference in zip(models, references, strict=True):
            assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_a_loss_of_several_terms_with_a_rank_that_skips_the_model(run):
    def on_each_rank():
        reference, x, count = Experts(), torch.randn(12), 1 - dist.get_rank()
        model = wrapped(reference)
        for each, mean in ((reference, lambda loss, _: loss), (model, dist.weighted_mean)):
            penalty = sum(parameter.square().sum() for parameter in each.parameters())
            output = each(x, range(4)) if count or each is reference else torch.zeros(1)
            (penalty + mean(output.sum(), count) + mean(output.norm(), count)).backward()
        assert_same_gradients(model, reference)

    run(2, on_each_rank)


def test_the_models_own_methods_and_attributes_work_through_the_wrapper(run):
    def on_each_rank():
        reference, x = Experts(), torch.randn(2, 12)
        model = wrapped(reference, find_unused_parameters=True)
        with model.no_sync():
            model(x[dist.get_rank()], [0]).mean().backward()
        model.experts[1](x[dist.get_rank()]).mean().backward()
        (reference(x, [0]).mean() + reference.experts[1](x).mean()).backward()
        assert_same_gradients(model, reference)

        torch.manual_seed(dist.get_rank())
        model.experts = nn.ModuleList([nn.Linear(12, 1)])
        return model(x[0], [0]).detach()

    first, second = run(2, on_each_rank)
    assert first == second
