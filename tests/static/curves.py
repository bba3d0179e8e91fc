"""Small models in fluid's spelling. Paddle trains them too, from the same weights.

A case takes `fluid` and the data, and returns a variable. The loss is its mean square, weighted
unevenly. tests/interop/paddle_curves.py records Paddle's losses in curves.json.
"""

import zlib
from functools import partial
from types import SimpleNamespace

import numpy as np

STEPS, ROWS, LENGTHS, WORDS = 20, 6, [3, 1, 4, 2, 5, 1], 11
CASES, OPTIMIZERS = {}, {}


def cases(table):
    CASES.update(table)


def unary(name, prepare=lambda L, x: x):
    return lambda f, L, d: getattr(L, name)(prepare(L, L.fc(d.x, 4)))


def binary(name):
    def case(f, L, d):
        x, y = L.reshape(L.fc(d.x, 9), [0, 3, 3]), L.create_parameter([3], "float32")
        axis = -1 if name[-3:] in ("max", "min", "pow") else 1  # Paddle's gradients have no other
        return getattr(L, name)(positive(L, x), positive(L, y), axis=axis)

    return case


def positive(L, x):
    return L.scale(L.sigmoid(x), bias=0.5)


def words(f, L, d, size=4):
    return L.embedding(d.words, [WORDS, size])


def probabilities(L, d):
    return L.fc(d.x, 3, act="softmax")


def first_state(L, d):
    return L.fc(d.x, 3)


def bounded(L, d):
    return L.sigmoid(L.fc(d.x, 5))


def looped(f, L, d):
    zero, three = (L.fill_constant([1], "int64", each) for each in (0, 3))
    weight = L.create_parameter([4, 4], "float32")
    steps = lambda i, h: (L.increment(i, in_place=False), L.tanh(L.matmul(h, weight)))
    return L.while_loop(lambda i, h: L.less_than(i, three), steps, [zero, L.fc(d.x, 4)])[1]


def is_low(L, d):
    return L.less_than(L.mean(d.x), L.fill_constant([1], "float32", 0))


def branched(f, L, d):
    h = L.fc(d.x, 4)
    return L.cond(is_low(L, d), lambda: L.tanh(h), lambda: L.scale(h, 0.5))


def with_attrs(f, L, d):
    slow = f.ParamAttr(learning_rate=0.3, regularizer=f.regularizer.L1Decay(0.05))
    hidden = L.fc(d.x, 5, param_attr=slow, bias_attr=f.ParamAttr(trainable=False), act="tanh")
    return L.fc(L.fc(hidden, 5, param_attr="shared"), 5, param_attr="shared", bias_attr=False)


ACTIVATIONS = """abs atan brelu cos cosh elu erf exp gelu hard_sigmoid hard_swish leaky_relu
    logsigmoid relu relu6 sigmoid sin sinh softmax softplus softsign square swish tanh"""
cases({name: unary(name) for name in ACTIVATIONS.split()})
cases({name: unary(name, positive) for name in ("log", "reciprocal", "rsqrt", "sqrt")})
cases({name: unary(name, lambda L, x: L.scale(L.tanh(x), 0.5)) for name in ("acos", "asin")})
cases(
    {
        f"elementwise_{x}": binary(f"elementwise_{x}")
        for x in ("add", "sub", "mul", "div", "max", "min", "pow")
    }
)
cases(
    {
        f"reduce_{name}": lambda f, L, d, name=name: getattr(L, f"reduce_{name}")(
            L.reshape(L.fc(d.x, 6), [-1, 2, 3]), [-1], name == "max"
        )
        for name in ("sum", "mean", "max", "min", "prod")
    }
)
cases(
    {
        f"sequence_pool {kind}": lambda f, L, d, kind=kind: L.sequence_pool(words(f, L, d), kind)
        for kind in ("sum", "average", "sqrt", "max", "first", "last")
    }
)
cases(
    {
        "fc of several": lambda f, L, d: L.fc([d.x, d.image], 3, act="tanh"),
        "fc of the last axis": lambda f, L, d: L.fc(d.image, 3, num_flatten_dims=3),
        "attributes": with_attrs,
        "embedding": lambda f, L, d: f.embedding(d.label, [3, 4], padding_idx=-1),
        "sparse embedding": lambda f, L, d: L.embedding(d.words, [WORDS, 4], is_sparse=True),
        "conv2d": lambda f, L, d: L.conv2d(d.image, 4, [3, 2], 2, 1, groups=2, act="relu"),
        "conv2d, same": lambda f, L, d: L.conv2d(d.image, 3, 2, 2, "SAME"),
        "conv2d, sides": lambda f, L, d: L.conv2d(d.image, 3, 2, 1, [0, 1, 2, 0], 2),
        "conv2d, channels last": lambda f, L, d: L.conv2d(d.image, 3, 2, data_format="NHWC"),
        "conv2d_transpose": lambda f, L, d: L.conv2d_transpose(d.image, 3, [12, 11], 3, 0, 2),
        "max pool": lambda f, L, d: L.pool2d(L.conv2d(d.image, 2, 1), 2, "max", 2, ceil_mode=True),
        "relu and max pool": lambda f, L, d: L.pool2d(
            L.conv2d(d.image, 2, 1, act="relu"), 3, "max", 2, 1
        ),
        "average pool": lambda f, L, d: L.pool2d(L.conv2d(d.image, 2, 1), 3, "avg", 2, 1),
        "inclusive pool": lambda f, L, d: L.pool2d(
            L.conv2d(d.image, 2, 1), 3, "avg", 1, 1, exclusive=False
        ),
        "pool, same": lambda f, L, d: L.pool2d(L.conv2d(d.image, 2, 1), 2, "avg", 2, "SAME"),
        "global pool": lambda f, L, d: L.pool2d(
            L.conv2d(d.image, 2, 1), 1, "avg", global_pooling=True
        ),
        "batch_norm": lambda f, L, d: L.batch_norm(L.conv2d(d.image, 3, 2), "relu", momentum=0.8),
        "batch_norm of rows": lambda f, L, d: L.batch_norm(L.fc(d.x, 3)),
        "layer_norm": lambda f, L, d: L.layer_norm(L.conv2d(d.image, 3, 2), begin_norm_axis=2),
        "group_norm": lambda f, L, d: L.group_norm(L.conv2d(d.image, 4, 2), 2, param_attr="scale"),
        "dropout in a test": lambda f, L, d: L.dropout(L.fc(d.x, 3), 0.3, is_test=True),
        "cross_entropy": lambda f, L, d: L.cross_entropy(
            probabilities(L, d), d.label, ignore_index=1
        ),
        "soft cross_entropy": lambda f, L, d: L.cross_entropy(
            probabilities(L, d), L.label_smooth(L.one_hot(d.label, 3)), soft_label=True
        ),
        "softmax_with_cross_entropy": lambda f, L, d: L.softmax_with_cross_entropy(
            L.fc(d.x, 3), d.label, ignore_index=2
        ),
        "square_error_cost": lambda f, L, d: L.square_error_cost(L.fc(d.x, 5), d.x),
        "sigmoid_cross_entropy_with_logits": lambda f, L, d: L.sigmoid_cross_entropy_with_logits(
            L.fc(d.x, 1), L.cast(d.label, "float32"), ignore_index=2, normalize=True
        ),
        "log_loss": lambda f, L, d: L.log_loss(
            L.fc(d.x, 1, act="sigmoid"), L.clip(L.cast(d.label, "float32"), 0.0, 1.0)
        ),
        "huber_loss": lambda f, L, d: L.huber_loss(L.fc(d.x, 1), L.cast(d.label, "float32"), 0.7),
        "continuous_value_model": lambda f, L, d: L.continuous_value_model(
            L.concat([L.abs(d.x), L.fc(d.x, 2)], 1), L.slice(d.x, [1], [0], [2])
        ),
        "concat and split": lambda f, L, d: L.concat(L.split(L.fc(d.x, 6), [1, 2, 3])[::-1], 1),
        "stack and sums": lambda f, L, d: L.stack([L.sums([L.fc(d.x, 5), d.x]), d.x], 1),
        "transpose": lambda f, L, d: L.transpose(L.conv2d(d.image, 3, 2), [0, 3, 1, 2]),
        "squeeze": lambda f, L, d: L.squeeze(L.unsqueeze(L.fc(d.x, 3), [1, 3]), [1]),
        "slice": lambda f, L, d: L.slice(L.conv2d(d.image, 3, 2), [1, 3], [1, -3], [9, -1]),
        "gather": lambda f, L, d: L.gather(L.fc(d.x, 3), d.label),
        "pad and expand": lambda f, L, d: L.expand(L.pad(L.fc(d.x, 2), [0, 0, 1, 2], 0.5), [1, 2]),
        "scale": lambda f, L, d: L.scale(L.fc(d.x, 3), 0.5, 1.0, bias_after_scale=False),
        "clip": lambda f, L, d: L.clip(L.fc(d.x, 3), -0.3, 0.5),
        "cumsum": lambda f, L, d: L.cumsum(bounded(L, d), 1),
        "matmul": lambda f, L, d: L.matmul(L.fc(d.x, 3), d.x, True, False, 0.3),
        "mul": lambda f, L, d: L.mul(d.image, L.create_parameter([25, 3], "float32"), 2),
        "topk": lambda f, L, d: L.topk(L.fc(d.x, 5), 2)[0],
        "argsort": lambda f, L, d: L.argsort(L.fc(d.x, 5), -1, True)[0],
        "reverse and unstack": lambda f, L, d: L.unstack(L.reverse(L.fc(d.x, 3), [0, 1]), 1)[0],
        "flatten": lambda f, L, d: L.fc(L.flatten(d.image, 2), 3),
        "pow": lambda f, L, d: L.pow(bounded(L, d), 1.5),
        "roundings": lambda f, L, d: L.fc(
            [each(d.x) for each in (L.ceil, L.floor, L.round, L.sign)], 3
        ),
        "argmax": lambda f, L, d: f.embedding(L.argmax(d.x, 1), [5, 4]),
        "l2_normalize": lambda f, L, d: L.l2_normalize(L.fc(d.x, 3), 1),
        "cos_sim": lambda f, L, d: L.cos_sim(L.fc(d.x, 5), d.x),
        "mse_loss": lambda f, L, d: L.mse_loss(L.fc(d.x, 5), d.x),
        "sequence_expand_as": lambda f, L, d: L.sequence_expand_as(L.fc(d.x, 3), d.words),
        "case": lambda f, L, d: L.case(
            [(is_low(L, d), partial(L.tanh, h := L.fc(d.x, 4)))], partial(L.sin, h)
        ),
        "switch_case": lambda f, L, d: L.switch_case(
            L.cast(is_low(L, d), "int32"), [partial(L.tanh, h := L.fc(d.x, 4)), partial(L.sin, h)]
        ),
        "cond": branched,
        "while_loop": looped,
        "sequence_conv": lambda f, L, d: L.sequence_conv(words(f, L, d), 3, 4, act="tanh"),
        "sequence_conv, ahead": lambda f, L, d: L.sequence_conv(
            words(f, L, d), 3, 2, padding_start=0
        ),
        "sequence_softmax": lambda f, L, d: L.sequence_softmax(words(f, L, d, 1)),
        "sequence_reverse": lambda f, L, d: L.sequence_reverse(words(f, L, d)),
        "sequence_concat": lambda f, L, d: L.sequence_concat([words(f, L, d), words(f, L, d)]),
        "sequence_expand": lambda f, L, d: L.sequence_expand(L.fc(d.x, 3), d.words, 0),
        "sequence_expand of sequences": lambda f, L, d: L.sequence_pool(
            L.sequence_expand(words(f, L, d), d.words, 0), "sum"
        ),
        "sequence_pad": lambda f, L, d: L.sequence_pad(
            words(f, L, d), L.fill_constant([1], "float32", 0.5), 6
        )[0],
        "sequence_unpad": lambda f, L, d: L.sequence_unpad(
            *L.sequence_pad(words(f, L, d), L.fill_constant([1], "float32", 0))
        ),
        "dynamic_lstm": lambda f, L, d: L.dynamic_lstm(words(f, L, d, 12), 12)[0],
        "dynamic_lstm, reversed": lambda f, L, d: L.dynamic_lstm(
            words(f, L, d, 12),
            12,
            first_state(L, d),
            first_state(L, d),
            use_peepholes=False,
            is_reverse=True,
        )[0],
        "dynamic_lstm, relu": lambda f, L, d: L.dynamic_lstm(
            words(f, L, d, 12), 12, candidate_activation="relu"
        )[0],
        "dynamic_gru": lambda f, L, d: L.dynamic_gru(words(f, L, d, 9), 3),
        "dynamic_gru, reversed": lambda f, L, d: L.dynamic_gru(
            words(f, L, d, 9), 3, is_reverse=True, h_0=first_state(L, d), origin_mode=True
        ),
    }
)
OPTIMIZERS.update(
    {
        "Momentum": lambda f, o: o.Momentum(0.05, 0.9),
        "Nesterov": lambda f, o: o.Momentum(0.05, 0.9, use_nesterov=True),
        "Adam": lambda f, o: o.Adam(0.05, 0.8, 0.99, 1e-3),
        "sparse Adam": lambda f, o: o.Adam(0.05),
        "lazy Adam": lambda f, o: o.Adam(0.05, lazy_mode=True),
        "AdamW": lambda f, o: o.AdamW(0.05, weight_decay=0.3),
        "Adagrad": lambda f, o: o.Adagrad(0.1, 1e-3, initial_accumulator_value=0.1),
        "RMSProp": lambda f, o: o.RMSProp(0.01, 0.9, 1e-3),
        "centered RMSProp": lambda f, o: o.RMSProp(0.01, 0.9, 1e-3, 0.5, True),
        "Adamax": lambda f, o: o.Adamax(0.05, epsilon=1e-3),
        "Adadelta": lambda f, o: o.Adadelta(0.7, 1e-3, 0.9),
        "L1": lambda f, o: o.SGD(0.1, weight_decay=f.regularizer.L1Decay(0.1)),
        "L2": lambda f, o: o.Adagrad(0.1, weight_decay=f.regularizer.L2Decay(0.1)),
        "global norm": lambda f, o: o.SGD(
            0.1, weight_decay=0.1, grad_clip=f.clip.GradientClipByGlobalNorm(0.3)
        ),
        "norm": lambda f, o: o.SGD(0.1, grad_clip=f.clip.GradientClipByNorm(0.1)),
        "value": lambda f, o: o.SGD(0.1, grad_clip=f.clip.GradientClipByValue(0.02, -0.05)),
        "exponential_decay": lambda f, o: o.SGD(f.layers.exponential_decay(0.2, 1, 0.8)),
        "natural_exp_decay": lambda f, o: o.SGD(f.layers.natural_exp_decay(0.2, 1, 0.2)),
        "inverse_time_decay": lambda f, o: o.SGD(f.layers.inverse_time_decay(0.2, 1, 0.5)),
        "polynomial_decay": lambda f, o: o.SGD(f.layers.polynomial_decay(0.2, 6, 0.01, 2.0, True)),
        "noam_decay": lambda f, o: o.SGD(f.layers.noam_decay(16, 5)),
        "cosine_decay": lambda f, o: o.SGD(f.layers.cosine_decay(0.2, 1, 25)),
        "piecewise_decay": lambda f, o: o.SGD(f.layers.piecewise_decay([3, 9], [0.2, 0.02, 0.1])),
        "linear_lr_warmup": lambda f, o: o.SGD(f.layers.linear_lr_warmup(0.1, 5, 0.0, 0.3)),
    }
)


def for_optimizers(f, L, d):
    is_sparse = d.case in ("lazy Adam", "sparse Adam", "Adagrad", "L2", "Momentum", "global norm")
    pooled = L.sequence_pool(L.embedding(d.words, [WORDS, 4], is_sparse=is_sparse), "sum")
    return L.fc(L.fc([d.x, pooled], 4, act="tanh"), 2)


def feed_at(step, fluid):
    random = np.random.default_rng(step)
    ids = (random.integers(5, size=(sum(LENGTHS), 1)) + step) % WORDS
    return {
        "x": random.standard_normal((ROWS, 5)).astype("float32"),
        "image": random.standard_normal((ROWS, 2, 5, 5)).astype("float32"),
        "label": random.integers(3, size=(ROWS, 1)),
        "words": fluid.create_lod_tensor(ids, [LENGTHS], fluid.CPUPlace()),
    }


def data_of(fluid, case):
    return SimpleNamespace(
        case=case,
        x=fluid.data("x", [None, 5], "float32"),
        image=fluid.data("image", [None, 2, 5, 5], "float32"),
        label=fluid.data("label", [None, 1], "int64"),
        words=fluid.data("words", [None, 1], "int64", lod_level=1),
    )


def curve(name, fluid):
    """The losses of 20 steps and then of a test, and the names and shapes of the parameters."""
    L, main, data = fluid.layers, fluid.default_main_program(), data_of(fluid, name)
    flat = L.reshape(CASES.get(name, for_optimizers)(fluid, L, data), [-1])
    position = L.cumsum(L.scale(flat, 0.0, 1.0), 0)
    position.stop_gradient = True
    loss = L.mean(L.square(L.elementwise_sub(flat, L.sin(position))))
    test = main.clone(for_test=True)
    OPTIMIZERS.get(name, lambda f, o: o.SGD(0.05))(fluid, fluid.optimizer).minimize(loss)
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    shapes = {each.name: list(each.shape) for each in main.all_parameters()}
    for key, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(key.encode())).uniform(-0.6, 0.6, shape)
        values = np.abs(values) if key.startswith("batch_norm") else values
        fluid.global_scope().find_var(key).get_tensor().set(
            values.astype("float32"), fluid.CPUPlace()
        )
    runs = [*((main, step) for step in range(STEPS)), (test, 0)]
    losses = [exe.run(program, feed_at(step, fluid), [loss])[0] for program, step in runs]
    return {"parameters": shapes, "losses": [float(f"{np.ravel(each)[0]:.7g}") for each in losses]}
