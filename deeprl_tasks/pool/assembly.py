"""Builds a pool's tasks in their workers, at the start and again after a failure."""

from collections.abc import Iterable, Sequence
from typing import Any

from gymnasium import spaces

from deeprl_tasks.pool.crew import Crew, Shard
from deeprl_tasks.pool.data import pickling
from deeprl_tasks.pool.data.buffers import Buffers
from deeprl_tasks.pool.data.failures import Failure
from deeprl_tasks.pool.data.layout import Layout
from deeprl_tasks.pool.placement import Placement
from deeprl_tasks.pool.protocol import Access, Command, Reply, Request
from deeprl_tasks.pool.roster import Roster
from deeprl_tasks.tasks.gym.spaces import Space


class Assembly:
    def __init__(self, crew: Crew, roster: Roster) -> None:
        self._crew = crew
        self._roster = roster
        #: None until the states' layout is known.
        self.buffers: Buffers | None = None

    def start(self, placement: Placement, kinds: int, one_kernel: bool) -> None:
        """Build every task. First come one per worker and one of each kind, which decide the layout."""
        crew, roster = self._crew, self._roster
        guess = placement.first_guess(crew.transport)
        crew.arrange(guess)
        probes = {shard: shard.tasks[: max(1, kinds - shard.tasks.start)] for shard in crew.shards}
        self._build(probes)
        shares = placement.settle(guess, roster.specs.values(), one_kernel)
        if shares != guess:
            # A worker stays only if all that it has built is still its own.
            starts = {share.start for share in shares}
            leaving = [shard for shard, built in probes.items() if len(built) > 1 or built[0] not in starts]
            crew.dismiss(leaving)
            for task in (task for shard in leaving for task in probes[shard]):
                del roster.specs[task]
            crew.arrange(shares)
        missing = {shard: [task for task in shard.tasks if task not in roster.specs] for shard in crew.shards}
        self._build({shard: tasks for shard, tasks in missing.items() if tasks})
        self._check_spaces()

    def allocate(self, space: Space) -> Buffers:
        self.buffers = self._crew.transport.allocate(Layout(space), len(self._roster.tasks))
        return self.buffers

    def attach(self, buffers: Buffers) -> None:
        """Have every worker write to ``buffers``."""
        requests = dict.fromkeys(self._crew.shards, self._attach_request(buffers))
        self._raise_any(self._crew.ask_each(requests).values())

    def rebuild(self, shard: Shard, tasks: Sequence[int]) -> list[Failure]:
        """Construct ``tasks`` anew; all of the shard's if its worker is gone or was never wholly set up."""
        if not shard.worker.alive:
            self._crew.replace_worker(shard)
        request = self._specs_request(shard, shard.tasks if shard.new else tasks, shard.new)
        failures = self._crew.ask(shard, request).failures
        if shard.new and self.buffers and not failures:
            failures = self._crew.ask(shard, self._attach_request(self.buffers)).failures
        if not failures:
            shard.new = False
        return failures

    def reapply(self, shard: Shard, changes: dict[int, list[Access]]) -> list[Failure]:
        """Give rebuilt tasks their attribute values and lasting calls."""
        wanted = {task: each for task, each in changes.items() if each}
        return self._crew.ask(shard, (Command.REAPPLY, wanted)).failures if wanted else []

    def _build(self, shares: dict[Shard, Any]) -> None:
        requests = {
            shard: self._specs_request(shard, tasks, new_worker=tasks[0] == shard.tasks[0])
            for shard, tasks in shares.items()
        }
        replies = self._crew.ask_each(requests).values()
        self._raise_any(replies)
        known: dict[bytes, Any] = {}  # most tasks are alike, and spaces are slow to load and to compare
        for reply in replies:
            for task, pickled in reply.value.items():
                if pickled not in known:
                    known[pickled] = pickling.load(pickled)
                self._roster.specs[task] = known[pickled]

    def _specs_request(self, shard: Shard, tasks: Sequence[int], new_worker: bool) -> Request:
        return (
            Command.SPECS,
            list(tasks),
            self._roster.seeds.for_globals(shard.tasks[0]) if new_worker else None,
        )

    def _attach_request(self, buffers: Buffers) -> Request:
        roster = self._roster
        return Command.ATTACH, pickling.dump_code(buffers.layout.space), len(roster.tasks), roster.autoreset

    def _raise_any(self, replies: Iterable[Reply]) -> None:
        for reply in replies:
            for failure in reply.failures:
                raise failure.error(self._roster.name_of(failure.index))

    def _check_spaces(self) -> None:
        specs = self._roster.specs
        first = specs[0]
        for task in self._roster.tasks:
            for field in ("observation_space", "action_space") if specs[task] is not first else ():
                expected, found = getattr(first, field), getattr(specs[task], field)
                if not _alike(expected, found):
                    choices = isinstance(expected, spaces.Discrete) and field == "action_space"
                    remedy = (
                        "For Atari games, pass full_action_space=True. Otherwise wrap" if choices else "Wrap"
                    )
                    raise ValueError(
                        f"All tasks of a pool need the same {field}, but task 0 ({first.name}) has "
                        f"{expected} and task {task} ({specs[task].name}) has {found}. "
                        f"{remedy} the envs so that they agree, or use one pool for each."
                    )


def _alike(one: Space | None, other: Space | None) -> bool:
    # A user's own kind of space often defines no equality.
    return type(one) is type(other) and (type(one).__eq__ is object.__eq__ or one == other)
