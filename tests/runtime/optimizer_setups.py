"""Each setup makes an optimizer for a model, with its hooks, as scripts write them."""

import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook


def all_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


class Sam(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})
        self.base_optimizer = optim.Adam(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    @torch.no_grad()
    def first_step(self):
        norm = torch.stack([each.grad.norm() for each in all_of(self)]).norm()
        for each in all_of(self):
            self.state[each]["old"] = each.data.clone()
            each.add_(each.grad * (0.5 / norm).to(each))
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for each in all_of(self):
            each.data = self.state[each]["old"]
        self.base_optimizer.step()

    @torch.no_grad()
    def step(self, closure=None):
        assert closure is not None
        self.first_step()
        torch.enable_grad()(closure)()
        self.second_step()


class Lookahead(optim.Optimizer):
    """The inner one has groups of its own."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner, self.counts = optim.AdamW(model.parameters(), 0.02), [0]

    def step(self):
        for each in all_of(self):
            self.state[each].setdefault("slow", each.detach().clone())
        self.inner.step()
        self.counts[0] += 1
        for each in all_of(self) if self.counts[0] % 2 == 0 else ():
            each.data.copy_(self.state[each]["slow"].lerp_(each.data, 0.5))


class ScheduleFree(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"k": 0})

    @torch.no_grad()
    def move(self, weight):
        for each in all_of(self):
            if "z" in self.state[each]:
                each.lerp_(self.state[each]["z"].to(each.device), weight)

    def eval(self):
        self.move(1 - 1 / 0.9)

    def train(self):
        self.move(1 - 0.9)

    @torch.no_grad()
    def step(self):
        self.param_groups[0]["k"] += 1
        share = 1 / self.param_groups[0]["k"]
        for each in all_of(self):
            z = self.state[each].setdefault("z", each.clone())
            each.lerp_(z, share).add_(each.grad, alpha=0.3 * (0.9 * (1 - share) - 1))
            z.sub_(each.grad, alpha=0.3)


class Lamb(optim.Optimizer):
    """It knows its parameters by the model's own objects, and reads them through NumPy."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model, self.matrices = model, {model.first.weight, model.second.weight}

    @torch.no_grad()
    def step(self):
        total = sum(each.grad.square().sum() for each in self.model.parameters()).sqrt()
        for each in all_of(self):
            mean = self.state[each].setdefault("mean", torch.zeros_like(each))
            mean.lerp_(each.grad / total, 0.5)
            rate = (
                0.2 if each is self.model.first.weight else 0.1 if each in self.matrices else 0.05
            )
            each.sub_(mean, alpha=rate * abs(each.numpy()).max() / mean.norm().item())


def hooks(model):
    def before(optimizer, *_):
        assert [*map(id, all_of(optimizer))] == [*map(id, model.parameters())]
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
        model.second.bias.grad = model.second.bias.grad.flip(0)

    @torch.no_grad()
    def after(optimizer, *_):
        weight = model.first.weight
        weight.div_(weight.norm() + optimizer.state[weight]["momentum_buffer"].abs().max())
        weight.add_(weight.grad)
        for each in (model.second.weight, model.second.bias):
            momentum = optimizer.state[each]["momentum_buffer"]
            momentum.data = momentum.data / 2

    optimizer = optim.SGD(model.parameters(), 1.0, momentum=0.9)
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    return optimizer


def global_hook(model):
    optimizer = optim.Adafactor(model.parameters())

    def before(stepping, *_):
        assert [each.shape for each in all_of(stepping)] == [x.shape for x in model.parameters()]
        if stepping is optimizer:
            model.first.weight.grad[0] = 0
            model.calls += 1

    model.calls, model.handle = 0, register_optimizer_step_pre_hook(before)
    return optimizer


SETUPS = {
    "hooks": hooks,
    "global hook": global_hook,
    "SAM": lambda model: Sam(model.parameters()),
    "Lookahead": Lookahead,
    "schedule-free": lambda model: ScheduleFree(model.parameters()),
    "LAMB": Lamb,
    "LBFGS": lambda model: optim.LBFGS(model.parameters(), 0.3, max_iter=2),
}
