"""Tables whose rows are used on a GPU. Run as a script, it is a job's trainer or its server."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from building import fresh
from torch import nn
from torch.testing import assert_close

import oarlock.distributed as dist
import oarlock.fluid as fluid
from oarlock import static
from oarlock.distributed import fleet
from oarlock.fluid import layers
from oarlock.sparse.embedding import client_of

IDS = (torch.arange(10) - 5) * 2**58 + 1


@pytest.fixture
def file(tmp_path):
    """An example is clicked if its first id is at an even place."""
    places = np.random.default_rng(0).integers(10, size=(240, 2))
    lines = (f"1 {1 - first % 2} 1 {IDS[first]} 1 {IDS[second] + 1}\n" for first, second in places)
    (path := tmp_path / "part").write_text("".join(lines))
    return path


def a_pass(file, place, trainer=None, kind=dist.QueueDataset, wrap=lambda optimizer: optimizer):
    """The loss afterwards, and the kinds of device on which the weights and the rows were."""
    with fresh():
        label = fluid.data("label", [None, 1], "int64")
        slots = [fluid.data(name, [None, 1], "int64", 1) for name in "ab"]
        rows = [static.nn.sparse_embedding(each, [1, 4], param_attr="table") for each in slots]
        first = fluid.initializer.NumpyArrayInitializer(np.linspace(-1, 1, 16))
        pooled = layers.concat([layers.sequence_pool(each, "sum") for each in rows], 1)
        scores = layers.fc(pooled, 2, param_attr=first, act="softmax")
        loss = layers.mean(layers.cross_entropy(scores, label))
        test = fluid.default_main_program().clone(for_test=True)
        wrap(fluid.optimizer.Adam(0.05, epsilon=1e-4)).minimize(loss)
        (exe := fluid.Executor(place)).run(fluid.default_startup_program())
        (dataset := kind()).init(batch_size=6, use_var=[label, *slots])
        dataset.set_filelist([file])
        if is_box := kind is dist.BoxPSDataset:
            dataset.load_into_memory()
            dataset.begin_pass()
        exe.train_from_dataset(dataset=dataset, trainer=trainer, print_period=0)
        weight, table = map(fluid.global_scope().find_var, ("fc_0.w_0", "table"))
        cache = client_of(table.table).cache
        devices = weight.get_tensor().whole().device.type, cache.device.type if cache else "cpu"
        if is_box:
            dataset.end_pass(False)
        return float(np.mean([exe.run(test, batch, [loss]) for batch in dataset])), devices


@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.Adam])
def test_a_sparse_embedding_trains_as_on_the_cpu(device, mode, kind):
    def trained(model, where):
        optimizer, ids = kind(model.to(where).parameters(), 0.1), IDS.view(5, 2).to(where)
        for _ in range(3):
            model(ids).square().mean().backward()
            dist.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model(ids)

    torch.manual_seed(0)
    model = nn.Sequential(dist.SparseEmbedding(4, mode, padding_idx=int(IDS[3])), nn.Linear(4, 2))
    expected = trained(copy.deepcopy(model), "cpu")
    assert_close(trained(model, device), expected.to(device), rtol=1e-3, atol=1e-4)


def test_a_pass_trains_as_on_the_cpu(file, device):
    expected = pytest.approx(a_pass(file, "cpu")[0], rel=1e-2)
    assert a_pass(file, device) == (expected, (device.type, "cpu"))


def test_a_box_pass_trains_its_rows_on_the_device(file, device):
    expected = pytest.approx(a_pass(file, "cpu")[0], rel=1e-2)
    assert a_pass(file, device, kind=dist.BoxPSDataset) == (expected, (device.type, device.type))


def test_heter_trainers_move_the_dense_part_to_the_device(file, device):
    expected = pytest.approx(a_pass(file, "cpu")[0], rel=1e-2)
    assert a_pass(file, "cpu", fluid.HeterXpuTrainer) == (expected, (device.type, "cpu"))
    loss, devices = a_pass(file, "cpu", fluid.HeterPipelineTrainer)
    assert loss < 0.1
    assert devices == (device.type, "cpu")


def test_a_trainer_on_the_device_works_with_a_server(file, device, tmp_path):
    command = [sys.executable, "-m", "oarlock", "run", "--server_num", "1", "--trainer_num", "1"]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([*command, __file__, file], cwd=tmp_path, env=variables, check=True, timeout=110)
    loss, kind = (tmp_path / "outcome").read_text().split()
    assert (float(loss), kind) == (pytest.approx(a_pass(file, "cpu")[0], rel=1e-2), device.type)


if __name__ == "__main__":
    fleet.init()
    if fleet.is_server():
        fleet.run_server()
    else:
        loss, (kind, _) = a_pass(sys.argv[1], None, wrap=fleet.distributed_optimizer)
        fleet.stop_worker()
        Path("outcome").write_text(f"{loss} {kind}")
