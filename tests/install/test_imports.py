"""`import oarlock` and `oarlock --help` load nothing that is slow, and say nothing unasked."""

import subprocess
import sys

import pytest

from oarlock.cli import main

LIST_IMPORTS = """
import atexit, pathlib, sys

before = set(sys.modules)

@atexit.register
def list_imports():
    packages = {name.partition(".")[0] for name in set(sys.modules) - before}
    pathlib.Path("imports").write_text(" ".join(packages - sys.stdlib_module_names))
"""


def output_and_imports(code, folder, *arguments):
    """The imports are the packages from outside the standard library."""
    command = [sys.executable, "-W", "error", "-c", LIST_IMPORTS + code, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout, set((folder / "imports").read_text().split())


def test_the_package_imports_no_other(tmp_path):
    assert output_and_imports("import oarlock", tmp_path) == ("", {"oarlock"})


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_imports_click_alone(command, tmp_path):
    code = "from oarlock.cli import main; main(prog_name='oarlock')"
    output, imports = output_and_imports(code, tmp_path, *command.split(), "--help")
    assert output.startswith(f"Usage: oarlock {command}")
    assert imports == {"click", "oarlock"}
