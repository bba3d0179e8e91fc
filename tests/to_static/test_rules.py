"""Every rule, under every option that it offers, against the unsharded operator."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import fx

from oarlock.program import turns
from oarlock.program.capture import LOSS_WEIGHT, capture
from oarlock.program.program import is_item, operands
from oarlock.program.source import call
from oarlock.spmd.flow import Flow
from oarlock.spmd.micro_batches import with_separable_sums
from oarlock.spmd.placement import PARTIAL, Cut, Seat, cut_of
from oarlock.spmd.rules.rule import RULES, Local

aten = torch.ops.aten
MATRIX, CUBE, IMAGE, HEADS = (6, 7), (6, 7, 12), (6, 6, 4, 4), (3, 6, 7, 4)


def ids(*shape, below=6):
    return torch.arange(torch.Size(shape).numel()).view(shape) * 5 % below


def written(x, y):
    x = x.clone()
    x[:, 1:3] = y[:, :2]
    x[2] += y[0]
    return x.masked_fill_(y > 1, torch.tensor(2.0)).masked_fill_(y < -1, 3).mul_(2)


def activations(x):
    kinds = "leaky_relu elu softplus mish hardtanh hardswish hardsigmoid gelu silu relu"
    return [getattr(F, each)(x) for each in kinds.split()]


def losses(x, y):
    kinds = F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss
    chances = x.sigmoid(), y.detach().sigmoid()
    binary = F.binary_cross_entropy(*chances), F.binary_cross_entropy_with_logits(*chances)
    return *(each(x, y.detach()) for each in kinds), *binary


def reductions(x):
    kinds = "sum amax amin max min argmax argmin logsumexp var std cumsum sort"
    results = [getattr(x, each)(1) for each in kinds.split()]
    others = torch.var_mean(x, (0, 2), keepdim=True), x.norm(dim=-1), x.topk(2), x.sort(stable=True)
    return results, others, x.mean(), (x > 0).any(0), (x > 0).all(0), x.detach().cumprod(1)


def pooled(x):
    pools = F.max_pool2d(x, 2), F.avg_pool2d(x, 2), F.adaptive_avg_pool2d(x, 3)
    resized = [
        F.interpolate(x, scale_factor=2, mode=each) for each in ("nearest", "bilinear", "bicubic")
    ]
    return pools, resized, F.pad(x, (1, 1, 1, 1), "reflect")


def random(x):
    draws = torch.rand(6), torch.randn(6), torch.rand_like(x), torch.randn_like(x)
    fills = torch.empty(6).uniform_(), torch.empty(6).normal_(), x.detach().sigmoid().bernoulli()
    return draws, fills, F.dropout(x), torch.native_dropout(x, 0.5, True)[0]


def likelihoods(x, image):
    plain = [
        F.cross_entropy(x, ids(6), ignore_index=5, reduction=r) for r in ("mean", "sum", "none")
    ]
    return (
        plain,
        F.cross_entropy(x, ids(6), torch.arange(7.0).double()),
        F.cross_entropy(image, ids(6, 4, 4)),
    )


attention = F.scaled_dot_product_attention
EXAMPLES = {
    "arithmetic": (
        lambda x, y: (x + y, x - 2 * x, x * y, x / y, -x + 1, torch.rsub(x, y)),
        MATRIX,
        (7,),
    ),
    "casts": (lambda x: (x.float(), x.long(), x.detach() // 2, x.lerp(x * 2, 0.3)), MATRIX),
    "activations": (activations, MATRIX),
    "prelu": (F.prelu, IMAGE, (6,)),
    "losses": (losses, MATRIX, MATRIX),
    "reductions": (reductions, CUBE),
    "softmax": (
        lambda x: (x.softmax(1), x.log_softmax(0), aten._safe_softmax(x, 2), F.glu(x)),
        CUBE,
    ),
    "moves": (lambda x: (x.flip(1), x.roll(1, 2), x.roll(1), x.tril(), x.triu(), x.mT), CUBE),
    "reshapes": (lambda x: (x.view(42, 12), x.view(6, 7, 3, 4), x.view(2, 21, 1, 12)), CUBE),
    "expand": (lambda x: (x.expand(6, 6, 4, 7), x.repeat(2, 1, 3, 1)), (6, 1, 7)),
    "parts": (lambda x: (x[:, 1:4], x[2], x.unbind(1), x.chunk(3, -1), x.split([2, 10], 2)), CUBE),
    "joins": (
        lambda x, y: (torch.cat([x, y]), torch.cat([x, y[:2]]), torch.stack([x, y], 1)),
        MATRIX,
        MATRIX,
    ),
    "writes": (written, MATRIX, MATRIX),
    "pad": (lambda x: F.pad(x, (0, 0, 1, 2), value=3), CUBE),
    "gather": (
        lambda x: (x.gather(1, ids(6, 3)), x.gather(1, ids(1, 3)), x.index_select(0, ids(4))),
        MATRIX,
    ),
    "scatter": (
        lambda x, y: (x.scatter(1, ids(6, 3), y), x.scatter(1, ids(6, 1), 2.0)),
        MATRIX,
        (6, 3),
    ),
    "index": (lambda x: (x[ids(4, 1), ids(1, 6)], x[:, ids(4, 3)], x[ids(4), :, ids(4)]), CUBE),
    "index_put": (lambda x, y: x.index_put([ids(4)], y), CUBE, (4, 1, 12)),
    "linear": (F.linear, CUBE, (9, 12), (9,)),
    "bmm": (lambda x, y, z: (x @ y, torch.baddbmm(z, x, y, beta=2)), CUBE, (6, 12, 4), (6, 1, 4)),
    "convolution": (F.conv2d, IMAGE, (9, 6, 3, 3), (9,)),
    "transposed": (F.conv_transpose2d, IMAGE, (6, 9, 3, 3), (9,)),
    "depthwise": (lambda x, w: F.conv1d(x, w, groups=6), (6, 6, 5), (6, 1, 3)),
    "pooling": (pooled, IMAGE),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, [12], w, b), CUBE, (12,), (12,)),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGE, (6,), (6,)),
    "batch_norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (6,), (6,)),
    "attention": (lambda *qkv: (attention(*qkv), attention(*qkv, is_causal=True)), *[HEADS] * 3),
    "masked": (lambda *qkv: attention(*qkv, ids(3, 1, 7, 7) > 1), *[HEADS] * 3),
    "grouped": (lambda q, k: attention(q, k, k, enable_gqa=True), HEADS, (3, 3, 7, 4)),
    "embedding": (
        lambda w: (F.embedding(ids(6, 4), w, padding_idx=4), F.embedding(ids(4), w)),
        (7, 6),
    ),
    "frequencies": (lambda w: F.embedding(ids(6, 4), w, scale_grad_by_freq=True), (7, 6)),
    "likelihoods": (likelihoods, MATRIX, IMAGE),
    "random": (random, MATRIX),
}


def captured(function, *shapes):
    """The program of the function and its backward, and every value in it."""
    torch.manual_seed(0)
    state = {str(i): torch.randn(x).double().requires_grad_() for i, x in enumerate(shapes)}

    def step(_, recorder):
        results = torch.utils._pytree.tree_leaves(function(*state.values()))
        return sum(each.sin().sum() for each in results if each.requires_grad), results

    capture_ = capture(step, [torch.nn.Identity()], state, list(state), [], torch.device("cpu"))
    inputs, values = state | capture_.constants | {LOSS_WEIGHT: torch.tensor(1.0)}, {}
    program = with_separable_sums(capture_.program) if function is likelihoods else capture_.program
    for node in program.graph.nodes:
        if node.op == "placeholder":
            values[node] = inputs[node.meta["key"]].detach()
        elif is_item(node):
            values[node] = values[node.args[0]][node.args[1]]
        elif node.op == "call_function":
            values[node] = call(node.target, fx.map_arg(node.kwargs, values.get))
    return program, values


def options_of(op, rule, ranks):
    dims = ((slot, *dim) for slot, x in enumerate(op.types) if x for dim in enumerate(x.shape))
    cuts = (
        (slot, cut_of(*dim, ranks, groups))
        for (slot, *dim), groups in itertools.product(dims, (1, 2, 3))
    )
    return {rule.cut(op, slot, cut) for slot, cut in cuts if cut} - {None} | {*rule.partials(op)}


def share_of(whole, placement, seat):
    if placement is not PARTIAL:
        return seat.take(whole, (placement,)).contiguous()
    noise = torch.arange(whole.numel()).view(whole.shape) % 5 + 1
    return whole - noise * (seat.mesh[0] - 1) if seat.place[0] == 0 else noise.to(whole.dtype)


def check(node, op, rule, option, ranks, values):
    seats, results = [Seat((ranks,), (rank,)) for rank in range(ranks)], []
    for seat in seats:
        wholes = zip(operands(node), option.inputs, strict=True)
        shares = iter(
            [share_of(values[value], placement, seat) for (_, value), placement in wholes]
        )
        arguments = dict(fx.map_arg(node.kwargs, lambda _: next(shares)))  # noqa: B023
        result = call(*rule.localize(Local(op, seat, [(x,) for x in option.slots], arguments)))
        results.append([result] if isinstance(result, torch.Tensor) else result)
    expected = [values[node]] if isinstance(values[node], torch.Tensor) else values[node]
    used = {user.args[1] for user in node.users if is_item(user)} or {0}
    for index in used:
        placement, shares = option.outputs[index], [each[index] for each in results]
        wanted = [share_of(expected[index], placement, seat) for seat in seats]
        if placement is PARTIAL:
            shares, wanted = [sum(shares)], [expected[index]]
        if "draw" in node.meta:
            shares, wanted = ([x.shape for x in side] for side in (shares, wanted))
        torch.testing.assert_close(
            shares, wanted, rtol=1e-5, atol=1e-6, msg=lambda why: f"{node.name} as {option}: {why}"
        )


@pytest.mark.thorough
def test_every_option_of_every_rule_gives_the_unsharded_result():
    cut = set()
    for example in EXAMPLES.values():
        program, values = captured(*example)
        flow, seen = Flow(program), set()
        for node, op in flow.ops.items():
            look = node.target, str(op.types), str(fx.map_arg(node.kwargs, lambda _: 0))
            if flow.rules[node] is None or look in seen:
                continue
            seen.add(look)
            for ranks in (2, 3):
                for option in options_of(op, flow.rules[node], ranks):
                    assert flow.offers(node, option)
                    check(node, op, flow.rules[node], option, ranks, values)
                    cut |= {node.target} if any(isinstance(x, Cut) for x in option.slots) else set()
    on_gpus = {each for each in RULES if "_scaled_dot" in str(each) and "cpu" not in str(each)}
    on_gpus |= {aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default}
    assert RULES.keys() - cut - on_gpus == {aten.alias.default, turns.accumulate}  # marks, not work


@pytest.mark.parametrize("name", [each for each in EXAMPLES if each != "random"])
def test_the_captured_program_computes_what_autograd_does(name):
    function, *shapes = EXAMPLES[name]
    program, values = captured(function, *shapes)
    inputs = [values[program.inputs[str(i)]].clone().requires_grad_() for i in range(len(shapes))]
    results = torch.utils._pytree.tree_leaves(function(*inputs))
    sum(each.sin().sum() for each in results if each.requires_grad).backward()
    torch.testing.assert_close([values[each] for each in program.outputs.results], results)
    gradients = {str(i): each.grad for i, each in enumerate(inputs) if each.grad is not None}
    torch.testing.assert_close(
        {k: values[x] for k, x in program.outputs.gradients.items()}, gradients
    )
