"""One task inside a batch: building it, resetting it, reaching into it, and counting its episodes."""

from collections.abc import Callable
from typing import Any

from deeprl_tasks.monitor.pooled import log_places, pooled_recorders
from deeprl_tasks.monitor.recorder import reported_episode
from deeprl_tasks.monitor.writer import LogDir, safe_name
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.journal import Journal
from deeprl_tasks.pool.protocol import RECORDING_CALLS, Access, TaskSpecs
from deeprl_tasks.tasks.attributes import Attributes
from deeprl_tasks.tasks.base import Info, Options
from deeprl_tasks.tasks.gym import envs
from deeprl_tasks.tasks.gym.spaces import gymnasium_space
from deeprl_tasks.tasks.registry import as_task, make, task_keywords
from deeprl_tasks.tasks.state.identity import identity_of


class Slot:
    """Task number ``index`` of a pool."""

    step: Callable[[Any], tuple[Any, Any, Any, Info]]

    def __init__(self, index: int, task_fn: Any, log_dir: LogDir) -> None:
        self.index = index
        self.options: Options = None
        self.started = False
        self.total = 0.0
        self.length = 0
        #: Whether the parent may hold a reset info of this task that is not empty.
        self.had_reset_info = True

        keywords = {} if isinstance(task_fn, str) else task_keywords(task_fn, log_dir, index)
        with pooled_recorders() as self.recorders:
            self.task = make(task_fn) if isinstance(task_fn, str) else as_task(task_fn(**keywords))
        try:
            self.task.pool_hooks()
        except TypeError:
            self.task.close()
            raise
        self._attributes = Attributes(self.task)
        # Worked out now, before any `set_attr`, as it is for a new task that a snapshot is loaded into.
        self.identity = identity_of(self.task)
        self._places = log_places(
            safe_name(self.task.name),
            self.recorders,
            envs.layers(self.task.env),
            log_dir,
            "log_dir" in keywords,
        )
        self.journal = Journal(self.task)
        self.bind()

    def specs(self) -> TaskSpecs:
        task = self.task
        return TaskSpecs(
            safe_name(task.name),
            task.state_dim,
            task.action_dim,
            gymnasium_space(task.observation_space),
            gymnasium_space(task.action_space),
            self._places,
            task.waits,
            self.hooks.engine is not None,
        )

    def bind(self) -> None:
        """Look up how to step the task. Needed again after anything that may have changed it."""
        task = self.task
        self.hooks = task.pool_hooks()
        self.step, self._has_lives = self.hooks.step, self.hooks.has_lives
        self.journal.inspect()

    def reset(self, seed: int | None = None, new_game: bool = False) -> Any:
        """Reset the task. Unless ``new_game``, one that has lost a life goes on with its game."""
        task = self.task
        if new_game or seed is not None or self.hooks.seed_is_pending():
            task.abandon_game()
        goes_on = self.length > 0 and self._has_lives and task.game_continues
        if not goes_on:
            self.total, self.length = 0.0, 0
        self.journal.before_reset(seed, self.options, goes_on)
        state = self.hooks.reset(seed, self.options)
        self.started = True
        return state

    def end_episode(self, info: Info) -> tuple[float, int] | None:
        """At ``done``: the return and length of the episode, or None if only a life was lost."""
        if "episode" in info and (reported := reported_episode(info)):
            if self.recorders:
                self._claim_last()
        elif not (self.recorders and (reported := self._claim_last())):
            if self._has_lives and self.task.game_continues:
                return None
            # A monitor has the raw rewards, also if something outside it has ended the episode.
            counter = self.recorders[-1] if self.recorders and self.recorders[-1].length else self
            reported = (counter.total, counter.length)
        self.total, self.length = 0.0, 0
        return reported

    def claim_episodes(self) -> list[tuple[float, int]]:
        """Episodes that the task's monitor finished at no ``done``, such as inside a reset."""
        episodes = self.recorders[-1].unclaimed[:] if self.recorders else []
        for recorder in self.recorders:
            recorder.unclaimed.clear()
        return [(episode["r"], episode["l"]) for episode in episodes]

    def _claim_last(self) -> tuple[float, int] | None:
        # With monitors around monitors, the outermost one speaks for all.
        unclaimed = self.recorders[-1].unclaimed
        return reported_episode({"episode": unclaimed.pop()}) if unclaimed else None

    def access(self, access: Access) -> Any:
        """Call, get or set on the task, or else on the outermost layer of its env that has the name."""
        result: Any = None
        if access.kind == "set":
            self._attributes.set(access.name, pickling.load(access.payload))
        else:
            result = self._attributes.get(access.name)
        if access.kind == "call":
            args, kwargs = pickling.load(access.payload)
            if callable(result) or args or kwargs:
                result = result(*args, **kwargs)
            if access.name == "reset" and not self.task.game_continues:
                self.total, self.length = 0.0, 0
            elif access.name == "seed" and not access.lasting:
                self.journal.seeded((args, kwargs))
        if access.lasting and access.name not in RECORDING_CALLS:
            self.journal.changed(access)
        return result
