"""The queue of an event loop whose views use the CPU, measured by how late it runs a timer."""

import asyncio
import time
from math import inf

_SAMPLE_INTERVAL = 0.02
_IDLE_TIMEOUT = 2


class EventLoopLagMonitor:
    """Runs for as long as requests ask for the lag.

    The longest single stall is not counted. After one slow view on an idle site, the next request
    may have arrived only at its end.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._last_requested_at = -inf
        self._timer_due_at: float | None = None  # None while stopped
        self._longest_stall = 0.0  # since the timer was due
        self._last_lag = 0.0

    def measure_lag(self) -> float:
        """It may be called from any thread."""
        now = time.monotonic()
        due_at = self._timer_due_at
        lag = 0.0 if due_at is None else max(self._last_lag, self._update_lag(due_at, now))
        self._last_requested_at = now
        if due_at is None:
            self._last_lag = 0
            self._timer_due_at = now
            self.loop.call_soon_threadsafe(self._record_lag, now)
        return lag

    def _update_lag(self, due_at: float, now: float) -> float:
        stall = now - max(due_at, self._last_requested_at)
        self._longest_stall = max(self._longest_stall, stall)
        return max(now - due_at - self._longest_stall, 0)

    def _record_lag(self, due_at: float) -> None:
        now = time.monotonic()
        self._last_lag = self._update_lag(due_at, now)
        self._longest_stall = 0
        if now - self._last_requested_at < _IDLE_TIMEOUT:
            self._timer_due_at = now + _SAMPLE_INTERVAL
            self.loop.call_later(_SAMPLE_INTERVAL, self._record_lag, self._timer_due_at)
        else:
            self._timer_due_at = None
