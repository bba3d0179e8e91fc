"""This worker trains the classic models as oarlock's programs, and in eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import oarlock.fluid as fluid
from benchmarks.harness.worker import serve
from benchmarks.workloads.classic_models import DECAY, WORDS, feed_for, step_of


def fit_a_line(kernel):
    model = nn.Linear(13, 1)
    return lambda x, y: F.mse_loss(model(x), y), torch.optim.SGD(
        model.parameters(), 0.001, **kernel
    )


def digits(kernel, layout=torch.contiguous_format):
    first = nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.BatchNorm2d(20)
    second = nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(800, 10)
    model = nn.Sequential(*first, *second).to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), **kernel)
    return lambda image, label: F.cross_entropy(model(image), label[:, 0]), optimizer


def word2vec(kernel):
    hidden = nn.Embedding(WORDS, 32), nn.Flatten(), nn.Linear(128, 256), nn.Sigmoid()
    model = nn.Sequential(*hidden, nn.Linear(256, WORDS))

    def loss(label, **words):
        return F.cross_entropy(model(torch.cat([*words.values()], 1)), label[:, 0])

    return loss, torch.optim.Adagrad(model.parameters(), 0.003, weight_decay=DECAY, **kernel)


def make_step(name, method):
    if method == "oarlock":
        fluid.disable_dygraph()
        with (
            fluid.program_guard(fluid.Program(), fluid.Program()),
            fluid.scope_guard(fluid.Scope()),
        ):
            step = step_of(name, fluid)
        fluid.enable_dygraph()
        return step
    layout = [torch.channels_last] * ("channels last" in method)
    loss_of, optimizer = globals()[name]({"fused": "fused" in method}, *layout)
    feed = feed_for(name)

    def step():
        optimizer.zero_grad()
        (
            loss := loss_of(**{name: torch.from_numpy(each) for name, each in feed.items()})
        ).backward()
        optimizer.step()
        return loss.item()

    return step


serve(make_step, lambda: None)
