"""A step's random values are the same under any plan, on any number of ranks, in either way."""

import functools

import pytest
import torch
import torch.nn.functional as F
import zoo
from random_operators import INDEXED, WHOLE, attention, drop_path
from torch import nn
from torch.testing import assert_close
from twins import ZERO, Net, Twins, energy, tensor_parallel

import oarlock.distributed as dist
from oarlock.base.random import draw_seed
from oarlock.runtime.plain_draws import drawing_as_a_step

WAYS = pytest.mark.parametrize("full_graph", [True, False], ids=["captured", "eager"])


class DrawingTwins(Twins):
    """The plain twin draws every tensor whole, under the seed that the step is about to take."""

    def train(self, x):
        with torch.random.fork_rng([]):
            seed = draw_seed()
        self._theirs.zero_grad()
        with drawing_as_a_step(seed, x.device):
            (expected := self._loss(self.plain(x))).backward()
        self._theirs.step()
        assert_close(self.step(x), expected, rtol=1e-4, atol=1e-5)
        self.ways.append(self.step.is_captured)


def batch(samples, length=4):
    return torch.linspace(-2, 2, samples * length * 6).sin().view(samples, length, 6)


def with_all(operators):
    def forward(self, x):
        hidden = self.second(self.first(x).tanh())
        return torch.stack([each(hidden) for each in operators.values()], 1)

    return functools.partial(Net, forward)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 9), nn.Linear(9, 6)

    def forward(self, x):
        hidden = F.dropout(self.first(attention(x)).tanh(), 0.2, self.training)
        return x + drop_path(self.second(hidden + torch.randn_like(hidden) / 9))


def blocks():
    return nn.Sequential(*(Block() for _ in range(4)))


def all_tensor_parallel(model):
    for each in model:
        tensor_parallel(each)


def pipeline(**settings):
    return {"pipeline": {"enable": True, **settings}}


@WAYS
@pytest.mark.quick_with(size=3)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_random_operator(ranks, size, full_graph):
    def on_each_rank():
        twins = DrawingTwins(with_all(INDEXED | WHOLE), full_graph=full_graph, **ZERO[3])
        for _ in range(2):
            twins.train(batch(7))
        twins.assert_same_state()

    ranks(size, "shm").run(on_each_rank)


PLANS = {
    "data parallel": {},
    "zero": ZERO[3],
    "tensor parallel": {"annotate": all_tensor_parallel},
    "recomputed": {"recompute": True, **ZERO[2]},
    "searched": {"auto_mode": "full"},
    "selective": {"recompute": {"enable": True, "granularity": "selective"}},
}


@WAYS
@pytest.mark.quick_with(plan="tensor parallel", size=2)
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("plan", PLANS)
def test_any_plan_with_changing_shapes(ranks, plan, size, full_graph):
    def on_each_rank():
        twins = DrawingTwins(blocks, full_graph=full_graph, **PLANS[plan])
        for shape in ((6, 4), (7, 5), (5, 3)):
            twins.train(batch(*shape))
        twins.assert_same_state()

    ranks(size, "shm").run(on_each_rank)


@pytest.mark.quick_with(schedule="1F1B", size=2)
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("schedule", ["FThenB", "1F1B", "VPP", "ZBH1"])
def test_micro_batches_and_pipelines(ranks, schedule, size):
    def on_each_rank():
        settings = {"schedule_mode": schedule, "vpp_degree": 1 + (schedule == "VPP")}
        settings = pipeline(accumulate_steps=4, pp_degree=min(size, 2), **settings)
        twins = DrawingTwins(blocks, recompute=schedule == "FThenB", **settings)
        for shape in ((8, 4), (8, 4), (11, 5), (14, 3)):
            twins.train(batch(*shape))
        twins.assert_same_state()
        assert all(twins.ways)

    ranks(size, "shm").run(on_each_rank)


@pytest.mark.thorough
def test_every_operator_that_micro_batches_can_take(ranks):
    def on_each_rank():
        operators = INDEXED | {name: WHOLE[name] for name in ("randperm", "gamma", "complex")}
        twins = DrawingTwins(with_all(operators), **pipeline(accumulate_steps=3, pp_degree=1))
        twins.train(batch(7))
        twins.assert_same_state()

    ranks(2, "shm").run(on_each_rank)


@WAYS
@pytest.mark.thorough
def test_a_grid_of_ranks_and_heads_in_groups(ranks, full_graph):
    def build():
        return nn.TransformerEncoderLayer(6, 2, 8, dropout=0.3, batch_first=True)

    def annotate(model):
        mesh = dist.ProcessMesh([[0, 1], [2, 3]])
        for layer, dim in ((model.linear1, 0), (model.linear2, 1), (model.self_attn.out_proj, 1)):
            placements = [dist.Replicate(), dist.Shard(dim)]
            layer.weight = dist.shard_tensor(layer.weight, mesh, placements)

    def on_each_rank():
        twins = DrawingTwins(build, annotate, full_graph=full_graph)
        twins.train(batch(5))
        twins.assert_same_state()

    ranks(4, "shm").run(on_each_rank)


@WAYS
@pytest.mark.thorough
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_dropout_inside_recurrent_layers(ranks, layer, full_graph):
    def build():
        return layer(6, 5, 2, batch_first=True, dropout=0.4), lambda outputs: energy(outputs[0])

    def on_each_rank():
        twins = DrawingTwins(build, full_graph=full_graph, **ZERO[3])
        twins.train(batch(7, 2))
        twins.assert_same_state()

    ranks(3, "shm").run(on_each_rank)


def dropping(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 6), nn.Dropout())
    return model, dist.to_static(model, None, energy, zoo.sgd(model), dist.Strategy(settings))


def test_a_job_may_switch_ways_and_its_ranks_may_have_other_seeds(ranks):
    def losses(switches):
        (model, step), found, ways = dropping(auto_mode="full", use_cache=False), [], []
        torch.manual_seed(dist.get_rank())
        for index in range(4):
            hook = switches and index % 2 and model[0].register_forward_hook(lambda *_: print())
            found.append(step(batch(7)))
            ways.append(step.is_captured)
            hook and hook.remove()
        assert len(set(ways)) == 1 + switches
        return found

    expected = ranks(1).run(losses, False)[0]
    assert_close(ranks(3, "shm").run(losses, True), [expected] * 3)


@WAYS
def test_the_scripts_generator_governs_the_steps(ranks, full_graph):
    def on_each_rank():
        strategy = dist.Strategy({"full_graph": full_graph})
        model = nn.Sequential(nn.Linear(6, 9), nn.Dropout())
        step = dist.to_static(model, None, lambda y: (y.sum(), {"y": y}), zoo.sgd(model), strategy)

        def mask():
            return (step(batch(7))[1]["y"] != 0).flatten().tolist()

        torch.manual_seed(5)
        first, state, second = mask(), torch.get_rng_state(), mask()
        assert first != second
        torch.manual_seed(5)
        with torch.random.fork_rng([]):
            assert mask() == first
        assert mask() == first
        torch.manual_seed(6)
        assert mask() not in (first, second)
        torch.set_rng_state(state)
        assert mask() == second

    ranks(2, "shm").run(on_each_rank)


@WAYS
def test_inference_mode_changes_no_mask(ranks, full_graph):
    def on_each_rank():
        model = Net(lambda self, x: F.dropout(self.first(x)))
        step = dist.to_static(model, None, None, None, dist.Strategy({"full_graph": full_graph}))
        step.predict()
        with torch.random.fork_rng([]):
            expected = step(batch(7))
        with torch.inference_mode():
            assert_close(step(batch(7)), expected)

    ranks(2, "shm").run(on_each_rank)


def test_a_state_that_the_model_restores_gives_pytorchs_values(ranks):
    state = torch.Generator().manual_seed(3).get_state()

    def noisy(self, x):
        torch.set_rng_state(state)
        return F.dropout(self.first(x))

    def on_each_rank():
        twins = Twins(functools.partial(Net, noisy))
        twins.train(batch(7))
        twins.assert_same_state()

    ranks(2, "shm").run(on_each_rank)


@WAYS
def test_probabilities_out_of_range_are_refused(ranks, full_graph):
    def on_each_rank():
        forward = lambda self, x: self.first(x) * torch.bernoulli(self.first(x).detach() + 5)  # noqa: E731
        twins = Twins(functools.partial(Net, forward), full_graph=full_graph or None)
        with pytest.raises(RuntimeError, match="between 0 and 1"):
            twins.step(batch(7))

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.quick_with(sizes=(2, 3))
@pytest.mark.parametrize("sizes", [(2, 3), (3, 1), (1, 2)])
def test_a_job_resumes_on_another_number_of_ranks(ranks, tmp_path, sizes):
    def train(folder, until, **settings):
        _, step = dropping(**settings)
        checkpointer = dist.Checkpointer(tmp_path / folder, step=step)
        losses = [step(batch(7)) for _ in range(checkpointer.resume(), until)]
        checkpointer.save(until)
        return losses

    unbroken = ranks(1).run(train, "unbroken", 4)[0]
    before = ranks(sizes[0], "shm").run(train, "broken", 2, **ZERO[3])[0]
    after = ranks(sizes[1], "shm").run(train, "broken", 4, full_graph=False)[0]
    assert_close(before + after, unbroken)
