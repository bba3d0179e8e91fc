"""Each function here takes a [samples, 4, 6] tensor, and returns one that depends on a draw."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


def drop_path(x):
    return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.7).div_(0.7)


def attention(x):
    heads = x.unflatten(2, (2, 3)).transpose(1, 2)
    attended = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3, is_causal=True)
    return attended.transpose(1, 2).flatten(2)


def rewound(x):
    with torch.random.fork_rng([]):
        first = F.dropout(x) * torch.rand(6)
    return first + F.dropout(x.cos()) + F.dropout(x)


def filled(name, *parameters):
    return lambda x: x * getattr(torch.empty_like(x), name)(*parameters).clamp(-3, 3)


#: These are drawn by element, so that any shard of them can be.
INDEXED = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "in place": lambda x: F.dropout(x * 2, 0.3, inplace=True),
    "transposed": lambda x: F.dropout(x.transpose(0, 2)).transpose(0, 2),
    "native dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "feature dropout": F.dropout1d,
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "feature alpha dropout": lambda x: F.feature_alpha_dropout(x, 0.3, training=True),
    "drop path": drop_path,
    "attention": attention,
    "gumbel softmax": lambda x: F.gumbel_softmax(x, hard=True) * x,
    "rrelu": lambda x: F.rrelu(x, training=True),
    "rrelu in place": lambda x: F.rrelu(x * 2, training=True, inplace=True),
    "rand": lambda x: x * torch.rand(x.shape) + torch.rand(()) + torch.rand(6),
    "randn": lambda x: x * torch.randn(x.shape),
    "randint": lambda x: x * torch.randint(-2, 3, x.shape),
    "like": lambda x: x * torch.rand_like(x) + torch.randn_like(x) * torch.randint_like(x, 3),
    "other dtypes": lambda x: (
        x * torch.rand_like(x, dtype=torch.bfloat16)
        + torch.randn_like(x, dtype=torch.float64).float()
    ),
    "bernoulli": lambda x: x * torch.bernoulli(x.detach().sigmoid()),
    "normal": lambda x: x * torch.normal(x.detach(), torch.ones(6)),
    "normal_": filled("normal_", 1, 0.5),
    "uniform_": filled("uniform_", -1, 2),
    "exponential_": filled("exponential_", 2),
    "log_normal_": filled("log_normal_", 0, 0.5),
    "cauchy_": filled("cauchy_"),
    "geometric_": filled("geometric_", 0.4),
    "random_": filled("random_", -1, 3),
    "checkpoint": lambda x: checkpoint(F.dropout, x, use_reentrant=False),
    "fork_rng": rewound,
    "unused": lambda x: (torch.rand(3), F.dropout(x))[1],
}
#: Every rank draws all of these.
WHOLE = {
    "randperm": lambda x: x[..., torch.randperm(6)],
    "multinomial": lambda x: x * torch.multinomial(x.detach().flatten(1).abs(), 1)[..., None] / 9,
    "poisson": lambda x: x * torch.poisson(x.detach().tanh().abs()),
    "gamma": lambda x: x * torch.distributions.Gamma(torch.ones(6), 1, False).sample(),
    "complex": lambda x: x * torch.randn(x.shape, dtype=torch.complex64).abs(),
}
