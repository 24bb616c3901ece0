"""Keeps a policy's play from showing afterwards, in its torch modules or in the global generators."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from deeprl_tasks.tasks.state.generators import seed_globals, torch_globals


def seed_for_evaluation(seeds: Sequence[int]) -> None:
    """The global generators are put back after each evaluation, so without this their draws would repeat."""
    seed_globals(number := int(np.random.SeedSequence(seeds).generate_state(1)[0]))
    for generator in torch_globals():
        generator.manual_seed(number)


@contextmanager
def evaluation_mode(policy: Any, ask: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    """Gives ``ask``, such that each torch module that it calls has ``training`` off until the block ends.

    A function does not show which modules it holds, so a hook meets them as they are called.
    """
    if (torch := sys.modules.get("torch")) is None:
        yield ask
        return
    thread = threading.get_ident()

    def switch_off(module: Any, _inputs: object = None) -> None:
        for each in module.modules() if threading.get_ident() == thread else ():
            if each.training:
                undo.callback(setattr, each, "training", True)
                each.training = False

    def hooked(*arguments: Any) -> Any:
        with torch.nn.modules.module.register_module_forward_pre_hook(switch_off):
            return ask(*arguments)

    with ExitStack() as undo:
        if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
            # Compiled code would be compiled again, and would hide its modules from the hook.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")
        if isinstance(owner := getattr(policy, "__self__", policy), torch.nn.Module):
            switch_off(owner)  # the hook does not see calls of its other methods
        yield hooked
