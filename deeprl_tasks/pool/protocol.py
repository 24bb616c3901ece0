"""What a pool and its workers say to each other. Tasks go by their index in the pool throughout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias

from deeprl_tasks.monitor.pooled import Place
from deeprl_tasks.monitor.writer import LogDir
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.tasks.base import Options
from deeprl_tasks.tasks.gym.spaces import Space


class Command(IntEnum):
    """Each names the method of ``ProcessWrapper`` that carries it out."""

    STEP = 0
    RESET = 1
    EXIT = 2
    SPECS = 3
    SETUP = 4
    ATTACH = 5
    ACCESS = 6
    CONFIGURE = 7
    PATH = 8
    REAPPLY = 9
    SNAPSHOT = 10
    STAGE = 11
    COMMIT = 12
    RESUME = 13
    ROLLOUT = 14
    ACT = 15


#: A command, followed by its arguments.
Request: TypeAlias = tuple[Any, ...]

#: A worker's two counters, which its parent can read at any time: the task that is running, or `IDLE`,
#: and a number that changes whenever the same task starts on something new.
Progress: TypeAlias = Any
RUNNING, TICK = 0, 1
IDLE = -1
#: A tick that says the time is no task's, as when an interpreter starts. Timeouts are lenient with it.
LOADING = 0


@dataclass(slots=True)
class Reply:
    """A worker's answer to one request. States, rewards and dones are in the buffers, not here."""

    any_done: bool = False
    #: A pickled dict from task to `pickling.dump_info` of its info, without the empty ones.
    infos: bytes = b""
    #: The pickled reset info of each task whose last or previous one was not empty.
    reset_infos: dict[int, bytes] = field(default_factory=dict)
    #: States that have no fixed size; see ``Buffers.loose_cells``.
    cells: Any = None
    #: (task, return, length) of episodes that ended at no ``done``, such as inside a reset.
    stray_episodes: list[tuple[int, float, int]] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    value: Any = None


# Most steps have one of these two replies, which need no pickling. Never change them.
NONE_DONE = Reply()
SOME_DONE = Reply(any_done=True)


@dataclass(frozen=True)
class Blueprint:
    """All that a worker needs to build any task of the pool."""

    #: Names and callables; or each of them pickled, for a worker that does not share the caller's memory.
    task_fns: Sequence[Any]
    log_dir: LogDir
    kernels: bool
    check_finite: bool
    #: The env ids that the caller registered; see ``shipping``.
    registrations: Any = None


class TaskSpecs(NamedTuple):
    """What a built task says of itself."""

    name: str
    state_dim: Any
    action_dim: Any
    observation_space: Space | None
    action_space: Space | None
    #: Where its episodes are logged.
    places: tuple[Place, ...]
    waits: bool
    has_kernel: bool


class Access(NamedTuple):
    """A ``call``, ``get_attr`` or ``set_attr``."""

    kind: Literal["call", "get", "set"]
    name: str
    #: Pickled, so that each task gets a copy: the value to set, or a call's (args, kwargs).
    payload: bytes = b""
    #: Whether a rebuilt task needs it too.
    lasting: bool = False


#: Lasting calls that belong to a pool, not to its tasks' history. Snapshots leave them out.
RECORDING_CALLS = ("start_filming", "stop_recording")


def load_options(pickled: bytes) -> Options:
    """Reset options travel pickled, and as no bytes at all if they are None."""
    options: Options = pickling.load(pickled) if pickled else None
    return options


def remember(changes: list[Access], change: Access) -> None:
    """Add ``change`` to a task's lasting ones. Setting an attribute again replaces the earlier value."""
    if change.kind == "set":
        # A call may have read the earlier value, so look back no further than the last call.
        for position in range(len(changes) - 1, -1, -1):
            if changes[position].kind == "call":
                break
            if changes[position].name == change.name:
                del changes[position]
                break
    changes.append(change)
