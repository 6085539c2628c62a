"""Builds the C kernels, if it can. pyproject.toml describes all the rest."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

kernels = Extension(
    "guideloom._core.kernels._native",
    sources=sorted(glob("guideloom/_core/kernels/c/*.c")),
    depends=sorted(glob("guideloom/_core/kernels/c/*.h")),
    extra_compile_args=["-O3", "-fvisibility=hidden"],
    py_limited_api=True,
    optional=True,
)

if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python does not have this stable ABI.
    setup()
else:
    setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
