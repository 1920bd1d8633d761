"""Predicts how long a new request would wait behind those that a worker is already running.

An ASGI server starts every request at once, so they queue inside their views, for a connection, a
service or the CPU. Each route has a detector, and one more finds a queue that many routes share.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from threading import Lock

from ra_django.engine.congestion import CongestionDetector, Ticket

# All times are in seconds.
# A route that takes this long with no queue, as a long poll does, is left out of the shared
# detector for LONG_ROUTE_TTL.
LONG_LATENCY = 5
LONG_ROUTE_TTL = 120
# A faster request, such as a cache hit, was in no queue.
MIN_QUEUED_LATENCY = 0.005
# A request was delayed if it took twice its route's lowest latency, and at least this much longer.
MIN_DELAY = 0.025
# A route is not behind the shared queue for this long after a request that was not delayed.
UNDELAYED_ROUTE_TTL = 1
# Nor is a route whose last request was this fast, until it has this many in flight.
FAST_LATENCY = 0.1
MAX_FAST_INFLIGHT = 4
# When the database refuses a connection, the route is capped at this share of its requests in
# flight, for at most CONNECTION_CAP_TTL. A route with few requests is not the cause.
CONNECTION_CAP_FRACTION = 3 / 4
CONNECTION_CAP_TTL = 60
MIN_CONNECTION_CAP = 4


class Outcome(Enum):
    COMPLETED = auto()
    CANCELLED = auto()  # it would have taken longer
    FAILED = auto()  # its latency means nothing


@dataclass(slots=True)
class _RouteState:
    detector: CongestionDetector = field(default_factory=CongestionDetector)
    lowest_latency: float = inf
    last_latency: float = inf
    is_long: bool = False
    last_long_at: float = -inf
    undelayed_until: float = -inf
    connection_cap: float = inf
    capped_until: float = -inf

    def is_delayed(self, latency: float) -> bool:
        return latency > MIN_DELAY + self.lowest_latency and latency > 2 * self.lowest_latency

    def record_completion(self, latency: float, now: float) -> None:
        self.last_latency = latency
        self.lowest_latency = min(self.lowest_latency, latency)
        self.undelayed_until = -inf if self.is_delayed(latency) else now + UNDELAYED_ROUTE_TTL


@dataclass(slots=True)
class BacklogEntry:
    """One request, from the start of its view until its response."""

    route: _RouteState
    started_at: float
    route_ticket: Ticket
    shared_ticket: Ticket | None  # None if its route was long


class Backlog:
    """`route` is a route of the URLconf, so their number is bounded."""

    def __init__(self) -> None:
        self._routes: dict[str, _RouteState] = {}
        self._shared = CongestionDetector()
        self._lock = Lock()

    def estimate_wait(self, route: str, now: float) -> float:
        state = self._routes.get(route)
        if state is None:
            return self._shared.estimate_wait(now)
        wait = state.detector.estimate_wait(now)
        is_fast = (
            state.last_latency < FAST_LATENCY and state.detector.inflight_count < MAX_FAST_INFLIGHT
        )
        if is_fast or state.is_long or now < state.undelayed_until:
            return wait
        return max(wait, self._shared.estimate_wait(now))

    def lacks_database_connection(self, route: str, now: float) -> bool:
        state = self._routes.get(route)
        if state is None or now >= state.capped_until:
            return False
        return state.detector.inflight_count >= state.connection_cap

    def add_request(self, route: str, now: float) -> BacklogEntry:
        with self._lock:
            state = self._routes.get(route) or self._routes.setdefault(route, _RouteState())
            shared_ticket = None if state.is_long else self._shared.start_request(now)
            return BacklogEntry(state, now, state.detector.start_request(now), shared_ticket)

    def remove_request(self, entry: BacklogEntry, now: float, outcome: Outcome) -> None:
        state = entry.route
        latency = now - entry.started_at
        with self._lock:
            if outcome is Outcome.COMPLETED:
                state.record_completion(latency, now)
            may_have_queued = latency >= MIN_QUEUED_LATENCY
            is_delayed = state.is_delayed(latency)
            state.detector.finish_request(was_in_queue=may_have_queued)
            if not state.is_long:
                self._shared.finish_request(was_in_queue=is_delayed)
            if state.is_long or latency > LONG_LATENCY:
                self._classify_route(state, latency, now)
            if outcome is Outcome.FAILED or not may_have_queued:
                return
            is_lower_bound = outcome is Outcome.CANCELLED
            state.detector.record_latency(
                entry.route_ticket, latency, now, is_lower_bound=is_lower_bound
            )
            if is_delayed and entry.shared_ticket and not state.is_long:
                self._shared.record_latency(
                    entry.shared_ticket, latency, now, is_lower_bound=is_lower_bound
                )

    def record_refused_connection(self, entry: BacklogEntry, now: float) -> None:
        state = entry.route
        cap = state.detector.inflight_count * CONNECTION_CAP_FRACTION
        if cap >= MIN_CONNECTION_CAP:
            state.connection_cap = min(
                cap, state.connection_cap if now < state.capped_until else inf
            )
            state.capped_until = now + CONNECTION_CAP_TTL

    def _classify_route(self, state: _RouteState, latency: float, now: float) -> None:
        """Move the route's requests out of the shared detector while it is long, or back in."""
        if latency > LONG_LATENCY and (state.is_long or not self._shared.has_queue):
            state.last_long_at = now
        is_long = now - state.last_long_at < LONG_ROUTE_TTL
        if is_long != state.is_long:
            state.is_long = is_long
            request_count = state.detector.inflight_count
            self._shared.inflight_count += -request_count if is_long else request_count
