"""A convolutional net on scikit-learn's 8x8 digits."""

from sklearn.datasets import load_digits
from training import train

import oarlock as paddle
import oarlock.fluid as fluid


def build():
    image = fluid.data("image", [None, 1, 8, 8], "float32")
    label = fluid.data("label", [None, 1], "int64")
    shape = {"filter_size": 3, "conv_padding": 1, "pool_size": 2, "pool_stride": 2, "act": "relu"}
    features = fluid.layers.batch_norm(fluid.nets.simple_img_conv_pool(image, 20, **shape))
    features = fluid.nets.simple_img_conv_pool(features, 50, **shape)
    prediction = fluid.layers.fc(features, size=10, act="softmax")
    loss = fluid.layers.mean(fluid.layers.cross_entropy(prediction, label))
    return [image, label], loss, fluid.layers.accuracy(prediction, label)


def main():
    images, labels = load_digits(return_X_y=True)
    samples = list(zip(images / 16, labels, strict=True))
    return train(samples, *build(), fluid.optimizer.Adam(0.003), epochs=4, batch_size=64)


if __name__ == "__main__":
    paddle.enable_static()
    print(f"Held-out accuracy: {main():.2f}")
