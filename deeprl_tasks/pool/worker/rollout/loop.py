"""The one loop of a rollout, in which a policy and some tasks take turns, and what it records."""

from collections.abc import Callable
from typing import Any

import numpy as np

from deeprl_tasks.pool.protocol import compiled
from deeprl_tasks.pool.protocol.actions import Actions, action_checker
from deeprl_tasks.pool.protocol.agents.actions import AgentsActionChecker
from deeprl_tasks.pool.protocol.agents.layout import ACTING, FLAGS, PRESENT, Agents, has
from deeprl_tasks.pool.protocol.buffers import Buffers, Columns, batch_of
from deeprl_tasks.pool.protocol.infos import Endings, Infos
from deeprl_tasks.pool.protocol.messages import Play
from deeprl_tasks.pool.protocol.packed import pack, unpack
from deeprl_tasks.pool.protocol.rollout.policies import PolicyOutput
from deeprl_tasks.pool.protocol.rollout.trajectory import Carry, Trajectory
from deeprl_tasks.pool.worker.rollout.driver import Driver


def play(
    request: Play,
    driver: Driver,
    action_space: Any,
    agents: Agents | None,
    take_step: Callable[[Actions], None],
    buffers: Buffers,
    seen: Columns,
    states: Columns | None = None,
) -> Trajectory:
    """Play the tasks of ``request``, which have the rows of ``buffers``.

    ``take_step`` leaves its results in ``buffers``, and the states for the policy in
    ``seen``. These are recorded in ``states``, or else in new arrays.
    """
    steps, layout, count = request.steps, buffers.layout, len(request.tasks)
    module = compiled.extension() or compiled
    check: Any = AgentsActionChecker(agents.actions) if agents else action_checker(action_space)
    part_rewards = np.empty((steps, count, layout.reward_parts))
    copy_rows, read_ends = module.copy_rows, module.read_ends
    states = states or [np.empty((steps, *column.shape), column.dtype) for column in seen]
    trajectory = Trajectory(
        states, np.empty((steps, count)), np.zeros((steps, count), np.uint8), driver.memory
    )
    pairs, endings = list(zip(states, seen, strict=True)), [copy_rows(buffers.end_arrays, [])]
    trajectory.infos = {key: [] for key in request.info_keys}

    def infos() -> Infos:
        """Of the step that has just been taken."""
        ended = None
        if done is not None:
            reset_infos = buffers.reset_infos.take(done)
            ended = Endings(done + request.tasks[0], endings[-1], True, reset_infos, None, layout, 0, None)
        return Infos(request.tasks, buffers.infos.take(None), ended)

    for step in range(steps):
        for kept, column in pairs:
            kept[step] = column
        copies = copy_rows(seen, None)  # the policy may scale its input in place
        batch = copies[0] if layout.flat else batch_of(layout, copies)
        if agents:
            flags = batch[FLAGS]
            output = driver.act(agents.states_in(batch), has(flags, ACTING), has(flags, PRESENT))
        else:
            output = driver.act(batch)
        if type(output) is PolicyOutput:
            output, extras = output
            trajectory.add_extras(extras)
        elif trajectory.extras:
            trajectory.add_extras({})
        actions = check(output, flags & ACTING if agents else count)
        trajectory.actions.append(actions)
        take_step(actions)
        trajectory.rewards[step] = buffers.rewards
        if layout.reward_parts:
            part_rewards[step] = buffers.part_rewards
        dones, done, _ = read_ends(buffers.ends, None)
        if done is not None:
            trajectory.ends[step] = buffers.ends
            endings.append(copy_rows(buffers.end_arrays, done))
            for info in infos()[dones] if request.keywords else ():
                trajectory.last_infos.append({key: info[key] for key in request.keywords if key in info})
        if request.info_keys:
            dicts = list(map(unpack, buffers.infos.take(None) or [b""] * count))
            for key, values in trajectory.infos.items():
                values.append(pack([info.get(key) for info in dicts]))
        if driver.is_actor:
            driver.observe(buffers.shown_rewards(), dones, infos() if request.masked else None)
    trajectory.carry = Carry.after(
        buffers.shown_rewards(), dones, infos() if request.masked else None, driver.memory
    )
    if buffers.shown_rewards() is buffers.part_rewards:
        trajectory.part_rewards = part_rewards
    # The steps' small arrays would be slow to pickle one by one.
    trajectory.endings = [np.concatenate(parts) for parts in zip(*endings, strict=True)]
    # Actions of several precisions stay apart, since a replay needs each in its own.
    if isinstance(actions, np.ndarray) and len({each.dtype for each in trajectory.actions}) == 1:
        trajectory.actions = np.array(trajectory.actions)
    trajectory.extras = {key: np.array(arrays) for key, arrays in trajectory.extras.items()}
    return trajectory
