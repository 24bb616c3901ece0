"""Each of the 50 tasks, played by its expert, so that objects are grasped, turned and brought to the goal."""

import numpy as np
import pytest

from deeprl_tasks import GymTask, MetaWorld, accelerate
from deeprl_tasks.kernels import has_kernel
from deeprl_tasks.kernels.trial import fingerprint
from deeprl_tasks.pool.caller.snapshots import codec
from deeprl_tasks.tasks.state.layers import TaskState
from tests.kernels.twins import attributes
from tests.metaworld.envs import NAMES, expert, with_random_goals


def play(env, state, act, steps):
    """All that can be seen of the next steps, with a reset where one is due. Every seventh step is noisy."""
    seen, noise = [], np.random.default_rng(0)
    for count in range(steps):
        action = act(state) + noise.normal(size=4) * (count % 7 == 0)
        state, *_, truncated, _ = result = env.step(action.astype((np.float32, np.float64)[count % 2]))
        seen.append(fingerprint([result, env.data.site_xpos, attributes(env) if count % 25 == 0 else None]))
        if truncated:
            state, _ = result = env.reset()
            seen.append(fingerprint(result))
    return seen, state


@pytest.mark.parametrize("name", NAMES)
def test_the_kernel_and_a_restored_env_equal_the_original(name):
    plain, fast, act = with_random_goals(name), accelerate(with_random_goals(name)), expert(name)
    assert has_kernel(fast)
    state, _ = plain.reset()
    fast.reset()
    expected, _ = play(plain, state, act, 510)
    assert play(fast, state, act, 510)[0] == expected

    # The older reward keeps flags of its own from step to step.
    for env in (plain, fast):
        env.reward_function_version, env.max_path_length = "v1", 90
        state, _ = env.reset()
    expected, last = play(plain, state, act, 65)
    assert play(fast, state, act, 65)[0] == expected

    saved = codec.encode(TaskState(GymTask(fast)).get())
    expected, _ = play(plain, last, act, 35)
    plain.seed(1)
    play(plain, plain.reset()[0], act, 3)
    TaskState(GymTask(plain)).set(codec.decode(saved))
    assert play(plain, last, act, 35)[0] == expected


# The first two read in a reset what the one before has left.
@pytest.mark.parametrize("name", ["basketball", "shelf-place", "door-lock", "reach"])
def test_a_seed_gives_the_same_episode_on_a_used_task(name):
    with MetaWorld(name) as task:
        runs = [fingerprint([task.reset(seed=3), task.step(np.ones(4)), task.reset()]) for _ in range(2)]
    assert runs[0] == runs[1]
