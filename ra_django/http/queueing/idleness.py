"""Tells whether a worker had nothing to do before a request, which then cannot have queued."""

import threading
from math import inf

# A worker with a queue does not pause for this long, in one gap or in several within the period.
IDLE_THRESHOLD = 0.025
_GAP_SUM_PERIOD = 0.1
# A server takes up to this long between two requests even if the second is waiting.
_MAX_SERVER_OVERHEAD = 0.001


class IdleDetector:
    def __init__(self) -> None:
        self._thread_state = threading.local()
        self._last_activity_at = inf  # when a request last started or finished
        self._gap_sum = 0.0
        self._gap_sum_started_at = -inf

    def record_request_end(self, now: float) -> None:
        self._last_activity_at = now
        self._thread_state.last_request_ended_at = now

    def record_request_start(self, started_at: float, *, is_alone: bool, has_thread: bool) -> bool:
        """Return whether the worker was idle. `has_thread` is false on an event loop."""
        worker_gap = started_at - self._last_activity_at
        self._last_activity_at = started_at
        if is_alone and self._add_gap(worker_gap, started_at):
            return True
        ended_at: float | None = getattr(self._thread_state, "last_request_ended_at", None)
        gap = started_at - ended_at if has_thread and ended_at is not None else worker_gap
        return gap > IDLE_THRESHOLD

    def _add_gap(self, gap: float, now: float) -> bool:
        if gap <= _MAX_SERVER_OVERHEAD:
            return False
        if now - self._gap_sum_started_at > _GAP_SUM_PERIOD:
            self._gap_sum = 0
            self._gap_sum_started_at = now - gap
        self._gap_sum += gap
        return self._gap_sum > IDLE_THRESHOLD
