"""Every local family against the shared contract."""

from functools import partial

import pytest

from deeprl_tasks import (
    BeoGym,
    Box2D,
    Box2DContinuous,
    ClassicalControl,
    GymTask,
    Pendulum,
    PixelAtari,
    Procgen,
    RamAtari,
    Roboschool,
)
from tests.tasks import stand_ins
from tests.tasks.contract import TaskContract


def factory(family, *args, **kwargs):
    return staticmethod(partial(family, *args, **kwargs))


class TestCartPole(TaskContract):
    make_task = factory(ClassicalControl, "CartPole-v0")
    state_dim, action_dim = 4, 2


class TestAcrobot(TaskContract):
    make_task = factory(ClassicalControl, "Acrobot-v1", max_steps=20)
    state_dim, action_dim = 6, 3


class TestPendulum(TaskContract):
    make_task = factory(Pendulum, max_episode_steps=20)
    state_dim, action_dim = 3, 1


class TestLunarLander(TaskContract):
    make_task = factory(Box2D, "LunarLander-v3")
    state_dim, action_dim = 8, 4


class TestBipedalWalker(TaskContract):
    make_task = factory(Box2DContinuous, "BipedalWalker-v3", max_episode_steps=80)
    state_dim, action_dim = 24, 4


class TestMuJoCo(TaskContract):
    make_task = factory(GymTask, "Hopper-v5")
    state_dim, action_dim = 11, 3

    @pytest.mark.needs("OSMesa or EGL")
    def test_render_gives_an_rgb_frame_and_changes_nothing(self, task):
        super().test_render_gives_an_rgb_frame_and_changes_nothing(task)


class TestPixelAtari(TaskContract):
    make_task = factory(PixelAtari, "BreakoutNoFrameskip-v4", max_frames=300)
    state_dim, action_dim = (4, 84, 84), 4
    resets_take_steps = True


class TestRamAtari(TaskContract):
    make_task = factory(RamAtari, "Breakout-ramNoFrameskip-v4", max_frames=300)
    state_dim, action_dim = 128, 4
    resets_take_steps = True


class TestRoboschool(TaskContract):
    make_task = factory(Roboschool, "RoboschoolHopper-v1")
    state_dim, action_dim = 15, 3


class TestProcgen(TaskContract):
    make_task = factory(Procgen, "starpilot")
    state_dim, action_dim = (64, 64, 3), 15


class TestBeoGymStandIn(TaskContract):
    make_task = factory(BeoGym, "CMU", stand_ins.FOLDER)
    state_dim, action_dim = {"aux": 2, "obs": (84, 84, 3)}, 5

    @pytest.fixture(autouse=True)
    def _stand_in(self, monkeypatch):
        monkeypatch.syspath_prepend(stand_ins.FOLDER)
