"""Feeds, fetches, scopes, and what a failure says."""

import inspect
import json

import numpy as np
import pytest
import torch
from building import floats, started, state

import oarlock.fluid as fluid
from oarlock.compat.executor import executor
from oarlock.fluid import layers


@pytest.fixture
def line():
    """The prediction and the loss of a model that trains."""
    prediction = layers.fc(fluid.data("x", [None, 3]), 1)
    loss = layers.mean(layers.square_error_cost(prediction, fluid.data("y", [None, 1])))
    fluid.optimizer.SGD(0.1).minimize(loss)
    return prediction, loss


FEED = {"x": floats(4, 3), "y": floats(4, 1)}


def test_a_loss_is_from_before_the_update_and_a_parameter_from_after(line):
    exe, (prediction, loss) = started(), line
    before = state()["fc_0.w_0"]
    fetches = [loss, "fc_0.w_0", "fc_0.w_0@GRAD", f"{prediction.name}@GRAD"]
    value, after, gradient, of_prediction = exe.run(feed=FEED | {"extra": 1}, fetch_list=fetches)
    error = FEED["x"] @ before - FEED["y"]
    assert value.shape == ()
    assert value[0] == float(value) == pytest.approx((error**2).mean())
    torch.testing.assert_close([of_prediction, gradient], [error / 2, FEED["x"].T @ error / 2])
    assert exe.run(feed=FEED) == []
    torch.testing.assert_close(after, before - 0.1 * gradient)  # so it was a copy
    assert (state()["fc_0.w_0"] != after).all()


def test_pruning_leaves_the_optimizer_out(line):
    exe, before = started(), state()
    exe.run(feed={"x": FEED["x"]}, fetch_list=line[0], use_prune=True)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.ones((4, 3)), r"x is float32\[-1, 3\], but was fed float64\[4, 3\]"),
        (floats(4, 2), r"x is float32\[-1, 3\], but was fed float32\[4, 2\]"),
        (floats(3), r"but was fed float32\[3\]"),
        (None, r"lacks x: float32\[-1, 3\]. It has \['x', 'y'\]"),
        ([["a"]], "cannot be fed this list"),
    ],
)
def test_a_wrong_feed_is_named(line, x, words):
    with pytest.raises(ValueError, match=words):
        started().run(feed=FEED | {"x": x})


def test_a_feed_may_be_laid_out_in_any_way(exe):
    doubled, values = fluid.data("x", [None, 3]) * 2, floats(4, 3)
    (frozen := values.copy()).flags.writeable = False
    forms = [
        frozen,
        values[::-1].copy()[::-1],
        values.astype(">f4"),
        values.tolist(),
        torch.tensor(values),
    ]
    for each in forms:
        torch.testing.assert_close(exe.run(feed={"x": each}, fetch_list=[doubled]), [values * 2])


def test_a_run_before_startup_and_an_unknown_fetch(exe, line):
    with pytest.raises(RuntimeError, match=r"fc_0.w_0 has no value .* Run the startup program"):
        exe.run(feed=FEED)
    with pytest.raises(RuntimeError, match=r"Did you mean 'fc_0\.w_0'"):
        exe.run(feed=FEED, fetch_list=["fc_0.w0"])


def test_a_failed_operator_points_at_the_line_that_made_it():
    ids = fluid.data("ids", [None], "int64")
    with fluid.name_scope("tower"):
        rows, number = fluid.embedding(ids, [5, 2]), inspect.currentframe().f_lineno
    with pytest.raises(
        IndexError, match=f"lookup_table in tower, made at {__file__}:{number} from ids"
    ):
        started().run(feed={"ids": [7]}, fetch_list=[rows])


def test_check_nan_inf_names_the_first_operator(exe):
    result = layers.exp(layers.log(fluid.data("x", [None])) + 1)
    fluid.set_flags({"FLAGS_check_nan_inf": True})
    try:
        with pytest.raises(FloatingPointError, match=r"operator log, made at .*NaN"):
            exe.run(feed={"x": [-1.0]}, fetch_list=[result])
    finally:
        fluid.set_flags({"FLAGS_check_nan_inf": False})


def test_a_program_is_prepared_once_and_again_when_it_changes(exe, monkeypatch):
    prepared, plain = [], executor.function_of
    monkeypatch.setattr(executor, "function_of", lambda x: prepared.append(x) or plain(x))
    x, count = fluid.data("x", [None]), layers.create_global_var([1], 0, "int64", persistable=True)
    exe.run(fluid.default_startup_program())
    for size in range(1, 4):
        exe.run(feed={"x": floats(size)}, fetch_list=[x, count])
    layers.increment(count)
    assert [exe.run(fetch_list=[count])[0].item() for _ in range(3)] == [1, 2, 3]
    assert len(prepared) == 3


def test_scopes_keep_their_own_values_and_only_persistable_ones(exe, line):
    scopes = fluid.Scope(), fluid.Scope()
    for scope in scopes:
        exe.run(fluid.default_startup_program(), scope=scope)
    scopes[0].find_var("fc_0.b_0").get_tensor().set(np.array([5], "float32"), fluid.CPUPlace())
    with fluid.scope_guard(scopes[0].new_scope()):
        exe.run(feed=FEED)
    biases = [np.array(each.find_var("fc_0.b_0").get_tensor()).item() for each in scopes]
    assert 3 < biases[0] < 5
    assert (biases[1], scopes[0].find_var(line[1].name)) == (0, None)


def test_a_programs_seed_repeats_a_whole_run():
    noise = layers.dropout(layers.fc(fluid.data("x", [None, 3]), 20), 0.5)
    fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 90
    first, second = (
        [exe.run(feed=FEED, fetch_list=[noise])[0] for _ in range(2)]
        for exe in (started(), started())
    )
    torch.testing.assert_close(first, second)
    assert (first[0] != first[1]).any()


def test_print_runs_though_nothing_reads_it(exe, capsys):
    layers.Print(fluid.data("x", [None]), first_n=1, message="seen:", summarize=2)
    for _ in range(2):
        exe.run(feed={"x": [1.0, 2.0, 3.0]})
    assert capsys.readouterr().out == "seen: x float32[3] [1.0, 2.0]\n"


def test_the_profiler_lists_the_operators(line, capsys, tmp_path):
    exe = started()
    with fluid.profiler.profiler("CPU", "calls", tmp_path / "trace"):
        for step in range(3):
            exe.run(feed=FEED)
            if not step:
                fluid.profiler.reset_profiler()
    rows = [each.split()[:2] for each in capsys.readouterr().out.splitlines()[1:]]
    assert rows == [[name, "2"] for name in ("fc", "square_error_cost", "mean", "backward", "sgd")]
    assert json.loads((tmp_path / "trace").read_text())["traceEvents"]
    with pytest.raises(ValueError, match="Unknown state"):
        fluid.profiler.start_profiler("TPU")


def test_a_seeded_program_without_a_feed_draws_anew(exe):
    fluid.default_main_program().random_seed, noise = 1, layers.uniform_random([])
    assert exe.run(fetch_list=[noise]) != exe.run(fetch_list=[noise])


def test_a_view_of_a_parameter_is_fetched_as_it_was_computed():
    weight = layers.create_parameter(
        [1], "float32", default_initializer=fluid.initializer.Constant(1)
    )
    fluid.optimizer.SGD(1.0).minimize(layers.mean(view := layers.reshape(weight, [1, 1])))
    assert [each.item() for each in started().run(fetch_list=[view, weight])] == [1, 0]
