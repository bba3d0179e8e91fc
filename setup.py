"""Builds the C core. Everything else about the package is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

shm = Extension(
    "oarlock._native.shm",
    sources=sorted(glob("src/oarlock/_native/csrc/*.c")),
    depends=sorted(glob("src/oarlock/_native/csrc/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-Wall",
        "-Wextra",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",  # the kernels view byte buffers as numbers
        "-ffp-contract=off",  # every CPU must round alike
    ],
    py_limited_api=True,
)

setup(
    # The transport needs futexes and memfd. Elsewhere, CPU ranks use Gloo.
    ext_modules=[shm] if sys.platform == "linux" else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
