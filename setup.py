"""Declares the C extension. Without a compiler the install goes on, and pools take the plain Python path."""

import sys
from glob import glob

import numpy
from setuptools import Extension, setup

FOLDER = "deeprl_tasks/pool/compiled"
STEP = Extension(
    "deeprl_tasks.pool.compiled._step",
    sorted(glob(f"{FOLDER}/*.c")),
    depends=glob(f"{FOLDER}/*.h"),
    include_dirs=[numpy.get_include()],
    extra_compile_args=["-std=gnu11", "-O3"],
    optional=True,
)

setup(ext_modules=[STEP] if sys.platform == "linux" else [])
