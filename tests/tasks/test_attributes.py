"""``get_attr`` and ``set_attr`` take dotted paths."""

import os
from types import SimpleNamespace

import gymnasium
import pytest

from deeprl_tasks import GymTask, TaskError, make
from deeprl_tasks.tasks.attributes import Attributes
from tests.tasks.state.copying import inline, play_pool


def test_a_path_changes_the_physics_and_survives_a_snapshot():
    def weightless():
        task = make("Hopper-v5")
        task.env.unwrapped.model.opt.gravity[2] = 0
        return task

    with (
        inline("Hopper-v5", seed=0) as pool,
        inline(weightless, seed=0) as built,
        inline("Hopper-v5") as other,
    ):
        pool.set_attr("model.opt.gravity", [0, 0, 0])
        pool.reset()
        built.reset()
        assert play_pool(pool, 30) == play_pool(built, 30)
        other.load_state_dict(pool.state_dict())
        assert other.get_attr("model.opt.gravity")[0].tolist() == [0, 0, 0]
        assert play_pool(other, 30) == play_pool(built, 30)


@pytest.mark.parametrize("path", ["env.gravity", "unwrapped.gravity", "env.unwrapped.gravity"])
def test_a_path_passes_through_wrappers(path):
    task = make("CartPole-v1")
    Attributes(task).set(path, 3.0)
    assert task.env.unwrapped.gravity == Attributes(task).get(path) == 3.0


@pytest.mark.parametrize("path", ["lander.linearDamping", "unwrapped.lander.linearDamping"])
def test_a_path_into_what_a_reset_creates_does_not_stop_a_load(path):
    with inline("LunarLander-v3", seed=0) as pool, inline("LunarLander-v3") as other:
        pool.reset()
        pool.set_attr(path, 4.0)
        for damping in (4.0, 0.0):  # the next episode has a new lander
            play_pool(pool, 5)
            other.load_state_dict(pool.state_dict())
            assert other.get_attr(path) == [damping]
            assert play_pool(other, 5) == play_pool(pool, 5)
            pool.reset()


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("model.opt.gravityy", "'model.opt' has no 'gravityy'"),
        ("model.optt.gravity", "'model' has no 'optt'"),
        ("modell.opt.gravity", "has 'modell'"),
    ],
)
def test_a_mistyped_path_is_an_error(path, cause):
    with inline("Hopper-v5") as pool:
        pool.reset()
        with pytest.raises((AttributeError, TaskError), match=cause):
            pool.get_attr(path)
        with pytest.raises((AttributeError, TaskError), match=cause):
            pool.set_attr(path, 1)


def test_a_mistyped_path_into_an_existing_object_is_an_error_before_the_first_reset_too():
    with pytest.raises(AttributeError, match="optt"):
        Attributes(make("Hopper-v5")).set("model.optt.gravity", 1)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("tools.library.sep", "leads into <module"),
        ("tools.kind.metadata", "leads into <class"),
        ("tools.__class__.__name__", "none starting with __"),
        ("tools..kind", "single dots"),
    ],
)
def test_a_path_stays_within_the_tasks_data(path, cause):
    task = GymTask("CartPole-v1")
    task.tools = SimpleNamespace(library=os, kind=gymnasium.Env)
    with pytest.raises((TypeError, ValueError), match=cause):
        Attributes(task).get(path)
    with pytest.raises((TypeError, ValueError), match=cause):
        Attributes(task).set(path, None)


def test_a_snapshot_could_not_call_a_method_through_a_path(tmp_path):
    with inline("CartPole-v1") as pool:
        pool.reset()
        with pytest.raises((TypeError, TaskError), match="lead to data"):
            pool.call_lasting("state.tofile", tmp_path / "written")
    assert not (tmp_path / "written").exists()
