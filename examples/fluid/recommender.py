"""Two towers predict how a user rates a film. The ratings are made up here, from hidden tastes."""

import numpy as np
from training import train

import oarlock as paddle
import oarlock.fluid as fluid
from oarlock.fluid import layers, nets

USERS, JOBS, FILMS, GENRES, TITLE_WORDS = 40, 4, 60, 6, 30


def ratings():
    random = np.random.default_rng(0)
    jobs = random.integers(JOBS, size=USERS)
    tastes = random.normal(size=(JOBS, GENRES))[jobs] + 0.5 * random.normal(size=(USERS, GENRES))
    for film in range(FILMS):
        genres = random.choice(GENRES, random.integers(1, 4), replace=False)
        title = random.integers(TITLE_WORDS, size=random.integers(1, 6))
        for user in random.permutation(USERS):
            score = np.clip(3 + 1.5 * tastes[user, genres].mean(), 1, 5)
            yield user, jobs[user], film, genres, title, score


def build():
    inputs = []

    def embedded(name, count, lod_level=0):
        inputs.append(layers.data(name, shape=[1], dtype="int64", lod_level=lod_level))
        return layers.embedding(
            inputs[-1], size=[count, 16], param_attr=f"{name}_table", is_sparse=True
        )

    user = [layers.fc(embedded("user", USERS), 16), layers.fc(embedded("job", JOBS), 16)]
    film = [
        layers.fc(embedded("film", FILMS), 16),
        layers.sequence_pool(embedded("genres", GENRES, 1), "sum"),
        nets.sequence_conv_pool(
            embedded("title", TITLE_WORDS, 1), 16, 3, act="tanh", pool_type="sum"
        ),
    ]
    towers = [layers.fc(layers.concat(each, axis=1), size=64, act="tanh") for each in (user, film)]
    inputs.append(layers.data("score", shape=[1], dtype="float32"))
    prediction = layers.scale(layers.cos_sim(*towers), scale=5.0)
    loss = layers.mean(layers.square_error_cost(prediction, inputs[-1]))
    return inputs, loss, 1 - loss / inputs[-1].var()


def main():
    return train(list(ratings()), *build(), fluid.optimizer.Adam(0.003), epochs=6, batch_size=64)


if __name__ == "__main__":
    paddle.enable_static()
    print(f"Held-out R²: {main():.2f}")
