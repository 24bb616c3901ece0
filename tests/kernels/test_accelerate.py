"""``accelerate`` itself: what it reports, and that an accelerated env can be copied like any other."""

import copy
import gc
import inspect
import logging
import pickle
import threading
import warnings
import weakref

import cloudpickle
import gymnasium
import pytest
from gymnasium import wrappers

from deeprl_tasks import GymTask, MultiTask, ParallelizedTask, accelerate, make
from deeprl_tasks.common.layers import layers
from deeprl_tasks.kernels import has_kernel, trial
from deeprl_tasks.kernels.kernel import Kernel
from deeprl_tasks.normalizers import normalize
from tests.kernels.foreign import KeepsOldStates, LikeTimeLimit
from tests.kernels.twins import Twins


def stack(name="CartPole-v1"):
    env = KeepsOldStates(wrappers.RecordEpisodeStatistics(gymnasium.make(name)))
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))


def reports(caplog, env):
    with caplog.at_level(logging.INFO, "deeprl_tasks"):
        accelerate(env)
    assert all(record.levelno == logging.INFO for record in caplog.records)
    return [record.getMessage() for record in caplog.records]


def test_the_env_stays_the_same_objects_of_the_same_classes():
    env = stack()
    before = [
        (layer, type(layer), inspect.signature(layer.step), inspect.signature(layer.reset))
        for layer in layers(env)
    ]
    assert accelerate(env) is env
    assert [
        (each, type(each), inspect.signature(each.step), inspect.signature(each.reset))
        for each in layers(env)
    ] == before


def test_a_record_names_each_layer_without_a_kernel_and_the_reason(caplog):
    env = LikeTimeLimit(stack())
    env.env.step = lambda action: None
    unknown, replaced, subclass = reports(caplog, env)
    assert "KeepsOldStates" in unknown and "none for its class" in unknown
    assert "NormalizeReward" in replaced and "step has been replaced" in replaced
    assert "LikeTimeLimit" in subclass


def test_a_layer_that_its_kernel_cannot_read_is_only_reported(caplog):
    env = wrappers.TransformReward(gymnasium.make("Hopper-v5"), abs)
    del env.func
    (report,) = reports(caplog, env)
    assert "TransformReward" in report and "func" in report


def test_there_is_no_record_if_all_layers_have_kernels(caplog):
    assert reports(caplog, wrappers.ClipAction(gymnasium.make("Hopper-v5"))) == []


def test_a_layer_that_is_given_another_class_runs_its_own_code():
    twins = Twins(stack)
    twins.reset(seed=0)
    twins.play(3)
    subclass = type("Mine", (type(twins.plain.unwrapped),), {})
    twins.both(lambda env: setattr(env.unwrapped, "__class__", subclass))
    twins.play(3)
    assert not has_kernel(twins.fast.unwrapped)


def test_a_method_may_be_called_with_keywords():
    twins = Twins(stack)
    twins.reset(seed=0)
    twins.both(lambda env: env.step(action=1))
    assert isinstance(twins.both(lambda env: env.reset(0), may_fail=True), TypeError)
    assert isinstance(twins.both(lambda env: env.reset(speed=0), may_fail=True), TypeError)


COPIERS = {
    "pickle": lambda env: pickle.loads(pickle.dumps(env)),
    "cloudpickle": lambda env: pickle.loads(cloudpickle.dumps(env)),
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
}


@pytest.mark.parametrize("copier", COPIERS)
@pytest.mark.parametrize("name", ["CartPole-v1", "Hopper-v5", "LunarLander-v3"])
def test_a_copy_in_mid_episode_goes_on_as_the_plain_envs_copy_does(name, copier):
    twins = Twins(lambda: stack(name))
    twins.reset(seed=0)
    twins.play(5)
    originals = twins.plain, twins.fast
    twins.plain, twins.fast = map(COPIERS[copier], originals)
    assert not has_kernel(twins.fast)
    # Gymnasium copies these two simulators by building new ones.
    if name != "CartPole-v1" and copier != "copy":
        twins.reset(seed=1)
    twins.play(5)
    assert has_kernel(accelerate(twins.fast))
    twins.play(5)
    twins.plain, twins.fast = originals
    assert has_kernel(twins.fast)
    twins.play(5)


ATTRIBUTE_COPIERS = COPIERS | {
    "dict": dict,
    "method": lambda attributes: attributes.copy(),
    "items": lambda attributes: {name: copy.deepcopy(value) for name, value in attributes.items()},
    "values": lambda attributes: dict(zip(attributes, attributes.values(), strict=True)),
}


@pytest.mark.parametrize("copier", ATTRIBUTE_COPIERS)
def test_a_copy_of_a_layers_attributes_can_be_put_back_or_into_another_env(copier):
    def look_ahead(env):
        core, model = env.unwrapped, gymnasium.make("CartPole-v1").unwrapped
        saved = ATTRIBUTE_COPIERS[copier](vars(core))
        vars(model).update(saved)
        results = [list(saved), model.step(0), core.step(1)]
        vars(core).clear()
        vars(core).update(saved)
        return results

    twins = Twins(stack)
    twins.reset(seed=0)
    for _ in range(3):
        twins.both(look_ahead)
        twins.play(2)
    assert has_kernel(twins.fast.unwrapped)


@pytest.mark.parametrize("copier", ["cloudpickle", "deepcopy"])
def test_a_copy_of_gymnasiums_functions_reads_the_same_spaces(copier):
    twins = Twins(lambda: wrappers.ClipAction(wrappers.FlattenObservation(gymnasium.make("Pendulum-v1"))))
    twins.reset(seed=0)
    twins.play(3)
    twins.plain, twins.fast = COPIERS[copier](twins.plain), accelerate(COPIERS[copier](twins.fast))
    twins.both(lambda env: env.unwrapped.action_space.high.fill(0.1))
    twins.play(10)


def test_trials_in_two_threads_leave_the_warning_filters_as_they_were():
    filters, has_begun, first_is_over = list(warnings.filters), threading.Event(), threading.Event()

    def hold_trial(meanwhile):
        kernel = Kernel(None, examples=lambda layer: meanwhile() or ())
        trial.require_trial(type("New", (), {})(), kernel)

    def outlast_the_first():
        has_begun.set()
        first_is_over.wait()

    def start_the_second():
        second.start()
        has_begun.wait(0.1)  # in vain, if trials take turns

    second = threading.Thread(target=hold_trial, args=[outlast_the_first])
    hold_trial(start_the_second)
    first_is_over.set()
    second.join()
    assert has_begun.is_set() and warnings.filters == filters


def test_an_accelerated_env_is_freed():
    env = accelerate(wrappers.ClipAction(stack("Pendulum-v1")))
    references = [weakref.ref(layer) for layer in layers(env)]
    del env
    gc.collect()
    assert not any(reference() for reference in references)


def test_a_pool_accelerates_the_envs_of_tasks_within_tasks():
    for task_fn in (lambda: normalize(make("CartPole-v1")), lambda: MultiTask({"a": "CartPole-v1"})):
        with ParallelizedTask(task_fn, 1, processes=0) as tasks:
            assert tasks.paths == ["kernel"]


class RebuiltBySeed(GymTask):
    """As for an env that takes its seed only in its constructor."""

    def seed(self, random_seed):
        self.env = gymnasium.make("CartPole-v1")
        super().seed(random_seed)


def test_a_pool_steps_the_env_that_a_task_builds_for_a_new_seed():
    alone = RebuiltBySeed("CartPole-v1")
    with ParallelizedTask(lambda: RebuiltBySeed("CartPole-v1"), 1, processes=0) as tasks:
        for seed in range(3):
            tasks.reset(seed=[seed]), alone.reset(seed=seed)
            assert tasks.step([0])[0][0].tolist() == alone.step(0)[0].tolist()
