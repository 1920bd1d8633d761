"""The queue of synchronous views that use the CPU under ASGI, from their threads' CPU clocks.

Each has a thread, and all of them take turns at the GIL. So they slow down together instead of
finishing in order, which hides them from the backlog.
"""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any

from django.core.signals import request_started
from django.http import HttpRequest

# A route that uses less CPU time for a request is left out.
MIN_CPU_SECONDS = 0.01
# With the GIL's 5 ms turns, each of ten threads gets one within this interval.
SAMPLE_INTERVAL = 0.05

_MAX_SAMPLE_AGE = 1
# The share of its cores that a worker must be using for threads to be waiting for one.
_SATURATION = 0.7
_SMOOTHING = 0.2
_SCOPE_KEY = "ra_django.cpu_clock"


@dataclass(slots=True, kw_only=True)
class _ViewThread:
    route: str
    clock_id: int
    initial_cpu_seconds: float
    sampled_cpu_seconds: float
    is_running: bool = True  # until a sample shows that it is waiting for something else


def _record_cpu_clock(scope: dict[str, Any] | None = None, **kwargs: object) -> None:
    """Receives `request_started`, on the thread that will run the request's synchronous code."""
    if scope is not None:
        scope[_SCOPE_KEY] = time.pthread_getcpuclockid(threading.get_ident())


class CpuQueue:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._is_started = False
        self._lock = threading.Lock()
        self._threads: dict[HttpRequest, _ViewThread] = {}
        self._cpu_seconds_by_route: dict[str, float] = {}
        self._sampled_at = -inf
        self._sampled_process_time = 0.0
        self._used_cores = 0.0
        # The most that the worker has used, which exceeds 1 if its views release the GIL.
        self._core_count = 1

    def estimate_wait(self, route: str) -> float:
        """Return how much longer a request would take because it must share the CPU."""
        if not self._is_started and hasattr(time, "pthread_getcpuclockid"):  # macOS lacks it
            self._is_started = True
            request_started.connect(_record_cpu_clock)
        costs = self._cpu_seconds_by_route
        own_cost = costs.get(route, 0)
        if own_cost < MIN_CPU_SECONDS:
            return 0
        with self._lock:
            self._sample_threads()
            # A longer request competes only for as long as this one runs.
            competing_costs = [
                min(cost, own_cost)
                for thread in self._threads.values()
                if thread.is_running and (cost := costs.get(thread.route, 0)) >= MIN_CPU_SECONDS
            ]
        is_saturated = self._used_cores >= _SATURATION * self._core_count
        if not is_saturated or len(competing_costs) <= self._core_count:
            return 0
        return sum(competing_costs) / self._core_count

    def add_request(self, request: HttpRequest, route: str) -> None:
        """The thread lives until the request ends."""
        if clock_id := getattr(request, "scope", {}).get(_SCOPE_KEY):
            cpu_seconds = time.clock_gettime(clock_id)
            with self._lock:
                self._threads[request] = _ViewThread(
                    route=route,
                    clock_id=clock_id,
                    initial_cpu_seconds=cpu_seconds,
                    sampled_cpu_seconds=cpu_seconds,
                )

    def remove_request(self, request: HttpRequest) -> None:
        if request not in self._threads:
            return
        with self._lock:
            thread = self._threads.pop(request)
        cost = _read_cpu_seconds(thread) - thread.initial_cpu_seconds
        average = self._cpu_seconds_by_route.get(thread.route, cost)
        self._cpu_seconds_by_route[thread.route] = average + _SMOOTHING * (cost - average)

    def _sample_threads(self) -> None:
        now = self._clock()
        elapsed = now - self._sampled_at
        if elapsed < SAMPLE_INTERVAL:
            return
        process_time = time.process_time()
        used_seconds = process_time - self._sampled_process_time
        self._used_cores = used_seconds / elapsed if elapsed < _MAX_SAMPLE_AGE else 0
        self._core_count = max(self._core_count, round(self._used_cores))
        self._sampled_at = now
        self._sampled_process_time = process_time
        for thread in self._threads.values():
            cpu_seconds = _read_cpu_seconds(thread)
            has_started = cpu_seconds > thread.initial_cpu_seconds
            thread.is_running = cpu_seconds > thread.sampled_cpu_seconds or not has_started
            thread.sampled_cpu_seconds = cpu_seconds


def _read_cpu_seconds(thread: _ViewThread) -> float:
    try:
        return time.clock_gettime(thread.clock_id)
    except OSError:  # the thread has ended, since its request was cancelled
        return thread.sampled_cpu_seconds
