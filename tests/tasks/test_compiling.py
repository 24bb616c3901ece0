"""A full, damaged or stale cache of machine code only costs a compilation."""

import os
import pickle
import subprocess
import sys

import pytest

KERNEL = """
from deeprl_tasks.tasks.compiling import compiled

@compiled
def doubled(number):
    return 2 * number
"""
FULL_DISK = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
"""
OTHER_NUMPY = "import numpy; numpy.__version__ = '1.26.4'"


@pytest.fixture
def run(tmp_path):
    """Calls the kernel in a new process, and says where its code came from."""
    (tmp_path / "kernel.py").write_text(KERNEL)

    def run(before_the_call=""):
        script = f"""
import sys; sys.path.append({str(tmp_path)!r})
from kernel import doubled
{before_the_call}
assert doubled(21) == 42
print("cached" if doubled.stats.cache_hits else "compiled")
"""
        environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()

    return run


def test_a_full_disk_or_another_numpy_costs_a_compilation(run):
    assert [run(FULL_DISK), run(), run(), run(OTHER_NUMPY)] == ["compiled", "compiled", "cached", "compiled"]


def test_a_damaged_file_is_replaced(run, tmp_path):
    def with_damaged_machine_code(data):
        start = data.index(b"\x7fELF") + 64
        return data[:start] + b"\xcc" * 200 + data[start + 200 :]

    def naming_an_absent_module(data):
        return pickle.dumps(pickle.loads(data)) + b"cnumpy._gone\ndtype\n."

    run()
    for pattern, damage in [
        ("*.nbi", naming_an_absent_module),
        ("*.nbc", with_damaged_machine_code),
        ("*.nb?", lambda data: data[: len(data) // 2]),
    ]:
        for path in (tmp_path / "cache").rglob(pattern):
            path.write_bytes(damage(path.read_bytes()))
        assert [run(), run()] == ["compiled", "cached"], pattern
