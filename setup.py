"""Declares the extensions. Without a compiler the install goes on, and pools do their work in Python."""

import sys
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup

FOLDER = "deeprl_tasks/pool/protocol/compiled"
STEP = Extension(
    "deeprl_tasks.pool.protocol.compiled._step",
    sorted(glob(f"{FOLDER}/*.c")),
    depends=[f"{FOLDER}/step.h", "deeprl_tasks/kernels/kernel.h"],
    include_dirs=[numpy.get_include()],
    extra_compile_args=["-std=gnu11", "-O3"],
    optional=True,
)


def kernels_in(folder: Path) -> Extension:
    return Extension(
        ".".join([*folder.parts, "_compiled"]),
        sorted(map(str, folder.glob("*.c"))),
        depends=glob("deeprl_tasks/kernels/**/*.h", recursive=True),
        include_dirs=[numpy.get_include()],
        # A fused multiply-add rounds once where numpy rounds twice.
        extra_compile_args=["-std=gnu11", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-fno-plt"],
        optional=True,
    )


KERNELS = list(map(kernels_in, sorted({path.parent for path in Path("deeprl_tasks/kernels").rglob("*.c")})))
KERNELS.append(kernels_in(Path("deeprl_tasks/common")))

setup(ext_modules=KERNELS + ([STEP] if sys.platform == "linux" else []))
