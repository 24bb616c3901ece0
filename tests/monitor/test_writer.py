import csv
import signal
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.monitor import load_results as sb3_load_results

from deeprl_tasks import ClassicalControl, load_results
from deeprl_tasks.monitor.writer import EpisodeFile


def play(task, episodes):
    infos = []
    for _ in range(episodes):
        task.reset()
        done = False
        while not done:
            _, _, done, info = task.step(task.sample_action())
        infos.append(info["episode"])
    return infos


def test_sb3_reads_what_we_read(tmp_path):
    tasks = [ClassicalControl(log_dir=tmp_path) for _ in range(3)]
    episodes = [episode for task in tasks[:2] * 2 for episode in play(task, 2)]
    theirs, ours = sb3_load_results(str(tmp_path)), load_results(tmp_path)
    assert theirs.r.tolist() == ours.returns.tolist() == [episode["r"] for episode in episodes]
    assert theirs.l.tolist() == ours.lengths.tolist() == [episode["l"] for episode in episodes]
    np.testing.assert_allclose(theirs.t, ours.times, atol=1e-5)


def test_sb3_reads_resumed_files_and_extra_columns(tmp_path):
    first = EpisodeFile(tmp_path, "Game", ["level"])
    first.write([1.0], [1], [["a,b"]])
    resumes = {"file": first.path.name, "rows": first.rows, "t": first.elapsed}
    EpisodeFile(tmp_path, "Game", ["level"], resumes).write([2.0], [2], [["c"]])
    assert sb3_load_results(str(tmp_path)).level.tolist() == ["a,b", "c"]
    assert load_results(tmp_path).columns["level"].tolist() == ["a,b", "c"]


def test_an_episode_outlives_a_killed_process(tmp_path):
    script = """
import os, signal, sys
from deeprl_tasks import ClassicalControl
task = ClassicalControl(max_steps=3, log_dir=sys.argv[1])
task.reset()
while not task.step(0)[2]:
    pass
os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    assert load_results(tmp_path).lengths.tolist() == [3]


def test_a_second_run_overwrites_nothing(tmp_path):
    for max_steps in (3, 4):
        with ClassicalControl(max_steps=max_steps, log_dir=tmp_path) as task:
            play(task, 2)
    assert load_results(tmp_path).lengths.tolist() == [3, 3, 4, 4]


def test_1024_monitored_tasks_need_few_descriptors(tmp_path):
    script = """
import resource, sys
from deeprl_tasks import ClassicalControl, load_results
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tasks = [ClassicalControl(max_steps=1, log_dir=sys.argv[1]) for _ in range(1024)]
for task in tasks:
    task.reset()
    task.step(0)
print(len(load_results(sys.argv[1])))
"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "1024\n"


def test_an_episode_cut_off_by_a_reset_is_not_logged(tmp_path):
    task = ClassicalControl(max_steps=3, log_dir=tmp_path)
    task.reset()
    task.step(0)
    play(task, 1)
    assert load_results(tmp_path).lengths.tolist() == [3]


def test_a_name_cannot_leave_the_folder(tmp_path):
    file = EpisodeFile(tmp_path, "../ALE/Pong v5")
    file.write([1.0], [1])
    assert file.path.parent == tmp_path
    assert load_results(tmp_path).games.tolist() == ["../ALE/Pong v5"]


def test_an_unusable_folder_is_named(tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(OSError, match="taken"):
        EpisodeFile(tmp_path / "taken", "Game")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text("=+-@'\",;# \t\r\nxé", min_size=1, max_size=5), min_size=1, max_size=4))
def test_text_comes_back_and_is_never_a_formula(tmp_path_factory, texts):
    file = EpisodeFile(tmp_path_factory.mktemp("log"), "Game", ["=name"])
    texts = ["word", *texts]
    file.write([-1.0] * len(texts), [1] * len(texts), [[text] for text in texts])
    assert load_results(file.path).columns["=name"].tolist() == texts
    with file.path.open(newline="", encoding="utf-8") as lines:
        assert not any(row[3].startswith(tuple("=+-@\t\r")) for row in list(csv.reader(lines))[1:])
