"""The steps that a pool records, and the tables and curves that rest on them."""

import json
from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.monitor import load_results as sb3_load_results

from deeprl_tasks import (
    GymTask,
    ParallelizedTask,
    aggregate_table,
    evaluate,
    load_results,
    load_runs,
    normalize_scores,
    paper_table,
    plot_curves,
    summary_table,
)
from tests.cli.commands import invoke
from tests.pool.envs import Counter
from tests.report.logs import write_log


class Paying(Counter):
    """An episode's three steps each pay the action."""

    def step(self, action):
        state, _, *rest = super().step(0)
        return state, float(action), *rest


def pool(folder, count=2, task_fn=Paying, **options):
    return ParallelizedTask(task_fn, count, folder, processes=0, **options)


def always(action):
    return lambda states: [action] * len(states)


def train(tasks, steps):
    tasks.reset()
    for _ in range(steps):
        tasks.step([0] * len(tasks))


def evaluations(folder, **options):
    """The step and the return of each evaluation that counts."""
    [run] = load_runs(folder, evaluation=True, **options)
    return sorted(set(zip(run.results.global_steps.tolist(), run.results.returns.tolist(), strict=True)))


def episodes(folder):
    """The numbers of episodes from training and from evaluation."""
    results = load_results(folder)
    evaluated = int(np.sum(results.columns.get("evaluation", 0)))
    return len(results) - evaluated, evaluated


def test_a_run_with_unfinished_episodes_reaches_its_step(tmp_path):
    with pool(tmp_path, 4, partial(Counter, 10)) as tasks:
        train(tasks, 19)
    [row] = paper_table(load_runs(tmp_path), 76).to_dict("records")
    assert (row["seeds"], row["mean"], summary_table(load_runs(tmp_path)).steps[0]) == (1, 10, 76)
    assert paper_table(load_runs(tmp_path), 39).seeds[0] == 0
    assert sb3_load_results(str(tmp_path)).global_step.tolist() == [40] * 4


def test_steps_subsets_and_rollouts_count_alike(tmp_path):
    with pool(tmp_path) as tasks:
        train(tasks, 3)
        tasks.step([0], ids=[1])
        tasks.send([0], ids=[1])
        tasks.recv()
        tasks.rollout(always(0), 5)
        in_memory = tasks.episode_results()
    results = load_results(tmp_path)
    assert results.global_steps.tolist() == in_memory.global_steps.tolist() == [6, 6, 10, 14, 16]
    assert (results.steps.tolist(), results.columns) == ([3, 6, 9, 12, 15], {})
    assert results[-2:].global_steps.tolist() == [14, 16]
    assert load_runs(tmp_path)[0].steps == 18


def test_each_game_counts_its_own_steps_across_a_load(tmp_path):
    def task_fn(rank):
        task = GymTask(Counter())
        task.name = "ABB"[rank]
        return task

    with pool(tmp_path, 3, task_fn) as tasks:
        train(tasks, 2)
        tasks.step([0], ids=[0])
        snapshot = tasks.state_dict()
        train(tasks, 5)
        tasks.load_state_dict(snapshot)
        tasks.rollout(always(0), 4)
    steps = [(run.steps, run.results.global_steps.tolist()) for run in load_runs(tmp_path)]
    assert steps == [(7, [3, 6]), (12, [6, 6, 12, 12])]


def test_a_pool_that_never_closed_counts_to_its_last_row(tmp_path):
    with pool(tmp_path) as tasks:
        train(tasks, 5)
        assert load_runs(tmp_path)[0].steps == 6
    assert load_runs(tmp_path)[0].steps == 10


def test_a_keyword_with_the_columns_name_is_kept(tmp_path):
    with pool(tmp_path, 1, info_keywords=["global_step"]) as tasks:
        train(tasks, 3)
    assert list(load_results(tmp_path).columns) == ["info.global_step"]
    write_log(tmp_path / "theirs" / "monitor.csv", [(1, 2, 3, 99)], "r,l,t,global_step")
    results = load_results(tmp_path / "theirs")
    assert (results.columns["global_step"].tolist(), results.global_steps.tolist()) == ([99], [2])


@pytest.mark.parametrize("keywords", [(), ("level",)])
def test_a_pools_row_shows_whether_it_is_whole(tmp_path, caplog, keywords):
    with pool(tmp_path, 4, info_keywords=keywords) as tasks:
        train(tasks, 3)
    [path] = tmp_path.iterdir()
    data = path.read_bytes()
    path.write_bytes(data[:-1])
    assert (load_results(path).global_steps.tolist(), caplog.text) == ([12] * 4, "")
    path.write_bytes(data.replace(b"global_step", b"Global Step"))
    assert load_results(path).global_steps.tolist() == [12] * 4
    for size in range(data.rindex(b"\n", 0, -1), len(data) - 1):
        path.write_bytes(data[:size])
        assert load_results(path).global_steps.tolist() == [12] * 3


def test_closing_leaves_an_edited_or_removed_file_alone(tmp_path):
    with pool(tmp_path / "edited") as edited, pool(tmp_path / "removed"):
        train(edited, 3)
        [path], [removed] = (tmp_path / "edited").iterdir(), (tmp_path / "removed").iterdir()
        path.write_bytes(content := b"My run\n" + path.read_bytes())
        removed.unlink()
    assert (path.read_bytes(), removed.exists()) == (content, False)


def test_a_snapshot_without_steps_goes_on_from_its_finished_episodes(tmp_path):
    write_log(tmp_path / "a.monitor.csv", [(1, 10, 1), (9, 10, 2)])
    link = {"file": "a.monitor.csv", "rows": 1, "t": 1.5}
    columns = "r,l,t,global_step"
    write_log(
        tmp_path / "b.monitor.csv", [(2, 5, 1, 8)], columns, 2000, resumes=link, first_step=0, last_step=9
    )
    [run] = load_runs(tmp_path)
    assert (run.results.global_steps.tolist(), run.steps) == ([10, 18], 19)


@pytest.fixture
def trained(tmp_path):
    """A run that was evaluated at the steps 6 and 18. Gives its snapshot from step 6."""
    with pool(tmp_path) as tasks:
        train(tasks, 3)
        snapshot = tasks.state_dict()
        evaluate(tasks, always(0), 2)
        train(tasks, 6)
        evaluate(tasks, always(1), 2)
    return snapshot


def test_loading_only_to_evaluate_hides_nothing(tmp_path, trained):
    with pool(tmp_path) as tasks:
        tasks.load_state_dict(trained)
        evaluate(tasks, always(1), 3)
    assert (episodes(tmp_path), load_runs(tmp_path)[0].steps) == ((6, 7), 18)
    assert evaluations(tmp_path) == [(6, 3), (18, 3)]


@pytest.mark.parametrize("steps", [1, 3])
def test_training_on_supersedes_only_later_steps(tmp_path, trained, steps):
    with pool(tmp_path) as tasks:
        tasks.load_state_dict(trained)
        train(tasks, steps)
    assert (episodes(tmp_path), load_runs(tmp_path)[0].steps) == ((2 + steps // 3 * 2, 2), 6 + 2 * steps)
    assert evaluations(tmp_path) == [(6, 0)]


def test_saving_and_loading_around_evaluations_keeps_them_all(tmp_path):
    with pool(tmp_path) as tasks:
        for _ in range(3):
            train(tasks, 3)
            snapshot = tasks.state_dict()
            for action in (0, 1):
                evaluate(tasks, always(action), 2)
                tasks.load_state_dict(snapshot)
    assert (episodes(tmp_path), evaluations(tmp_path)) == ((6, 12), [(6, 3), (12, 3), (18, 3)])


def test_checkpoints_evaluated_in_another_folder_keep_their_steps(tmp_path, caplog):
    with pool(None) as tasks:
        snapshots = [train(tasks, 3) or tasks.state_dict() for _ in range(2)]
    with pool(tmp_path) as tasks:
        for action, snapshot in enumerate(snapshots):
            tasks.load_state_dict(snapshot)
            evaluate(tasks, always(action), 2)
    assert evaluations(tmp_path) == [(6, 0), (12, 3)]
    assert (paper_table(load_runs(tmp_path, evaluation=True))["mean"][0], caplog.text) == (3, "")


def test_a_second_pool_or_a_lone_task_evaluates_at_the_latest_logged_step(tmp_path, caplog):
    with pool(tmp_path / "pools") as tasks, pool(tmp_path / "pools") as other:
        for action in (0, 1):
            train(tasks, 3)
            evaluate(other, always(action), 2)
    with GymTask(Paying(), tmp_path / "lone") as task:
        for action in (0, 1):
            for _ in range(2):
                task.reset()
                assert [task.step(0)[2] for _ in range(3)][-1]
            evaluate(task, always(action), 2)
    assert evaluations(tmp_path / "pools") == evaluations(tmp_path / "lone") == [(6, 0), (12, 3)]
    assert not caplog.text


def test_a_joined_rerun_adds_its_steps(tmp_path):
    for action in (0, 1):
        with pool(tmp_path) as tasks:
            train(tasks, 4)
            evaluate(tasks, always(action), 2)
    assert load_runs(tmp_path, reruns="join")[0].results.global_steps.tolist() == [6, 6, 14, 14]
    assert evaluations(tmp_path, reruns="join") == [(8, 0), (16, 3)]
    assert evaluations(tmp_path, reruns="latest") == [(8, 3)]


def test_an_evaluation_before_the_training_pool_counts_unless_its_run_is_left_out(tmp_path):
    write_log(tmp_path / "before.monitor.csv", [(5, 7, 1)], t_start=1000, evaluation=True)
    write_log(tmp_path / "first.monitor.csv", [(0, 10, 1)], t_start=2000)
    assert [score for _, score in evaluations(tmp_path)] == [5]
    write_log(tmp_path / "second.monitor.csv", [(0, 20, 1)], t_start=3000)
    write_log(
        tmp_path / "after.monitor.csv",
        [(6, 7, 2)],
        t_start=3000,
        evaluation=True,
        beside="second.monitor.csv",
    )
    assert evaluations(tmp_path, reruns="latest") == [(20, 6)]


def test_files_without_steps_place_evaluations_by_time(tmp_path):
    write_log(tmp_path / "a.monitor.csv", [(0, 10, 1), (0, 10, 4)])
    write_log(tmp_path / "b.monitor.csv", [(5, 7, 2), (6, 7, 5)], evaluation=True, beside="a.monitor.csv")
    assert evaluations(tmp_path) == [(10, 5), (20, 6)]


@pytest.fixture
def seeds(tmp_path):
    """Two seeds that are evaluated at the steps 8 and 16, and one that never is. All end at step 20."""
    for seed, actions in enumerate([(0, 1), (1, 1), ()]):
        with pool(tmp_path / "ppo" / "Game" / str(seed)) as tasks:
            for action in actions:
                train(tasks, 4)
                evaluate(tasks, always(action), 4)
            train(tasks, 10 - 4 * len(actions))
    return partial(load_runs, tmp_path, pattern="{algo}/{game}/{seed}", evaluation=True)


@pytest.mark.parametrize(("step", "mean"), [(7, np.nan), (8, 1.5), (15, 1.5), (16, 3), (None, 3), ("end", 3)])
def test_a_run_is_scored_by_its_latest_evaluation(seeds, step, mean):
    [row] = paper_table(seeds(), step, window=1000).to_dict("records")
    np.testing.assert_equal(row["mean"], mean)
    assert "no evaluation by step" in row["unfinished"][-1]


def test_evaluation_in_curves_aggregates_and_the_command(seeds, tmp_path):
    line = plot_curves(seeds()).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[8, 1.5], [16, 3]]
    with pytest.raises(ValueError, match="steps"):
        plot_curves(seeds(), x="time")
    assert aggregate_table(normalize_scores(seeds(), {"Game": (0, 3)}), 8)["mean"][0] == 0.5
    tables = json.loads(invoke("report", tmp_path, "--evaluation", "--step", 10, "--json").stdout)
    assert [tables["groups"][0]["mean"], tables["runs"][0]["recent_return"]] == [1.5, 3]
    assert "latest evaluation" in invoke("report", tmp_path, "--evaluation").stdout
    assert "no evaluation" in invoke("report", tmp_path / "ppo/Game/2", "--evaluation").stderr
