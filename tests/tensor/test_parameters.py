"""Scripts read and write sharded parameters with the results of one process."""

import collections
import copy
import io
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.nn.utils import parameters_to_vector, parametrize, prune, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import oarlock
import oarlock.distributed as dist
from oarlock.distributed import ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole
from oarlock.tensor import aliases

ZERO_3 = {"sharding": {"enable": True, "stage": 3}}
STRATEGIES = {
    "captured": ZERO_3,
    "eager": ZERO_3 | {"full_graph": False},
    "pipeline": {"pipeline": True},
}
WAYS = [*STRATEGIES, "shard_layer"]


def build():
    torch.manual_seed(0)
    widths = (7, 13, 13, 13, 5)
    layers = [(nn.Linear(*each), nn.Tanh()) for each in itertools.pairwise(widths)]
    return nn.Sequential(*(each for pair in layers for each in pair)).double()


class Step(collections.namedtuple("Step", "run optimizer")):
    def __call__(self):
        return self.run()


def trainer(way, model, loss=F.mse_loss):
    """Shards the model, and returns a function that takes one step."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(12, width, generator=generator).double() for width in (7, 5))
    if way in (*STRATEGIES, "whole"):
        strategy = dist.Strategy(STRATEGIES.get(way, {}))
        step = dist.to_static(model, [(x, y)], loss, optimizer, strategy)
        return Step(lambda: step(x, y).item(), optimizer)
    if way == "shard_layer":

        def shard_fn(name, layer, mesh):
            if name in ("0", "2", "6"):
                layer.weight = dist.shard_tensor(layer.weight, mesh, [Shard(int(name == "2"))])

        dist.shard_layer(
            model, ProcessMesh([2, 0, 1] if dist.get_world_size() > 1 else [0]), shard_fn
        )

    def by_hand():
        (value := loss(model(x), y)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return Step(by_hand, optimizer)


def weights(model):
    return [whole(each.detach()).clone() for each in model.parameters()]


def assign_data(model, shard):
    step = shard()
    for _ in range(2):
        for each in model.parameters():
            each.data = each.data * 0.5 + 0.1
        yield step()
    for each in model.parameters():
        each.data = torch.randn(each.shape, dtype=each.dtype)
    yield weights(copy.deepcopy(model)), step(), step()
    with torch.no_grad():
        model[0].weight.set_(torch.randn(13, 7).double())
        kept = torch.empty(0).double().set_(model[2].weight)
    yield step(), step(), kept


def swap_in_an_average(model, shard):
    shadow = [each.detach().clone() for each in model.parameters()]
    step = shard()
    for _ in range(3):
        yield step()
        backup = [each.data for each in model.parameters()]
        for average, each in zip(shadow, model.parameters(), strict=True):
            average.mul_(0.9).add_(each.data, alpha=0.1)
            each.data = average
        yield weights(model)
        for old, each in zip(backup, model.parameters(), strict=True):
            each.data = old
    yield shadow


def through_a_vector(model, shard):
    step = shard()
    vector = parameters_to_vector(model.parameters()).detach() * 0.5
    vector_to_parameters(vector, model.parameters())
    yield step(), whole(vector).clone()  # the parameters lie in it
    vector += 0.25
    yield weights(model), step(), weights(copy.deepcopy(model))


def write_to_what_was_assigned(model, shard):
    step = shard()
    for each in model.parameters():
        each.data = fresh = torch.empty(each.shape, dtype=each.dtype)
        nn.init.normal_(fresh, std=0.3)
    del fresh
    yield step(), step()


def write_through_views(model, shard):
    step = shard()
    row, column = model[0].weight.data[8], model[2].weight.data[:, 3]
    yield step()
    with torch.no_grad():
        model[0].weight[0].zero_()
        model[0].weight[-3:] = model[0].weight[:-3].mean(0)
        model[2].weight.diagonal().add_(1)
        model[2].weight.view(-1)[::7] = 0.5
        model[4].weight.fill_diagonal_(0.2)
        model[2].weight.t()[2].mul_(2)
        model[4].weight[[1, 11]] = 0.1
        model[4].weight[model[4].weight.abs() < 0.1] = 0
        model[6].weight.data.index_fill_(1, torch.tensor([0, 12]), 0.3)
        for index, part in enumerate(model[6].bias.chunk(2)):
            part.fill_(index)
        row += 1
    yield whole(column).clone(), step(), whole(row), whole(column)


def initialize_anew(model, shard):
    step = shard()
    torch.manual_seed(5)
    model[0].reset_parameters()
    nn.init.orthogonal_(model[2].weight)
    nn.init.trunc_normal_(model[4].weight, std=0.3)
    nn.init.eye_(model[6].weight)
    for each in model.parameters():
        each.data.add_(torch.randn_like(each), alpha=0.01).clamp_(-0.5, 0.5)
    yield step()


def average_models(model, shard):
    before = AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    teacher = copy.deepcopy(model).requires_grad_(False)
    step = shard()
    after = AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        yield step()
        for each in (*before, *after):
            each.update_parameters(model)
        for old, new in zip(teacher.parameters(), model.parameters(), strict=True):
            old.data = old.data * 0.5 + new.data * 0.5
    yield [weights(each) for each in (*before, *after)], teacher(torch.ones(7).double())


def keep_parameters_from_before(model, shard):
    kept, state = list(model.parameters()), model.state_dict()
    step = shard()
    for _ in range(2):
        yield step()
        for each in kept:
            each.data.clamp_(-0.2, 0.2)
    yield [whole(each.detach()) for each in kept], [each.shape for each in kept], dict(state)


def penalize_kept_parameters(model, shard):
    kept = list(model.parameters())
    step = shard(lambda out, y: F.mse_loss(out, y) + sum(each.square().sum() for each in kept))
    yield step(), step()


def read(model, shard):
    step = shard()
    yield step()
    yield [(each.norm().item(), each.abs().max().item()) for each in model.parameters()]
    yield whole(sum(each.square().sum() for each in model.parameters())).detach()
    yield whole(model(torch.ones(3, 7).double())).detach()
    twin = copy.deepcopy(model)
    twin[4].weight.data[12, 12] = 3
    yield list(map(torch.equal, model.parameters(), twin.parameters()))
    yield list(map(torch.allclose, model.parameters(), twin.parameters()))


def load_plain_weights(model, shard):
    plain = build()
    step = shard()
    yield step()
    plain.load_state_dict(model.state_dict())
    model.load_state_dict(build().state_dict())
    yield weights(plain), step()


def update_inside_forward(model, shard):
    def drift(layer, _):
        with torch.no_grad():
            layer.weight.mul_(0.9)
            layer.weight[3] = 0
        layer.bias.data.add_(0.1)

    model[2].requires_grad_(False).register_forward_pre_hook(drift)
    step = shard()
    yield step(), step(), step()


def grow_a_layer(model, shard):
    step = shard()
    yield step()
    model[0].weight.data = torch.cat([model[0].weight.data, torch.ones(4, 7).double()])
    model[0].bias.data = torch.cat([model[0].bias.data, torch.ones(4).double()])
    model[2].weight.data = F.pad(model[2].weight.data, (0, 4), value=0.1)
    step.optimizer.state.clear()
    yield step(), step()


def prune_and_parametrize(model, shard):
    prune.l1_unstructured(model[0], "weight", 0.3)
    step = shard()
    yield step()
    prune.remove(model[0], "weight")
    prune.ln_structured(model[2], "weight", 0.25, 2, 0)
    parametrize.register_parametrization(model[4], "weight", nn.Tanh())
    yield step(), step()


def tie_and_add_layers(model, shard):
    step = shard()
    yield step()
    model[4].weight = model[2].weight
    yield step()
    model.insert(4, new := copy.deepcopy(model[2]))
    step.optimizer.add_param_group({"params": new.parameters()})
    yield step(), step()


def tie_by_data(model, shard):
    model[2].weight.requires_grad_(False).data = model[4].weight.data
    model[2].bias.data = model[4].bias.data
    step = shard()
    yield step(), step()


def move_a_model_with_hooks(model, shard):
    step = shard()
    yield step()
    model[2].weight.register_hook(lambda gradient: gradient * 3)
    model[6].bias.register_hook(torch.zeros_like)
    model[2].weight.decays = 0
    model.cpu()
    yield step(), model[2].weight.decays


def cast_between_steps(model, shard):
    step = shard()
    yield step()
    model.zero_grad(set_to_none=False)
    model.half().double()
    yield step()


def work_in_inference_mode(model, shard):
    step = shard()
    yield step()
    with torch.inference_mode():
        best, weight = copy.deepcopy(model.state_dict()), model[2].weight
        yield [whole(x).clone() for x in (weight.reshape(-1)[5:9], weight.narrow(0, 3, 9) @ weight)]
        weight[0].zero_()
        weight.data[:, 3] = 1
    yield step()
    model.load_state_dict(best)
    yield step()


def tie_a_frozen_transpose_after_sharding(model, shard):
    model[4].requires_grad_(False)
    step = shard()
    yield step()
    model[4].weight.data = model[2].weight.data.t()
    model[0].weight.data = model[0].weight.data.flip(0).t().t()
    yield step(), step(), step()


SCRIPTS = [
    tie_a_frozen_transpose_after_sharding,
    *(assign_data, swap_in_an_average, through_a_vector, write_to_what_was_assigned),
    *(write_through_views, initialize_anew, average_models, keep_parameters_from_before),
    *(penalize_kept_parameters, read, load_plain_weights, update_inside_forward, grow_a_layer),
    *(prune_and_parametrize, tie_and_add_layers, tie_by_data),
    *(move_a_model_with_hooks, cast_between_steps, work_in_inference_mode),
]


def observed(script, way):
    model = build()

    def shard(*loss):
        step = trainer(way, model, *loss)
        torch.manual_seed(2)
        return step

    seen = list(script(model, shard))
    return seen, weights(model)


@pytest.mark.quick_with(way="captured")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_has_the_effect_that_it_has_in_one_process(ranks, script, way):
    expected = observed(script, "plain")
    if (script, way) == (initialize_anew, "shard_layer"):  # Its tensors draw by element.
        (expected,) = ranks(1).run(observed, script, way)
    for each in ranks(3, "shm").run(observed, script, way):
        assert_close(each, expected)


def test_a_step_updates_weights_that_lie_in_one_vector(ranks):
    def run(way):
        trainer(way, model := build())
        step = trainer("captured" if way == "shard_layer" else way, model)
        vector_to_parameters(parameters_to_vector(model.parameters()).detach(), model.parameters())
        return step(), step(), weights(model)

    assert_close(ranks(3, "shm").run(run, "shard_layer"), [run("plain")] * 3)


@pytest.mark.quick_with(way="pipeline")
@pytest.mark.parametrize("way", STRATEGIES)
def test_a_weight_may_be_the_transpose_of_another(ranks, way):
    def run(way):
        model = build()
        model[4].weight.data = model[2].weight.data.t()
        step = trainer(way, model)
        return step(), step(), weights(model)

    assert_close(ranks(3, "shm").run(run, way), [run("plain")] * 3)


@pytest.mark.parametrize("way", ["whole", "captured"])
def test_a_weight_may_be_transposed_in_its_own_memory(ranks, way):
    def transpose(model, shard):
        step = shard()
        yield step(), step()
        model[2].weight.data = model[2].weight.data.t()
        yield step(), step(), step()

    assert_close(ranks(3, "shm").run(observed, transpose, way), [observed(transpose, "plain")] * 3)


def test_a_lazy_models_weights_stay_in_one_memory(ranks):
    def run(way):
        with oarlock.LazyGuard():
            model = build()
            model[4].weight.data = model[2].weight.data
        step = trainer(way, model)
        return step(), step(), weights(model)

    assert_close(ranks(3, "shm").run(run, "captured"), [run("plain")] * 3)


def test_a_model_may_change_between_merged_steps(ranks):
    def run(is_sharded):
        model, x = build().float(), torch.randn(6, 7)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        strategy = dist.Strategy(ZERO_3 | {"gradient_merge": {"enable": True, "k_steps": 2}})
        step = is_sharded and dist.to_static(model, None, torch.sum, optimizer, strategy)
        step(x) if step else (model(x).sum() / 2).backward()
        prune.l1_unstructured(model.double()[0], "weight", 0.3)
        model[2].requires_grad_(False)
        step(x.double()) if step else ((model(x.double()).sum() / 2).backward(), optimizer.step())
        return weights(model)

    assert_close(ranks(3, "shm").run(run, True), [run(False)] * 3, rtol=1e-5, atol=1e-6)


@pytest.mark.quick_with(ways=("captured", "pipeline"))
@pytest.mark.parametrize("ways", [("captured", "pipeline"), ("pipeline", "whole")])
def test_two_steps_with_other_plans_take_turns(ranks, ways):
    def run(ways):
        kept = list((model := build()).parameters())
        steps = [trainer(way, model) for way in ways]
        for _ in range(3):
            yield [step() for step in steps]
            for each in kept:
                each.data.clamp_(-0.3, 0.3)

    expected = list(run(["plain"] * 2))
    assert_close(ranks(3, "shm").run(lambda: list(run(ways))), [expected] * 3)


def test_two_stages_cannot_train_one_memory(ranks):
    def on_each_rank():
        step = trainer("pipeline", model := build())
        model[4].bias.data = model[0].bias.data
        with pytest.raises(oarlock.OarlockError, match="assign the parameter itself"):
            step()

    ranks(3, "shm").run(on_each_rank)


def test_a_stage_keeps_no_copy_of_its_weights(ranks):
    def on_each_rank():
        trainer("pipeline", model := build())()
        return sum(len(aliases._links_of(each)) for each in model.parameters())

    assert ranks(3, "shm").run(on_each_rank) == [0] * 3


def test_data_may_be_assigned_inside_forward(ranks):
    def assign_inside_forward(model, shard):
        def drift(layer, _):
            layer.bias.data = layer.bias.data * 0.5 + 0.1

        model[2].register_forward_pre_hook(drift)
        step = shard()
        yield step(), step()

    expected = observed(assign_inside_forward, "plain")
    assert_close(ranks(3, "shm").run(observed, assign_inside_forward, "captured"), [expected] * 3)


@pytest.mark.parametrize("way", ["captured", "pipeline"])
def test_saving_a_part_of_a_model_is_refused(ranks, way):
    def on_each_rank():
        trainer(way, model := build())()
        for save in (pickle.dump, torch.save):
            with pytest.raises(oarlock.OarlockError, match="gather_model"):
                save(model.state_dict(), io.BytesIO())
        with pytest.raises(oarlock.OarlockError, match="unshard_dtensor"):
            model[0].weight.detach().cpu().numpy()

    ranks(3, "shm").run(on_each_rank)


def test_replicated_weights_are_saved_as_plain_ones(ranks):
    def on_each_rank():
        model = dist.shard_layer(build(), ProcessMesh(range(3)))
        torch.save(model.state_dict(), file := io.BytesIO())
        return file.getvalue()

    saved = torch.load(io.BytesIO(ranks(3, "shm").run(on_each_rank)[0]))
    assert_close(saved, build().state_dict())


def test_unseeded_ranks_start_from_the_first_ranks_weights(ranks):
    def on_each_rank():
        torch.manual_seed(dist.get_rank())
        model, mesh = nn.Linear(4, 5), ProcessMesh([2, 0, 1])
        model.register_buffer("table", torch.randn(3))
        own = copy.deepcopy(model.state_dict())
        model.weight = dist.shard_tensor(model.weight, mesh, [Shard(0)])
        dist.shard_layer(model, mesh)
        with pytest.raises(oarlock.OarlockError, match="than on rank 2"):
            dist.shard_tensor(torch.randn(6, 2), mesh, [Shard(0)])
        return own, {name: whole(each) for name, each in model.state_dict().items()}

    results = ranks(3, "shm").run(on_each_rank)
    assert_close([shared for _, shared in results], [results[2][0]] * 3)


def test_a_copy_keeps_its_gradients_in_the_layout_of_its_weights(ranks):
    def on_each_rank():
        mesh, plain, x = ProcessMesh(range(3)), build(), torch.randn(8, 7).double()
        model = copy.deepcopy(dist.shard_layer(build(), mesh))
        model(dist.shard_tensor(x, mesh, [Shard(0)])).square().mean().backward()
        plain(x).square().mean().backward()
        assert_close(model[0].weight.grad.to_local(), plain[0].weight.grad)

    ranks(3, "shm").run(on_each_rank)


def test_a_rank_outside_a_mesh_cannot_read(ranks):
    def on_each_rank():
        value = whole(dist.shard_tensor(torch.ones(5), ProcessMesh([0, 1]), [Shard(0)]))
        if dist.get_rank() < 2:
            return value.sum().item()
        for reading in (lambda: value.sum().item(), lambda: torch.zeros(5).copy_(value)):
            with pytest.raises(oarlock.OarlockError, match="Rank 2 is outside"):
                reading()
        return None

    assert ranks(3, "shm").run(on_each_rank) == [5, 5, None]


def test_pytorchs_own_gathers_give_another_stages_weight_whole_or_raise(ranks):
    def on_each_rank():
        trainer("pipeline", model := build())()
        weight, refused = model[0].weight, 0
        reads = [
            lambda: weight.full_tensor(),
            lambda: (copy.deepcopy(weight).data * 1).full_tensor(),
            lambda: model.state_dict()["0.weight"].full_tensor(),
            lambda: weight.redistribute(placements=[Replicate()]).to_local(),
        ]
        expected = whole(weight)
        for read in reads:
            if weight.to_local().numel():
                assert_close(read(), expected)
                continue
            with pytest.raises(oarlock.OarlockError, match="unshard_dtensor"):
                read()
            refused += 1
        with pytest.raises(oarlock.OarlockError, match="gather_model"):
            get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        with pytest.raises(RuntimeError, match="tolist"):
            weight.tolist()
        return refused

    assert sorted(ranks(3, "shm").run(on_each_rank)) == [0, 4, 4]


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["captured", "pipeline", "shard_layer"])
def test_a_sharded_model_can_be_compiled(ranks, way):
    def run(way):
        trainer(way, model := build())()
        compiled, results = torch.compile(model, backend="aot_eager"), []
        for size in (4, 5):
            model.zero_grad()
            (
                loss := F.mse_loss(
                    compiled(torch.ones(size, 7).double()), torch.ones(size, 5).double()
                )
            ).backward()
            results += [whole(loss).detach(), *(whole(each.grad) for each in model.parameters())]
        return results

    assert_close(ranks(3, "shm").run(run, way), [run("plain")] * 3)


@pytest.mark.thorough
@pytest.mark.parametrize("way", ["captured", "pipeline"])
def test_a_language_model_generates_and_says_how_to_save(ranks, hugging_face, tmp_path, way):
    def on_each_rank():
        torch.manual_seed(0)
        model, ids = hugging_face("gpt2"), torch.randint(11, (6, 4))
        optimizer, strategy = torch.optim.SGD(model.parameters()), dist.Strategy(STRATEGIES[way])
        step = dist.to_static(model, None, lambda out: out.loss, optimizer, strategy)
        step(input_ids=ids, labels=ids, use_cache=False)
        texts = []
        for each in (model, step.gather_model()):
            torch.manual_seed(1)
            texts.append(each.generate(ids[:2], max_new_tokens=3, do_sample=True).tolist())
        assert texts[0] == texts[1]
        if dist.get_rank() == 0:
            with pytest.raises(oarlock.OarlockError, match="gather_model"):
                model.save_pretrained(tmp_path)

    ranks(2, "shm").run(on_each_rank)


@pytest.mark.parametrize("stage", [1, 3])
def test_tying_two_trained_weights_by_data_after_sharding_is_refused(ranks, stage):
    def on_each_rank():
        model, x = build(), torch.ones(6, 7).double()
        strategy = dist.Strategy({"sharding": {"enable": True, "stage": stage}})
        step = dist.to_static(
            model, None, torch.sum, torch.optim.Adam(model.parameters()), strategy
        )
        step(x)
        model[4].weight.data = model[2].weight.data.t()
        with pytest.raises(oarlock.OarlockError, match="assign the parameter itself"):
            step(x)

    ranks(3, "shm").run(on_each_rank)


def shard_weight(dim):
    def shard_fn(_, layer, mesh):
        layer.weight = dist.shard_tensor(layer.weight, mesh, [Shard(dim)])

    return shard_fn


def test_ties_hooks_and_gradients_outlast_sharding_one_layer_at_a_time(ranks):
    def train(dims=(), ties_late=False):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7))
        model[1].weight = model[0].weight
        model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.2, 0.2))
        model[1].bias.register_post_accumulate_grad_hook(lambda x: x.grad.neg_() is None or None)
        model(torch.arange(3)).sum().backward()
        for layer, dim in zip(model, dims, strict=False):
            if ties_late:
                model[1].weight = model[0].weight
            dist.shard_layer(
                layer, ProcessMesh([0, 1, 2]), None if dim is None else shard_weight(dim)
            )
        optimizer = torch.optim.SGD(model.parameters(), 0.3)
        for ids in torch.arange(10).view(2, 5) % 7:
            model(ids).square().mean().backward()
            optimizer.step()
        return weights(model), [whole(each.grad) for each in model.parameters()]

    def on_each_rank():
        for dims in (None, None), (0, 0), (1, None):
            assert_close(train(dims), train())
        assert_close(train((0, 1), ties_late=True), train())
        with pytest.raises(oarlock.OarlockError, match="Tied weights are one tensor"):
            train((0, 1))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.quick_with(way="shard_layer")
@pytest.mark.parametrize("way", ["captured", "shard_layer"])
def test_a_parameter_keeps_the_scripts_attributes(ranks, way):
    def on_each_rank():
        model = build()
        model[0].weight._no_weight_decay = True
        trainer(way, model)()
        assert hasattr(model[0].weight, "placements")
        assert model[0].weight._no_weight_decay

    ranks(3, "shm").run(on_each_rank)
