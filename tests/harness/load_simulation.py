"""A discrete-event simulation of one ASGI worker, whose guard sheds by the backlog's estimate."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ra_django.engine.backlog import Backlog, Outcome

MAX_QUEUE_SECONDS = 0.25
CLIENT_TIMEOUT = 2


class Pool:
    """Serves `size` requests at a time, and queues the others in order."""

    def __init__(self, size):
        self.free_count = size
        self.waiting_requests = deque()


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Poisson arrivals. `get_duration(rng, now)` is a request's time in `pool`, or with no pool."""

    rate: float
    get_duration: Callable
    pool: Pool | None = None
    routes: tuple[str, ...] = ("/a/",)
    start: float = 0
    end: float = 60
    cancel_after: float | None = None  # as an async view is when its client times out


@dataclass(kw_only=True, eq=False)
class Request:
    traffic: Traffic
    route: str
    arrived_at: float
    duration: float
    latency: float | None = None  # None if it was shed, and infinite if it was cancelled


class _Worker:
    def __init__(self, guard_start):
        self._guard_start = guard_start
        self._backlog = Backlog()
        self._entries = {}
        self._events = []
        self._event_numbers = itertools.count()

    def serve_requests(self, requests):
        for request in requests:
            self._schedule_event(request.arrived_at, self._start_request, request)
        while self._events:
            now, _number, handler, request = heapq.heappop(self._events)
            handler(now, request)

    def _schedule_event(self, time, handler, request):
        heapq.heappush(self._events, (time, next(self._event_numbers), handler, request))

    def _start_request(self, now, request):
        wait = self._backlog.estimate_wait(request.route, now)
        if now >= self._guard_start and wait > MAX_QUEUE_SECONDS:
            return
        self._entries[request] = self._backlog.add_request(request.route, now)
        if cancel_after := request.traffic.cancel_after:
            self._schedule_event(now + cancel_after, self._cancel_request, request)
        pool = request.traffic.pool
        if pool and not pool.free_count:
            pool.waiting_requests.append(request)
            return
        if pool:
            pool.free_count -= 1
        self._schedule_event(now + request.duration, self._finish_request, request)

    def _finish_request(self, now, request):
        if request.latency is None:
            request.latency = now - request.arrived_at
            self._remove_request(now, request, Outcome.COMPLETED)

    def _cancel_request(self, now, request):
        if request.latency is None:
            request.latency = math.inf
            self._remove_request(now, request, Outcome.CANCELLED)

    def _remove_request(self, now, request, outcome):
        self._backlog.remove_request(self._entries.pop(request), now, outcome)
        pool = request.traffic.pool
        if pool is None:
            return
        if outcome is Outcome.CANCELLED and request in pool.waiting_requests:
            pool.waiting_requests.remove(request)
        elif pool.waiting_requests:
            next_request = pool.waiting_requests.popleft()
            self._schedule_event(now + next_request.duration, self._finish_request, next_request)
        else:
            pool.free_count += 1


def simulate_worker(*traffic_sources, seed=0, guard_start=0):
    """Return every request, once all have ended."""
    rng = random.Random(seed)
    requests = []
    for traffic in traffic_sources:
        now = traffic.start
        while (now := now + rng.expovariate(traffic.rate)) < traffic.end:
            route = rng.choice(traffic.routes)
            duration = traffic.get_duration(rng, now)
            requests.append(
                Request(traffic=traffic, route=route, arrived_at=now, duration=duration)
            )
    _Worker(guard_start).serve_requests(requests)
    return requests


def count_shed(requests):
    return sum(request.latency is None for request in requests)


def get_useful_fraction(requests, *, pool_size, start, end):
    """Return the share of the pool's time that served requests within CLIENT_TIMEOUT."""
    useful_seconds = sum(
        request.duration
        for request in requests
        if request.traffic.pool
        and start <= request.arrived_at < end
        and request.latency is not None
        and request.latency < CLIENT_TIMEOUT
    )
    return useful_seconds / (pool_size * (end - start))
