"""State in Paddle's files, and inference models in ours."""

import json
import subprocess
import sys
from pathlib import Path

import curves
import numpy as np
import pytest
import safetensors.torch
import torch
from building import floats, fresh, started, state

import oarlock
import oarlock.distributed as dist
import oarlock.fluid as fluid
from oarlock import static
from oarlock.compat.graph import model_file as file
from oarlock.fluid import io, layers

HERE = Path(__file__).parent
WAYS = {
    "prefix": (
        lambda _, x: fluid.save(fluid.default_main_program(), x),
        lambda _, x: fluid.load(fluid.default_main_program(), x),
    ),
    "folder": (dist.io.save_persistables, dist.io.load_persistables),
    "file": (
        lambda *x: io.save_persistables(*x, filename="all"),
        lambda *x: io.load_persistables(*x, filename="all"),
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_all_state_comes_back(tmp_path, way):
    curves.curve("Adam", fluid)
    saved, (save, load) = state(), WAYS[way]
    save(None, tmp_path / "model")
    load(started(), tmp_path / "model")
    torch.testing.assert_close(state(), saved, rtol=0, atol=0)


def test_what_paddle_wrote_loads():
    curves.curve("AdamW", fluid)
    theirs = fluid.load_program_state(HERE / "written-by-paddle/model")
    assert theirs.keys() == state().keys()
    io.load_persistables(started(), HERE / "written-by-paddle", filename="all")
    torch.testing.assert_close(state(), theirs, rtol=0, atol=0)


def test_a_load_that_does_not_fit_changes_nothing(tmp_path):
    layers.fc(fluid.data("x", [None, 3]), 2)
    exe, main, before = started(), fluid.default_main_program(), state()
    oarlock.save({"fc_0.w_0": np.ones((3, 2), "float32")}, tmp_path / "part.pdparams")
    with pytest.raises(oarlock.CheckpointError, match=r"lacks fc_0\.b_0"):
        fluid.load(main, tmp_path / "part")
    with pytest.raises(ValueError, match=r"fc_0.b_0 is float32\[2\] in the program, but .*\[3\]"):
        fluid.set_program_state(main, {"fc_0.w_0": floats(3, 2), "fc_0.b_0": floats(3)})
    io.save_params(exe, tmp_path)
    (tmp_path / "fc_0.b_0").write_bytes((tmp_path / "fc_0.b_0").read_bytes()[:-1])
    with pytest.raises(oarlock.CheckpointError, match="ends too soon"):
        io.load_params(exe, tmp_path)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.jobs
def test_a_fresh_process_runs_a_pruned_model(tmp_path):
    x, label = fluid.data("x", [None, 4]), fluid.data("label", [None, 1], "int64")
    hidden = (
        torch.nn.Linear(4, 4)(layers.dropout(x, 0.5)).view(x.shape[0], 2, 2)[..., :1].flatten(1)
    )
    scores = layers.softmax(
        layers.cond(x.sum() > 0, lambda: hidden + np.float32([1, 2]), lambda: -hidden)
    )
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adam().minimize(layers.mean(layers.cross_entropy(scores, label)))
    (expected,) = (exe := started()).run(test, {"x": np.ones((3, 4), "float32")}, [scores])
    with pytest.raises(ValueError, match=r"needs x, which is not among the feeds\. Add it"):
        io.save_inference_model(tmp_path, ["label"], [scores], exe)
    io.save_inference_model(tmp_path, ["x"], [scores], exe)
    script = f"""
import oarlock.fluid as fluid
exe = fluid.Executor("cpu")
program, feeds, fetches = fluid.io.load_inference_model({str(tmp_path)!r}, exe)
(result,) = exe.run(program, {{feeds[0]: [[1] * 4] * 3}}, fetches)
print([result.tolist(), len(program.state_dict())])
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], timeout=60)) == [
        expected.tolist(),
        2,
    ]


def every_layer():
    """What the fixture holds."""
    data = curves.data_of(fluid, "")
    names = [name for name in curves.CASES if name != "attributes"]
    outputs = [curves.CASES[name](fluid, layers, data) for name in names]
    return [data.x, data.image, data.label, data.words], [layers.mean(each) for each in outputs]


def results_of(prefix):
    with fresh():
        program, _, fetches = static.load_inference_model(prefix, exe := fluid.Executor("cpu"))
        return [*map(float, exe.run(program, curves.feed_at(0, fluid), fetches))]


@pytest.mark.thorough
def test_every_layer_can_be_saved(tmp_path):
    feeds, fetches = every_layer()
    static.save_inference_model(tmp_path / "model", feeds, fetches, exe := started())
    test = fluid.default_main_program().clone(for_test=True)
    assert results_of(tmp_path / "model") == exe.run(test, curves.feed_at(0, fluid), fetches)


def test_modules_that_pytorch_does_not_list_can_be_saved(tmp_path):
    model = torch.nn.Sequential(
        torch.nn.Hardswish(), torch.nn.Hardsigmoid(), torch.nn.Unflatten(1, (5, 1))
    )
    x = fluid.data("x", [None, 5])
    static.save_inference_model(tmp_path / "model", x, model(x).sum(), started())
    expected = model(torch.from_numpy(curves.feed_at(0, fluid)["x"])).sum().item()
    assert results_of(tmp_path / "model") == [pytest.approx(expected)]


def test_version_1_opens():
    expected = json.loads((HERE / "program-1.json").read_text())
    assert results_of(HERE / "program-1") == pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"call":"relu"', '"call":"os.system"', "no operator that this release may run"),
        ('"call":"relu"', '"call":"torch.load"', "no operator that this release may run"),
        ('{"x":{"node"', '{"x=print(1), y":{"node"', "malformed"),
    ],
)
def test_a_file_cannot_name_code(exe, tmp_path, old, new, words):
    x = fluid.data("x", [1])
    io.save_inference_model(tmp_path, ["x"], layers.relu(x), exe)
    with safetensors.safe_open(tmp_path / "__model__", "pt") as saved:
        metadata = saved.metadata()
    metadata["graph"] = metadata["graph"].replace(old, new)
    for checksum, expected in (("", "has changed"), (file._checksum(metadata["graph"], {}), words)):
        safetensors.torch.save_file({}, tmp_path / "__model__", metadata | {"checksum": checksum})
        with pytest.raises(oarlock.CheckpointError, match=expected):
            io.load_inference_model(tmp_path, exe)
