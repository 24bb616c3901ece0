"""A RemoteTask beside the local task of the same name."""

import os
import signal
import socket
import threading

import av
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

from deeprl_tasks import ParallelizedTask, RemoteTask, load_results, make
from tests.pool.reliability.watching import wait_until
from tests.server.envs import Faulty
from tests.server.servers import ECHO, FAULTY, HANDMADE, NOISE, serving

NAMES = ("CartPole-v1", "Pendulum-v1", "Taxi", "Breakout", "Pong-ramNoFrameskip-v4")


@pytest.fixture(scope="module")
def server():
    with serving(*NAMES, ECHO, FAULTY, NOISE, HANDMADE, "--allow", "side=2..2000") as server:
        yield server


def timeless(value):
    """Without the clock readings, and with NaN as something that equals itself."""
    if isinstance(value, dict):
        return {key: timeless(item) for key, item in value.items() if key != "t"}
    if isinstance(value, list | tuple):
        return type(value)(map(timeless, value))
    return "nan" if isinstance(value, float) and np.isnan(value) else value


def play(task, steps, scale=None):
    trace = [task.reset(seed=11), task.reset_info]
    for _ in range(steps):
        action = task.sample_action()
        trace.append(task.step(action if scale is None else scale * action.astype(np.float64)))
        if trace[-1][2]:
            trace += [task.game_continues, task.reset(), task.reset_info]
    return trace


@pytest.mark.parametrize(
    ("name", "options", "scale"),
    [
        ("CartPole-v1", {"max_steps": 15}, None),
        ("Pendulum-v1", {"max_steps": 40}, 1.7),  # unclipped float64 actions
        ("Taxi", {"max_episode_steps": 30}, None),
        ("Breakout", {"frame_skip": 8, "history_length": 2, "sticky_actions": 0.25}, None),
        ("Pong-ramNoFrameskip-v4", {"max_frames": 400, "sticky_actions": None}, None),
        (ECHO, {}, None),
    ],
)
def test_the_same_seed_gives_the_local_episodes(server, tmp_path, name, options, scale):
    local = make(name, tmp_path / "local", **options)
    with RemoteTask(server.address, name, tmp_path / "remote", **options) as task:
        for attribute in (
            "name",
            "observation_space",
            "action_space",
            "state_dim",
            "action_dim",
            "max_steps",
        ):
            assert getattr(task, attribute) == getattr(local, attribute)
        assert data_equivalence(
            timeless(play(task, 250, scale)), timeless(play(local, 250, scale)), exact=True
        )
    expected = load_results(tmp_path / "local")
    assert len(expected) > 0
    for results in (load_results(tmp_path / "remote"), task.episode_results()):
        assert results.returns == pytest.approx(expected.returns)
        assert results.lengths.tolist() == expected.lengths.tolist()
    assert task.average_return() == pytest.approx(expected.mean_return)


def test_types_goals_frames_and_results_without_a_log_dir(server):
    local = make(ECHO)
    with RemoteTask(server.address, ECHO, seed=2) as task:
        local.seed(2)
        assert data_equivalence(task.reset(), local.reset(), exact=True)
        assert task.goal.tolist() == local.env.unwrapped.goal.tolist()
        state, _, _, info = [task.step(task.sample_action()) for _ in range(3)][-1]
        assert state["half"].dtype == np.float16 and state["half"].flags.writeable
        assert type(info["steps"]) is np.int16 and type(info["pair"]) is tuple and "episode" not in info
        assert task.episode_results().lengths.tolist() == [3]
    local = make("Breakout")
    with RemoteTask(server.address, "Breakout") as task:
        np.testing.assert_array_equal(task.reset(), local.reset())
        np.testing.assert_array_equal(task.render(), local.render())
        assert task.goal is None


def test_a_users_own_task_is_served(server):
    with RemoteTask(server.address, HANDMADE) as task:
        assert (task.observation_space, task.state_dim) == (None, 1)
        assert task.reset(seed=2**70) == [2**70]
        assert task.step("left") == (["left"], 1.0, False, {})


def test_misuse_is_explained_and_moves_nothing(server):
    with RemoteTask(server.address, ECHO) as task:
        action = task.sample_action()
        with pytest.raises(RuntimeError, match="reset"):
            task.step(action)
        task.reset()
        for bad in (0, {}, {**action, "word": "xyz"}, {**action, "pair": (2, [0, 0])}, {**action, "half": 1}):
            with pytest.raises(ValueError, match="Expected an action in Dict"):
                task.step(bad)
        assert task.step(action)[3]["steps"] == 1
    with pytest.raises(ConnectionError, match="closed"):
        task.reset()


def frames_in(path):
    with av.open(path) as video:
        return sum(1 for _ in video.decode(video=0))


def test_videos_stream_down_to_a_folder(server, tmp_path):
    with RemoteTask(server.address, NOISE, side=1000) as task:
        task.record_video(tmp_path, episodes=2)
        for steps in (3, 3, 1):
            task.reset()
            for _ in range(steps):
                task.step(0)
        assert len(task.video_paths()) == 1
        assert not list(server.folder.glob("*/*.mp4"))
    assert [frames_in(path) for path in task.video_paths()] == [4, 2]
    assert task.video_paths()[0].stat().st_size > 2**20  # more than one piece
    task.delete_videos()
    assert not list(tmp_path.iterdir())


def test_a_pool_of_remote_tasks_equals_a_local_pool(server, tmp_path):
    address, runs = server.address, []
    for kind, task_fn, processes in (
        ("remote", lambda log_dir: RemoteTask(address, "Breakout", log_dir, frame_skip=8), None),
        ("local", lambda log_dir: make("Breakout", log_dir, frame_skip=8), 0),
    ):
        with ParallelizedTask(task_fn, 2, tmp_path / kind, seed=4, processes=processes) as tasks:
            trace = [tasks.reset()]
            for step in range(200):
                *arrays, infos = tasks.step(tasks.sample_actions())
                trace += [*arrays, timeless(list(infos))]
                if step == 30:
                    trace.append(tasks.reset(0))
            assert len(set(tasks.pids)) == (2 if kind == "remote" else 1)
        runs.append([trace, load_results(tmp_path / kind).lengths])
    assert len(runs[0][1]) > 0 and data_equivalence(*runs, exact=True)


def test_a_pool_records_and_restarts_remote_tasks(server, tmp_path):
    address = server.address
    with ParallelizedTask(lambda: RemoteTask(address, NOISE), 1, on_failure="restart") as tasks:
        tasks.record_video(tmp_path)
        tasks.reset()
        for step in range(7):
            if step == 3:
                os.kill(tasks.pids[0], signal.SIGKILL)
            tasks.step([0])
    assert [frames_in(path) for path in tasks.video_paths()] == [4, 4]


def test_an_interrupted_step_never_answers_the_next(server, request):
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def interrupt():
        wait_until(lambda: list(server.folder.glob("hanging-*")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with RemoteTask(server.address, FAULTY) as task:
        task.reset()
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            task.step(Faulty.HANG)
        with pytest.raises(ConnectionError, match="interrupted"):
            task.step(Faulty.FINE)


def test_loopback_never_goes_through_a_proxy(server, monkeypatch):
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{dead_end.getsockname()[1]}")
        for variable in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(variable, raising=False)
        assert "Breakout" in RemoteTask.served(server.address)


def test_a_token_is_not_sent_in_the_clear(monkeypatch):
    monkeypatch.setattr(
        "deeprl_tasks.tasks.rpc.connection.Connection._open", lambda *_: pytest.fail("It connected.")
    )
    with pytest.raises(ValueError, match="Without TLS"):
        RemoteTask("192.0.2.1:30051", "CartPole-v1", token="open-sesame")
