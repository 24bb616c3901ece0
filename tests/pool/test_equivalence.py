"""Whatever is asked of a pool, in whatever order, it plays what plain envs do."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from deeprl_tasks import NotReady, make
from tests.pool.conftest import on_transports
from tests.pool.envs import Walk
from tests.pool.oracle import ByHand, assert_plays_like, assert_same, assert_step, batched

TASKS = 5

_subsets = st.none() | st.lists(st.integers(0, TASKS - 1), unique=True)
_numbers = st.lists(st.integers(0, 2**31 - 1), min_size=TASKS, max_size=TASKS)
_levels = st.none() | st.integers(1, 9)
_moves = st.tuples(st.sampled_from(["step", "send"]), _subsets, _numbers)
_commands = st.one_of(
    _moves,
    _moves.map(lambda move: ("steps", *move[1:])),
    st.tuples(st.just("recv"), st.none() | st.integers(1, TASKS + 1)),
    st.tuples(st.just("reset"), _subsets, st.none() | _numbers, _levels),
    st.tuples(st.just("reset_one"), st.integers(0, TASKS - 1), st.none() | st.integers(0, 99)),
    st.tuples(st.just("set_options"), _subsets, _levels),
    st.tuples(st.just("look"), _subsets),
)


class Twins:
    """Gives each command to a pool and to plain envs. A command that is not allowed must move nothing."""

    def __init__(self, pool, env_fn, options_of):
        self.pool, self.options_of = pool, options_of
        self.plain = [ByHand(env_fn(), pool.autoreset) for _ in range(TASKS)]
        self.space, self.choices = self.plain[0].env.observation_space, self.plain[0].env.action_space
        self.pending = {}

    def play(self, seeds, commands):
        self.set_options(None, None)
        self.reset(None, seeds, None)
        try:
            for name, *arguments in commands:
                getattr(self, name)(*arguments)
        finally:
            if self.pending:
                self.recv(None)
        assert_same(self.pool.reset_infos, [each.reset_info for each in self.plain], "reset_infos")

    def step(self, ids, numbers):
        tasks, actions = self._actions(ids, numbers)
        if self._allowed(tasks, partial(self.pool.step, actions, ids), to_step=True):
            expected = [self.plain[task].step(action) for task, action in zip(tasks, actions, strict=True)]
            assert_step(self.space, self.pool.step(np.array(actions, int), ids), expected)

    def steps(self, ids, numbers):
        for shift in range(6):
            self.step(ids, [number >> shift for number in numbers])

    def send(self, ids, numbers):
        tasks, actions = self._actions(ids, numbers)
        if self._allowed(tasks, partial(self.pool.send, actions, ids), to_step=True):
            self.pool.send(actions, ids)
            for task, action in zip(tasks, actions, strict=True):
                self.pending[task] = self.plain[task].step(action)

    def recv(self, min_ready):
        if not self.pending:
            with pytest.raises(NotReady):
                self.pool.recv(min_ready)
            return
        least = min(min_ready or TASKS, len(self.pending))
        ids, found = self.pool.recv(min_ready)
        expected = [self.pending.pop(task) for task in ids]
        assert len(ids) >= least and ids.tolist() == sorted(ids)
        assert_step(self.space, found, expected)

    def reset(self, ids, seeds, level):
        tasks = range(TASKS) if ids is None else ids
        seeds = seeds and seeds[: len(tasks)]
        reset = partial(self.pool.reset, ids, seed=seeds, options=level and self.options_of(level))
        if self._allowed(tasks, reset):
            for task in tasks if level else ():
                self.plain[task].options = self.options_of(level)
            expected = [self.plain[task].reset(seeds and seeds[place]) for place, task in enumerate(tasks)]
            assert_same(reset(), batched(self.space, expected))

    def reset_one(self, task, seed):
        reset = partial(self.pool.reset, task, seed=seed)
        if self._allowed([task], reset):
            assert_same(reset(), self.plain[task].reset(seed))

    def set_options(self, ids, level):
        tasks, options = range(TASKS) if ids is None else ids, level and self.options_of(level)
        if self._allowed(tasks, partial(self.pool.set_options, options, ids)):
            self.pool.set_options(options, ids)
            for task in tasks:
                self.plain[task].options = options

    def look(self, ids):
        tasks, look = range(TASKS) if ids is None else ids, partial(self.pool.get_attr, "np_random", ids)
        if self._allowed(tasks, look):
            assert [each.bit_generator.state for each in look()] == [
                self.plain[task].env.np_random.bit_generator.state for task in tasks
            ]

    def _actions(self, ids, numbers):
        tasks = range(TASKS) if ids is None else ids
        return tasks, [int(self.choices.start + numbers[task] % self.choices.n) for task in tasks]

    def _allowed(self, tasks, command, to_step=False):
        if any(task in self.pending or (to_step and self.plain[task].finished) for task in tasks):
            with pytest.raises(NotReady):
                command()
            return False
        return True


def check_any_mix(pool, env_fn=Walk, options_of=lambda level: {"offset": level}, examples=30):
    twins = Twins(pool, env_fn, options_of)

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(_numbers, st.lists(_commands, min_size=10, max_size=25))
    def check(seeds, commands):
        twins.play(seeds, commands)

    check()
    expected = sorted(episode for each in twins.plain for episode in each.episodes)
    results = pool.episode_results()
    assert len(expected) > examples / 2
    assert sorted(zip(results.returns, results.lengths, strict=True)) == expected


@pytest.mark.parametrize("autoreset", [True, False])
@pytest.mark.sweep
def test_any_mix_of_commands_equals_plain_envs(make_pool, autoreset):
    check_any_mix(make_pool(Walk, TASKS, autoreset=autoreset))


@on_transports("sockets", "python")
def test_any_mix_of_commands_over_other_systems_channels(make_pool):
    check_any_mix(make_pool(Walk, TASKS), examples=15)


@on_transports("fork")
@pytest.mark.parametrize("processes", [1, 2, 4, 5])
@pytest.mark.sweep(at_most=2)
def test_any_mix_of_commands_on_any_process_count(make_pool, processes):
    pool = make_pool(Walk, TASKS, processes=processes)
    assert len(set(pool.pids)) == processes
    check_any_mix(pool, examples=15)


@on_transports("inline", "fork")
@pytest.mark.parametrize(
    "arguments",
    [{"copy": False}, {"on_failure": "restart"}, {"on_failure": "resume"}, {"check_finite": True}],
    ids=str,
)
@pytest.mark.sweep
def test_no_setting_changes_the_episodes(make_pool, arguments):
    check_any_mix(make_pool(Walk, TASKS, **arguments), examples=15)


@on_transports("inline", "fork")
@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.sweep
def test_any_mix_of_commands_on_cartpole(make_pool, kernels):
    pool = make_pool(partial(make, "CartPole-v1", max_episode_steps=12), TASKS, kernels=kernels)
    env_fn = partial(gymnasium.make, "CartPole-v1", max_episode_steps=12)
    check_any_mix(pool, env_fn, lambda level: {"low": -level / 50, "high": level / 50})


@on_transports("inline", "fork")
@pytest.mark.parametrize("name", ["Pendulum-v1", "LunarLander-v3", "Hopper-v5", "Blackjack-v1", "Taxi"])
@pytest.mark.sweep
def test_real_envs_play_as_they_do_alone(make_pool, name):
    pool = make_pool(name, 3, kernels=False)
    assert assert_plays_like(pool, partial(gymnasium.make, pool.name), steps=205) >= 3
