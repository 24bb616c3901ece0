"""Declares the extensions: the C files of each folder make one.

Without a compiler the install goes on, and the package does their work in Python. With
DEEPRL_TASKS_COMPILED=1, as for wheels, it fails instead.
"""

import os
from glob import glob
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The kernels must round as numpy does, so no operations may be fused or reordered.
MSVC_FLAGS = ["/std:c11", "/experimental:c11atomics", "/fp:precise"]
OTHER_FLAGS = ["-std=c11", "-O3", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden", "-fno-plt"]


class Build(build_ext):
    """Chooses the flags once the compiler is known."""

    def build_extension(self, extension):
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = MSVC_FLAGS if is_msvc else OTHER_FLAGS
        extension.libraries = ["ws2_32"] if self.plat_name.startswith("win") else ["m"]
        super().build_extension(extension)


def extension_in(folder):
    return Extension(
        ".".join([*folder.parts, "_compiled"]),
        sorted(path.as_posix() for path in folder.glob("*.c")),
        depends=glob("deeprl_tasks/**/*.h", recursive=True),
        include_dirs=[numpy.get_include()],
        optional=os.environ.get("DEEPRL_TASKS_COMPILED") != "1",
    )


folders = sorted({path.parent for path in Path("deeprl_tasks").rglob("*.c")})
setup(ext_modules=list(map(extension_in, folders)), cmdclass={"build_ext": Build})
