"""Any Gymnasium or old Gym env as a task."""

from dataclasses import replace
from typing import Any

from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.tasks.base import BaseTask, PoolHooks
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.classic import ClassicEngine, known_layers
from deeprl_tasks.tasks.gym.coroutines import run_coroutines_of
from deeprl_tasks.tasks.gym.ids import make_env
from deeprl_tasks.tasks.state.formats import saved_as

_BATCHED = (
    "gymnasium.vector.VectorEnv",
    "gym.vector.VectorEnv",
    "stable_baselines3.common.vec_env.VecEnv",
    "envpool.python.envpool.EnvPoolMixin",
    "deeprl_tasks.pool.parallelized.ParallelizedTask",
)


@saved_as("GymTask", arguments=["make_kwargs"])
class GymTask(BaseTask):
    """A task over an env, or over the env that ``gymnasium.make(env_or_id, **make_kwargs)`` builds."""

    #: For the engine of classic control. A subclass may change anything, so it must set the first itself.
    _offers_engine, _doubles_actions = True, False

    def __init__(self, env_or_id: Any, log_dir: LogDir = None, **make_kwargs: Any) -> None:
        super().__init__()
        if isinstance(env_or_id, str):
            env, name = make_env(env_or_id, **make_kwargs)
        elif not is_env(env_or_id):
            raise TypeError(
                f"Expected an env id, or an env with `reset` and `step`, but found {env_or_id!r}."
            )
        elif make_kwargs:
            raise TypeError(
                f"The options {sorted(make_kwargs)} cannot apply to an env that is already built. "
                "Pass its id instead."
            )
        else:
            _refuse_batch(env_or_id)
            env, core = env_or_id, envs.innermost(env_or_id)
            name = getattr(getattr(core, "spec", None), "id", type(core).__name__)
        self.name = safe_name(name)
        run_coroutines_of(env)
        self.env = self.set_monitor(env, log_dir)

    def pool_hooks(self) -> PoolHooks:
        hooks = super().pool_hooks()
        fits = vars(type(self)).get("_offers_engine") and known_layers(self)
        return replace(hooks, engine=ClassicEngine, engine_is_cheap=True) if fits else hooks


def _refuse_batch(env: Any) -> None:
    if any(isinstance(env, envs.class_at(path) or ()) for path in _BATCHED):
        raise TypeError(
            f"Expected one env, but found {type(env).__name__}, which is already a batch of envs. Have the "
            "function return a single env, as gymnasium.make does, and give the pool the number of copies."
        )


def is_env(candidate: Any) -> bool:
    return not isinstance(candidate, type) and hasattr(candidate, "reset") and hasattr(candidate, "step")
