import asyncio
import itertools
from functools import partial

import numpy as np
import pytest

from deeprl_tasks import NotReady, ParallelizedTask, TaskError
from deeprl_tasks.adapters import to_asyncio
from tests.pool.waiting import Chat, played_alone

THREADS, PROCESSES = {"threads": True, "processes": 1}, {"processes": 3}
each_alone = pytest.mark.parametrize("settings", [THREADS, PROCESSES], ids=["threads", "processes"])


@pytest.fixture
def run(tmp_path):
    """Runs a coroutine function on the handles of three tasks, and returns their pool."""
    pools = []

    def run(test, settings, task_fn=None):
        async def main():
            async with to_asyncio(pools[-1]) as each:
                await test(*each)

        pools.append(ParallelizedTask(task_fn or partial(Chat, tmp_path), 3, start_method="fork", **settings))
        asyncio.run(main())
        return pools[-1]

    yield run
    for pool in pools:
        pool.close()


async def check_episode(task, seed, actions):
    states = [await task.reset(seed=seed, options={})]
    for taken, action in enumerate(actions, 2):
        state, *rest = await task.step(action)
        assert rest == [taken, False, {"messages": [{"role": "user"}]}]
        states.append(state)
    assert states == played_alone(seed, actions)


async def until(path):
    while not path.exists():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("settings", [THREADS, {"processes": 2}], ids=["threads", "shared"])
def test_each_handle_plays_its_own_episodes(run, settings):
    async def test(*each):
        await asyncio.gather(*(check_episode(task, task.index, "abcde"[task.index :]) for task in each))
        states = await asyncio.gather(each[1].clone(each[0]), each[2].clone(await each[0].capture()))
        assert states == [played_alone(0, "abcde")[-1]] * 2
        steps = await asyncio.gather(*(task.step("f") for task in each))
        assert {step[0] for step in steps} == {played_alone(0, "abcdef")[-1]}
        assert await each[0].call("obey", order="nothing") == "nothing"

    assert len(run(test, settings).step(list("abc"))[0]) == 3


@each_alone
def test_steps_resets_calls_and_clones_all_wait_at_the_same_time(run, settings, tmp_path):
    async def test(first, second, third):
        await first.reset(seed=0)
        waits = first.step("meet a3"), second.reset(options={"do": "meet a3"}), third.call("obey", "meet a3")
        await asyncio.gather(*waits)
        for mark in tmp_path.glob("a3-*"):
            mark.unlink()
        await asyncio.gather(second.clone(0), third.clone(0), first.call("obey", "meet a3"))

    run(test, settings)


@each_alone
@pytest.mark.parametrize("stuck_in", ["step", "reset"])
def test_cancelling_frees_a_stuck_task_and_disturbs_no_other(run, settings, stuck_in, tmp_path):
    async def test(first, second, third):
        await asyncio.gather(first.reset(), second.reset(seed=1))
        waiting = asyncio.create_task(second.step("await go"))
        calling = asyncio.create_task(third.call("obey", "await go"))
        stuck = first.step("hang once") if stuck_in == "step" else first.reset(options={"do": "hang once"})
        stuck = asyncio.create_task(stuck)
        await until(tmp_path / "once")
        stuck.cancel()
        with pytest.raises(NotReady, match="cancelled"):
            await first.step("a")
        await check_episode(first, 4, "ab")
        (tmp_path / "go").touch()
        assert (await waiting)[0] == played_alone(1, ["await"])[-1] and await calling == "await go"

    run(test, settings)


@pytest.mark.timeout(30)
def test_a_result_arrives_however_short_the_pause_between_looks(run, monkeypatch):
    pauses = itertools.cycle([1e-7, 3e-7, 1e-6, 2e-6, 3e-6])
    monkeypatch.setattr("deeprl_tasks.pool.caller.turns.pause_after", lambda seconds: next(pauses))

    async def test(first, *_):
        for seed in range(40):
            await check_episode(first, seed, "abcd")

    run(test, PROCESSES)


def test_a_cancelled_step_in_a_shared_worker_is_waited_for(run, tmp_path):
    async def test(first, second, _):
        await asyncio.gather(first.reset(), second.reset(seed=1))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(first.step("await go"), 0.01)
        (tmp_path / "go").touch()
        await check_episode(first, 4, "ab")
        assert (await second.step("a"))[0] == played_alone(1, "a")[-1]

    run(test, {"processes": 1})


def test_an_error_reaches_its_handle_and_ends_the_others_calls_only_if_it_breaks_the_pool(run, tmp_path):
    async def test(first, second, third):
        with pytest.raises(NotReady, match="not been reset"):
            await first.step("a")
        await asyncio.gather(first.reset(), second.reset())
        waiting = asyncio.gather(
            second.step("await go"), third.call("obey", "await go"), return_exceptions=True
        )
        with pytest.raises(TaskError, match="KeyError"):
            await first.call("obey", "raise it")
        with pytest.raises(ValueError, match="seed"):
            await first.reset(seed=-1)
        assert not waiting.done()
        with pytest.raises(TaskError, match=r"Task 0 .* KeyError"):
            await first.step("raise it")
        assert list(map(type, await waiting)) == [NotReady] * 2
        (tmp_path / "go").touch()
        await asyncio.gather(*(check_episode(task, 2, "ab") for task in (first, second, third)))

    run(test, THREADS)


def test_a_handle_has_one_row_of_nested_states_and_ends_with_its_block(run, caplog):
    kept = []

    async def test(*each):
        kept.extend(each)
        await asyncio.gather(*(task.reset(seed=task.index) for task in each))
        with pytest.raises(ValueError, match="from 0 to 1"):
            await each[0].step(5)
        steps = await asyncio.gather(*(task.step(0) for task in each))
        with ParallelizedTask("Blackjack-v1", 3, processes=0, seed=[0, 1, 2]) as pool:
            pool.reset()
            states, rewards, *_ = pool.step([0] * 3)
        np.testing.assert_equal(
            [step[:3] for step in steps],
            [(*pair, True) for pair in zip(zip(*states, strict=True), rewards, strict=True)],
        )

    run(test, {"processes": 0}, "Blackjack-v1")
    assert "With processes=0" in caplog.text
    with pytest.raises(NotReady, match="inside their"):
        asyncio.run(kept[0].reset())
