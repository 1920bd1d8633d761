"""Infers a queue inside a worker from the latencies of its requests. All times are in seconds.

A request's position is the number of requests in flight when it starts, counting itself. Behind a
queue, latency grows with position: with 4 connections and 50 ms queries, position 8 takes 100 ms
and position 40 takes 500 ms. A long poll or a slow service takes as long at any position. So many
slow requests prove nothing. The evidence of a queue is that growth, among requests that finish in
the order in which they started.
"""

from dataclasses import dataclass
from math import inf, log2
from statistics import mean, median

from ra_django.engine.queue_model import Observation, QueueModel

# No shorter queue is confirmed, since its few samples could agree by chance.
MIN_CONFIRMING_POSITION = 8
# While requests are being shed, one is admitted in this many paces, to show if the queue has gone.
PROBE_INTERVAL_PACES = 8

# Samples are judged in groups, by their medians, so that an outlier changes nothing.
_MIN_GROUP_SIZE = 3
_MAX_GROUP_SIZE = 8
# A request at position 10 finished in order if it was the 10th to finish, give or take this share.
_ORDER_TOLERANCE = 0.3
# A request scores 1 if it finished in order, and loses _DISORDER_PENALTY otherwise.
_CONFIRMING_ORDER_SCORE = 12
_DISORDER_PENALTY = 4
# A queue is confirmed by two steps, each with 1.5 times the position and 1.35 times the latency.
_POSITION_STEP = 1.5
_LATENCY_STEP = 1.35
# The same queue explains two observations if their paces differ by less than this factor.
_PACE_TOLERANCE = 1.75
# A group's latencies are uniform if they differ by less than this factor.
_UNIFORM_LATENCY_RATIO = 1.15


@dataclass(slots=True)
class Ticket:
    """What a detector knew when a request started."""

    position: int
    finished_count: int


class CongestionDetector:
    """Observes one set of requests. It is not thread-safe."""

    def __init__(self) -> None:
        self.inflight_count = 0
        self._finished_count = 0
        self._last_started_at = -inf
        self._positions: list[int] = []
        self._latencies: list[float] = []
        self._order_score = 0
        self._observations: dict[int, Observation] = {}  # the latest at each level
        self._last_growth: Observation | None = None
        self._queue: QueueModel | None = None

    @property
    def has_queue(self) -> bool:
        return self._queue is not None

    def estimate_wait(self, now: float) -> float:
        """Return how long a request that started now would wait."""
        queue = self._queue
        if queue is None or now - self._last_started_at > PROBE_INTERVAL_PACES * queue.pace:
            return 0
        return queue.estimate_wait(self.inflight_count + 1)

    def start_request(self, now: float) -> Ticket:
        self.inflight_count += 1
        self._last_started_at = now
        if self._queue and self._queue.is_expired(now):
            self._queue = None
        elif self._queue:
            self._queue.record_start(self.inflight_count, now)
        return Ticket(self.inflight_count, self._finished_count)

    def finish_request(self, *, was_in_queue: bool) -> None:
        self.inflight_count -= 1
        self._finished_count += was_in_queue

    def record_latency(
        self, ticket: Ticket, latency: float, now: float, *, is_lower_bound: bool
    ) -> None:
        """Call it after `finish_request`. A cancelled request's latency is a lower bound."""
        position = ticket.position
        if is_lower_bound and self._queue and latency < position * self._queue.pace:
            return
        finish_position = self._finished_count - ticket.finished_count
        if abs(finish_position - position) <= _ORDER_TOLERANCE * position:
            self._order_score = min(self._order_score + 1, 2 * _CONFIRMING_ORDER_SCORE)
        else:
            self._order_score = max(self._order_score - _DISORDER_PENALTY, 0)
        positions = self._positions
        positions.append(position)
        self._latencies.append(latency)
        if len(positions) < _MIN_GROUP_SIZE or len(positions) < min(position / 3, _MAX_GROUP_SIZE):
            return
        observation = Observation(
            position=median(positions),
            latency=median(self._latencies),
            is_uniform=max(self._latencies) < _UNIFORM_LATENCY_RATIO * min(self._latencies),
            observed_at=now,
        )
        positions.clear()
        self._latencies.clear()
        if self._queue:
            self._queue.record_observation(observation, self.inflight_count)
            if self._queue.is_refuted:
                self._queue = None
                self._observations.clear()  # or they would confirm it again
        else:
            self._look_for_queue(observation)
        # Two levels make a doubling of the position.
        self._observations[int(2 * log2(observation.position))] = observation

    def _look_for_queue(self, observation: Observation) -> None:
        """The order may be shown after the growth, which ends when clients start to time out."""
        now = observation.observed_at
        if self._shows_growth(observation):
            self._last_growth = observation
        growth = self._last_growth
        is_in_order = self._order_score >= _CONFIRMING_ORDER_SCORE
        if growth and is_in_order and now - growth.observed_at < growth.latency / 2:
            capacity = self._estimate_capacity(growth)
            self._queue = QueueModel(capacity=capacity, pace=growth.pace, now=now)

    def _shows_growth(self, back: Observation) -> bool:
        if back.position < MIN_CONFIRMING_POSITION:
            return False
        return any(
            _is_queue_step(middle, back) and _is_queue_step(front, middle)
            for middle in self._find_observations_ahead(back)
            for front in self._find_observations_ahead(middle)
        )

    def _find_observations_ahead(self, back: Observation) -> list[Observation]:
        """Return the nearest two that are a step ahead, since one may be an outlier."""
        ahead = [
            observation
            for _level, observation in sorted(self._observations.items(), reverse=True)
            if observation.position * _POSITION_STEP <= back.position
        ]
        return ahead[:2]

    def _estimate_capacity(self, back: Observation) -> float:
        """Divide the latency at the front of the queue, which has no wait in it, by the pace."""
        latencies = sorted(
            observation.latency
            for observation in (*self._observations.values(), back)
            if observation.pace * _PACE_TOLERANCE > back.pace  # or else the service was faster then
        )
        # The lowest alone is too low by chance, which would leave a pool partly idle.
        return max(mean(latencies[:3]) / back.pace, 1)


def _is_queue_step(front: Observation, back: Observation) -> bool:
    """A sudden slowdown also raises the latency, but by more than the position explains."""
    return (
        back.latency >= _LATENCY_STEP * front.latency and back.pace < _PACE_TOLERANCE * front.pace
    )
