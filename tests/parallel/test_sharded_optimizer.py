"""Hand-annotated models, with `shard_optimizer` and `clip_grad_norm_`, against one process."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
from oarlock.base.errors import UsageError
from oarlock.distributed import Partial, ProcessMesh, Replicate, Shard
from oarlock.distributed import unshard_dtensor as whole

close = functools.partial(assert_close, rtol=1e-6, atol=1e-8)
near = functools.partial(assert_close, rtol=1e-4, atol=1e-6)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 12), nn.LayerNorm(12)
        self.q, self.k, self.v, self.out = (nn.Linear(12, 12, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(12, 13), nn.Linear(13, 12)
        self.frozen = nn.Linear(12, 12).requires_grad_(False)
        self.head = nn.Linear(12, 11, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        x = self.embed(tokens) + torch.arange(tokens.shape[1])[:, None] / 10  # a plain tensor
        q, k, v = (
            each(self.norm(x)).unflatten(-1, (6, 2)).transpose(1, 2)
            for each in (self.q, self.k, self.v)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        x = x + self.down(F.gelu(self.up(self.frozen(x))))
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


# The dim of each layer's weight that is sharded over the tensor axis. GPT-2 keeps its as [in, out].
SHARDINGS = {
    "plain": {"q": 0, "k": 0, "v": 0, "out": 1, "up": 0, "down": 1, "head": 0},
    "llama": dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), 0)
    | {"o_proj": 1, "down_proj": 1},
    "gpt2": {"c_fc": 1, "c_proj": 0, "c_attn": 1},
}


def check_step(model, reference, optimizers, close):
    for (name, expected), ours in zip(
        reference.named_parameters(), model.parameters(), strict=True
    ):
        assert (ours.grad is None) == (expected.grad is None), name
        if expected.grad is not None:
            close(whole(ours.grad), expected.grad)
    norm = dist.clip_grad_norm_(model.parameters(), 0.5)
    close(norm, nn.utils.clip_grad_norm_(reference.parameters(), 0.5))
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    close([whole(each) for each in model.parameters()], list(reference.parameters()))


@pytest.mark.quick_with(architecture="plain", grid=[[2, 0, 1]])
@pytest.mark.parametrize(
    ("architecture", "grid"),
    [
        *((each, [[0, 1], [2, 3]]) for each in SHARDINGS),
        *((each, [[2, 0, 1]]) for each in ("plain", "llama")),
        *((each, [[0], [1], [2]]) for each in ("plain", "gpt2")),
    ],
    ids=str,
)
def test_a_data_and_tensor_parallel_transformer(ranks, hugging_face, architecture, grid):
    mesh = ProcessMesh(grid, ["dp", "tp"])

    def shard_fn(name, layer, mesh):
        if (dim := SHARDINGS[architecture].get(name.rpartition(".")[2])) is not None:
            layer.weight = dist.shard_tensor(layer.weight, mesh, [Replicate(), Shard(dim)])

    def loss_of(model, tokens, labels):
        return (
            model(tokens, labels) if architecture == "plain" else model(tokens, labels=labels).loss
        )

    def on_each_rank():
        torch.manual_seed(0)
        is_plain = architecture == "plain"
        reference = Transformer().double() if is_plain else hugging_face(architecture)
        model = dist.shard_layer(copy.deepcopy(reference), mesh, shard_fn)
        make = functools.partial(torch.optim.AdamW, fused=True) if is_plain else torch.optim.SGD
        optimizers = [
            make(reference.parameters(), 0.01),
            dist.shard_optimizer(make(model.parameters(), 0.01)),
        ]
        for _ in range(2):
            for tokens, labels in (torch.randint(11, (2, rows, 5)) for rows in (6, 5)):
                labels[0, 2:] = -100
                (expected := loss_of(reference, tokens, labels)).backward()
                batch = (
                    dist.shard_tensor(each, mesh, [Shard(0), Replicate()])
                    for each in (tokens, labels)
                )
                (loss := loss_of(model, *batch)).backward()
                near(loss.item(), expected.item())
            check_step(model, reference, optimizers, close if is_plain else near)

    ranks(mesh.size, "shm").run(on_each_rank)


@pytest.mark.quick_with(backend="shm")
@pytest.mark.parametrize("meshes", [([0, 1], [2, 3]), ([2, 0, 1], [3, 1])], ids=str)
def test_a_model_may_cross_from_one_mesh_to_another(ranks, backend, meshes):
    first, second = map(ProcessMesh, meshes)

    def on_each_rank():
        torch.manual_seed(0)
        reference = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2)).double()
        model = copy.deepcopy(reference)
        dist.shard_layer(
            model[0], first, input_fn=lambda x, mesh: dist.shard_tensor(x[0], mesh, [Shard(0)])
        )
        dist.shard_layer(
            model[1],
            second,
            input_fn=lambda x, mesh: dist.reshard(x[0], mesh, [Shard(0)]),
            output_fn=lambda y, _: y.tanh(),
        )
        optimizers = [
            torch.optim.Adam(reference.parameters()),
            dist.shard_optimizer(torch.optim.Adam(model.parameters())),
        ]
        for x in torch.randn(3, 7, 3).double():
            reference(x).tanh().square().sum().backward()
            model(x).square().sum().backward()
            close(
                dist.clip_grad_norm_(model.parameters(), 1),
                nn.utils.clip_grad_norm_(reference.parameters(), 1),
            )
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for layer, expected, mesh in zip(model, reference, (first, second), strict=True):
            if dist.get_rank() in mesh:
                close(whole(layer.weight), expected.weight)

    ranks(4, backend).run(on_each_rank)


MESH = ProcessMesh([1, 2, 0])


def mixed_pair():
    """Weights sharded by rows, by columns, replicated, and plain."""
    torch.manual_seed(0)
    reference = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4))).double()
    model = copy.deepcopy(reference)
    for layer, placement in zip(model, (Shard(0), Shard(1), Replicate()), strict=False):
        layer.weight = dist.shard_tensor(layer.weight, MESH, [placement])
    return model, reference


def backward(model, reference):
    x = torch.randn(6, 4).double()
    reference(x).square().sum().backward()
    model(dist.shard_tensor(x, MESH, [Shard(0)])).square().sum().backward()


OPTIMIZERS = {
    **{name: {} for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD")},
    **{name: {} for name in ("Muon", "NAdam", "RAdam", "RMSprop", "Rprop")},
    "SGD": {"momentum": 0.9, "fused": True},
    "AdamW": {"amsgrad": True, "foreach": True},
}


@pytest.mark.quick_with(name="AdamW")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_with_groups_and_a_schedule(ranks, name):
    def on_each_rank():
        model, reference = mixed_pair()
        plain, inner = (
            getattr(torch.optim, name)(
                [{"params": each[:1].parameters(), "lr": 0.02}, {"params": each[1:].parameters()}],
                lr=0.01,
                **OPTIMIZERS[name],
            )
            for each in (reference, model)
        )
        optimizers = [plain, dist.shard_optimizer(inner)]
        schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in optimizers]
        for _ in range(3):
            backward(model, reference)
            check_step(model, reference, optimizers, close)
            for schedule in schedules:
                schedule.step()
        states = [
            [
                {key: whole(value) for key, value in state.items()}
                for _, state in sorted(each.state_dict()["state"].items())
            ]
            for each in optimizers
        ]
        close(*states)

    ranks(3, "shm").run(on_each_rank)


def test_asking_for_state_takes_no_step(ranks):
    def on_each_rank():
        model, reference = mixed_pair()
        optimizer = dist.shard_optimizer(torch.optim.AdamW(model.parameters(), weight_decay=1))
        assert optimizer.state_dict()["state"] == {}
        close([whole(each) for each in model.parameters()], list(reference.parameters()))

    ranks(3, "shm").run(on_each_rank)


def test_shard_fn_lays_out_the_state(ranks):
    def shard_fn(name, parameter, state):
        return dist.reshard(state, MESH, [Shard(0) if name == "exp_avg" else Shard(1)])

    def on_each_rank():
        model, reference = mixed_pair()
        optimizer = dist.shard_optimizer(torch.optim.Adam(model.parameters(), fused=True), shard_fn)
        optimizers = [optimizer, torch.optim.Adam(reference.parameters())]
        for _ in range(3):
            backward(model, reference)
            check_step(model, reference, optimizers, close)
        state = optimizer.state[model[2].weight]
        return (
            model[2].weight.placements
            + state["exp_avg"].placements
            + state["exp_avg_sq"].placements
        )

    assert ranks(3, "shm").run(on_each_rank)[0] == (Replicate(), Shard(0), Shard(1))


@pytest.mark.parametrize("steps_every_time", [True, False])
def test_gradient_accumulation_steps(ranks, steps_every_time):
    def on_each_rank():
        model, reference = mixed_pair()
        plain = torch.optim.Adam(reference.parameters())
        optimizer = dist.shard_optimizer(torch.optim.Adam(model.parameters()), None, 3)
        for index in range(1, 7):
            backward(model, reference)
            if index == 1:
                scaler = torch.amp.GradScaler("cpu")
                scaler.scale(torch.ones(()))
                with pytest.raises(RuntimeError, match="only after every 3"):
                    scaler.step(optimizer)
            for each in [plain, optimizer] if index % 3 == 0 else [optimizer] * steps_every_time:
                dist.clip_grad_norm_((reference if each is plain else model).parameters(), 0.1)
                each.step()
                each.zero_grad()
            close([whole(each) for each in model.parameters()], list(reference.parameters()))

    ranks(3, "shm").run(on_each_rank)


@pytest.mark.parametrize("order", [1, 2, 3.5, "inf"])
def test_clipping_counts_each_element_once(ranks, order):
    def on_each_rank():
        torch.manual_seed(0)
        grid = ProcessMesh([[0, 1], [2, 3]])
        layouts = [
            (grid, [Shard(0), Replicate()]),
            (grid, [Partial(), Shard(1)]),
            (MESH, [Replicate()]),
            (ProcessMesh([3, 2]), [Shard(0)]),
            None,
        ]
        plain, ours = ([nn.Parameter(torch.zeros(1, 5)) for _ in layouts] for _ in range(2))
        for index, layout in enumerate(layouts):
            gradient = plain[index].grad = torch.randn(1, 5)
            if layout:
                ours[index] = dist.shard_tensor(
                    ours[index], layout[0], [Replicate()] * layout[0].ndim
                )
            ours[index].grad = dist.shard_tensor(gradient, *layout) if layout else gradient.clone()
        norm = dist.clip_grad_norm_(ours + ours[:1], 0.5, order)
        assert_close(norm, nn.utils.clip_grad_norm_(plain, 0.5, order))
        assert_close(whole(ours[1].grad), plain[1].grad)
        ours[0].grad.to_local().fill_(torch.nan)
        with pytest.raises(RuntimeError, match="norm is nan"):
            dist.clip_grad_norm_(ours, 0.5, order, error_if_nonfinite=True)
        return norm.item()

    assert len(set(ranks(4, "shm").run(on_each_rank))) == 1


def test_clipping_covers_the_stages_that_a_rank_has_not_run(ranks):
    def on_each_rank():
        meshes, own = [ProcessMesh([0, 1]), ProcessMesh([2])], dist.get_rank() // 2
        weights = [dist.shard_tensor(nn.Parameter(torch.ones(3)), x, [Shard(0)]) for x in meshes]
        scale = nn.Parameter(torch.ones(3))
        (whole(weights[own]) * (scale if own else 1)).sum().backward()
        assert_close(dist.clip_grad_norm_([*weights, scale], 1.5), torch.tensor(3.0))
        assert_close(whole(weights[own].grad), torch.full([3], 0.5))

    ranks(3, "shm").run(on_each_rank)


def test_an_overflow_in_one_stage_makes_every_stage_skip(ranks):
    def train(is_sharded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        if is_sharded:
            dist.shard_layer(model[0], ProcessMesh([0, 1]))
            dist.shard_layer(
                model[1],
                ProcessMesh([2]),
                input_fn=lambda inputs, mesh: [dist.reshard(inputs[0], mesh, [Replicate()])],
            )
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        for overflowing in (None, model[0], model[1], None):
            scaler.scale(model(torch.randn(6, 4)).square().mean()).backward()
            if overflowing:
                overflowing.bias.grad.mul_(torch.inf)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        weights = [each.detach() for each in model.parameters()]
        if is_sharded:
            weights = [dist.reshard(x, ProcessMesh([0, 1, 2]), [Replicate()]) for x in weights]
        return [*map(whole, weights)], scaler.get_scale()

    ranks(3, "shm").run(lambda: near(train(is_sharded=True), train(is_sharded=False)))


@pytest.mark.parametrize("habit", ["scaler", "plain parameter", "one stage's parameter"])
def test_what_stages_with_their_own_optimizers_cannot_agree_on_is_refused(ranks, habit):
    def on_each_rank():
        torch.manual_seed(0)
        meshes, own = [ProcessMesh([0, 1]), ProcessMesh([2])], dist.get_rank() // 2
        stages = [dist.shard_layer(nn.Linear(4, 4), each) for each in meshes]
        gain = nn.Parameter(torch.ones(4), requires_grad=habit != "scaler")
        gain.no_sync = habit == "one stage's parameter"
        optimizer = torch.optim.SGD([*stages[own].parameters(), gain], 0.1)
        scaler = torch.amp.GradScaler("cpu", enabled=habit == "scaler")
        first, last = (gain if own == each else 1 for each in range(2))
        hidden = dist.reshard(stages[0](torch.ones(3, 4)) * first, meshes[1], [Replicate()])
        scaler.scale((stages[1](hidden) * last).sum()).backward()
        if gain.no_sync:
            scaler.step(optimizer)
            assert not gain.eq(1).all()
        else:
            with pytest.raises(UsageError, match=r"GradScaler cannot|A stage trains"):
                scaler.step(optimizer)

    ranks(3, "shm").run(on_each_rank)
