"""Where a worker's engine writes: its rows of the buffers, and a reply for whatever those cannot hold."""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from deeprl_tasks.pool.protocol import pickling
from deeprl_tasks.pool.protocol.buffers import Buffers
from deeprl_tasks.pool.protocol.failures import Failure
from deeprl_tasks.pool.protocol.info_columns import NO_FORM, WIDTH, InfoForm, types_of
from deeprl_tasks.pool.protocol.messages import Reply
from deeprl_tasks.pool.worker.pooled_task import PooledTask
from deeprl_tasks.tasks.engine import Outputs

# An env whose keys keep changing must not fill the memory with forms. Further ones are pickled.
_MOST_FORMS = 256


class BatchOutputs(Outputs):
    """The ``Outputs`` of ``tasks``, which have one row each of ``buffers``."""

    def __init__(self, buffers: Buffers, tasks: Sequence[PooledTask], autoreset: bool) -> None:
        self.buffers, self._pooled, self.autoreset = buffers, tasks, autoreset
        self.tasks = [pooled.index for pooled in tasks]
        self.states = buffers.layout.join(buffers.states)
        self.terminal_states = buffers.layout.join(buffers.terminal_states)
        self.rewards, self.ends = buffers.rewards, buffers.ends
        self.returns, self.lengths = buffers.returns, buffers.lengths
        self.final_returns, self.final_lengths = buffers.final_returns, buffers.final_lengths
        #: What the caller has yet to hear. Most steps leave this None.
        self.unsent: Reply[Any] | None = None
        #: The form of each task's latest numeric info. The compiled loop writes the next like it by itself.
        self.latest_forms: list[InfoForm | None] = [None] * len(tasks)
        #: Whether the caller looks in the buffers after each step. If so, a short reset info needs no reply.
        self.read_each_step = False
        #: The form that `info_columns` declared.
        self.declared_form: InfoForm | None = None
        self._forms: dict[tuple[Any, ...], InfoForm | None] = {}

    @property
    def reply(self) -> Reply[Any]:
        if self.unsent is None:
            self.unsent = Reply()
        return self.unsent

    def set_info(self, row: int, info: Mapping[str, Any]) -> None:
        buffers = self.buffers
        buffers.info_ids[row] = NO_FORM
        if not info:
            return
        if form := self._form(tuple(info), types_of(info)):
            with suppress(struct.error):
                form.write(buffers.info_numbers[row], info)
                buffers.info_ids[row], self.latest_forms[row] = form.id, form
                return
        self.reply.infos[self.tasks[row]] = pickling.dump_info(info)

    def set_reset_info(self, row: int, info: Mapping[str, Any], automatic: bool) -> None:
        pickled = pickling.dump_data(dict(info))
        self.buffers.reset_info_sizes[row] = 0  # a step that failed may have left one
        if not (automatic and self.read_each_step and self.buffers.put_reset_info(row, pickled)):
            self.reply.reset_infos[self.tasks[row]] = pickled

    def get_info(self, row: int) -> dict[str, Any]:
        """What this step has written as one task's info."""
        if form_id := self.buffers.info_ids[row]:
            return self.buffers.info_forms[int(form_id)].read(self.buffers.info_numbers[row])
        pickled = self.unsent and self.unsent.infos.get(self.tasks[row])
        return pickling.load(pickled) if pickled else {}

    def info_columns(self, types: Mapping[str, type]) -> dict[str, NDArray[Any]]:
        if not types:
            return {}
        form = self.declared_form = self._form(tuple(types), tuple(types.values()))
        if form is None:
            raise TypeError(
                f"Expected at most {WIDTH} text keys, each with the type of a Python or numpy number, but "
                f"found {dict(types)}. Give other infos to set_info."
            )
        return {key: form.column(self.buffers.info_numbers, key) for key in types}

    def fail(self, row: int, error: BaseException, activity: str = "step") -> None:
        if self._pooled[row].recorders:
            self._pooled[row].claim_episodes()  # one may have ended in this step, which the caller never gets
        self.reply.fail(Failure.caught(self.tasks[row], activity, error))

    def take_reply(self) -> Reply[Any]:
        reply, self.unsent = self.reply, None
        return reply

    def _form(self, keys: tuple[Any, ...], types: tuple[type, ...]) -> InfoForm | None:
        if (keys, types) not in self._forms and len(self._forms) < _MOST_FORMS:
            form = self._forms[keys, types] = InfoForm.of(keys, types)
            if form is not None:
                self.buffers.learn([form])
                self.reply.info_forms.append(form)
        return self._forms.get((keys, types))
