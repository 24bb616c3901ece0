"""Giving a peer its best settings."""

from collections.abc import Sequence

from deeprl_tasks.cli.bench.race import Contender, Spread, Window, counted, race

TRIAL_SECONDS, TRIAL_ROUNDS = 0.04, 5


def fastest(layouts: Sequence[Contender]) -> tuple[Window, str]:
    """The windows and the set-up of the layout of a peer that wins a short race."""
    race(layouts, TRIAL_SECONDS, TRIAL_ROUNDS)
    best = max(layouts, key=lambda layout: Spread.of(layout.rates).median)
    return best.window, f"{best.setup}, the fastest of {counted(len(layouts), 'layout', 'layouts')}"
