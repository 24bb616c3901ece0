"""The kernel where users do unusual things, and its stand-ins against the functions that they replace."""

import copy
import pickle
from functools import partial

import metaworld
import numpy as np
import pytest
from metaworld.envs import sawyer_push_v3
from metaworld.utils import reward_utils
from scipy.spatial.transform import Rotation

from deeprl_tasks import accelerate
from deeprl_tasks.kernels import has_kernel, trial
from deeprl_tasks.kernels.metaworld import stand_ins
from deeprl_tasks.kernels.trial import fingerprint
from tests.kernels.twins import Twins
from tests.metaworld.envs import registered, with_random_goals

OWN_CODE = "SawyerXYZEnv.step"


@pytest.fixture
def twins():
    twins = Twins(partial(with_random_goals, "push"))
    twins.reset()
    return twins


def test_the_registered_env_plays_alike_and_a_step_enters_no_slow_library():
    twins = Twins(partial(registered, "pick-place", max_episode_steps=12))
    twins.reset()
    twins.play(30)
    called = twins.names_called()
    assert twins.ends == 2 and "SawyerPickPlaceEnvV3.compute_reward" in called
    assert not called & {OWN_CODE, "det", "_sigmoids", "hstack"}


def test_nothing_is_patched_and_the_trial_leaves_the_env_alone(monkeypatch):
    monkeypatch.setattr(trial, "_faults", {})
    env = with_random_goals("push")

    def everything():
        spaces = [dict(vars(each)) for each in (sawyer_push_v3, reward_utils, *type(env).__mro__)]
        numbers = [env.model.site_pos, env.data.qpos, env.np_random, np.random.get_state()]
        return [[(name, id(value)) for name, value in each.items()] for each in spaces], fingerprint(numbers)

    before = everything()
    assert has_kernel(accelerate(env)) and everything() == before


CHANGES = {
    "frame skip": lambda env: setattr(env, "frame_skip", 2),
    "scale": lambda env: setattr(env, "action_scale", np.float64(0.03)),
    "reach": lambda env: setattr(env, "mocap_high", env.data.mocap_pos[0].copy()),
    "goal": lambda env: setattr(env, "_target_pos", np.float32([0, 0.85, 0.015])),
    "hidden goal": lambda env: setattr(env, "_partially_observable", True),
    "other data": lambda env: setattr(env, "data", copy.copy(env.data)),
    "stretched geom": lambda env: env.model.geom("objGeom").quat.__imul__(1.1).sum(),
}


def test_the_kernel_follows_changes(twins):
    for change in CHANGES.values():
        twins.both(change)
        twins.play(4)
        assert OWN_CODE not in twins.names_called()


def test_replaced_code_runs(twins, monkeypatch):
    replacements = [
        (reward_utils, "tolerance", lambda *args, **kwargs: 0.5),
        (sawyer_push_v3.SawyerPushEnvV3, "_get_pos_objects", lambda env: np.full(3, 0.5)),
        (metaworld.SawyerXYZEnv, "set_xyz_action", lambda env, action: None),
    ]
    for replacement in replacements:
        with monkeypatch.context() as patch:
            patch.setattr(*replacement)
            assert OWN_CODE in twins.names_called()
    assert OWN_CODE not in twins.names_called()
    twins.both(lambda env: setattr(env, "compute_reward", lambda action, state: (7.0,) * 6))
    assert twins.step()[1] == 7


def test_unusual_actions_and_errors_are_the_envs_own(twins):
    for action in ([0.5, 0, 1, -1], np.ones(4, int), np.ones(8)[::2], np.ones(3), np.full(4, 1e20)):
        twins.step(action, may_fail=True)
    twins.both(lambda env: setattr(env, "curr_path_length", 499))
    assert twins.step()[3] is True
    assert isinstance(twins.step(may_fail=True), ValueError)
    with pytest.raises(RuntimeError, match="set_task"):
        accelerate(sawyer_push_v3.SawyerPushEnvV3()).step(np.zeros(4))


def test_copies_are_plain_envs_that_leave_the_original_alone():
    env = sawyer_push_v3.SawyerPushEnvV3()
    env._set_task_called, env._freeze_rand_vec = True, False
    accelerate(env).reset()
    for other in (copy.copy(env), copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        other.step(np.zeros(4))
        assert not has_kernel(other) and (other.curr_path_length, env.curr_path_length) == (1, 0)
    assert has_kernel(env)


def test_a_users_subclass_runs_its_own_step():
    class Generous(sawyer_push_v3.SawyerPushEnvV3):
        def step(self, action):
            return super().step(action)[0], 10.0, False, False, {}

    env = accelerate(Generous())
    env._set_task_called, env._freeze_rand_vec = True, False
    env.reset()
    assert env.step(np.zeros(4))[1] == 10


def test_the_stand_ins_give_the_same_bits():
    generator = np.random.default_rng(0)
    for x, low, width, margin in generator.random((3000, 4)) * generator.choice([0, 0.1, 1, 1], (3000, 4)):
        for sigmoid in ("long_tail", "gaussian", "linear"):
            arguments = x, (low, low + width), float(margin), sigmoid
            assert fingerprint(stand_ins.tolerance(*arguments)) == fingerprint(
                reward_utils.tolerance(*arguments)
            )
    for vector in generator.normal(size=(300, 6)):
        for each in (vector, vector[:2], vector[::2], vector[0], vector.reshape(2, 3), np.float32(vector)):
            assert fingerprint(stand_ins.norm(each)) == fingerprint(np.linalg.norm(each))
    turns = Rotation.concatenate([Rotation.random(500, 0), Rotation.create_group("O")])
    for matrix in [*turns.as_matrix(), 1.2 * turns[0].as_matrix()]:
        found = stand_ins.from_matrix(matrix).as_quat()
        assert fingerprint(found) == fingerprint(Rotation.from_matrix(matrix).as_quat())
