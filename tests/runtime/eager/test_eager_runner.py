"""The eager runner runs the user's own Python on sharded tensors as one process would."""

import collections
import functools
import logging
import logging.handlers
import types

import pytest
import torch
import torch.nn.functional as F
import zoo
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import ZERO, Net, Twins, energy, tensor_parallel

import oarlock
import oarlock.distributed as dist
from oarlock.base import errors

PLANS = {
    "data parallel": {},
    "ZeRO 1": ZERO[1],
    "ZeRO 3": ZERO[3],
    "tensor parallel": {"annotate": tensor_parallel},
}


def hidden(self, x):
    return self.first(x).tanh()


def branches(self, x):
    h = hidden(self, x)
    return self.second(h if h.sum() > 0 else -2 * h) / h.abs().max().item()


def selects(self, x):
    y = self.second(hidden(self, x))
    return y[y[:, 0] > y[:, 0].median()].flatten()[: int((x > 0).sum()) // 2]


def routes(self, x):
    h, y = hidden(self, x), torch.zeros_like(x)
    choice = h[:, :3].argmax(1)
    for expert in choice.unique().tolist():
        (chosen,) = torch.where(choice == expert)
        y.index_add_(0, chosen, self.second(h[chosen]) * (expert + 1))
    return y


def contrasts(self, x):
    y = self.second(hidden(self, x))
    pairs = -F.logsigmoid(y[:3].sum(1) - y[3:6].sum(1)).mean()
    return F.cross_entropy(y @ x.T, torch.arange(len(x))) + pairs + y.square().sum() / 50


def writes_through_views(self, x):
    h = hidden(self, x).clone()
    column = h[:, 2]
    h[1:4] *= 2
    h.T[5].zero_()
    h[h > 0.5] = 0.1
    column.unsqueeze_(1)
    return self.second(h) + column


def penalizes_gradient(self, x):
    x = x.clone().requires_grad_()
    y = self.second(hidden(self, x))
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y + (slope.norm(dim=1, keepdim=True) - 1).square()


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].mean(0) / gradient.abs().max().item()


def hooks_activation(self, x):
    h = hidden(self, x)
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return self.second(Reversed.apply(h * 3))


def checkpoints(self, x):
    h = checkpoint(functools.partial(hidden, self), x, use_reentrant=False)
    return checkpoint(self.second, h, use_reentrant=True)


def goes_through_numpy(self, x):
    h = hidden(self, x)
    return self.second(h * torch.from_numpy(h.detach().numpy().std(0))) * len(x.tolist())


def renormalizes_weight(self, x):
    with torch.no_grad():
        self.first.weight.div_(self.first.weight.norm(dim=0))
    self.second.weight.data[0].mul_(0.9)
    return self.second(hidden(self, x))


def binarizes_weight(self, x):
    real = self.first.weight.data
    self.first.weight.data = real.sign()
    h = hidden(self, x)
    self.first.weight.data = real
    return self.second(h)


def calls_backward_itself(self, x):
    energy(self.second(hidden(self, x))).backward()
    push = self.first.bias.grad.sign()
    self.first.zero_grad()
    return self.second((self.first(x) + push).tanh())


def turns_complex(self, x):
    return self.second((torch.fft.fft(hidden(self, x)) * 1j).real)


FORWARDS = [
    *(branches, selects, routes, contrasts, writes_through_views, penalizes_gradient),
    *(hooks_activation, checkpoints, goes_through_numpy, renormalizes_weight),
    *(binarizes_weight, calls_backward_itself, turns_complex),
]


@pytest.mark.parametrize("plan", PLANS)
def test_any_python_computes_what_one_process_does(ranks, plan):
    def on_each_rank():
        for forward in FORWARDS:
            twins = Twins(functools.partial(Net, forward), **PLANS[plan], full_graph=False)
            try:
                for samples in (7, 8):
                    twins.train(torch.randn(samples, 6))
                twins.assert_same_state()
            except Exception as error:
                error.add_note(f"in {forward.__name__}")
                raise

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(name="convnet")
@pytest.mark.parametrize("name", ["convnet", "llama", "gpt2", "recurrent", "lora", "t5"])
def test_models_train_with_every_way_of_sharding(ranks, name):
    def on_each_rank():
        for settings in (ZERO[2], ZERO[3] | {"recompute": True}, {"auto_mode": "full"}):
            case = zoo.build(name)
            make_step = functools.partial(case.step, full_graph=False, **settings)
            zoo.assert_trains_alike(case, make_step).verify(*case.args, **case.kwargs)

    ranks(3, "shm").run(on_each_rank)


def test_the_work_is_sharded_and_the_plan_says_what_was_sent(ranks):
    def on_each_rank():
        plans = []
        for forward, settings in (
            (Net().function, {}),
            (Net().function, PLANS["tensor parallel"]),
            (lambda self, x: hidden(self, x).renorm(2, 0, 1.0), {}),
        ):
            twins = Twins(functools.partial(Net, forward), **settings, full_graph=False)
            twins.train(torch.randn(1000, 6))
            plans.append(twins.step.plan)
        return plans

    data, tensor, without_rule = ranks(2, "shm").run(on_each_rank)[0]
    assert sum(each.nbytes for each in data.collectives) == 4 * (63 + 60 + 1)  # gradients, loss
    assert max(each.nbytes for each in tensor.collectives) < 1.1 * 4 * 1000 * 6  # the outputs
    assert "renorm" in without_rule.replicated_operators
    assert "all_gather for renorm, 35.16 KiB" in str(without_rule)


def test_a_model_that_cannot_be_captured_runs_with_one_line_of_log(ranks):
    def on_each_rank():
        log, handler = logging.getLogger("oarlock"), logging.handlers.BufferingHandler(100)
        log.addHandler(handler)
        twins = Twins(functools.partial(Net, branches))
        for samples in (7, 7, 5, 9):
            twins.train(torch.randn(samples, 6))
        log.removeHandler(handler)
        twins.assert_same_state()
        assert not any(twins.ways)
        with pytest.raises(errors.UsageError, match="runs eagerly"):
            twins.step.dist_main_program()
        return [each.getMessage() for each in handler.buffer]

    (line,), others = ranks(2, "shm").run(on_each_rank)
    assert not others
    assert "\n" not in line
    assert "test_eager_runner.py" in line
    assert "h if h.sum() > 0" in line


def test_gradient_hooks_see_whole_gradients_and_can_be_removed(ranks):
    def on_each_rank():
        seen = collections.defaultdict(list)

        def build():
            model = Net()
            model.handle = model.first.weight.register_hook(lambda x: x / x.norm())
            return model

        twins = Twins(build, **ZERO[3])
        for number in range(6):
            for model in twins.both if number == 1 else ():
                model.extra = model.second.weight.register_post_accumulate_grad_hook(
                    lambda x, model=model: seen[model].append(x.grad.norm().item())
                )
            for model in twins.both if number == 3 else ():
                model.handle.remove()
                model.extra.remove()
            twins.train(torch.randn(7, 6))
        twins.assert_same_state()
        assert len(seen[twins.model]) == 2
        assert_close(seen[twins.model], seen[twins.plain])
        assert (twins.ways[:3], twins.ways[-1]) == ([False] * 3, True)

    ranks(3, "shm").run(on_each_rank)


def test_what_the_model_keeps_is_whole_on_every_rank(ranks):
    def remembers(self, x):
        self.kept = [h := hidden(self, x), {"detached": h.detach()[1:]}]
        return self.second(h)

    def on_each_rank():
        twins = Twins(functools.partial(Net, remembers), **ZERO[3])
        twins.train(torch.randn(7, 6))
        if dist.get_rank() == 1:  # alone
            assert_close(twins.model.kept[0] + 0, twins.plain.kept[0])
            assert_close(twins.model.kept[1]["detached"].tolist(), twins.plain.kept[0][1:].tolist())

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_modules_run_eagerly(ranks):
    def build():
        traced = torch.jit.trace(nn.GELU(), torch.ones(1, 9))
        return nn.Sequential(torch.jit.script(nn.Linear(6, 9)), traced, nn.Linear(9, 6))

    def on_each_rank():
        twins = Twins(build)
        for _ in range(4):
            twins.train(x := torch.randn(7, 6))
        twins.step.verify(x)

    ranks(2, "shm").run(on_each_rank)


def test_two_draws_that_are_kept_stay_two(ranks):
    def remembers(self, x):
        self.views = [F.dropout(h := hidden(self, x)), F.dropout(h)]
        return self.views[0] - self.views[1]

    def on_each_rank():
        twins = Twins(functools.partial(Net, remembers), full_graph=False)
        loss, (first, second) = twins.step(torch.randn(7, 6)), twins.model.views
        assert_close(energy(first - second), loss)

    ranks(2, "shm").run(on_each_rank)


def test_arguments_that_no_program_can_take(ranks):
    def on_each_rank():
        twins = Twins(functools.partial(Net, lambda self, box: hidden(self, box.value)))
        twins.train(types.SimpleNamespace(value=torch.randn(7, 6)))
        twins.assert_same_state()
        twins, x = Twins(), torch.randn(7, 6, requires_grad=True)
        (expected,) = torch.autograd.grad(energy(twins.plain(x)), x)
        twins.step(x)
        assert_close(x.grad, expected)

    ranks(2, "shm").run(on_each_rank)


def test_sparse_gradients_and_a_teacher(ranks):
    def build():
        teacher = nn.Embedding(11, 6).requires_grad_(False)
        model = nn.Sequential(nn.Embedding(11, 6, sparse=True), nn.Linear(6, 6))
        return model, lambda outputs, ids: F.mse_loss(outputs, teacher(ids))

    def on_each_rank():
        for settings in ({}, ZERO[3]):
            twins = Twins(build, full_graph=False, **settings)
            for ids in torch.randint(11, (2, 7)):
                twins.train(ids, ids)
            twins.assert_same_state()

    ranks(3, "shm").run(on_each_rank)


def test_a_seed_that_the_model_sets_gives_its_noise(ranks):
    def noisy(self, x):
        torch.manual_seed(3)
        return hidden(self, x + torch.randn(x.shape))

    def on_each_rank():
        twins, x = Twins(functools.partial(Net, noisy)), torch.randn(7, 6)
        twins.train(x)
        twins.train(x)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_a_lazy_model_autocast_and_a_mesh_of_two_axes(ranks):
    def on_each_rank():
        torch.manual_seed(0)
        with oarlock.LazyGuard():
            model = Net(branches)
        mesh = dist.ProcessMesh([[0, 1], [2, 3]])
        placements = [dist.Replicate(), dist.Shard(0)]
        model.first.weight = dist.shard_tensor(model.first.weight, mesh, placements)
        strategy = dist.Strategy(ZERO[3] | {"amp": {"enable": True, "dtype": "bfloat16"}})
        step = dist.to_static(model, None, energy, zoo.sgd(model), strategy)
        torch.manual_seed(0)
        step(x := torch.randn(7, 6))
        assert step.verify(x).tolerance > 1e-2
        assert step.plan.mesh == [2, 2]

    ranks(4, "shm").run(on_each_rank)


def test_the_state_of_an_eager_step_is_sharded_as_far_as_the_limit_asks(ranks):
    def on_each_rank():
        origins = []
        for limit in (None, "2.5MiB"):
            twins = Twins(wide, memory_limit=limit)
            twins.train(torch.randn(7, 6))
            twins.assert_same_state()
            origins.append(twins.step.plan.origin)
        return origins

    def wide():
        model = Net(branches)
        model.first = nn.Sequential(
            *(nn.Linear(*x) for x in [(6, 200), *[(200, 200)] * 4, (200, 9)])
        )
        return model

    roomy, tight = ranks(3, "shm").run(on_each_rank)[0]
    assert roomy == "eager, data parallel"
    assert tight.startswith("eager, ZeRO")


def test_a_batch_over_the_memory_limit_is_stopped_and_changes_nothing(ranks):
    def on_each_rank():
        twins = Twins(functools.partial(Net, branches), memory_limit="64KiB")
        twins.train(torch.randn(7, 6))
        with pytest.raises(errors.PlanError, match="memory_limit"):
            twins.step(torch.randn(5001, 6))
        twins.train(torch.randn(7, 6))
        twins.assert_same_state()

    ranks(2, "shm").run(on_each_rank)


def test_a_collective_within_the_step_is_refused(ranks):
    def averages(self, x):
        dist.all_reduce(h := hidden(self, x))
        return h

    def on_each_rank():
        with pytest.raises(errors.UsageError, match="cannot call a collective"):
            Twins(functools.partial(Net, averages)).step(torch.randn(7, 6))

    ranks(2, "shm").run(on_each_rank)
