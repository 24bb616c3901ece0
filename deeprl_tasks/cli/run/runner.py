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


class Runner:
    """Plays what the run of ``record`` has left to play, and keeps the record up to date."""

    def __init__(self, record: Record, stop: StopRequest) -> None:
        self._record, self._settings, self._stop = record, record.settings, stop

    def run(self) -> None:
        """However the run ends, the record is written with its status."""
        record, stop = self._record, self._stop
        if record.was_finished:
            click.echo(
                f"The run in {self._settings.log_dir} has already finished, so it is skipped.", err=True
            )
            record.status = "finished"
            return
        try:
            finished = self._play_all(
                [name for name in self._settings.names if not record.has_finished(name)]
            )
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

    def _play_all(self, names: list[str]) -> bool:
        """Returns whether all were played to their end."""
        settings = self._settings
        seed_global_generators(settings.seed)  # the policy's module may draw its weights
        source = import_policy(settings.policy, settings.policy_args)
        # Each game starts from the policy as it was imported. Otherwise it would depend on the games before
        # it, and so on their budget and on where the run was resumed.
        imported = PolicyState(source.named, source.module) if source and names[1:] else None
        at_import = imported.get() if imported else {}
        # Build the later games once now, so that a mistyped name fails before the first game is played.
        for name in names[1:]:
            with building(name, settings.options):
                make(name, **settings.options).close()
            if source:
                source.policy_for(name)
        for name in names:
            if imported:
                imported.set(at_import)
            if self._stop.signal or not self._play(name, source):
                return False
        return True

    def _play(self, name: str, source: PolicySource | None) -> bool:
        settings, record = self._settings, self._record
        checkpoints = Checkpoints(settings, name) if settings.resume else None
        saved = checkpoints.latest() if checkpoints and name in record.games else None
        if saved:
            click.echo(f"Resuming {name} after step {saved['totals']['steps']:,}.", err=True)
        seed_global_generators(settings.seed)
        policy = source.policy_for(name) if source else None
        with building(name, settings.options):
            pool = ParallelizedTask(
                partial(make, name, **settings.options),
                settings.tasks,
                settings.log_dir,
                seed=settings.seed,
                processes=settings.processes,
                backend=settings.backend,
                on_failure=settings.on_failure,
                timeout=settings.timeout,
                start_timeout=settings.start_timeout,
            )
        with ExitStack() as afterwards, pool:
            seed_global_generators(settings.seed)  # again, since building may have drawn from them
            game = Game(name, pool, settings, policy, source.module if source else None, saved)
            if checkpoints and saved is None:
                # Before the first row, so that a resumed run can always say which rows it follows.
                checkpoints.save(game.get_state(), is_ending=False)
            record.update(game.summary())
            afterwards.callback(lambda: record.update(game.summary()))  # closing finishes the last video
            record.write()
            return self._play_to_end(game, checkpoints)

    def _play_to_end(self, game: Game, checkpoints: Checkpoints | None) -> bool:
        settings, stop = self._settings, self._stop
        interval = settings.checkpoint_every or CHECKPOINT_SECONDS
        due, note, noted = time.monotonic() + interval, "", 0
        with progress(game.name, settings.budget) as update:
            for _ in game.play():
                if stopping := stop.signal:
                    stop.acknowledge()
                if checkpoints and (stopping or time.monotonic() >= due or game.is_about_to_end):
                    checkpoints.save(game.get_state(), game.is_ending)
                    self._record.update(game.summary())
                    self._record.write()
                    due = time.monotonic() + interval
                if stopping:
                    return False
                if game.totals.episodes != noted:
                    note, noted = f"return {game.totals.recent_return:,.2f}", game.totals.episodes
                update(game.totals.episodes if settings.episodes else game.totals.steps, note)
        return True
