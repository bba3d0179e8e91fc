"""The zoo has small unmodified models with batches and losses, and trains them both ways."""

import copy
import re
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import oarlock.distributed as dist
from oarlock.tensor.gather import on_every_rank

SIZES = {"hidden_size": 24, "intermediate_size": 60, "num_hidden_layers": 2, "vocab_size": 53}
SIZES["num_attention_heads"] = 6


@dataclass
class Case:
    model: nn.Module
    loss: object
    args: tuple = ()
    kwargs: dict = field(default_factory=dict)

    def eager_loss(self, model):
        inputs, label = (self.args[:-1], self.args[-1:]) if self.args[1:] else (self.args, ())
        return self.loss(model(*inputs, **self.kwargs), *label)

    def step(self, optimizer=None, loader=None, **settings):
        optimizer = optimizer or sgd(self.model)
        return dist.to_static(self.model, loader, self.loss, optimizer, dist.Strategy(settings))

    def run(self, step):
        return step(*self.args, **self.kwargs)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def text(rows, length=6):
    """With padding, and so with more labels in some rows than in others."""
    ids = torch.randint(3, 53, (rows, length))
    mask = (torch.arange(length) < 2 + torch.arange(rows)[:, None] % (length - 1)).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(rows):
    return {"pixel_values": torch.randn(rows, 3, 16, 16), "labels": torch.randint(2, (rows,))}


def pretrained_style(kind, batch, **settings):
    config = kind.config_class(**settings)
    for name in [each for each in config.to_dict() if re.search("dropout|drop$|drop_path", each)]:
        if isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    return Case(kind(config), lambda outputs: outputs.loss, kwargs=batch)


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


def lora(rows):
    case = build("llama", rows)
    for layer in case.model.requires_grad_(False).model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj)
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj)
    return case


def mlp(rows):
    layers = nn.Linear(6, 66), nn.ReLU(inplace=True), nn.Linear(66, 66), nn.Tanh(), nn.Linear(66, 5)
    return Case(nn.Sequential(*layers), nn.MSELoss(), (torch.randn(rows, 6), torch.randn(rows, 5)))


def convnet(rows):
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(6 * 49, 12), nn.BatchNorm1d(12))
    return Case(model, F.cross_entropy, tuple(images(rows).values()))


def encoder(rows):
    layer = nn.TransformerEncoderLayer(12, 6, 24, dropout=0.0, batch_first=True)
    model = nn.Sequential(nn.Embedding(53, 12, padding_idx=3), nn.TransformerEncoder(layer, 2))
    return Case(model, F.smooth_l1_loss, (text(rows)["input_ids"], torch.randn(rows, 6, 12)))


def recurrent(rows):
    model, x = nn.LSTM(4, 6, batch_first=True), torch.randn(rows, 3, 4)
    return Case(model, lambda outputs: outputs[0].square().sum() / 10, (x,))


def _llama(rows, **settings):
    settings = SIZES | {"num_key_value_heads": 6, "tie_word_embeddings": True} | settings
    return pretrained_style(hf.LlamaForCausalLM, text(rows), **settings)


def _language(name, **settings):
    return lambda rows: pretrained_style(getattr(hf, name), text(rows), **settings)


def _vision(name, **settings):
    return lambda rows: pretrained_style(getattr(hf, name), images(rows), **settings)


_T5 = {"vocab_size": 53, "d_model": 24, "d_kv": 4, "d_ff": 36, "num_layers": 1, "num_heads": 6}
_BART = {"vocab_size": 53, "d_model": 24, "encoder_layers": 1, "decoder_layers": 1}
_BART |= {
    f"{side}_{x}": n
    for side in ("encoder", "decoder")
    for x, n in [("ffn_dim", 36), ("attention_heads", 6)]
}
BUILDERS = {
    "mlp": mlp,
    "convnet": convnet,
    "encoder": encoder,
    "recurrent": recurrent,
    "lora": lora,
    "gpt2": _language(
        "GPT2LMHeadModel", vocab_size=53, n_embd=24, n_head=6, n_layer=2, n_positions=8
    ),
    "llama": _llama,
    "llama9": lambda rows: _llama(
        rows, hidden_size=36, num_attention_heads=9, num_key_value_heads=3
    ),
    "bert": _language("BertForMaskedLM", **SIZES, max_position_embeddings=8),
    "t5": _language("T5ForConditionalGeneration", **_T5, decoder_start_token_id=0),
    "vit": _vision("ViTForImageClassification", **SIZES, image_size=16, patch_size=8),
    "resnet": _vision(
        "ResNetForImageClassification",
        embedding_size=6,
        hidden_sizes=[24, 48],
        depths=[1, 1],
        layer_type="basic",
    ),
    "mixtral": _language("MixtralForCausalLM", **SIZES, num_key_value_heads=3, num_local_experts=4),
    "bart": _language("BartForConditionalGeneration", **_BART, max_position_embeddings=8),
    "neox": _language("GPTNeoXForCausalLM", **SIZES | {"hidden_size": 48}),
    "gemma2": _language(
        "Gemma2ForCausalLM", **SIZES, num_key_value_heads=2, head_dim=4, sliding_window=3
    ),
    "deberta": _language(
        "DebertaV2ForMaskedLM", **SIZES, relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "bloom": _language("BloomForCausalLM", vocab_size=53, hidden_size=24, n_layer=2, n_head=6),
    "mamba": _language(
        "MambaForCausalLM", vocab_size=53, hidden_size=12, num_hidden_layers=1, state_size=4
    ),
    "convnext": _vision(
        "ConvNextForImageClassification", num_stages=2, hidden_sizes=[6, 12], depths=[1, 1]
    ),
    "swin": _vision(
        "SwinForImageClassification",
        image_size=16,
        patch_size=2,
        embed_dim=6,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
}


def build(name, rows=7):
    torch.manual_seed(0)
    return BUILDERS[name](rows)


def assert_same_state(step, reference, **tolerances):
    tolerances = {"rtol": 1e-3, "atol": 2e-5} | tolerances
    torch.testing.assert_close(
        step.gather_model().state_dict(), reference.state_dict(), **tolerances
    )


def assert_trains_alike(case, make_step, steps=2):
    """After a first step of SGD, momentum is the gradient. Returns the step."""
    reference = copy.deepcopy(case.model)
    optimizer, step = sgd(reference), make_step()
    for number in range(steps):
        optimizer.zero_grad()
        (expected := case.eager_loss(reference)).backward()
        optimizer.step()
        torch.testing.assert_close(case.run(step), expected, rtol=1e-4, atol=1e-5)
        state = step.state_dict("opt") if number == 0 else {}
        for name, parameter in reference.named_parameters() if state else ():
            if parameter.grad is not None:
                gradient = on_every_rank(state[f"optimizer.{name}.momentum_buffer"])
                torch.testing.assert_close(gradient, parameter.grad, rtol=1e-3, atol=2e-5, msg=name)
    assert_same_state(step, reference)
    return step


def smallest_limit(case, **settings):
    with pytest.raises(ValueError, match="No plan fits") as caught:
        case.run(case.step(memory_limit=1, **settings))
    return int(re.search(r"would do is (\d+)", str(caught.value))[1])


def is_sharded(step):
    return any(hasattr(each, "placements") for each in step.state_dict("param").values())
