"""Rollouts, actors and collectors in pools with several agents, or several parts of a reward."""

from functools import partial

import gymnasium
import numpy as np
import pytest

from deeprl_tasks import Actor, NotReady, ParallelizedTask, PolicyOutput, TaskError, load_results
from tests.pool.agents.by_hand import at
from tests.pool.agents.envs import Costly, NestedRelay, Relay, TwoGoals, UnevenRelay, connect_four
from tests.pool.conftest import on_transports
from tests.tasks.contract import same


class Reporter(Actor):
    """Plays a 1, or nonsense where an agent does not act. Counts its turns, and reports what it saw."""

    def __init__(self, uneven=False):
        self.uneven = uneven

    def start(self, observation_space, action_space):
        return np.zeros(3, int)

    def act(self, seen, turns):
        actions = np.where(seen.acting, 1, -7)
        extras = {"acting": seen.acting, "present": seen.present, "rewards": seen.rewards, "turns": turns}
        if isinstance(seen.states, np.ndarray):
            extras["states"] = seen.states
        actions = dict(zip("abc", actions.T, strict=True)) if self.uneven else actions
        return PolicyOutput(actions, extras), turns + seen.acting


def check_against_steps(rollout, tasks):
    """``tasks`` is another pool, which stands where the rollout began."""
    ends, last_states = 0, []
    for step in range(len(rollout.dones)):
        assert same(at(rollout.states, step), tasks.latest_states())
        assert same(at(rollout.global_states, step), tasks.global_states)
        assert same((rollout.acting[step], rollout.present[step]), (tasks.acting, tasks.present))
        _, rewards, dones, infos = tasks.step(at(rollout.actions, step))
        assert same((rollout.rewards[step], rollout.dones[step]), (rewards, dones))
        assert same(rollout.agent_terminated[step], infos.array("terminated"))
        assert same(rollout.agent_truncated[step], infos.array("truncated"))
        for info in infos:
            last_states += [
                (name, own["terminal_observation"])
                for name, own in info["agents"].items()
                if "terminal_observation" in own
            ]
            if "terminal_observation" in info:
                assert same(at(rollout.terminal_observations, ends), info["terminal_observation"])
                assert same(at(rollout.terminal_global_states, ends), info["terminal_global_state"])
                ends += 1
    assert same(rollout.next_states, tasks.latest_states())
    assert same((rollout.next_acting, rollout.next_present), (tasks.acting, tasks.present))
    assert same(rollout.next_global_states, tasks.global_states)
    assert last_states
    batch, uneven = rollout.agent_terminal_observations, isinstance(rollout.actions, dict)
    for place, (name, state) in enumerate(last_states):
        own_place = sum(other == name for other, _ in last_states[:place])
        assert same(at(batch[name], own_place) if uneven else at(batch, place), state)


@on_transports("inline", "pipes", "ray")
@pytest.mark.parametrize("env", [Relay, NestedRelay, UnevenRelay])
def test_rollouts_equal_steps(make_pool, env):
    tasks = make_pool(env, 3, seed=0, global_state=True)
    with ParallelizedTask(env, 3, seed=0, global_state=True, processes=0) as stepped:
        tasks.reset(), stepped.reset()
        for steps in (2, 7):  # an agent leaves in the last step of the first
            check_against_steps(tasks.rollout(Reporter(env is UnevenRelay), steps), stepped)
            assert same((tasks.acting, tasks.global_states), (stepped.acting, stepped.global_states))


def test_an_actor_sees_who_acts_and_each_agents_reward(tmp_path):
    with ParallelizedTask(Relay, 2, tmp_path, processes=0) as tasks:
        tasks.reset()
        tasks.step([[2, 2, 2]], [1])
        rollout = tasks.rollout(Reporter(), 5)
        results = tasks.episode_results()
    extras = rollout.extras
    assert same(
        [extras[key] for key in ("states", "acting", "present")],
        [rollout.states, rollout.acting, rollout.present],
    )
    assert extras["rewards"][0].tolist() == [[0, 0, 0], [2.1, 0.1, 2.1]]
    assert same(extras["rewards"][1:], rollout.rewards[:-1] * ~rollout.dones[:-1, :, None])
    assert extras["turns"][:, 0].tolist() == [[0, 0, 0], [1, 0, 1], [2, 1, 2], [2, 2, 3], [0, 0, 0]]
    for returns in (
        [each["r/a"] for each in rollout.episodes],
        results.columns["r/a"],
        load_results(tmp_path).columns["r/a"],
    ):
        assert list(returns) == pytest.approx([3.3, 2.3])


def test_an_actor_plays_legal_moves_from_the_masks():
    class FirstLegal(Actor):
        def act(self, seen, memory):
            return seen.action_mask.argmax(-1), None

    with ParallelizedTask(connect_four, 2, processes=0) as tasks:
        tasks.reset()
        rollout = tasks.rollout(FirstLegal(), 20)
    assert (rollout.acting.sum(-1) == 1).all()
    assert rollout.present.all()
    assert [(each["l"], each["r/player_0"], each["r/player_1"]) for each in rollout.episodes] == [
        (19, 1, -1)
    ] * 2


def test_a_policys_wrong_action_for_an_agent_that_acts_is_its_own_error():
    with ParallelizedTask(Relay, 2, processes=0, on_failure="restart") as tasks:
        tasks.reset()
        with pytest.raises(TaskError, match=r"policy.*Expected actions from"):
            tasks.rollout(lambda states: np.zeros((2, 3), int), 2)


def killed_once(tmp_path, on_failure):
    (fault := tmp_path / "fault").touch()
    options = {"seed": 0, "global_state": True, "start_method": "fork"}
    return ParallelizedTask(partial(Relay, str(fault)), 1, on_failure=on_failure, **options)


def test_a_rollout_resumes_through_a_killed_worker(tmp_path):
    stepped = ParallelizedTask(Relay, 1, seed=0, global_state=True, processes=0)
    with killed_once(tmp_path, "resume") as tasks, stepped:
        tasks.reset(), stepped.reset()
        check_against_steps(tasks.rollout(Reporter(), 8), stepped)
    assert not list(tmp_path.iterdir())


def test_a_restart_in_a_rollout_cuts_short_the_agents_that_were_playing(tmp_path):
    with killed_once(tmp_path, "restart") as tasks:
        tasks.reset()
        tasks.rollout(Reporter(), 2)
        rollout = tasks.rollout(Reporter(), 2)
    assert rollout.restarted.tolist() == [[True], [False]]
    assert not rollout.rewards[0].any()
    assert not rollout.agent_terminated.any()
    assert rollout.agent_truncated[:, 0].tolist() == [[False, True, True], [False] * 3]
    assert same(rollout.agent_terminal_observations, rollout.states[0, 0, 1:])


def test_a_collector_goes_on_from_a_snapshot():
    pool = partial(ParallelizedTask, Relay, 2, processes=0, global_state=True)
    with pool(seed=0) as tasks, pool() as other:
        tasks.reset()
        with tasks.collect(Reporter(), 3) as rollouts:
            next(rollouts)
            with pytest.raises(NotReady, match="collector"):
                _ = tasks.acting
            other.load_state_dict(tasks.state_dict())
            expected = [next(rollouts) for _ in range(3)]
        with other.collect(Reporter(), 3) as rollouts:
            for each in expected:
                assert same(vars(each) | {"episodes": 0}, vars(next(rollouts)) | {"episodes": 0})


class SeesRewards(Actor):
    def act(self, seen, memory):
        return PolicyOutput(np.ones(len(seen.ids), int), {"rewards": seen.rewards}), None


def test_vector_rewards_in_a_rollout():
    with ParallelizedTask(TwoGoals, 2, processes=0) as tasks:
        tasks.reset()
        rollout = tasks.rollout(SeesRewards(), 4)
    assert rollout.rewards[:, 0].tolist() == [[1, -1], [1, -2], [1, -3], [1, -1]]
    assert rollout.extras["rewards"][:, 0].tolist() == [[0, 0], [1, -1], [1, -2], [0, 0]]
    assert [(each["r"], each["r/0"], each["r/1"]) for each in rollout.episodes] == [(-3, 3, -6)] * 2


def test_a_scalarised_envs_rollout_is_as_any_other():
    def scalarised():
        return gymnasium.wrappers.TransformReward(TwoGoals(), lambda parts: parts[0])

    with ParallelizedTask(scalarised, 2, processes=0) as tasks:
        tasks.reset()
        rollout = tasks.rollout(lambda states: [2, 2], 4)
        assert tasks.rollout(SeesRewards(), 2).extras["rewards"].tolist() == [[2, 2], [1, 1]]
        assert not tasks.episode_results().columns
    assert rollout.rewards.tolist() == [[2, 2]] * 4
    assert rollout.episodes[0].keys() == {"r", "l", "t", "step", "task"}


def test_the_keyword_cost_logs_an_episodes_sum(tmp_path):
    with ParallelizedTask(Costly, 1, tmp_path, processes=0, info_keywords=["cost"]) as tasks:
        tasks.reset()
        rollout = tasks.rollout(lambda states: [0], 4, info_keys=["cost"])
        tasks.step([0]), tasks.step([0])
        assert tasks.episode_results().columns["cost"].tolist() == [6, 6]
    assert (rollout.infos["cost"].ravel().tolist(), rollout.episodes[0]["cost"]) == ([1, 2, 3, 1], 6)
    assert load_results(tmp_path).columns["cost"].tolist() == [6, 6]
