"""Predicts a word from the four before it, in the manual that comes with Python."""

import collections
import re
from pydoc_data.topics import topics

from training import train

import oarlock as paddle
import oarlock.fluid as fluid

WORDS, CONTEXT = 2000, 4


def build():
    words = [fluid.data(f"word{each}", [None, 1], "int64") for each in range(CONTEXT + 1)]
    vectors = [
        fluid.embedding(each, size=[WORDS, 32], is_sparse=True, param_attr="shared_w")
        for each in words[:-1]
    ]
    hidden = fluid.layers.fc(fluid.layers.concat(vectors, axis=1), size=256, act="tanh")
    prediction = fluid.layers.fc(hidden, size=WORDS, act="softmax")
    loss = fluid.layers.mean(fluid.layers.cross_entropy(prediction, words[-1]))
    return words, loss, fluid.layers.accuracy(prediction, words[-1])


def main(length=None, epochs=2):
    text = re.findall(r"\w+", " ".join(topics.values()).lower())[:length]
    common = collections.Counter(text).most_common(WORDS - 1)
    numbers = {word: number for number, (word, _) in enumerate(common)}
    ids = [numbers.get(word, WORDS - 1) for word in text]
    samples = [ids[start : start + CONTEXT + 1] for start in range(len(ids) - CONTEXT)]
    decay = fluid.regularizer.L2DecayRegularizer(1e-6)
    optimizer = fluid.optimizer.AdagradOptimizer(learning_rate=0.05, regularization=decay)
    return train(samples, *build(), optimizer, epochs, batch_size=100)


if __name__ == "__main__":
    paddle.enable_static()
    print(f"Held-out accuracy: {main():.2f}")
