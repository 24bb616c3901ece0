"""The loop of ``deeprl-tasks run`` over its games, with their checkpoints."""

import time
from contextlib import ExitStack
from functools import partial

import click

from deeprl_tasks.cli.options import building, progress
from deeprl_tasks.cli.policy import PolicySource, import_policy
from deeprl_tasks.cli.run.checkpoints import Checkpoints
from deeprl_tasks.cli.run.game import Game
from deeprl_tasks.cli.run.policy_state import PolicyState
from deeprl_tasks.cli.run.record import Record
from deeprl_tasks.cli.run.settings import CHECKPOINT_SECONDS
from deeprl_tasks.cli.run.signals import StopRequest
from deeprl_tasks.errors import MissingDependency, TaskError
from deeprl_tasks.pool.parallelized import ParallelizedTask
from deeprl_tasks.pool.protocol.seeds import seed_global_generators
from deeprl_tasks.tasks.registry import make
from deeprl_tasks.testing.reports import explained, traced

_POOL_OPTIONS = ("log_dir", "seed", "processes", "backend", "on_failure", "timeout", "start_timeout")


def play_run(record: Record, stop: StopRequest) -> None:
    """Play what the run has left to play. However it ends, ``record`` is written with its status."""
    if record.was_finished:
        click.echo(f"The run in {record.settings.log_dir} has already finished, so it is skipped.", err=True)
        record.status = "finished"
        return
    try:
        finished = _play_all(record, stop)
        record.status, record.reason = ("finished", None) if finished else ("interrupted", stop.signal)
    except KeyboardInterrupt:
        record.status, record.reason = "interrupted", stop.signal or "KeyboardInterrupt"
    except SystemExit as error:  # from the user's policy
        record.status, record.reason = "failed", traced(error)
        raise
    except Exception as error:
        record.status, record.reason = "failed", explained(error)
        if isinstance(error, TaskError | OSError | MissingDependency):
            raise click.ClickException(record.reason) from error
        raise
    finally:
        stop.acknowledge()
        record.write()


def _play_all(record: Record, stop: StopRequest) -> bool:
    """Returns whether all games were played to their end."""
    settings = record.settings
    names = [name for name in settings.names if not record.has_finished(name)]
    seed_global_generators(settings.seed)  # the policy's module may draw its weights
    source = import_policy(settings.policy, settings.policy_args)
    # Each game starts from the policy as it was imported. Otherwise it would depend on the games before
    # it, and so on their budget and on where the run was resumed.
    imported = PolicyState(source.named, source.module) if source and names[1:] else PolicyState(None)
    at_import = imported.get()
    # Build the later games once now, so that a mistyped name fails before the first game is played.
    for name in names[1:]:
        with building(name, settings.options):
            make(name, **settings.options).close()
        if source:
            source.policy_for(name)
    for name in names:
        imported.set(at_import)
        if stop.signal or not _play(name, source, record, stop):
            return False
    return True


def _play(name: str, source: PolicySource | None, record: Record, stop: StopRequest) -> bool:
    settings = record.settings
    checkpoints = Checkpoints(settings, name)
    if saved := checkpoints.latest() if name in record.games else None:
        click.echo(f"Resuming {name} after step {saved['totals']['steps']:,}.", err=True)
    seed_global_generators(settings.seed)
    policy = source.policy_for(name) if source else None
    with building(name, settings.options):
        options = {key: getattr(settings, key) for key in _POOL_OPTIONS}
        pool = ParallelizedTask(partial(make, name, **settings.options), settings.tasks, **options)

    def save(with_checkpoint: bool = True) -> float:
        """Returns when the next checkpoint is due."""
        if with_checkpoint:
            checkpoints.save(game.get_state(), game.is_ending)
        record.update(game.summary())
        record.write()
        return time.monotonic() + (settings.checkpoint_every or CHECKPOINT_SECONDS)

    with ExitStack() as afterwards, pool, progress(name, settings.budget) as update:
        seed_global_generators(settings.seed)  # again, since building may have drawn from them
        game = Game(name, pool, settings, policy, source.module if source else None, saved)
        # Before the first row, so that a resumed run can always say which rows it follows.
        due = save(with_checkpoint=settings.resume and not saved)
        afterwards.callback(lambda: record.update(game.summary()))  # closing finishes the last video
        note, noted = "", 0
        for totals in game.play():
            if stopping := stop.signal:
                stop.acknowledge()
            if settings.resume and (stopping or time.monotonic() >= due or game.is_about_to_end):
                due = save()
            if stopping:
                return False
            if totals.episodes != noted:
                note, noted = f"return {totals.recent_return:,.2f}", totals.episodes
            update(getattr(totals, settings.unit), note)
    return True
