"""How long a worker polls for its next request before it goes to sleep."""

_LEAST_SECONDS = 300e-6
_RESET_SECONDS = 2e-3
_MOST_SECONDS = 5e-3
# A poller that yields to a busy program waits out its whole time slice, where a sleeper would be woken
# ahead of it. So a worker that often finds its requests this late stops polling for a while.
_LATE_SECONDS = 700e-6
_PAUSE_SECONDS = 0.25
_LATE_WEIGHT, _TOO_OFTEN = 8, 24


class Patience:
    def __init__(self) -> None:
        self._last_reply = 0.0
        self._paused_until = 0.0
        self._lateness = 0

    def after(self, began: float, ended: float, delay: float) -> float:
        """Seconds to poll after a request that ran from ``began`` to ``ended``, found ``delay`` late."""
        waited, self._last_reply = began - self._last_reply, ended
        if delay > _LATE_SECONDS:
            self._lateness += _LATE_WEIGHT
            if self._lateness >= _TOO_OFTEN:
                self._paused_until, self._lateness = ended + _PAUSE_SECONDS, 0
        elif self._lateness:
            self._lateness -= 1
        if ended < self._paused_until:
            return 0.0
        spin = _LEAST_SECONDS + ended - began  # other workers may need as long again to catch up
        if waited < _MOST_SECONDS / 2:  # a quick caller, who is held up only by a policy or another's reset
            spin += _RESET_SECONDS + 2 * waited
        return spin if spin < _MOST_SECONDS else _MOST_SECONDS
