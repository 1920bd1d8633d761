"""Predicts the wait in a queue that `congestion.py` has confirmed. All times are in seconds.

A service that slows down gradually looks like a growing queue, until shedding lowers its
throughput, as it never does for a queue. So a queue is tested, by admitting twice as many requests
for a moment. If they take no longer than before, it is refuted.
"""

from dataclasses import dataclass
from math import inf

# A queue is forgotten when it has been empty for this long.
QUEUE_TTL = 60

# A queue is tested if its pace has risen by one of these factors since it was confirmed. The first
# applies to uniform latencies, where chance is no explanation.
_SUSPECT_UNIFORM_PACE_RATIO = 1.15
_SUSPECT_PACE_RATIO = 2.5
# Any queue is tested at this age, and whenever its age has doubled.
_ROUTINE_TEST_AGE = 40
# Each test that a queue passes doubles the time until the next.
_FIRST_TEST_INTERVAL = 2
# A test admits this many requests at between these multiples of the usual position.
_TEST_REQUEST_COUNT = 8
_MIN_TEST_POSITION_RATIO = 1.75
_MAX_TEST_POSITION_RATIO = 2.25
_REFUTING_LATENCY_RATIO = 1.2


@dataclass(frozen=True, slots=True, kw_only=True)
class Observation:
    """The medians of a group of requests."""

    position: float
    latency: float
    is_uniform: bool  # their latencies were nearly equal
    observed_at: float

    @property
    def pace(self) -> float:
        """The seconds that each position adds, which is the reciprocal of a queue's throughput."""
        return self.latency / self.position


@dataclass(slots=True)
class _Test:
    usual: Observation
    remaining_request_count: int = _TEST_REQUEST_COUNT

    def admits_position(self, position: int) -> bool:
        max_position = _MAX_TEST_POSITION_RATIO * self.usual.position
        return self.remaining_request_count > 0 and position <= max_position

    def covers_position(self, position: float) -> bool:
        return position >= _MIN_TEST_POSITION_RATIO * self.usual.position


class QueueModel:
    def __init__(self, *, capacity: float, pace: float, now: float) -> None:
        """Up to the position `capacity`, a request does not wait."""
        self.pace = pace
        self.is_refuted = False
        self._capacity = capacity
        self._confirmed_pace = pace
        self._confirmed_at = now
        self._last_occupied_at = now
        self._test: _Test | None = None
        self._has_failed_last_test = False
        self._test_interval: float = _FIRST_TEST_INTERVAL
        self._next_test_at = -inf
        self._routine_test_age: float = _ROUTINE_TEST_AGE

    def estimate_wait(self, position: int) -> float:
        if self._test and self._test.admits_position(position):
            return 0
        return max(position - self._capacity, 0) * self.pace

    def is_expired(self, now: float) -> bool:
        return now - self._last_occupied_at > QUEUE_TTL

    def record_start(self, position: int, now: float) -> None:
        if position > self._capacity:
            self._last_occupied_at = now
        if self._test and self._test.covers_position(position):
            self._test.remaining_request_count -= 1

    def record_observation(self, observation: Observation, inflight_count: int) -> None:
        if self._test and self._test.covers_position(observation.position):
            self._finish_test(self._test, observation)
        elif observation.position < self._capacity:
            self.pace = min(self.pace, observation.pace)
        else:
            self.pace = (self.pace + observation.pace) / 2
            # The requests that were admitted before the shedding began must have finished.
            is_settled = observation.position - 1 <= 1.5 * inflight_count
            if is_settled and self._is_test_due(observation):
                self._test = _Test(observation)
                test_duration = 3 * observation.latency
                self._next_test_at = observation.observed_at + test_duration + self._test_interval

    def _is_test_due(self, observation: Observation) -> bool:
        now = observation.observed_at
        ratio = _SUSPECT_UNIFORM_PACE_RATIO if observation.is_uniform else _SUSPECT_PACE_RATIO
        return now >= self._next_test_at and (
            self.pace > ratio * self._confirmed_pace
            or now - self._confirmed_at > self._routine_test_age
        )

    def _finish_test(self, test: _Test, observation: Observation) -> None:
        self._test = None
        has_failed = observation.latency < _REFUTING_LATENCY_RATIO * test.usual.latency
        if has_failed:
            # One failure may be chance, unless the latencies are uniform.
            is_uniform = observation.is_uniform and test.usual.is_uniform
            self.is_refuted = is_uniform or self._has_failed_last_test
            self._next_test_at = -inf
        else:
            self._test_interval *= 2
            age = observation.observed_at - self._confirmed_at
            self._routine_test_age = max(self._routine_test_age, 2 * age)
        self._has_failed_last_test = has_failed
