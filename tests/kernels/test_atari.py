"""The kernels for ale-py's env and for the wrappers of frames, beside the same stacks without kernels."""

import copy
import pickle

import ale_py
import cv2
import gymnasium
import numpy as np
import pytest
from deeprl_tasks.kernels.atari._compiled import to_grey
from gymnasium import spaces, wrappers
from stable_baselines3.common import atari_wrappers as sb3
from stable_baselines3.common.monitor import Monitor

from deeprl_tasks.common.layers import layers
from deeprl_tasks.kernels import accelerate, missing_kernels
from deeprl_tasks.kernels.atari import screens
from deeprl_tasks.kernels.atari.noise import Noise
from deeprl_tasks.kernels.atari.shrinking import Shrinker
from deeprl_tasks.kernels.trial import fingerprint

gymnasium.register_envs(ale_py)


def game(name="Breakout", **options):
    return gymnasium.make(f"{name}NoFrameskip-v4", **{"max_num_frames_per_episode": 230, **options})


def cleanrl(env):
    env = sb3.MaxAndSkipEnv(sb3.NoopResetEnv(wrappers.RecordEpisodeStatistics(env)))
    env = sb3.ClipRewardEnv(sb3.FireResetEnv(sb3.EpisodicLifeEnv(env)))
    env = wrappers.GrayscaleObservation(wrappers.ResizeObservation(env, (84, 84)))
    return wrappers.FrameStackObservation(env, 4)


def find(env, kind):
    return next(layer for layer in layers(env) if type(layer) is kind)


def attributes(env):
    named = (
        {name: each for name, each in vars(layer).items() if not callable(each)} for layer in layers(env)
    )
    return fingerprint([dict(sorted(each.items())) for each in named])


class Pair:
    """An env with kernels and one without, which must agree in all results and attributes."""

    def __init__(self, build):
        self.fast, self.plain = accelerate(build()), build()
        self.plain.action_space.seed(0)
        self.ends, self.kept = 0, []
        self.both(lambda env: env.reset(seed=1))

    def both(self, act):
        found, expected = act(self.fast), act(self.plain)
        assert fingerprint(found) == fingerprint(expected)
        assert attributes(self.fast) == attributes(self.plain)
        self.kept = [*self.kept[-3:], (found, expected)]  # a later step must not write into these
        assert fingerprint(self.kept[0][0]) == fingerprint(self.kept[0][1])
        return found

    def play(self, steps):
        for _ in range(steps):
            action = self.plain.action_space.sample()
            if any(self.both(lambda env, action=action: env.step(action))[2:4]):
                self.ends += 1
                self.both(lambda env: env.reset())


class Watcher(gymnasium.Wrapper):
    """A user's wrapper that keeps its last state, draws on the next, and changes the console's RAM."""

    def step(self, action):
        state, *rest = self.env.step(action)
        self.last, state[:9, :9] = state.copy(), 77
        self.unwrapped.ale.setRAM(70, int(self.last.sum()) % 100 + 60)
        return state, *rest


STACKS = {
    "CleanRL": lambda: cleanrl(game()),
    "SB3": lambda: sb3.AtariWrapper(Monitor(game("Pong", render_mode="rgb_array"))),
    "sticky, PAL": lambda: sb3.AtariWrapper(game("AirRaid"), frame_skip=3, action_repeat_probability=0.3),
    "grey screens": lambda: sb3.MaxAndSkipEnv(game("Qbert", obs_type="grayscale", max_episode_steps=50), 5),
    "RAM": lambda: wrappers.FrameStackObservation(sb3.MaxAndSkipEnv(game(obs_type="ram")), 2),
    "Gymnasium": lambda: wrappers.AtariPreprocessing(game(), terminal_on_life_loss=True, scale_obs=True),
    "Gymnasium, RGB": lambda: wrappers.AtariPreprocessing(
        game("Riverraid"), frame_skip=2, screen_size=(64, 96), grayscale_obs=False, noop_max=0
    ),
}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.sweep(at_most=2)
def test_known_stacks_have_kernels_throughout(stack):
    pair = Pair(STACKS[stack])
    assert missing_kernels(pair.fast) == []
    pair.play(120)
    assert pair.ends


@pytest.mark.parametrize(
    "options",
    [
        {"frameskip": (2, 5), "repeat_action_probability": 0.25, "full_action_space": True},
        {"continuous": True, "frameskip": 4, "obs_type": "grayscale", "mode": 4},
        {"sound_obs": True, "frameskip": 4, "disable_env_checker": True},
    ],
)
def test_the_envs_options(options):
    pair = Pair(lambda: game(**options))
    pair.play(90)
    assert pair.ends


def test_screens_follow_another_cartridge_and_an_error_leaves_the_env_as_it_was():
    pair = Pair(lambda: sb3.MaxAndSkipEnv(game("Pong")))
    pair.play(5)
    with pytest.raises(IndexError):
        pair.fast.step(99)
    pair.play(2)
    env = accelerate(pair.fast.unwrapped)
    env.ale.loadROM(ale_py.roms.get_rom_path("air_raid"))  # which has the PAL palette
    for _ in range(20):
        assert np.array_equal(env.step(0)[0], env.ale.getScreenRGB())


def test_the_frame_skip_reads_two_screens_until_someone_may_look_at_the_others(monkeypatch):
    pair, painted, paint = Pair(lambda: cleanrl(game())), [], screens.paint
    monkeypatch.setattr(screens, "paint", lambda *arguments: painted.append(1) or paint(*arguments))

    def screens_read():
        painted.clear()
        pair.play(1)
        return len(painted)

    assert screens_read() == 2
    for env in pair.fast, pair.plain:
        noops = find(env, sb3.NoopResetEnv)
        noops.env = Watcher(noops.env)
    assert screens_read() == 4
    pair.play(10)
    for env in pair.fast, pair.plain:
        noops = find(env, sb3.NoopResetEnv)
        noops.env = noops.env.env
    assert screens_read() == 2

    seen, step = [], (noops := find(pair.fast, sb3.NoopResetEnv)).step
    noops.step = lambda action: seen.append(result := step(action)) or result
    assert screens_read() == 4 and {result[0].shape for result in seen} == {(210, 160, 3)}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sweep(at_most=4)
def test_random_stacks_on_a_game(seed):
    def build():
        generator, env = np.random.default_rng(seed), game(("Pong", "Breakout", "Carnival")[seed % 3])
        below = [
            Watcher,
            Monitor,
            sb3.NoopResetEnv,
            sb3.EpisodicLifeEnv,
            lambda env: sb3.StickyActionEnv(env, 0.5),
        ]
        for choice in generator.permutation(len(below))[:2]:
            env = below[choice](env)
        size, skip = tuple(generator.integers(30, 100, size=2).tolist()), int(generator.integers(1, 5))
        if seed % 4 == 0:
            return wrappers.AtariPreprocessing(env, 3, skip, size, True, bool(seed % 8), True)
        env = sb3.MaxAndSkipEnv(env, skip)
        env = Watcher(env) if generator.integers(2) else env
        if seed % 4 == 1:
            return sb3.WarpFrame(env, *size)
        env = wrappers.GrayscaleObservation(env) if seed % 4 == 2 else env
        return wrappers.FrameStackObservation(Watcher(wrappers.ResizeObservation(env, size)), 3)

    Pair(build).play(60)


def on_noise():
    env = wrappers.ResizeObservation(sb3.MaxAndSkipEnv(Noise()), (30, 30))
    env = wrappers.GrayscaleObservation(wrappers.TransformObservation(env, np.copy, None), keep_dim=True)
    return wrappers.FrameStackObservation(env, 2, padding_type="zero")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (sb3.MaxAndSkipEnv, "_skip", 1),
        (sb3.MaxAndSkipEnv, "_obs_buffer", np.zeros((2, 50, 40, 3), np.float32)),
        (wrappers.ResizeObservation, "func", lambda state: state[:30, :30]),
        (wrappers.ResizeObservation, "observation", lambda state: state[-30:, -30:]),
        (wrappers.TransformObservation, "func", lambda state: state[::-1]),
        (wrappers.TransformObservation, "func", lambda state: state / 2),
        (wrappers.GrayscaleObservation, "func", lambda state: state[..., :1] > 9),
    ],
)
def test_what_a_user_changes_between_steps_takes_effect(kind, name, value):
    pair = Pair(on_noise)
    pair.play(3)
    pair.both(lambda env: setattr(find(env, kind), name, copy.copy(value)))
    pair.play(12)


@pytest.mark.parametrize(
    ("build", "changes"),
    [
        (lambda: sb3.WarpFrame(Noise(), 21, 20), {"width": 9}),
        (lambda: wrappers.AtariPreprocessing(Noise(), 0, 4, 21), {"screen_size": (9, 8)}),
        (lambda: wrappers.AtariPreprocessing(Noise(), 0, 4, 21), {"frame_skip": 1, "scale_obs": True}),
    ],
)
def test_a_new_size_or_skip_takes_effect(build, changes):
    pair = Pair(build)
    pair.both(lambda env: vars(env).update(changes))
    pair.play(8)


def test_a_function_that_was_replaced_beforehand_is_kept():
    env = wrappers.GrayscaleObservation(Noise())
    env.func = lambda state: state[..., 0]
    assert ("GrayscaleObservation", "its func has been replaced") in missing_kernels(env)


@pytest.mark.parametrize("size", [(25, 20), (50, 40), (60, 30), (10, 10)])
def test_whole_factors_and_enlarging_are_left_to_opencv(size):
    pair = Pair(lambda: wrappers.ResizeObservation(Noise(), size))
    assert "ResizeObservation" in dict(missing_kernels(pair.fast))
    pair.play(2)


def test_stacks_of_vectors_have_a_kernel_and_stacks_of_dicts_none():
    def in_dict(env):
        return wrappers.TransformObservation(env, lambda x: {"x": x}, spaces.Dict(x=env.observation_space))

    for wrap in (lambda env: env, in_dict):
        pair = Pair(lambda wrap=wrap: wrappers.FrameStackObservation(wrap(gymnasium.make("CartPole-v1")), 3))
        assert ("FrameStackObservation" in dict(missing_kernels(pair.fast))) == (wrap is in_dict)
        pair.play(40)


def test_copies_play_on_by_themselves():
    pair = Pair(lambda: sb3.WarpFrame(sb3.MaxAndSkipEnv(Noise()), 21, 20))
    copies = [copy.deepcopy(pair.fast), pickle.loads(pickle.dumps(pair.fast))]
    expected = fingerprint(pair.both(lambda env: env.step(1)))
    assert [fingerprint(env.step(1)) for env in copies] == [expected, expected]


@pytest.mark.parametrize("count", [150, pytest.param(4000, marks=pytest.mark.slow)])
def test_shrinking_is_opencvs_at_any_size_as_the_image_changes(count):
    generator = np.random.default_rng(count)
    for case in range(count):
        sides = generator.integers(1, 257, size=2)
        size = tuple(generator.integers(1, sides + 1).tolist())
        if not (sides % size).any():
            continue
        depth, new_depth = [((), ()), ((3,), (3,)), ((3,), ())][case % 3]
        image = np.zeros((*sides.tolist(), *depth), np.uint8)
        shrinker = Shrinker(image.shape, (*size, *new_depth))
        for _ in range(5):
            (top, left), (bottom, right) = np.sort(generator.integers(sides + 1, size=(2, 2)), axis=0)
            patch = image[top:bottom, left:right]
            patch[...] = generator.integers(256, size=patch.shape[generator.integers(3) :])
            source = image if depth == new_depth else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
            expected = cv2.resize(source, size[::-1], interpolation=cv2.INTER_AREA)
            assert np.array_equal(shrinker.shrunk(image), expected), (image.shape, size)
        assert shrinker.shrunk(image[1:]) is shrinker.shrunk(image.astype(int)) is None


@pytest.mark.parametrize("stride", [37, pytest.param(1, marks=pytest.mark.slow)])
def test_every_colour_turns_into_the_libraries_grey(stride):
    image = np.moveaxis(np.indices((1, 256, 256), np.uint8)[:, 0], 0, -1).copy()
    gymnasiums, shrinker = wrappers.GrayscaleObservation(Noise()).func, Shrinker(image.shape, (256, 256))
    for red in range(0, 256, stride):
        image[..., 0] = red
        assert np.array_equal(to_grey(image), gymnasiums(image))
        assert np.array_equal(shrinker.shrunk(image), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))
