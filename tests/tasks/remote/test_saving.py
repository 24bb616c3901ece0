"""Saved states of remote tasks and of ``to_dm_env``."""

import zlib

import numpy as np

from deeprl_tasks import ParallelizedTask, RemoteTask, make
from deeprl_tasks.adapters import to_dm_env
from deeprl_tasks.tasks.state.identity import identity_of
from deeprl_tasks.tasks.state.options import difference
from tests.server.servers import serving


def test_a_snapshot_has_no_token_and_one_of_the_release_still_fits():
    with serving("FrozenLake-v1", DEEPRL_TASKS_TOKEN="open-sesame") as server:
        address = server.address
        with ParallelizedTask(lambda: RemoteTask(address, token="open-sesame"), 1, processes=0) as tasks:
            tasks.reset(seed=0)
            saved, [identity] = tasks.state_dict(), tasks.apply(identity_of)
    assert b"sesame" not in zlib.decompress(saved["data"])
    assert difference(identity | {"token": "an older one"}, identity) is None


def test_a_dm_env_goes_back_into_an_episode_that_has_ended():
    with to_dm_env(make("Pong-ram", max_frames=200)) as env:
        env.reset()
        saved, expected = env.get_state(), env.step(0)
        while not env.step(0).last():
            pass
        env.set_state(saved)
        found = env.step(0)
    assert found.mid() and np.array_equal(found.observation, expected.observation)
