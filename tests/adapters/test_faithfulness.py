"""What scripts do with the drop-in classes beyond stepping them, and what each must then get."""

import os
import signal
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import TransformObservation
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.vec_env import VecNormalize

from deeprl_tasks import Actor, GymTask, ParallelizedTask, Pendulum, make
from deeprl_tasks.adapters import AsyncVectorEnv, SubprocVecEnv, make_vec, to_gymnasium, to_sb3
from deeprl_tasks.adapters.gymnasium import infos as vector_infos
from tests.adapters.drop_in_envs import Fragile, Witness, assert_same

CART_POLE = partial(gymnasium.make, "CartPole-v1")


class Both(Fragile):
    def step(self, action):
        return 0, 0.0, True, True, {}


class ByItsOwnStep(GymTask):
    def step(self, action):
        return super().step(action)


@pytest.mark.parametrize("task_fn", [Both, lambda: ByItsOwnStep(Both())])
def test_an_env_that_says_terminated_and_truncated_is_heard(task_fn):
    with closing(to_gymnasium(ParallelizedTask(task_fn, 1, processes=0))) as envs:
        envs.reset()
        assert [flags.tolist() for flags in envs.step([0])[2:4]] == [[True], [True]]
    env = to_gymnasium(GymTask(Both()))
    env.reset()
    assert env.step(0)[2:4] == (True, True)


def test_closing_with_a_step_pending_warns():
    envs = AsyncVectorEnv([CART_POLE], processes=0)
    envs.reset()
    envs.step_async([0])
    with pytest.warns(UserWarning, match="pending"):
        envs.close()


def test_make_vec_gives_an_atari_id_what_gymnasium_gives_it():
    ours, theirs = (build("ale_py:ALE/Pong-v5", 1) for build in (make_vec, gymnasium.make_vec))
    assert_same(ours.reset(seed=0), theirs.reset(seed=0))


@pytest.mark.parametrize("kind", [AsyncVectorEnv, SubprocVecEnv])
def test_a_task_in_place_of_an_env_is_refused_with_the_way_out(kind):
    with pytest.raises(TypeError, match="to_gymnasium"):
        kind([partial(make, "CartPole-v1")], processes=0)


def test_a_tasks_env_keeps_its_spec_unless_the_task_plays_it_differently(tmp_path):
    env = to_gymnasium(make("CartPole-v1", tmp_path, max_steps=7))
    assert gymnasium.make(env.spec).spec.max_episode_steps == 7
    assert to_gymnasium(Pendulum()).spec is None


def test_a_reset_starts_an_actors_memory_anew():
    class Counter(Actor):
        def start(self, observation_space, action_space):
            return np.zeros(())

        def act(self, seen, memory):
            return np.zeros(len(memory), np.int64), memory + 1

    with closing(AsyncVectorEnv([CART_POLE], processes=0, autoreset_mode="SameStep")) as envs:
        envs.reset(seed=0), envs.tasks.rollout(Counter(), 2), envs.reset(seed=0)
        assert envs.tasks.rollout(Counter(), 1).memory.tolist() == [0]


@pytest.mark.parametrize("env_fn", [CART_POLE, Fragile], ids=["native", "replayed"])
def test_a_restore_undoes_or_brings_back_the_end_of_an_episode(env_fn):
    def play(steps):
        return [envs.step(np.array([0])) for _ in range(steps)]

    with closing(AsyncVectorEnv([env_fn], processes=0)) as envs:
        envs.reset(seed=0)
        before, steps = envs.tasks.capture(), play(1)
        while not steps[-1][2][0]:
            steps += play(1)
        at_the_end, later = envs.tasks.capture(), play(15)
        envs.tasks.restore(at_the_end)
        assert_same(play(15), later)
        envs.tasks.restore(at_the_end), envs.tasks.restore(before)
        assert_same(play(len(steps) + 15), steps + later)


OPENERS = {
    "AsyncVectorEnv": lambda **keywords: AsyncVectorEnv([CART_POLE] * 2, **keywords),
    "to_gymnasium": lambda **keywords: to_gymnasium(ParallelizedTask("CartPole-v1", 2, **keywords)),
}


@pytest.mark.parametrize("opener", OPENERS.values(), ids=OPENERS)
def test_editing_the_spaces_changes_no_observation_when_a_worker_is_replaced(opener):
    with closing(opener(processes=1, on_failure="restart")) as envs:
        expected = envs.reset(seed=0)[0]
        for space in (envs.single_observation_space, envs.tasks.observation_space):
            space.dtype = np.float16
        envs.single_action_space.n = envs.tasks.action_space.n = 1
        os.kill(envs.tasks.pids[0], signal.SIGKILL)
        assert envs.step(np.array([1, 1]))[3].all()
        assert_same(envs.reset(seed=0)[0], expected)
        assert_same(envs.reset(seed=0, options={"reset_mask": np.array([True, False])})[0], expected)


@pytest.mark.parametrize("drop_in", [True, False])
def test_vec_normalize_may_edit_a_dict_space(drop_in):
    keywords = {"processes": 1, "on_failure": "restart", "start_method": "fork"}
    if drop_in:
        inner = SubprocVecEnv([SimpleMultiObsEnv], **keywords)
    else:
        inner = to_sb3(ParallelizedTask(SimpleMultiObsEnv, 1, **keywords))
    with closing(VecNormalize(inner)) as envs:
        envs.reset()
        os.kill(inner.tasks.pids[0], signal.SIGKILL)
        envs.step(np.zeros(1, int))
        assert inner.reset()["img"].dtype == np.uint8


class TwoLives(Fragile):
    """Loses a life in every third step. Its state counts the steps and resets of the game."""

    def __init__(self):
        super().__init__()
        self.was_real_done = True

    def reset(self, **keywords):
        self.lives, self.time = (2, 0) if self.was_real_done else (self.lives, self.time + 10)
        return super().reset()[0] + self.time, {}

    def step(self, action):
        _, reward, lost, *_ = super().step(0)
        self.lives, self.time = self.lives - lost, self.time + 1
        self.was_real_done = not self.lives
        return self.time, reward, lost, False, {}


@pytest.mark.parametrize("steps", range(2, 9))
def test_a_game_with_lives_is_replayed_across_next_step_resets(steps):
    first, second = (AsyncVectorEnv([TwoLives], processes=0) for _ in range(2))
    first.reset()
    for _ in range(steps):
        first.step([0])
    second.tasks.load_state_dict(first.tasks.state_dict())
    for _ in range(10):
        assert_same(second.step([0]), first.step([0]))


def test_a_pool_itself_can_reset_in_the_next_step():
    keywords = {"seed": [0, 1], "processes": 0, "autoreset": AutoresetMode.NEXT_STEP}
    theirs, ended = gymnasium.vector.SyncVectorEnv([CART_POLE] * 2), np.zeros(2, bool)
    with ParallelizedTask("CartPole-v1", 2, **keywords) as tasks:
        assert_same(tasks.reset(), theirs.reset(seed=0)[0])
        for _ in range(40):
            states, rewards, dones, infos = tasks.step([0, 1])
            assert_same((states, rewards, infos.terminated, infos.truncated), theirs.step([0, 1])[:4])
            assert_same(infos.began, ended)
            ended = dones
        assert len(tasks.episode_results()) >= 6


def test_a_started_request_is_finished_by_the_next_call():
    with ParallelizedTask("CartPole-v1", 2, processes=1) as tasks:
        wait_for_states = tasks.start_reset(seed=0)
        wait_for_gravity = tasks.start_call("gravity")
        assert tasks.finishes_within(60)
        assert_same(tasks.latest_states(), wait_for_states())
        assert wait_for_gravity() == [9.8, 9.8]


def test_infos_are_batched_alike_with_and_without_the_extension(monkeypatch):
    values = [1, 2**70, 0.5, True, np.True_, np.float32(1), np.int8(2), np.float64(3), "text", None, [1]]
    values += [np.zeros(2), np.ones(3), {}, {"inner": 1}, {"inner": 0.5, 4: "four"}]
    batches = [
        [{"key": one, "final_obs": one}, {}, {"other": 1, "key": other}] for one in values for other in values
    ]
    compiled = list(map(vector_infos.batched, batches))
    monkeypatch.setattr(vector_infos, "_extension", None)
    for found, batch in zip(compiled, batches, strict=True):
        assert_same(found, expected := vector_infos.batched(batch))
        assert list(found) == list(expected)


def test_an_array_of_actions_for_a_tuple_space_has_a_row_for_each_part():
    def env_fn():
        env = Witness()
        env.action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(5)] * 2)
        return env

    with closing(AsyncVectorEnv([env_fn] * 2, processes=0)) as ours:
        theirs, actions = gymnasium.vector.SyncVectorEnv([env_fn] * 2), np.array([[1, 2], [3, 4]])
        ours.reset(), theirs.reset()
        assert_same(ours.step(actions)[4]["action"], theirs.step(actions)[4]["action"])


@pytest.mark.parametrize("values", [(False, np.True_), (0.5, np.True_), (np.True_, False)])
def test_numpys_bools_beside_pythons_are_batched_as_by_gymnasium(values):
    infos, expected = [{"is_success": value} for value in values], {}
    theirs = gymnasium.vector.SyncVectorEnv([Fragile] * 2)
    for row, info in enumerate(infos):
        theirs._add_info(expected, info, row)
    assert_same(vector_infos.batched(infos), expected)


@pytest.mark.parametrize("kind", [AsyncVectorEnv, SubprocVecEnv])
def test_keys_that_the_space_lacks_are_only_in_the_last_state(kind):
    def env_fn():
        space = gymnasium.spaces.Dict(arm=gymnasium.spaces.Dict(place=Fragile().observation_space))
        return TransformObservation(
            Fragile(), lambda state: {"arm": {"place": state, "note": 1}, "id": 7}, space
        )

    same_step = {"autoreset_mode": "SameStep"} if kind is AsyncVectorEnv else {}
    with closing(kind([env_fn], processes=0, **same_step)) as envs:
        envs.reset()
        states, *_, infos = [envs.step(np.array([0])) for _ in range(3)][-1]
    last = infos["final_obs"][0] if same_step else infos[0]["terminal_observation"]
    assert ([*states], [*states["arm"]], last["id"], last["arm"]["note"]) == (["arm"], ["place"], 7, 1)
