"""This module compiles device.cpp against the installed PyTorch, which it must not import."""

import hashlib
import importlib.metadata
import importlib.util
import subprocess
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
FOLDER = Path(__file__).parents[4] / "build/emulated_cuda"


def library():
    """Return the path of the library, which is built on first use."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    inputs = f"{torch} {importlib.metadata.version('torch')} {SOURCE.read_text()}"
    path = FOLDER / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(FOLDER / "lock"):
        if not path.exists():
            options = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include"]
            linked = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["c++", *options, SOURCE, *linked, "-o", FOLDER / "new"], check=True)
            (FOLDER / "new").rename(path)
    return path
