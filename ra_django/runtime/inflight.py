"""Tracks the requests that a worker is serving."""

import asyncio
import weakref
from contextlib import suppress
from functools import partial
from math import inf

from django.http import HttpRequest, HttpResponseBase

from ra_django import compat
from ra_django.engine.backlog import BacklogEntry
from ra_django.engine.decision import Decision
from ra_django.http.identity import RequestIdentity
from ra_django.http.queueing.estimator import QueueTimeEstimator
from ra_django.runtime.draining import DRAINING_REQUESTS, DrainDetector
from ra_django.runtime.request_leases import RequestLeases
from ra_django.runtime.store_selector import StoreSelector
from ra_django.tasks import Scheduler

# How many seconds pass between runs of the monitor, which renews leases and detects draining.
MONITOR_INTERVAL = 0.25
# With no request in flight, the monitor stops this many seconds after it was last scheduled.
MONITOR_IDLE_TIMEOUT = 1


class InflightTracker:
    def __init__(
        self,
        *,
        scheduler: Scheduler,
        stores: StoreSelector,
        queue_time_estimator: QueueTimeEstimator,
        drain_detector: DrainDetector,
    ) -> None:
        # A request is in flight once it is added here, with the time by the scheduler's clock.
        self.start_times: dict[HttpRequest, float] = {}
        self._clock = scheduler.clock
        self._stores = stores
        self._queue_time_estimator = queue_time_estimator
        self._drain_detector = drain_detector
        self._leases = RequestLeases(self.start_times, scheduler.clock)
        self._backlog_entries: dict[HttpRequest, BacklogEntry] = {}
        self._has_measured_queue_time = False
        self._monitor_task = scheduler.create_task("inflight", self._monitor_requests)
        self._monitor_scheduled_at = -inf

    def measure_load(self, identity: RequestIdentity) -> None:
        self._has_measured_queue_time = True
        started_at = self.start_times[identity.request]
        self._queue_time_estimator.measure_load(identity, started_at, len(self.start_times) == 1)

    def measure_backlog(self, identity: RequestIdentity) -> None:
        self._queue_time_estimator.measure_backlog(identity)

    def start_view(self, request: HttpRequest) -> None:
        if len(self.start_times) == 1 and not self._has_measured_queue_time:
            return  # a lone request on a site with no guard need not pay for its route
        if entry := self._queue_time_estimator.start_view(request):
            self._backlog_entries[request] = entry

    def finish_view(self, request: HttpRequest, status: int | None) -> None:
        """A stream is not in the backlog, so call this as soon as there is a response."""
        if self._backlog_entries and (entry := self._backlog_entries.pop(request, None)):
            self._queue_time_estimator.finish_view(request, entry, status)

    def hold_leases(self, request: HttpRequest, decision: Decision) -> None:
        """Keep the decision's leases renewed until the request finishes."""
        overload_rules = [sample.rule for sample in decision.load_samples]
        self._leases.add_leases(request, decision.leases, self._stores.current, overload_rules)

    def has_leases(self, request: HttpRequest) -> bool:
        return request in self._leases.by_request

    def finish_request(self, request: HttpRequest) -> None:
        started_at = self.start_times.pop(request, None)
        if request in self._leases.by_request:
            self._leases.release_leases(request, started_at)
        if self._has_measured_queue_time:
            self._queue_time_estimator.record_request_end()

    def finish_when_closed(self, request: HttpRequest, stream: HttpResponseBase) -> None:
        """Keep `request` in flight until its streaming response is closed."""
        compat.call_on_close(stream, partial(self.finish_request, request))
        # Nothing closes a stream that a middleware replaced, or whose ASGI client disconnected.
        # Such a request is only removed here, and the monitor then releases its leases.
        abandon_request = partial(self.start_times.pop, request, None)
        weakref.finalize(stream, abandon_request)
        if hasattr(request, "scope"):
            with suppress(RuntimeError):  # raised if this thread has no event loop
                if task := asyncio.current_task():
                    task.add_done_callback(lambda task: task.cancelled() and abandon_request())

    def schedule_monitor(self) -> None:
        """Call it a few times a second under traffic, so that most requests need not."""
        self._monitor_scheduled_at = self._clock()
        self._monitor_task.schedule_run(MONITOR_INTERVAL)

    def _monitor_requests(self) -> None:
        now = self._clock()
        start_times = self.start_times.copy()
        has_recent_traffic = now - self._monitor_scheduled_at < MONITOR_IDLE_TIMEOUT
        if start_times or self._leases.by_request or has_recent_traffic:
            self._monitor_task.schedule_run(MONITOR_INTERVAL)
        self._leases.renew_leases()
        slow_requests = [
            request
            for request, started_at in start_times.items()
            if now - started_at > MONITOR_INTERVAL
        ]
        if slow_requests:
            # The detector refreshes the rules, so the next request may not schedule the monitor.
            self._monitor_scheduled_at = now
            for request in self._drain_detector.find_draining_requests(slow_requests):
                self._leases.ensure_lease(request, DRAINING_REQUESTS, self._stores.current)
