"""The last commit, installed as a user would install it: in a new environment, elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A dependency that is not declared is missing here, even if only one module needs it.
IMPORT_ALL = """
import importlib, pkgutil, sys, oarlock

assert oarlock.__file__.startswith(sys.prefix), oarlock.__file__
for module in pkgutil.walk_packages(oarlock.__path__, "oarlock."):
    if not module.name.endswith(("__main__", "testing.fixtures")):
        importlib.import_module(module.name)
"""

pytestmark = [pytest.mark.packages, pytest.mark.timeout(1800)]


def run(*command, folder):
    """Returns all that it printed."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """With the sdist and the wheel in dist/. What earlier builds left could hide a missing file."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, ".", folder=folder)
    run(sys.executable, "-m", "build", folder=folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    run(sys.executable, "-m", "venv", "environment", folder=tmp_path)
    yield tmp_path / "environment"
    shutil.rmtree(tmp_path / "environment")  # pytest would keep these gigabytes


def test_one_wheel_serves_every_later_python_and_has_every_file(clone):
    [wheel] = clone.glob("dist/*-cp{}{}-abi3-*.whl".format(*sys.version_info))
    with zipfile.ZipFile(wheel) as archive:
        packed = {f"src/{name}" for name in archive.namelist()}
    tracked = run("git", "ls-files", "src", ":!*/csrc/*", folder=clone).split()
    assert set(tracked) - packed == set()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_an_installed_package_trains_on_two_ranks(source, clone, environment, tmp_path, no_gpus):
    [wheel], [sdist] = clone.glob("dist/*.whl"), clone.glob("dist/*.tar.gz")
    package = {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}[source]
    python, oarlock = environment / "bin/python", environment / "bin/oarlock"
    versions = "--constraint", clone / "requirements.lock"
    run(python, "-m", "pip", "install", *versions, package, folder=tmp_path)

    assert run(python, "-c", IMPORT_ALL, folder=tmp_path) == ""
    examples = shutil.copytree(clone / "examples", tmp_path / "examples")
    job = oarlock, "run", "--nproc_per_node", "2", examples / "train_gpt.py", "--steps", "20"
    output = run(*job, folder=tmp_path)
    assert f"2 cpu rank(s) over {'shm' if sys.platform == 'linux' else 'gloo'}." in output
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < 0.9 * first
    assert "A sample:" in output
