from functools import partial

import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from deeprl_tasks import BaseTask, MultiTask, Pendulum, PixelAtari, Procgen, make
from deeprl_tasks.adapters import to_pettingzoo
from tests.tasks.test_multi import counters


def mixed_env():
    tasks = {
        "pole": "CartPole-v1",
        "swing": partial(Pendulum, max_episode_steps=30),
        "bricks": partial(PixelAtari, "Breakout", max_frames=300),
        "pilot": partial(Procgen, "starpilot"),
    }
    return to_pettingzoo(MultiTask(tasks))


@pytest.mark.filterwarnings("error::UserWarning")  # the checker only warns of some faults
def test_passes_the_api_test():
    env = mixed_env()
    parallel_api_test(env)
    env.close()


def test_passes_the_seed_test():
    parallel_seed_test(mixed_env)


def test_agents_terminate_or_are_truncated_and_then_leave():
    multi = counters()
    env = to_pettingzoo(multi)
    assert env.reset()[1] == {"short": {}, "long": {}}
    env.step({"short": 1, "long": 1})
    _, _, terminated, truncated, infos = env.step({"short": 1, "long": 1})
    assert (terminated, truncated) == ({"short": True, "long": False}, {"short": False, "long": False})
    assert infos["short"]["episode"] == {"r": 2.0, "l": 2}
    assert env.agents == ["long"]
    assert env.step({"long": 1})[2:4] == ({"long": False}, {"long": True})
    assert (env.agents, env.possible_agents) == ([], ["short", "long"])
    env.close()
    assert multi.tasks["long"].closed


def test_anything_but_a_multi_task_with_spaces_is_refused():
    with pytest.raises(TypeError, match="Expected a MultiTask"):
        to_pettingzoo(make("CartPole-v1"))
    with pytest.raises(TypeError, match="'bare' lacks"):
        to_pettingzoo(MultiTask({"bare": lambda: BaseTask()}))
