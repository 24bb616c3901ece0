"""The requests that a pool sends to its workers, and their replies. Tasks go by their index in the pool."""

import dataclasses
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

from gymnasium.vector import AutoresetMode

from deeprl_tasks.pool.protocol.actions import Actions, take
from deeprl_tasks.pool.protocol.buffers import Rows, Slot
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.output import Output
from deeprl_tasks.pool.protocol.rollout.packing import PackedPolicy
from deeprl_tasks.pool.protocol.rollout.trajectory import ActorStart, Trajectory
from deeprl_tasks.pool.protocol.shipping import TaskRecipe
from deeprl_tasks.tasks.gym.spaces import Space

T = TypeVar("T")
#: The attribute of a task that tells it of an evaluation.
INSIDE_EVALUATE = "inside_evaluate"
#: A task, and the return and length of an episode of it.
Episode: TypeAlias = tuple[int, float, int]


@dataclass(slots=True)
class Reply(Generic[T]):
    """What one or more workers answer. States, rewards, ends and infos are in the buffers instead."""

    #: What the request asked for, by task.
    values: dict[int, T] = field(default_factory=dict)
    #: The packed info of each task's latest reset, unless a step made that reset.
    reset_infos: dict[int, bytes] = field(default_factory=dict)
    #: The episodes that ended outside a step's result, as inside a reset.
    extra_episodes: list[Episode] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    #: The tasks that have not carried out the request.
    not_done: set[int] = field(default_factory=set)
    notices: list[str] = field(default_factory=list)
    #: The transport copies these into the caller's buffers as the reply arrives.
    rows: Rows | None = None
    #: The log records and prints of a worker that has no other way to send them.
    outputs: list[Output] = field(default_factory=list)
    #: For each task that a call has changed, what the history holds in the call's place.
    changes: "dict[int, list[Operation]]" = field(default_factory=dict)
    #: If this is set, no task has carried out the request.
    move: "Move | None" = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reply, _reply_fields(self)  # several times faster than the default for slots

    def fail(self, failure: Failure) -> None:
        self.failures.append(failure)
        self.not_done.add(failure.index)

    def add(self, other: "Reply[T]") -> None:
        self.values.update(other.values)
        self.reset_infos.update(other.reset_infos)
        self.extra_episodes += other.extra_episodes
        self.failures += other.failures
        self.not_done |= other.not_done
        self.notices += other.notices
        self.changes.update(other.changes)

    def forget(self, tasks: Collection[int]) -> None:
        """Remove the infos and episodes of these tasks."""
        self.extra_episodes = [episode for episode in self.extra_episodes if episode[0] not in tasks]
        for task in tasks:
            self.reset_infos.pop(task, None)


_reply_fields = operator.attrgetter(*(each.name for each in dataclasses.fields(Reply)))
#: The reply to most steps, whose results are all in the buffers. It is shared, so never change it.
QUIET: Reply[Any] = Reply()


@dataclass(slots=True)
class Request(Generic[T]):
    """A request to ``tasks``, whose reply has values of type ``T``. Every dict in it is by task."""

    tasks: Sequence[int]

    #: Whether an exception leaves the task in an unknown state. Otherwise it fails this request alone.
    moves: ClassVar[bool] = False
    #: Whether it can be sent again to a new worker. Other requests need state that died with the old one.
    repeatable: ClassVar[bool] = True
    #: Whether it builds tasks, and so falls under `start_timeout`.
    builds: ClassVar[bool] = False
    #: Whether it may write states or episode lengths, which a worker without shared memory must then send.
    changes_states: ClassVar[bool] = False

    @property
    def is_history(self) -> bool:
        """Whether a replay must carry it out again."""
        return isinstance(self, Step | Steps | Reset | Configure | Reseed)

    def only(self, tasks: Sequence[int]) -> Self:
        """The same request to some of its tasks."""
        narrowed: dict[str, Any] = {
            each.name: {task: by_task[task] for task in tasks if task in by_task}
            for each in dataclasses.fields(self)
            if isinstance(by_task := getattr(self, each.name), dict)
        }
        return dataclasses.replace(self, tasks=tasks, **narrowed)

    def among(self, tasks: Collection[int]) -> Self:
        return self.only([task for task in self.tasks if task in tasks])

    def without(self, tasks: Collection[int]) -> Self:
        return self.only([task for task in self.tasks if task not in tasks]) if tasks else self

    def _positions(self, tasks: Sequence[int]) -> slice | list[int]:
        if isinstance(self.tasks, range):
            first = self.tasks.start
            if isinstance(tasks, range):
                return slice(tasks.start - first, tasks.stop - first)
            return [task - first for task in tasks]
        position = {task: place for place, task in enumerate(self.tasks)}
        return [position[task] for task in tasks]


@dataclass(slots=True)
class Step(Request[None]):
    """Take one step, with one action for each task. A ``range`` of tasks stands for all that a worker has."""

    actions: Actions

    moves = True

    def only(self, tasks: Sequence[int]) -> Self:
        return type(self)(tasks, take(self.actions, self._positions(tasks)))


@dataclass(slots=True)
class Steps(Request[None]):
    """Many steps of the same tasks, as the history of actions keeps them. ``actions`` is time-major."""

    actions: Actions

    def only(self, tasks: Sequence[int]) -> Self:
        positions = self._positions(tasks)
        if isinstance(self.actions, list):
            return type(self)(tasks, [take(actions, positions) for actions in self.actions])
        return type(self)(tasks, self.actions[:, positions])


@dataclass(slots=True)
class Reset(Request[Space]):
    """Start episodes. A worker that has no buffers yet answers with the space that its states suggest."""

    seeds: dict[int, int | None]
    #: Pickled, and empty for None.
    options: dict[int, bytes]
    new_game: bool = True
    #: Whether it replays a reset that the worker made by itself.
    automatic: bool = False

    moves = changes_states = True


@dataclass(slots=True)
class Exit(Request[None]):
    """Close all tasks. The worker then ends."""


@dataclass(slots=True)
class Build(Request[bytes]):
    """Build the tasks, in place of any that there were. Each answers with its pickled ``TaskSpecs``."""

    #: For the global generators in each task's constructor.
    seeds: dict[int, int]
    #: The connection adds this for a worker that does not have it yet.
    recipe: TaskRecipe | None = None
    #: Whether the tasks were built before, with files of Stable-Baselines3's `Monitor` that must stay.
    appends: bool = False
    #: Whether the worker may answer its first requests with a `Move`.
    may_move: bool = False

    builds = True


@dataclass(slots=True)
class Attach(Request[None]):
    """Write results into the pool's buffers from now on. These have ``count`` rows of the pickled layout."""

    layout: bytes
    count: int
    autoreset: AutoresetMode

    builds = changes_states = True


class Operation(NamedTuple):
    """One ``call``, ``get_attr``, ``set_attr`` or ``apply``, or the effect of one.

    A "write" is one change to plain data. A "recall" is a call that lasts because it changed something else.
    """

    kind: Literal["call", "get", "set", "apply", "write", "recall"]
    name: str
    #: The value to set, a call's (args, kwargs), or the function. Pickled, so that each task gets a copy.
    payload: bytes = b""
    #: Whether a rebuilt task needs it too.
    lasting: bool = False
    #: For a lasting call that stores its arguments: where.
    places: str = ""
    #: For a recall: whether a `get_state` answers for all that it changed, so that files can do without it.
    covered: bool = False

    @property
    def key(self) -> tuple[str, ...] | None:
        """The same for two changes if the later one overwrites the earlier."""
        return (self.kind, self.name, self.places) if self.places or self.kind in ("set", "write") else None

    @property
    def is_move(self) -> bool:
        """Whether it belongs to the episode like an action, so that a replay makes it again."""
        return self.kind == "call" and self.name in ("seed", "reset", "step")

    @property
    def is_filming(self) -> bool:
        """Whether it starts or stops a video. That belongs to the pool, and is no part of a task's past."""
        return self.kind == "call" and self.name in ("start_filming", "stop_recording")


@dataclass(slots=True)
class Access(Request[bytes]):
    """Carry out an operation on each task. Each answers with its pickled result."""

    operation: Operation

    @property
    def is_history(self) -> bool:
        return self.operation.kind != "get" and self.operation[:2] != ("call", "render")


@dataclass(slots=True)
class Reapply(Request[None]):
    """Give rebuilt tasks their attribute values and lasting calls."""

    changes: dict[int, list[Operation]]


@dataclass(slots=True)
class Configure(Request[None]):
    """Set some tasks' reset options, and when the worker resets a task whose episode has ended."""

    options: dict[int, bytes]
    autoreset: AutoresetMode
    #: The setting until now, which a replay of the earlier steps needs.
    autoreset_before: AutoresetMode


@dataclass(slots=True)
class Reseed(Request[None]):
    """Give tasks other random numbers from here on, in the middle of their episodes."""

    seeds: dict[int, int]


@dataclass(slots=True)
class Paths(Request[str]):
    """Ask how each task is stepped."""


@dataclass(slots=True)
class Save(Request[bytes]):
    """Ask for each task's checkpoint: a pickled tree of data that says where it is."""


class SavedTask(NamedTuple):
    """All that brings a newly built task to where another was."""

    #: The answer to `Save`, or None for a task that is as it was built.
    checkpoint: bytes | None
    #: The lasting changes from before `episode`.
    changes: list[Operation]
    #: The requests of the current episode, if the task has no state of its own.
    episode: Sequence[Request[Any]]
    #: False if the episode has had more steps than are on record.
    complete: bool = True

    @property
    def all_changes(self) -> list[Operation]:
        return self.changes + [each.operation for each in lasting_requests(self.episode)]


class Mismatch(NamedTuple):
    """Why a task did not come back exactly."""

    reason: str
    #: Whether the saved task was of another kind, or had other options.
    other_task: bool = False


@dataclass(slots=True)
class Stage(Request[Mismatch]):
    """Get saved tasks ready beside the present ones. This is the first phase of a load."""

    saved: dict[int, SavedTask]
    #: The tasks that may be overwritten rather than built anew, with the lasting changes that they lack.
    in_place: dict[int, list[Operation]]
    #: Whether the worker's present tasks are new, and serve as the staged ones.
    use_present: bool = False

    builds = True


@dataclass(slots=True)
class Commit(Request[None]):
    """Put the staged tasks that are ``accepted`` in the place of the present ones, and drop the others."""

    accepted: dict[int, bool]

    changes_states = True
    repeatable = False


@dataclass(slots=True)
class Resume(Request[Mismatch]):
    """Bring newly built tasks to their checkpoints, and then through the requests that followed."""

    saved: dict[int, SavedTask]
    log: Sequence[Request[Any]]
    #: The setting when the log begins.
    autoreset: AutoresetMode
    #: What each task must arrive at: its state, and the checksum of its rewards since the checkpoint.
    expected: dict[int, tuple[Any, int]]

    changes_states = True


@dataclass(slots=True)
class Expect(Request[None]):
    """In the log of a ``Resume``: the states that the caller got at this point."""

    states: dict[int, Any]


class Move(NamedTuple):
    """A worker asks that its tasks get a process each. It leaves them alone until it is told to ``Stay``."""

    #: As in "because ...".
    reason: str
    #: What brings them to where they were before the request.
    resume: Resume
    #: False if they could go on as they are, only slowly.
    is_needed: bool


@dataclass(slots=True)
class Stay(Request[None]):
    """The answer to a ``Move`` that is not needed, and has failed."""


@dataclass(slots=True)
class Play(Request[Trajectory]):
    """Play a rollout with all tasks of one worker. The trajectory is the value of the first."""

    policy: PackedPolicy
    steps: int
    seed: int
    #: None for a plain policy.
    actor: ActorStart | None
    #: Whether the tasks give action masks in their infos.
    masked: bool
    #: The keys that the episode log needs of an episode's last info, and those wanted of every info.
    keywords: Sequence[str]
    info_keys: Sequence[str]
    #: Where in the transport's shared memory the states go. With None, they go into the reply.
    slot: Slot | None
    #: A number that no other rollout has.
    ticket: int

    moves = changes_states = True
    repeatable = False


@dataclass(slots=True)
class Act(Request[Any]):
    """Call a policy with each of these arguments, and answer with its last output. ``play`` loads it anew."""

    play: Play | None
    calls: Sequence[tuple[Any, ...]]

    repeatable = False


def lasting_requests(requests: Iterable[Request[Any]]) -> list[Access]:
    return [each for each in requests if isinstance(each, Access) and each.operation.lasting]


def requests_among(requests: Sequence[Request[Any]], tasks: set[int]) -> list[Request[Any]]:
    """What concerns ``tasks`` in these requests."""
    parts = (each if tasks.issuperset(each.tasks) else each.among(tasks) for each in requests)
    return [part for part in parts if part.tasks]
