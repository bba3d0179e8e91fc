"""These are the models of Paddle's book, at its sizes, for oarlock's `fluid` and for Paddle's."""

import numpy as np

WORDS, VOCABULARY, DECAY = 2073, 5147, 8e-4
LENGTHS = np.random.default_rng(0).integers(20, 200, 128).tolist()


def fit_a_line(f, x, y):
    return f.layers.square_error_cost(f.layers.fc(x, 1), y), f.optimizer.SGD(0.001)


def digits(f, image, label):
    layers = f.layers
    features = layers.batch_norm(
        layers.pool2d(layers.conv2d(image, 20, 5, act="relu"), 2, "max", 2)
    )
    features = layers.pool2d(layers.conv2d(features, 50, 5, act="relu"), 2, "max", 2)
    return layers.cross_entropy(layers.fc(features, 10, act="softmax"), label), f.optimizer.Adam()


def word2vec(f, label, **words):
    vectors = [f.embedding(x, [WORDS, 32], True, param_attr="shared") for x in words.values()]
    hidden = f.layers.fc(f.layers.concat(vectors, 1), 256, act="sigmoid")
    losses = f.layers.cross_entropy(f.layers.fc(hidden, WORDS, act="softmax"), label)
    return losses, f.optimizer.Adagrad(0.003, weight_decay=f.regularizer.L2Decay(DECAY))


def sentiment(f, words, label):
    layers = f.layers
    states = [layers.embedding(words, [VOCABULARY, 128], is_sparse=True)]
    for is_reverse in (False, True, False):
        projected = layers.fc(states, 512)
        states = [projected, layers.dynamic_lstm(projected, 512, is_reverse=is_reverse)[0]]
    scores = layers.fc([layers.sequence_pool(each, "max") for each in states], 2, act="softmax")
    return layers.cross_entropy(scores, label), f.optimizer.Adagrad(0.002)


def feed_for(name):
    random = np.random.default_rng(0)
    floats, ids = (
        (lambda *x: random.random(x, "float32")),
        lambda n, rows: random.integers(n, size=(rows, 1)),
    )
    return {
        "fit_a_line": {"x": floats(20, 13), "y": floats(20, 1)},
        "digits": {"image": floats(64, 1, 28, 28), "label": ids(10, 64)},
        "word2vec": {each: ids(WORDS, 100) for each in ("label", "a", "b", "c", "d")},
        "sentiment": {"words": ids(VOCABULARY, sum(LENGTHS)), "label": ids(2, len(LENGTHS))},
    }[name]


def step_of(name, fluid, **options):
    """Build the model into the default programs. A step feeds arrays, and fetches the loss."""
    feed, exe, program = (
        feed_for(name),
        fluid.Executor(fluid.CPUPlace()),
        fluid.default_main_program(),
    )
    data = {
        k: fluid.data(k, [None, *x.shape[1:]], x.dtype.name, int(k == "words"))
        for k, x in feed.items()
    }
    losses, optimizer = globals()[name](fluid, **data)
    optimizer.minimize(loss := fluid.layers.mean(losses))
    if "words" in feed:
        feed["words"] = fluid.create_lod_tensor(feed["words"], [LENGTHS], fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    scope = fluid.global_scope()
    return lambda: exe.run(program, feed, [loss], scope=scope, **options)
