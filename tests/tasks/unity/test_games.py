"""Spaces and transitions, on the reference game and on a server that keeps to the protocol."""

import numpy as np
import pytest
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb
from gymnasium import spaces

from deeprl_tasks import ParallelizedTask, Unity, load_results
from deeprl_tasks.tasks.families.unity.tensors import Actions

GO, STOP = {"move": [0.5, -0.5], "stop": 0}, {"move": [0, 0], "stop": 1}


def frame_of(image):
    return image[0, 0, 2]


def test_the_reference_game_needs_no_user_code(reference):
    with Unity(address=reference.address) as task:
        assert task.observation_space == spaces.Box(0, 255, (84, 84, 4), np.uint8)
        assert task.action_space == spaces.MultiDiscrete([7, 2])
        assert (task.state_dim, task.action_dim, task.action_names) == ((84, 84, 4), 2, ("paddle", "jump"))
        image = task.reset()
        rows, columns = np.indices((84, 84))
        np.testing.assert_array_equal(image, np.dstack([rows, columns, 0 * rows, 0 * rows + 255]))
        assert image.flags.writeable and image.flags.c_contiguous
        np.testing.assert_array_equal(task.render(), image[..., :3])
        assert task.step([3, 1])[1] == 13.0
        assert task.step({"paddle": 6, "jump": 0})[1] == 6.0


def test_paddle_comes_first_whatever_its_uid():
    names = {1: "jump", 2: "paddle"}
    actions = Actions({uid: pb.TensorSpec(name=names[uid], dtype=pb.INT8, shape=[1]) for uid in names}, {})
    assert actions.space == spaces.MultiDiscrete([7, 2])
    assert {uid: sent.int8s.array for uid, sent in actions.packed([3, 1]).items()} == {2: b"\3", 1: b"\1"}


def test_an_answer_to_a_reset_need_not_repeat_the_specs(build):
    with Unity(build("--terse").path) as task:
        task.reset()
        assert frame_of(task.step([0, 0])[0]) == 1
        assert frame_of(task.reset()) == 0


def test_done_ends_the_reference_games_episodes_and_no_step_is_lost(reference, tmp_path):
    with Unity(address=reference.address, join_world_settings={"max_steps": 3}, log_dir=tmp_path) as task:
        for _ in range(2):
            assert frame_of(task.reset()) == 0
            steps = [task.step([2, 0]) for _ in range(3)]
            assert [(frame_of(state), done) for state, _, done, _ in steps] == [(1, 0), (2, 0), (3, 1)]
            assert steps[-1][3]["TimeLimit.truncated"] is False
            with pytest.raises(RuntimeError, match="reset"):
                task.step([2, 0])
        task.reset()
        task.step([2, 0])
        assert frame_of(task.reset()) == 0
    assert load_results(tmp_path).returns.tolist() == [6, 6]


def test_repeats_add_rewards_and_stop_at_done(reference):
    with Unity(address=reference.address, num_action_repeats=3) as task:
        task.reset()
        steps = [task.step([1, 0]) for _ in range(2)]
        assert [(frame_of(state), reward, done) for state, reward, done, _ in steps] == [(3, 3, 0), (5, 2, 1)]


@pytest.mark.parametrize("action", [[7, 0], [0, -1], [256, 0], [0.5, 0], [1], 3, ["a", "b"], {"paddle": 1}])
def test_a_bad_action_moves_nothing(reference, action):
    with Unity(address=reference.address) as task:
        task.reset()
        with pytest.raises(ValueError, match="Expected"):
            task.step(action)
        assert frame_of(task.step([0, 0])[0]) == 1


@pytest.mark.parametrize("tiles", [np.zeros((81, 1, 2), np.int32), [[[0, 1]]] * 81])
def test_a_tile_map_arrives_as_int32(reference, tiles):
    with Unity(address=reference.address, create_world_settings={"seed": tiles}) as task:
        assert task.reset(seed=3).shape == (84, 84, 4)


def test_a_refusal_is_readable_and_leaves_no_world(reference):
    with pytest.raises(
        ValueError, match="INVALID_ARGUMENT: Request failed: Unrecognized setting 'x'; line: 12"
    ):
        Unity(address=reference.address, join_world_settings={"x": 1})
    assert len(reference.events("create_world")) == len(reference.events("destroy_world")) > 0


def test_specs_become_spaces_and_states_fit_them(proper, caplog):
    with Unity(address=proper.address) as task:
        assert task.action_space == spaces.Dict(move=spaces.Box(-1, 1, (2,)), stop=spaces.Discrete(2))
        assert task.observation_space["level"] == spaces.Discrete(99, start=1)
        assert task.observation_space["position"] == spaces.Box(-np.inf, np.inf, (2,))
        assert task.reset()["hits"].shape == (0, 2)
        state = task.step(GO)[0]
    assert state in task.observation_space
    assert list(state) == ["RGB_INTERLEAVED", "planes", "position", "level", "label", "hits", "fog"]
    assert state["RGB_INTERLEAVED"][:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert state["planes"].shape == (2, 5, 3) and state["planes"][1, 0].tolist() == [5, 15, 25]
    assert (state["position"].tolist(), state["label"]) == ([0.5, -0.5], "frame 1")
    assert state["fog"].tolist() == [[0.25, 0.25], [0.25, 0.25]]


@pytest.mark.parametrize("action", [GO, STOP], ids=["interrupted", "terminated"])
@pytest.mark.parametrize("discount", [0, 1])
def test_the_last_discount_says_whether_an_end_is_a_time_limit(proper, action, discount):
    settings = {"create_world_settings": {"last_discount": discount}, "num_action_repeats": 6}
    with Unity(address=proper.address, observations="label", **settings) as task:
        task.reset()
        _, _, done, info = task.step(action)
    assert (done, info["TimeLimit.truncated"]) == (True, discount == 1)


def test_terminated_and_interrupted_stay_apart(proper):
    with Unity(address=proper.address, observations="label", num_action_repeats=4) as task:
        task.reset()
        assert task.step(GO) == ("frame 4", 4, False, {"discount": 0.5**4})
        assert task.step(GO) == ("frame 6", 2, True, {"discount": 0.25, "TimeLimit.truncated": True})
        assert task.reset() == "frame 0"
        assert task.step(STOP) == ("frame 1", 1, True, {"discount": 0, "TimeLimit.truncated": False})


def test_floats_are_clipped_to_the_servers_bounds(proper):
    with Unity(
        address=proper.address, create_world_settings={"actions": "move"}, observations="position"
    ) as task:
        task.reset()
        assert task.step(np.array([3.0, -0.25]))[0].tolist() == [1, -0.25]
        with pytest.raises(NotImplementedError, match="position"):
            task.render()


def test_the_caller_gives_the_bounds_that_the_server_leaves_out(proper, caplog):
    settings = {"address": proper.address, "create_world_settings": {"actions": "gear"}}
    with Unity(**settings, observations="position", bounds={"gear": (-1, 3), "position": (0, None)}) as task:
        assert task.action_space == spaces.Discrete(5, start=-1)
        assert task.observation_space == spaces.Box(0, np.inf, (2,))
    Unity(**settings).close()
    assert "bounds={'gear': (low, high)}" in caplog.text


def test_options_and_seeds_become_reset_settings(proper):
    with Unity(address=proper.address, observations="level", seed_setting="level") as task:
        assert [task.reset(), task.reset(options={"level": 7}), task.reset(seed=9)] == [1, 7, 9]


def test_frames_above_four_mib_arrive_and_can_be_flipped(proper):
    settings = {"create_world_settings": {"side": 200_000}, "observations": ["RGB_INTERLEAVED"]}
    with Unity(address=proper.address, flip_images=True, **settings) as task:
        image = task.reset()
    assert image.nbytes > 4 * 2**20
    assert image[-3:, 0, 0].tolist() == [2, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"observations": ["depth"]}, "position.*depth"),
        ({"observations": ["blob"]}, "blob"),
        ({"bounds": {"mvoe": (0, 1)}}, "mvoe.*move"),
        ({"bounds": {"move": (1, 0)}}, "low, high"),
        ({"bounds": {"stop": (0, 2**40)}}, "int32"),
        ({"bounds": {"stop": 3}}, "low, high"),
    ],
)
def test_a_bad_choice_is_explained_and_leaves_no_world(proper, arguments, message):
    with pytest.raises(ValueError, match=message):
        Unity(address=proper.address, **arguments)
    assert len(proper.events("create_world")) == len(proper.events("destroy_world")) > 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "found none"),
        ({"path": "a", "image": "b"}, ValueError, "path and image"),
        ({"address": "localhost"}, ValueError, "host and a port"),
        ({"path": "no/such/player"}, FileNotFoundError, "no/such/player"),
        ({"path": __file__}, PermissionError, "chmod"),
        ({"path": "a", "num_action_repeats": 0}, ValueError, "num_action_repeats"),
        ({"path": "a", "timescale": 0}, ValueError, "timescale"),
        ({"path": "true", "create_world_settings": {"a": None}}, TypeError, r"create_world_settings\['a'\]"),
    ],
)
def test_bad_arguments_start_nothing(arguments, error, message):
    with pytest.raises(error, match=message):
        Unity(**arguments)


@pytest.mark.parametrize(("seed", "setting", "notices"), [(0, None, 1), (None, None, 0), (0, "seed", 0)])
def test_a_seeded_pool_says_once_that_its_seed_does_not_arrive(build, caplog, seed, setting, notices):
    path = build().path
    with ParallelizedTask(lambda: Unity(path, seed_setting=setting), 2, seed=seed, processes=0):
        assert sum("seed_setting" in message for message in caplog.messages) == notices
