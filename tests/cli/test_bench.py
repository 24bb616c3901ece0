import json
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from deeprl_tasks import load_results
from deeprl_tasks.cli import main
from deeprl_tasks.cli.bench import loops, native, race, vectors
from deeprl_tasks.cli.bench.peers import PEERS
from deeprl_tasks.cli.bench.work import Work
from tests.pool.agents.envs import KAZ

BRIEF = ["--window", "0.02", "--rounds", "2"]


def bench(*arguments):
    """In a process of its own, since peers fork."""
    command = [sys.executable, "-m", "deeprl_tasks", "bench", *BRIEF, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def results(*arguments):
    finished = bench(*arguments, "--json")
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def bench_here(*arguments):
    return CliRunner().invoke(main, ["bench", *BRIEF, *map(str, arguments)])


def test_cartpole_meets_every_peer_that_can_play_it():
    report = results("CartPole-v1", "max_steps=50", "-n", 3, "--processes", "0,2")
    contenders = report["contenders"]
    expected = {"limit", "gymnasium", "sb3", "pufferlib", "loop", "numpy", "envpool"}
    assert set(contenders) == {"pool(0)", "pool(2)", *expected}
    assert set(report["absent"]) == {"bare", "ale", "supersuit"}
    assert [(contenders[pool]["path"], contenders[pool]["processes"]) for pool in report["ratios"]] == [
        ("kernel", 0),
        ("kernel", 2),
    ]
    assert all(len(each["rates"]) == 2 and min(each["rates"]) > 0 for each in contenders.values())
    by_round = np.divide(contenders["pool(2)"]["rates"], contenders["loop"]["rates"])
    assert report["ratios"]["pool(2)"]["loop"]["median"] == pytest.approx(np.median(by_round))


def test_atari_meets_the_native_pools_and_the_bare_emulator():
    report = results("Breakout", "frame_size=64", "-n", 2, "--processes", 0, "--against", "envpool,ale,bare")
    assert set(report["ratios"]["pool(0)"]) == {"envpool", "ale", "bare"}


@pytest.mark.needs("Qt")
def test_procgen_meets_its_bare_engine_and_envpool():
    report = results("procgen:coinrun", "-n", 2, "--processes", 0, "--against", "bare,limit,envpool")
    assert set(report["ratios"]["pool(0)"]) == {"bare", "limit", "envpool"}
    work = Work.of("procgen:maze", {"distribution_mode": "easy", "num_levels": 7}, 2, 2)
    task_id, settings = native.envpool_arguments(work)
    assert (task_id, settings["num_levels"]) == ("MazeEasy-v0", 7)


@pytest.mark.parametrize("name", ["deeprl_tasks:Pendulum", "examples.custom_task:Corridor"])
def test_a_task_that_is_more_than_its_env_meets_a_loop(name):
    result = bench_here(name, "-n", 2, "--processes", 0, "--against", "loop")
    assert result.exit_code == 0, result.output


def test_a_parallel_env_meets_the_peers_that_take_agents():
    report = results("mpe2.simple_spread_v4:parallel_env", "N=2", "-n", 2, "--processes", 0)
    assert set(report["ratios"]["pool(0)"]) == {"limit", "loop", "pufferlib", "supersuit"}
    assert "of 2 layouts" in report["contenders"]["supersuit"]["setup"]
    assert "one agent" in report["absent"]["sb3"]


def test_supersuit_gets_its_wrapper_for_agents_that_leave():
    report = results(
        f"{KAZ}:parallel_env", "spawn_delay=2", "-n", 1, "--processes", 0, "--against", "supersuit"
    )
    assert "black_death_v3" in report["contenders"]["supersuit"]["setup"]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("mpe2.simple_spread_v4:env", "parallel envs"),
        ("mpe2.simple_speaker_listener_v4:parallel_env", "same spaces"),
        ("tests.pool.agents.envs:two_games", "parallel envs"),
    ],
)
def test_other_multi_agent_tasks_meet_a_loop(name, reason):
    arguments = [name, "-n", 2, "--processes", 0, "--against"]
    result = bench_here(*arguments, "loop", "--window", 0.1, "--json")
    assert json.loads(result.stdout)["ratios"]["pool(0)"]["loop"]["median"] > 0
    assert reason in bench_here(*arguments, "supersuit").output


def test_pools_that_recover_race_the_default(monkeypatch):
    monkeypatch.setenv("DEEPRL_TASKS_COMPILED", "0")
    modes = ["--on-failure", "raise,resume", "--timeout", 30]
    result = bench_here(
        "CartPole-v1", "--no-kernels", "--processes", 1, *modes, "--against", "none", "--json"
    )
    report = json.loads(result.stdout)
    assert {name: (pool["on_failure"], pool["timeout"]) for name, pool in report["contenders"].items()} == {
        "pool(1)": ("raise", None),
        "pool(1) resume": ("resume", 30),
    }
    assert report["step_path"] == "python"


@pytest.mark.parametrize(
    ("count", "cores", "workers"), [(8, 2, [0, 1, 2]), (64, 12, [0, 4, 8]), (7, 4, [0, 1])]
)
def test_pufferlib_tries_the_caller_and_the_most_workers_that_divide(count, cores, workers, monkeypatch):
    monkeypatch.setattr(vectors, "library", lambda *_: None)
    monkeypatch.setattr(vectors, "_puffer", lambda _, work, processes, stack: processes)
    monkeypatch.setattr(vectors, "fastest", dict.values)
    assert list(vectors.pufferlib(Work.of("CartPole-v1", {}, count, cores), None)) == workers


def test_atari_peers_get_the_tasks_pipeline():
    options = {"frame_skip": 3, "history_length": 2, "clip_rewards": True, "max_frames": 900, "noop_max": 5}
    work = Work.of("ALE/MsPacman-v5", options, 2, 2)
    shared = {"stack_num": 2, "noop_max": 5, "episodic_life": True, "repeat_action_probability": 0.25}
    task_id, envpool = native.envpool_arguments(work)
    assert task_id == "MsPacman-v5"
    assert (
        envpool.items() >= {**shared, "frame_skip": 3, "reward_clip": True, "max_episode_steps": 300}.items()
    )
    ale = {**shared, "game": "ms_pacman", "frameskip": 3, "max_num_frames_per_episode": 900}
    assert native.ale_arguments(work).items() >= ale.items()


def test_atari_peers_get_colour_and_no_fire_if_the_task_has_that():
    work = Work.of("Pong", {"grayscale": False, "fire_on_reset": False, "channels_last": True}, 2, 2)
    shared = {"stack_num": 4, "use_fire_reset": False}
    assert native.envpool_arguments(work)[1].items() >= {**shared, "gray_scale": False}.items()
    assert native.ale_arguments(work).items() >= {**shared, "grayscale": False}.items()


@pytest.mark.parametrize(("cpus", "layouts"), [(2, 4), (16, 2)])
def test_envpool_tries_more_threads_only_if_it_may_use_all_cores(cpus, layouts, monkeypatch):
    monkeypatch.setattr(native.os, "cpu_count", lambda: cpus)
    monkeypatch.setattr(native, "fastest", list)
    with ExitStack() as stack:
        tried = native.env_pool(Work.of("CartPole-v1", {}, 8, 2), stack)
    assert tried == ["1 thread", "2 threads", "2 pinned threads", "8 threads"][:layouts]


def test_a_peer_that_fails_in_mid_race_is_named(monkeypatch):
    turns = iter([1.0])
    peer = PEERS["loop"]._replace(start=lambda *_: (lambda _: next(turns), ""))
    monkeypatch.setitem(PEERS, "loop", peer)
    result = bench_here("CartPole-v1", "--processes", 0, "--against", "loop")
    assert result.exit_code == 1 and "plain loop failed in mid-race: StopIteration" in result.output


def test_many_tasks_do_not_start_a_process_each():
    report = results("Pendulum-v1", "g=5.0", "-n", 65, "--processes", 0)
    assert set(report["contenders"]) == {"pool(0)", "limit", "pufferlib", "loop"}
    assert "65 processes" in report["absent"]["gymnasium"]
    assert "option g" in report["absent"]["envpool"]


def test_the_table_names_the_path_and_the_processes(tmp_path):
    task = ("CartPole-v1", "max_steps=3")  # on a busy machine, a window may hold only one step
    result = bench_here(
        *task, "--no-kernels", "--processes", "0,1", "--against", "loop", "--log-dir", tmp_path
    )
    assert result.exit_code == 0, result.output
    for expected in ("plain path, in the caller", "plain path, 1 process", "plain loop", "pool(1) / this"):
        assert expected in result.stdout
    assert "the compiled step path" in result.stdout
    assert "Profile of pool" in result.stdout and "Advice: " in result.stdout
    assert len(load_results(tmp_path).returns) > 0


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_rollouts_race_beside_steps(name):
    result = bench_here(name, "-n", 3, "--processes", 2, "--rollout", 16, "--against", "none", "--json")
    assert result.exit_code == 0, result.output
    assert set(json.loads(result.stdout)["ratios"]["pool(2) rollout"]) == {"pool(2)"}
    profiles = json.loads(result.stdout)["profiles"]
    assert profiles["pool(2)"]["shares"]["policy"] == 0 < profiles["pool(2) rollout"]["shares"]["policy"]


def test_what_a_task_prints_stays_out_of_the_json(tmp_path, monkeypatch):
    source = "import os, gymnasium\ndef build():\n os.write(1, b'hi')\n return gymnasium.make('Blackjack-v1')"
    (tmp_path / "chatty.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    report = results("chatty:build", "-n", 2, "--processes", 1, "--against", "limit,gymnasium")
    assert report["contenders"]["pool(1)"]["path"] == "plain"


def test_a_peer_that_was_asked_for_must_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    for peer, reason in (("envpool", "pip install envpool"), ("ale", "only Atari")):
        result = bench_here("CartPole-v1", "--against", peer)
        assert result.exit_code == 1
        assert reason in result.output


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["CartPol-v1"],
        ["CartPole-v1", "Acrobot-v1"],
        ["CartPole-v1", "colour=red"],
        ["CartPole-v1", "log_dir=here"],
        ["CartPole-v1", "-n", "0"],
        ["CartPole-v1", "--against", "nobody"],
        ["CartPole-v1", "--against", "none,loop"],
        ["CartPole-v1", "--processes", "1,-1"],
        ["CartPole-v1", "--backend", "threads"],
        ["CartPole-v1", "--on-failure", "ignore"],
        ["CartPole-v1", "--timeout", "5"],
        ["CartPole-v1", "--window", "nan"],
        ["CartPole-v1", "--window", "0"],
    ],
)
def test_wrong_usage(arguments):
    assert bench_here(*arguments).exit_code == 2


def test_ratios_are_taken_within_rounds():
    pool, peer = (race.Contender(name, None, "") for name in "ab")
    pool.rates, peer.rates = [10, 200, 30, 80, 50], [5, 200, 10, 20, 10]
    assert race.ratio(pool, peer) == (3, 2, 4)


def test_a_window_counts_the_steps_of_all_tasks(monkeypatch):
    taken = []
    monkeypatch.setattr(race.time, "perf_counter", lambda: len(taken) / 4)
    window = race.windows_of(taken.append, "abc", steps_per_call=8)
    assert (window(1), window(0.5)) == (32, 32)
    assert "".join(taken) == "abcabc"


@pytest.mark.parametrize(("count", "cores"), [(7, 3), (2, 4)])
def test_the_limit_shares_out_every_task_once(count, cores, monkeypatch):
    shares = []
    monkeypatch.setattr(loops, "_loop_over", lambda _, tasks: shares.append(range(count)[tasks]))
    monkeypatch.setattr(loops, "side_by_side", lambda *_: None)
    loops.limit(Work.of("CartPole-v1", {}, count, cores), None)
    assert len(shares) == min(count, cores)
    assert sorted(task for share in shares for task in share) == list(range(count))


def test_the_limit_leaves_no_process_behind(monkeypatch):
    monkeypatch.setattr(loops, "START_METHOD", "spawn")
    before = set(psutil.Process().children())
    with ExitStack() as stack:
        window, _ = loops.limit(Work.of("CartPole-v1", {}, 2, 2), stack)
        assert window(0.01) > 0
        started = set(psutil.Process().children()) - before
        children = [child for child in started if "spawn_main" in " ".join(child.cmdline())]
        assert len(children) == 2
    assert not any(child.is_running() for child in children)
