"""Whether a used task obeys its seed: the same one must give the same play, and another one another."""

from collections.abc import Iterator
from typing import Any

from deeprl_tasks.testing.inspections import MAIN_GENERATOR as MAIN
from deeprl_tasks.testing.inspections import Finding, Generators
from deeprl_tasks.testing.inspections.parts import summaries_differ
from deeprl_tasks.testing.time_steps import CheckError, difference
from deeprl_tasks.testing.trajectories import Runner, Trajectory, when

_PASS_IT_ON = "Call super().reset(seed=seed) first in reset, and draw only from self.np_random."


def unlike_a_new_task(runner: Runner, trajectory: Trajectory, seed: int) -> Iterator[Finding]:
    """``runner``'s task has played ``trajectory`` once, and now plays it again."""
    other_info = None
    for step, time_step in runner.replay(trajectory, runner.start(seed)):
        expected = trajectory[step][1]
        if found := difference(expected, time_step):
            yield Finding(
                "kept-state",
                f"With the same seed and actions, a used task goes another way than a new one. "
                f"At {when(step)}, {found}. Have reset set all that a step changes, and seed every "
                "generator. For a curriculum or running statistics, skip kept-state.",
            )
            return
        if not other_info and (found := summaries_differ(expected.info, time_step.info)):
            other_info = f"At {when(step)}, {found}."
    if other_info:
        advice = "If it is a time or a running count, skip infos."
        yield Finding("infos", f"The same seed and actions give another info. {other_info} {advice}")


def ignored_seed(
    runner: Runner, trajectory: Trajectory, seed: int, as_built: Generators
) -> Iterator[Finding]:
    """``runner``'s task had the generators ``as_built``, and has played ``trajectory`` since."""
    try:
        if fault := _seed_fault(runner, trajectory, seed, as_built):
            yield Finding("ignored-seed", f"{fault} {_PASS_IT_ON}")
    except CheckError as error:
        yield Finding("interface", f"It fails when it is seeded again. {error}")


def _seed_fault(runner: Runner, trajectory: Trajectory, seed: int, as_built: Generators) -> str | None:
    def after_a_reset(seed: int) -> Any:
        runner.start(seed)
        return runner.ask("generators")

    other_seed, played = seed ^ 1, runner.ask("generators")
    first, again, other = map(after_a_reset, (seed, seed, other_seed))
    if MAIN in first and (first[MAIN] is None or first[MAIN] != again[MAIN]):
        return f"Its reset does not seed {MAIN}."
    if MAIN in first and first[MAIN] == other[MAIN]:
        return f"Its reset sets {MAIN} to one state for every seed."
    # A task that draws nothing also plays alike with every seed, and is not at fault.
    drawn_from = [name for name, state in played.items() if state != as_built.get(name)]
    fixed = " and ".join(name for name in drawn_from if first.get(name) == other.get(name))
    if fixed and not runner.first_difference(trajectory, runner.start(other_seed)):
        return f"It plays alike with the seeds {seed} and {other_seed}, though it draws from {fixed}."
    return None
