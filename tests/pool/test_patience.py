from deeprl_tasks.pool.transports.patience import Patience


def spins(patience, delays, start=100.0, period=1e-3, work=1e-4):
    times = [start + request * period for request in range(len(delays))]
    return [patience.after(time, time + work, delay) for time, delay in zip(times, delays, strict=True)]


def test_a_worker_polls_through_a_short_wait_but_not_through_a_long_one():
    assert spins(Patience(), [0] * 3, period=1e-3)[-1] > 1e-3
    assert spins(Patience(), [0] * 3, period=0.1)[-1] < 1e-3


def test_a_rare_late_request_does_not_stop_the_polling():
    assert all(spins(Patience(), ([3e-3] + [0] * 20) * 10))


def test_a_worker_that_keeps_losing_its_core_stops_polling_for_a_while():
    patience = Patience()
    assert spins(patience, [3e-3] * 5)[-1] == 0
    assert spins(patience, [0], start=101.0)[-1] > 0
