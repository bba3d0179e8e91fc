"""In one process, LazyGuard leaves the values and the generator's state as without it."""

import contextlib
import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import init
from torch.testing import assert_close

import oarlock
from oarlock.lazy.tensor import is_lazy


def initialisers():
    layers = nn.ModuleList(nn.Linear(9, 7) for _ in range(7))
    init.trunc_normal_(layers[0].weight)
    init.orthogonal_(layers[1].weight, gain=2)
    init.sparse_(layers[2].weight, 0.3)
    init.eye_(layers[3].weight)
    init.xavier_normal_(layers[4].weight, generator=torch.Generator().manual_seed(5))
    init.zeros_(layers[5].weight)
    layers.append(nn.Conv1d(4, 4, 3))
    init.dirac_(layers[-1].weight)
    return layers


def writes():
    model = nn.Sequential(nn.Embedding(9, 6, padding_idx=2), nn.Linear(6, 9), nn.Linear(6, 6))
    model[1].weight = model[0].weight
    model[0].weight.data[4:6].normal_(std=3)
    model[1].bias.data = torch.arange(9.0) / 2
    weight, bias = model[2].parameters()
    with torch.no_grad():
        before = weight.clone()
        weight.t()[1] = 7
        weight[[0, 3]] += 1
        weight[weight < 0] = 0.5
        weight.diagonal().mul_(bias)
        weight.chunk(2)[1].uniform_()
        bias.copy_(before[0] / before.norm())
        bias /= bias.abs().max().item()
    return model


def copies():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16), 3, enable_nested_tensor=False
    )
    model.layers[1].linear1.weight.data.mul_(2)
    model.layers[2].to(torch.bfloat16)
    return nn.ModuleList([model, copy.deepcopy(nn.BatchNorm1d(3)).double(), nn.LSTM(3, 4)])


def constants():
    model, numbers = nn.Module(), np.arange(4.0)
    model.scale = nn.Parameter(torch.tensor(2.0).log())
    model.legacy = nn.Parameter(torch.Tensor(2, 3).fill_(1) + torch.FloatTensor([1, 2, 3]))
    model.table = nn.Parameter(torch.ones(4) * torch.from_numpy(numbers))
    numbers += 1
    rates = [each.item() for each in torch.linspace(0, 1, 3)] + torch.rand(2).tolist()
    model.register_buffer("rates", torch.tensor(rates), persistent=False)
    model.register_buffer("chosen", torch.randperm(9)[torch.rand(9) > 0.5])
    model.register_buffer("turns", torch.polar(torch.ones(3), torch.randn(3)).conj())
    model.grown = nn.Parameter(torch.empty(0))
    model.grown.data = torch.bernoulli(torch.rand(5))
    torch.set_default_dtype(torch.float64)
    model.wide = nn.Linear(3, 3)
    torch.set_default_dtype(torch.float32)
    torch.manual_seed(3)
    model.reseeded = nn.Linear(3, 3)
    return model


def parametrized():
    norms = nn.utils.parametrizations
    model = nn.Sequential(norms.weight_norm(nn.Linear(4, 5)), norms.spectral_norm(nn.Linear(5, 3)))
    model.append(nn.BatchNorm1d(3))(torch.randn(6, 4))  # as a constructor does to learn a shape
    return model


def built(build, lazily):
    torch.manual_seed(0)
    with oarlock.LazyGuard() if lazily else contextlib.nullcontext():
        return build()


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_same(model, expected):
    assert_close(tensors_of(model), tensors_of(expected), rtol=0, atol=0)


def assert_built_alike(build):
    expected, state = built(build, lazily=False), torch.get_rng_state()
    model = built(build, lazily=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(is_lazy(each) for name, each in model.named_parameters() if name != "grown")
    for each in reversed(list(filter(is_lazy, model.parameters()))):
        each.initialize()
    assert_same(model, expected)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("build", [initialisers, writes, copies, constants, parametrized])
def test_a_constructor_gives_the_values_that_it_gives_without_the_guard(build):
    assert_built_alike(build)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "t5", "mixtral", "mamba", "vit"])
def test_so_do_those_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 16, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(name, **sizes)
    assert_built_alike(lambda: transformers.AutoModel.from_config(config, dtype=torch.bfloat16))


def test_a_model_stays_lazy_while_the_script_prepares_it():
    def prepared(lazily):
        model = built(writes, lazily)
        init.normal_(model[2].weight)
        model[2].bias.data[1:] = 3
        model = copy.deepcopy(model.double()).requires_grad_(False)
        assert sum(each.numel() for each in model.state_dict().values()) == 159
        return model

    model = prepared(lazily=True)
    assert all(map(is_lazy, model.parameters()))
    assert model[0].weight is model[1].weight
    assert_same(model, prepared(lazily=False))


def test_one_process_trains_it_with_the_optimizer_and_the_hooks_that_it_made_before():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.recurrent, self.norm = nn.GRU(3, 4), nn.BatchNorm1d(4)
            self.head = nn.Parameter(torch.randn(2, 4))
            self.transposed, self.mask = self.head.t(), torch.ones(5, 2).tril()

        def forward(self, x):
            return self.norm(self.recurrent(x)[0]) @ self.transposed * self.mask

    def trained(lazily):
        model = built(Net, lazily)
        optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
        model.norm.weight.register_hook(torch.zeros_like)
        for _ in range(3):
            model(torch.randn(5, 3)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same(model := trained(lazily=True), trained(lazily=False))
    assert {type(each) for each in model.recurrent.parameters()} == {nn.Parameter}
    assert not any(map(is_lazy, tensors_of(model).values()))


def test_it_is_saved_loaded_and_run_for_inference_as_a_plain_model():
    expected, x = built(writes, lazily=False), torch.arange(4)
    torch.save(built(writes, lazily=True).state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert_close(saved, expected.state_dict(), rtol=0, atol=0)
    with oarlock.LazyGuard():
        other = writes()
    other.load_state_dict(saved)
    assert_same(other, expected)

    model = built(writes, lazily=True)[:2]
    with torch.inference_mode():
        assert_close(model(x), expected[:2](x))
    model(x).sum().backward()
    torch.optim.SGD(model.parameters()).step()


def test_errors_raise_at_once_and_end_the_guard():
    with pytest.raises(RuntimeError, match="must match the size"), oarlock.LazyGuard():
        torch.ones(3) + torch.ones(4)
    with pytest.raises(oarlock.OarlockError, match="a Gain, a subclass"), oarlock.LazyGuard():
        type("Gain", (nn.Parameter,), {})(torch.ones(3))
    plain = torch.ones(3)
    assert type(plain) is torch.Tensor
    plain.data = built(lambda: torch.full([3], 2.0), lazily=True)
    assert plain.sum() == 6
