"""The idioms of Paddle's book and model zoo work unchanged."""

import numpy as np
import pytest
import torch
from building import floats, started, state

import oarlock.fluid as fluid
from oarlock.fluid import layers


def test_a_layers_name_may_come_by_position():
    x = fluid.data("x", [None, 3])
    named = layers.concat([x, x], 1, "a"), layers.softmax(x, False, None, 0), layers.mean(x, "b")
    assert (named[0].name, named[2].name) == ("a.tmp_0", "b.tmp_0")
    (columns,) = started().run(feed={"x": floats(2, 3)}, fetch_list={named[1]})
    torch.testing.assert_close(columns.sum(0), np.ones(3, "float32"))


def test_ernies_weight_decay_is_adamw_and_no_part_of_a_test():
    def trained(update):
        main = fluid.Program()
        with fluid.program_guard(main, fluid.Program()), fluid.unique_name.guard():
            ones = fluid.initializer.Constant(1.0)
            update(loss := layers.mean(layers.fc(fluid.data("x", [None, 3]), 2, param_attr=ones)))
            exe = started()
            for program in (main, main.clone(for_test=True), main):
                exe.run(program, {"x": floats(4, 3)}, [loss])
            return state()["fc_0.w_0"]

    def as_ernie(loss):
        before = {each.name: each * 1.0 for each in loss.block.iter_parameters()}
        for parameter, gradient in fluid.optimizer.Adam(np.float32(0.5)).minimize(loss)[1]:
            with parameter.block.program._optimized_guard([parameter, gradient]):
                layers.assign(parameter - before[parameter.name] * 0.1 * 0.5, parameter)

    adamw = fluid.optimizer.AdamW(0.5, weight_decay=0.1)
    torch.testing.assert_close(trained(as_ernie), trained(adamw.minimize))


def test_a_gan_trains_each_side_in_a_program_of_its_own(exe):
    def critic(x):
        return layers.mean(layers.fc(x, 1, param_attr="critic", bias_attr=False))

    def changed_by(program):
        held = both.state_dict("param")
        before = {name: np.array(each) for name, each in held.items()}
        exe.run(program, {"x": floats(4, 3)})
        return [name for name, each in held.items() if (np.array(each) != before[name]).any()]

    adam = fluid.optimizer.Adam()
    with fluid.program_guard(alone := fluid.Program()):
        adam.minimize(critic(layers.data("x", [3])))
    with fluid.program_guard(both := fluid.Program()):
        fake = layers.fc(layers.data("x", [3]), 3, param_attr="maker", bias_attr=False)
        adam.minimize(critic(fake), parameter_list=["maker"])
    exe.run(fluid.default_startup_program())
    assert (changed_by(alone), changed_by(both)) == (["critic"], ["maker"])


def test_a_result_made_persistable_is_fetched_from_every_place_and_never_saved(tmp_path):
    prediction = layers.fc(fluid.data("x", [None, 3]), 1)
    fluid.optimizer.SGD(0.1).minimize(loss := layers.mean(prediction))
    loss.persistable = prediction.persistable = True
    exe, main = started(), fluid.default_main_program()
    fluid.io.save_inference_model(tmp_path / "model", ["x"], [prediction], exe)
    fluid.io.save_persistables(exe, tmp_path / "state")
    saved = {each.name for each in (tmp_path / "state").iterdir()}
    assert saved == state().keys() == {"fc_0.w_0", "fc_0.b_0", "learning_rate_0"}
    compiled = fluid.CompiledProgram(main).with_data_parallel(places=fluid.cpu_places(2))
    losses, predictions = exe.run(compiled, {"x": floats(6, 3)}, [loss, prediction])
    torch.testing.assert_close(losses, predictions.reshape(2, 3).mean(1))
    kept = fluid.global_scope().find_var(prediction.name).get_tensor()
    torch.testing.assert_close(np.array(kept), predictions)


def test_a_warmup_leads_into_any_variable():
    rate = layers.linear_lr_warmup(layers.exponential_decay(1.0, 1, 0.5) * 2, 2, 0.0, 0.2)
    exe = started()
    rates = [exe.run(fetch_list=[rate])[0].item() for _ in range(4)]
    assert rates == pytest.approx([0, 0.1, 0.5, 0.25])


def test_a_schedule_is_built_from_the_step_counter_which_a_test_leaves_alone():
    from oarlock.fluid.layers import ops
    from oarlock.fluid.layers.learning_rate_scheduler import _decay_step_counter

    loss = layers.mean(layers.fc(fluid.data("x", [None, 3]), 1))
    rate = 0.1 * (ops.cos(ops.floor(_decay_step_counter() / 2) * (np.pi / 4)) + 1) / 2
    fetches = [rate, layers.cosine_decay(0.1, 2, 4), _decay_step_counter(begin=1)]
    fluid.optimizer.SGD(rate).minimize(loss)
    exe, test = started(), fluid.default_main_program().clone(for_test=True)
    for step in range(5):
        own, builtin, count = exe.run(feed={"x": floats(2, 3)}, fetch_list=fetches)
        assert (own.item(), count.item()) == pytest.approx((builtin.item(), step + 1))
        exe.run(test, {"x": floats(2, 3)}, [loss])


def test_an_auc_is_reset_through_the_scope():
    scores, label = fluid.data("scores", [None, 2]), fluid.data("label", [None, 1], "int64")
    auc, _, counts = layers.auc(scores, label)
    exe, rows = started(), [[0.9, 0.1], [0.2, 0.8]]
    assert exe.run(feed={"scores": rows, "label": [[1], [0]]}, fetch_list=[auc])[0] == 0
    for each in counts:
        tensor = fluid.global_scope().var(each.name).get_tensor()
        tensor.set(np.zeros(tensor._get_dims(), "int64"), fluid.CPUPlace())
    assert exe.run(feed={"scores": rows, "label": [[0], [1]]}, fetch_list=[auc])[0] == 1


def test_print_works_at_once_in_eager_mode(capsys):
    with fluid.dygraph.guard():
        assert layers.Print(torch.ones(1), message="seen:") == 1
    assert capsys.readouterr().out == "seen: float32[1] [1.0]\n"
