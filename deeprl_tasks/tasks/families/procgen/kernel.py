"""The Procgen kernel: steps a process's games in a short loop, and does their bookkeeping in arrays.

A game's step pushes the interpreter out of the processor's caches, so each line of Python between two games
costs several times its usual price. A step that may end an episode goes through the env itself.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deeprl_tasks.tasks.engine import End, Engine, Outputs, PlainOutputs
from deeprl_tasks.tasks.families.procgen.engine import FRAME_SHAPE, NUMBERS
from deeprl_tasks.tasks.families.procgen.env import INFO_KEYS, ProcgenEnv
from deeprl_tasks.tasks.gym.stack import is_untouched, plain_stack
from deeprl_tasks.tasks.trial import passes_trial

_ENV_METHODS = ("step", "reset", "finish_step")
_TRIAL_STEPS = 40


class ProcgenKernel(Engine):
    """The engine for ``Procgen`` tasks of any games. The games stay in their envs."""

    def __init__(self, tasks: Sequence[Any], outputs: Outputs) -> None:
        self._tasks, self._out, self._all_rows = tasks, outputs, list(range(len(tasks)))
        self._columns = outputs.info_columns(dict.fromkeys(INFO_KEYS, int))
        #: False after a failed trial.
        self.usable = True
        # The game draws over an episode's last frame, and the caller may change `outputs.states`.
        self._frames = np.zeros((len(tasks), *FRAME_SHAPE), np.uint8)
        self._totals = np.zeros(len(tasks))
        self._lengths, self._steps_left = np.zeros((2, len(tasks)), np.int64)
        #: For each task, what its step needs, and the bytes of its `NUMBERS`. None while it is not held.
        self._games: list[Any] = [None] * len(tasks)
        self._numbers: list[Any] = [None] * len(tasks)

    def restore(self, rows: Sequence[int], options: Sequence[Any]) -> bool:
        for row in rows:
            self._games[row] = None
            env = self._tasks[row].env
            if not self.usable or env.engine is None:
                return False
            self._frames[row] = env.frame
            self._totals[row], self._lengths[row] = env.recorder.total, env.recorder.length
            # A game that awaits its reset goes to the env too, which raises the error.
            self._steps_left[row] = env.time_limit - env.level_steps if env.playing else 0
            game, frames = env.engine, (env.engine.frame, self._frames[row], self._out.states[row])
            self._games[row] = (game.action, game.act, game.first, *(each.data.cast("B") for each in frames))
            self._numbers[row] = game.numbers
        return True

    def save(self, rows: Sequence[int]) -> None:
        for row in rows:
            env = self._tasks[row].env
            if self._games[row] is not None and env.playing:
                env.frame = self._frames[row].copy()
                env.recorder.total, env.recorder.length = self._totals.item(row), self._lengths.item(row)
                env.level_steps = env.time_limit - self._steps_left.item(row)

    def step(self, rows: Sequence[int] | None, actions: NDArray[Any]) -> None:
        index: Any = slice(None) if rows is None else rows
        chosen = dict(zip(self._all_rows if rows is None else rows, actions.tolist(), strict=True))
        if self._steps_left[index].min() <= 1:
            for row in [row for row in chosen if self._steps_left[row] <= 1]:
                self._through_env(row, "step", chosen.pop(row))
            index = list(chosen)

        games, ended = self._games, []
        for row, action in chosen.items():
            cell, act, first, frame, kept, shown = games[row]
            cell[0] = action
            act()
            if first[0]:
                ended.append(row)
            else:
                kept[:] = shown[:] = frame

        if ended:
            for row in ended:
                self._through_env(row, "finish_step", None)
                del chosen[row]
            index = list(chosen)
        numbers = np.frombuffer(b"".join(map(self._numbers.__getitem__, chosen)), NUMBERS)
        self._out.rewards[index], self._out.ends[index] = numbers["reward"], 0
        for key, column in self._columns.items():
            column[index] = numbers[key]
        self._totals[index] += numbers["reward"]
        self._lengths[index] += 1
        self._steps_left[index] -= 1
        if numbers["prev_level_complete"].any():  # with sequential levels, the next one starts a new clock
            for row in np.compress(numbers["prev_level_complete"], list(chosen)):
                self._steps_left[row] = self._tasks[row].env.time_limit

    def _through_env(self, row: int, method: str, argument: Any) -> None:
        out = self._out
        self.save([row])
        try:
            result = getattr(self._tasks[row].env, method)(argument)
        except Exception as error:
            return out.fail(row, error)
        out.states[row], out.rewards[row], terminated, truncated, info = result
        out.ends[row] = End.TERMINATED if terminated else End.TRUNCATED if truncated else End.NONE
        out.set_info(row, info)
        self.restore([row], [None])


def can_play(task: Any) -> bool:
    """Whether the kernel would play ``task`` exactly."""
    stack, env = plain_stack(task, _ENV_METHODS), task.env
    return (
        stack is not None
        and type(env) is ProcgenEnv
        and not env.render_human
        and task.action_space is env.action_space  # the kernel relies on the pool's check of the actions
        and is_untouched(env.recorder, ("add",))
    )


def tried_kernel(tasks: Sequence[Any], outputs: Outputs) -> ProcgenKernel:
    """A kernel for ``tasks``. One that fails its trial refuses them."""
    kernel = ProcgenKernel(tasks, outputs)
    kernel.usable = passes_trial("Procgen", ProcgenKernel, lambda: _fault(tasks[0]))
    return kernel


def _fault(task: Any) -> str | None:
    game = task.env.settings.game
    with type(task)(game) as real, type(task)(game) as twin:
        real.reset(seed=0)
        out = PlainOutputs(twin.reset(seed=0)[None])
        kernel = ProcgenKernel([twin], out)
        kernel.restore([0], [None])
        for actions in np.random.default_rng(0).integers(real.action_dim, size=(_TRIAL_STEPS, 1)):
            state, reward, done, info = real.step(actions[0])
            kernel.step(None, actions)
            found = out.infos[0] if done else {key: column[0] for key, column in out.columns.items()}
            if not (
                np.array_equal(state, out.states[0])
                and (reward, done) == (out.rewards[0], bool(out.ends[0]))
                and all(found[key] == info[key] for key in INFO_KEYS)
            ):
                return "it plays the installed game differently"
            if done:
                break
    return None
