"""Linear regression on scikit-learn's diabetes set, and an inference model from it."""

import tempfile

from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import oarlock as paddle
import oarlock.fluid as fluid


def build():
    x, y = fluid.data("x", [None, 10], "float32"), fluid.data("y", [None, 1], "float32")
    prediction = fluid.layers.fc(input=x, size=1)
    return [x, y], prediction, fluid.layers.mean(fluid.layers.square_error_cost(prediction, y))


def main():
    """Returns the share of the held-out variance that is explained."""
    features, targets = (scale(each).astype("float32") for each in load_diabetes(return_X_y=True))
    samples = list(zip(features, targets, strict=True))
    batches = paddle.batch(paddle.reader.shuffle(lambda: samples[:360], buf_size=500), 20)

    inputs, prediction, loss = build()
    fluid.optimizer.SGD(learning_rate=0.02).minimize(loss)
    exe, feeder = fluid.Executor(fluid.CPUPlace()), fluid.DataFeeder(inputs, fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    for epoch in range(10):
        for batch in batches():
            (value,) = exe.run(feed=feeder.feed(batch), fetch_list=[loss])
        print(f"Epoch {epoch}: loss {value[0]:.3f}")

    with (
        tempfile.TemporaryDirectory() as folder,
        fluid.scope_guard(fluid.global_scope().new_scope()),
    ):
        fluid.io.save_inference_model(folder, ["x"], [prediction], exe)
        program, feed_names, fetch_targets = fluid.io.load_inference_model(folder, exe)
        (predicted,) = exe.run(program, {feed_names[0]: features[360:]}, fetch_targets)
    return 1 - ((predicted[:, 0] - targets[360:]) ** 2).mean() / targets[360:].var()


if __name__ == "__main__":
    paddle.enable_static()
    print(f"Held-out R²: {main():.2f}")
