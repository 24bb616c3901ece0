"""Builds and audits the wheels for every platform into dist/, on Linux, with Zig as the C compiler."""

import argparse
import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import lief
from platforms import PLATFORMS, PYTHONS, ROOT, WHEELS, WORK, fetch_packages, fetch_python, run

#: The kernels get numpy's bits only from the system's own functions, and Zig has copies that it might link.
SYSTEM_FUNCTIONS = {"classic": {"sin", "cos", "pow", "powf"}, "box2d": {"sin", "cos", "tanh"}}


def tool(name, *arguments, **options):
    run(sys.executable, "-m", name, *arguments, **options)


def import_library(name, folder, dll, symbols):
    """What makes the linker take these symbols from this DLL, on a Windows platform."""
    listing, library = folder / f"{dll}.def", folder / f"{dll}.lib"
    listing.write_text("\n".join([f"LIBRARY {dll}.dll", "EXPORTS", *symbols]))
    machine = "arm64" if name.endswith("arm64") else "i386:x86-64"
    tool("ziglang", "dlltool", "-m", machine, "-d", listing, "-l", library)
    return library


def compiler_settings(name, python):
    """The variables that make setuptools compile for this platform and Python."""
    platform, short = PLATFORMS[name], python.replace(".", "")
    home, numpy = WORK / f"{name}-{python}", WORK / f"{name}-numpy"
    fetch_python(platform, python, home, "--no-deps")
    if not numpy.exists():
        fetch_packages(platform, "3.12", numpy, "numpy>=2")
    zig = f"{sys.executable} -m ziglang cc -target {platform.zig}"
    flags = f"-DNDEBUG -I{next(home.glob('include/**/Python.h')).parent} -I{numpy}/numpy/_core/include"
    link = "-undefined dynamic_lookup" if name.startswith("macos") else ""
    if name.startswith("win"):  # Python's headers leave these to MSVC's build
        flags += " -DMS_WIN64" + " -DPy_GIL_DISABLED" * python.endswith("t")
        exports = [each.name for each in lief.parse(home / f"python{short}.dll").exported_functions]
        dlls = {
            f"python{short}": exports,
            "api-ms-win-crt-math-l1-1-0": set.union(*SYSTEM_FUNCTIONS.values()),
        }
        link = " ".join(str(import_library(name, home, *each)) for each in dlls.items())
    return {
        "CC": zig,
        "CFLAGS": flags,
        "LDSHARED": f"{zig} -shared -s {link}",
        "SETUPTOOLS_EXT_SUFFIX": platform.suffix.format(short),
        "_PYTHON_HOST_PLATFORM": name,
        "DEEPRL_TASKS_COMPILED": "1",
    }


def check_imports(wheel, suffix):
    with zipfile.ZipFile(wheel) as archive:
        for kernel, needed in SYSTEM_FUNCTIONS.items():
            binary = lief.parse(archive.read(f"deeprl_tasks/kernels/{kernel}/_compiled{suffix}"))
            imported = {each.name.lstrip("_") for each in binary.imported_functions}
            if missing := needed - imported:
                sys.exit(f"The {kernel} kernel in {wheel.name} does not use the system's {sorted(missing)}.")


def build(sdist, name, python):
    platform, short = PLATFORMS[name], python.replace(".", "")
    with tempfile.TemporaryDirectory(dir=WORK) as scratch:
        shutil.unpack_archive(sdist, scratch)
        (source,) = Path(scratch).iterdir()
        variables = os.environ | compiler_settings(name, python)
        tool("build", "--wheel", "--no-isolation", "--outdir", scratch, source, env=variables)
        is_linux = name.startswith("linux")
        tags = [f"--python-tag=cp{short.rstrip('t')}", f"--abi-tag=cp{short}"]
        tags += [] if is_linux else [f"--platform-tag={platform.tag}"]
        tool("wheel", "tags", "--remove", *tags, *Path(scratch).glob("*.whl"))
        (wheel,) = Path(scratch).glob("*.whl")
        check_imports(wheel, platform.suffix.format(short))
        if is_linux:  # it gets the manylinux tag that the audit finds it fit for
            variables["PATH"] += f"{os.pathsep}{Path(sys.executable).parent}"
            tool("auditwheel", "repair", "--wheel-dir", Path(scratch, "audited"), wheel, env=variables)
            (wheel,) = Path(scratch).glob("audited/*.whl")
        print(shutil.copy(wheel, WHEELS), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs="+", choices=PLATFORMS, default=PLATFORMS)
    parser.add_argument("--pythons", nargs="+", choices=PYTHONS, default=PYTHONS)
    options = parser.parse_args()
    lief.logging.disable()
    WORK.mkdir(parents=True, exist_ok=True)
    tool("build", "--sdist", "--no-isolation", "--outdir", WHEELS, ROOT)
    sdist = max(WHEELS.glob("*.tar.gz"), key=os.path.getmtime)
    for name in options.platforms:
        for python in options.pythons:
            if (name, python) != ("win-arm64", "3.14t"):  # its headers need an intrinsic that Zig lacks
                build(sdist, name, python)


if __name__ == "__main__":
    main()
