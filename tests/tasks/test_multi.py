from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from deeprl_tasks import BaseTask, MultiTask, Pendulum, RamAtari
from tests.tasks.contract import TRUNCATED, monitor_files, same


class Counter(BaseTask):
    """Has no env, and takes no seed in ``reset``. Pays each action as its reward."""

    def __init__(self, length, truncates=False):
        BaseTask.__init__(self)
        self.name = f"count-to-{length}"
        self.observation_space = spaces.Box(0, 100, (1,), np.float32)
        self.action_space = spaces.Discrete(3)
        self.length, self.truncates, self.closed = length, truncates, False

    def reset(self):
        self.count = 0
        return np.zeros(1, np.float32)

    def step(self, action):
        self.count += 1
        done = self.count == self.length
        return np.float32([self.count]), action, done, {TRUNCATED: True} if done and self.truncates else {}

    def close(self):
        self.closed = True


def counters(log_dir=None):
    return MultiTask({"short": partial(Counter, 2), "long": partial(Counter, 3, truncates=True)}, log_dir)


def play(multi, seed=None):
    steps = [multi.reset(seed=seed)]
    while multi.agents:
        steps.append(multi.step(multi.sample_action()))
    return steps


def test_each_agent_has_its_own_spaces():
    with MultiTask({"pole": "CartPole-v1", 7: Pendulum}) as multi:
        assert multi.state_dim == {"pole": 4, 7: 3}
        assert multi.action_dim == {"pole": 2, 7: 1}
        assert multi.action_space["pole"] == spaces.Discrete(2)
        assert multi.max_steps == 500
        assert multi.observation_space.contains(multi.reset())


def test_agents_leave_as_they_finish_and_the_last_ends_the_episode():
    multi = counters()
    multi.reset()
    steps = [multi.step({"short": 1, "long": 2}) for _ in range(3)]
    assert [dones for _, _, dones, _ in steps] == [
        {"short": False, "long": False, "__all__": False},
        {"short": True, "long": False, "__all__": False},
        {"long": True, "__all__": True},
    ]
    assert [rewards for _, rewards, _, _ in steps] == [{"short": 1.0, "long": 2.0}] * 2 + [{"long": 2.0}]
    assert multi.tasks["short"].count == 2
    ends = [steps[1][3]["short"], steps[2][3]["long"]]
    assert [(end["game"], end["episode"]["r"], end["episode"]["l"], end[TRUNCATED]) for end in ends] == [
        ("count-to-2", 2.0, 2, False),
        ("count-to-3", 6.0, 3, True),
    ]
    with pytest.raises(ResetNeeded):
        multi.step({})


def test_returns_are_kept_under_each_tasks_name(tmp_path):
    tasks = {"a": partial(Counter, 2), "b": "CartPole-v1", "c": partial(Pendulum, max_episode_steps=4)}
    with MultiTask(tasks, tmp_path) as multi:
        multi.reset()
        multi.step(multi.sample_action())  # this episode is cut off, and counts nowhere
        _, *steps = play(multi, seed=0)
    files, results = monitor_files(tmp_path), multi.episode_results().by_game()
    for label, task in multi.tasks.items():
        rewards = [rewards[label] for _, rewards, _, _ in steps if label in rewards]
        assert files[task.name] == [(pytest.approx(sum(rewards), abs=1e-6), len(rewards))]
        assert results[task.name].returns.tolist() == [sum(rewards)]


def test_a_lost_life_does_not_end_an_agents_game(tmp_path):
    with MultiTask({"bricks": partial(RamAtari, "Breakout")}, tmp_path) as multi:
        _, *steps = play(multi, seed=0)
        lives = [infos["bricks"]["lives"] for *_, infos in steps]
        assert set(lives) == {5, 4, 3, 2, 1, 0}
        assert [TRUNCATED in infos["bricks"] for *_, infos in steps] == [False] * (len(steps) - 1) + [True]
        (row,) = monitor_files(tmp_path)[multi.tasks["bricks"].name]
        assert row[0] == sum(rewards["bricks"] for _, rewards, _, _ in steps)


def test_a_game_that_ends_while_going_on_after_a_lost_life_is_done():
    def first_steps(**options):
        with MultiTask({"bricks": partial(RamAtari, "Breakout", no_op=0, **options)}) as multi:
            multi.reset(seed=0)
            infos = [multi.step({"bricks": 0})[3]["bricks"]]
            while infos[-1]["lives"] == 5:
                infos.append(multi.step({"bricks": 0})[3]["bricks"])
            return infos, multi.agents

    infos, playing = first_steps()
    assert playing == ["bricks"]
    # Two steps start the game, and one more is allowed after the life is lost.
    length = 2 + len(infos) + 1
    infos, playing = first_steps(max_frames=4 * length)
    assert (playing, infos[-1]["episode"]["l"]) == ([], length)


def test_a_seed_repeats_and_gives_each_agent_its_own_stream():
    with MultiTask({"a": "CartPole-v1", "b": "CartPole-v1"}) as multi:
        runs = [[step[:3] for step in play(multi, seed)[1:]] for seed in (0, 1, 0)]
        assert same(runs[0], runs[2])
        firsts = [state.tobytes() for seed in (0, 1) for state in multi.reset(seed=seed).values()]
        assert len({*firsts, multi.reset()["a"].tobytes()}) == 5


def test_options_reach_the_tasks_that_take_them():
    with MultiTask({"pole": "CartPole-v1", "count": partial(Counter, 2)}) as multi:
        assert multi.reset(options={"low": 0.125, "high": 0.125})["pole"].tolist() == [0.125] * 4


@pytest.mark.parametrize(
    ("actions", "error", "message"),
    [
        ({"count": 1}, ValueError, "pole"),
        ({"count": 1, "pole": 0, "typo": 0}, ValueError, "typo"),
        ({"count": 1, "pole": 2}, ValueError, "'pole'.*0 to 1"),
        ([1, 0], TypeError, "dict"),
    ],
)
def test_bad_actions_are_refused_before_any_task_moves(actions, error, message):
    with MultiTask({"count": partial(Counter, 2), "pole": "CartPole-v1"}) as multi:
        multi.reset()
        with pytest.raises(error, match=message):
            multi.step(actions)
        assert multi.step({"count": 1, "pole": 0})[0]["count"] == 1


def test_after_a_task_fails_only_a_reset_may_follow():
    multi = counters()
    multi.reset()
    with pytest.raises(ValueError, match="reward"):
        multi.step({"short": 1, "long": "not a number"})
    with pytest.raises(ResetNeeded):
        multi.step({"short": 1, "long": 1})
    assert len(play(multi)) == 4


@pytest.mark.parametrize(
    ("task_fns", "error"),
    [
        ({}, ValueError),
        (["CartPole-v1"], TypeError),
        ({"__all__": "CartPole-v1"}, ValueError),
        ({0: 3}, TypeError),
    ],
)
def test_bad_tasks_are_refused(task_fns, error):
    with pytest.raises(error, match=r"Expected|label"):
        MultiTask(task_fns)


def test_tasks_are_closed_also_when_a_later_one_cannot_be_built():
    first = Counter(2)
    with pytest.raises(ValueError, match="Nothing-v0"):
        MultiTask({"a": lambda: first, "b": "Nothing-v0"})
    with counters() as multi:
        assert not any(task.closed for task in multi.tasks.values())
    assert all(task.closed for task in (first, *multi.tasks.values()))


def test_render_shows_the_tasks_side_by_side(tmp_path):
    with MultiTask({"pole": "CartPole-v1", "swing": partial(Pendulum, max_episode_steps=3)}) as multi:
        multi.record_video(tmp_path)
        play(multi, seed=0)
        frame, (pole, swing) = multi.render(), (task.render() for task in multi.tasks.values())
        assert len(multi.video_paths()) == 1
    assert frame.shape == (500, 1100, 3)
    assert same(frame[:400, :600], pole) and same(frame[:, 600:], swing)
