"""The loop that these examples share."""

import oarlock as paddle
import oarlock.fluid as fluid


def train(samples, inputs, loss, metric, optimizer, epochs, batch_size):
    """Trains on four samples in five, and returns the metric on the fifth."""
    held_out, rest = samples[::5], [each for number, each in enumerate(samples) if number % 5]
    batches = paddle.batch(paddle.reader.shuffle(lambda: rest, buf_size=len(rest)), batch_size)
    test_program = fluid.default_main_program().clone(for_test=True)
    optimizer.minimize(loss)

    place = fluid.CUDAPlace(0) if fluid.core.get_cuda_device_count() else fluid.CPUPlace()
    exe, feeder = fluid.Executor(place), fluid.DataFeeder(feed_list=inputs, place=place)
    exe.run(fluid.default_startup_program())
    for epoch in range(epochs):
        for batch in batches():
            exe.run(fluid.default_main_program(), feed=feeder.feed(batch))
        cost, score = exe.run(test_program, feed=feeder.feed(held_out), fetch_list=[loss, metric])
        print(f"Epoch {epoch}: held-out loss {cost[0]:.3f}")
    return score[0]
