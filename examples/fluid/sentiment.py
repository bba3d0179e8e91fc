"""Stacked LSTMs and a convolution tell good reviews from bad.

The reviews are made up here. "not" turns the next word round, so counting words cannot do it.
"""

import random

from training import train

import oarlock as paddle
import oarlock.fluid as fluid

GOOD, BAD = ["good", "great", "fine", "moving"], ["bad", "dull", "awful", "slow"]
FILLERS = ["the", "film", "plot", "was", "and", "acting", "really", "i", "found", "it"]
VOCABULARY = ["not", *GOOD, *BAD, *FILLERS]


def review(dice):
    is_good, words = dice.random() < 0.5, []
    for is_negated, is_last in ((dice.random() < 0.5, False), (dice.random() < 0.5, True)):
        verdict = dice.choice(GOOD if is_good != is_negated else BAD)
        words += [*dice.choices(FILLERS, k=dice.randint(1, 6)), *["not"] * is_negated, verdict]
        words += dice.choices(FILLERS, k=dice.randint(0, 3) * is_last)
    return [VOCABULARY.index(each) for each in words], int(is_good)


def build(vocabulary, width=32, size=64):
    words = fluid.data("words", [None], "int64", lod_level=1)
    label = fluid.data("label", [None, 1], "int64")
    vectors = fluid.embedding(words, size=[vocabulary, width], is_sparse=True)
    states = [vectors]
    for is_reverse in (False, True):
        projected = fluid.layers.fc(states, size=size)
        states = [projected, fluid.layers.dynamic_lstm(projected, size, is_reverse=is_reverse)[0]]
    features = [
        fluid.nets.sequence_conv_pool(vectors, width, filter_size=3, act="tanh", pool_type="sqrt"),
        fluid.layers.sequence_pool(states[1], "max"),
        fluid.layers.sequence_last_step(states[0]),
    ]
    prediction = fluid.layers.fc(features, size=2, act="softmax")
    loss = fluid.layers.mean(fluid.layers.cross_entropy(prediction, label))
    return [words, label], loss, fluid.layers.accuracy(prediction, label)


def main():
    dice = random.Random(0)
    samples, optimizer = [review(dice) for _ in range(1500)], fluid.optimizer.Adagrad(0.1)
    return train(samples, *build(len(VOCABULARY)), optimizer, epochs=4, batch_size=64)


if __name__ == "__main__":
    paddle.enable_static()
    print(f"Held-out accuracy: {main():.2f}")
