"""Builds the C core. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup

SOURCES = "src/oarlock/_native/csrc"


def extension(name):
    return Extension(
        f"oarlock._native.{name}",
        sources=sorted(glob(f"{SOURCES}/{name}/*.c")),
        depends=sorted(glob(f"{SOURCES}/{name}/*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
        libraries=["m"],
        extra_compile_args=[
            "-std=c11",
            "-O3",
            "-Wall",
            "-Wextra",
            "-fvisibility=hidden",
            "-fno-strict-aliasing",  # the kernels view byte buffers as numbers
            "-ffp-contract=off",  # every CPU must round alike
            "-fno-math-errno",  # these two let loops with roots and selections vectorise
            "-fno-trapping-math",
        ],
        py_limited_api=True,
    )


if sys.platform == "win32":
    sys.exit("oarlock needs a POSIX system, such as Linux or macOS. On Windows, install it in WSL.")

names = sorted(each.name for each in Path(SOURCES).iterdir())
setup(
    # The transport needs futexes and memfd. Elsewhere, CPU ranks use Gloo.
    ext_modules=[extension(name) for name in names if name != "shm" or sys.platform == "linux"],
    # A build is only promised to work on the Python whose headers it saw, and on later ones.
    options={"bdist_wheel": {"py_limited_api": "cp{}{}".format(*sys.version_info)}},
)
