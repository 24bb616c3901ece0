"""Whose Ray a pool uses, and what is left of it afterwards. Each program has an interpreter of its own."""

import pytest

from tests.pool.reliability.faulty import Traps
from tests.pool.scripts import run_script

pytestmark = pytest.mark.ray


def test_a_ray_of_its_own_lasts_until_the_last_pool_closes(tmp_path):
    run_script(
        tmp_path,
        """
        import os, signal
        import psutil, pytest, ray
        from deeprl_tasks import ParallelizedTask
        from tests.pool.reliability.watching import is_running, wait_until

        os.environ["DEEPRL_TASKS_PROCESSES"] = "1"
        signal.signal(signal.SIGTERM, handler := lambda number, frame: None)
        with pytest.raises(ValueError, match="max_restarts"):
            ParallelizedTask("FrozenLake-v1", 2, backend="ray", ray_options={"max_restarts": 1})
        with pytest.raises(RuntimeError, match="too small"):
            ParallelizedTask("FrozenLake-v1", 2, backend="ray", processes=2)
        assert not ray.is_initialized()

        first, second = (ParallelizedTask("FrozenLake-v1", 2, backend="ray") for _ in range(2))
        assert signal.getsignal(signal.SIGTERM) is handler
        started = psutil.Process().children(recursive=True)
        first.close()
        assert len(second.reset()) == 2
        second.close()
        assert not ray.is_initialized()
        wait_until(lambda: not any(map(is_running, started)))
        """,
    )


def test_the_callers_ray_is_left_running_and_never_started_again(tmp_path):
    run_script(
        tmp_path,
        """
        import pytest, ray
        from deeprl_tasks import ParallelizedTask, WorkerDied

        ray.init("local", num_cpus=1, include_dashboard=False)
        ParallelizedTask("FrozenLake-v1", 1, backend="ray").close()
        assert ray.is_initialized()

        with ParallelizedTask("FrozenLake-v1", 1, backend="ray") as tasks:
            tasks.reset()
            ray.shutdown()
            with pytest.raises(WorkerDied, match="Ray was shut down"):
                tasks.step([0])
            with pytest.raises(RuntimeError, match="Ray was shut down"):
                tasks.reset()
        assert not ray.is_initialized()
        """,
    )


def test_a_program_that_never_closes_its_pool_still_closes_its_tasks(tmp_path):
    result = run_script(
        tmp_path,
        """
        from deeprl_tasks import ParallelizedTask
        from tests.pool.reliability.faulty import Traps, Walk

        tasks = ParallelizedTask(lambda rank: Walk(rank, Traps("traps")), 2, processes=1, backend="ray")
        tasks.reset()
        """,
    )
    assert Traps(tmp_path / "traps").events() == ["closed 0", "closed 1"]
    assert result.stdout == ""
