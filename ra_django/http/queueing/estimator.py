"""Combines the measures that a server offers into one queue time."""

import time
from collections.abc import Callable
from enum import Enum, auto
from typing import override

from asgiref.sync import iscoroutinefunction
from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest

from ra_django import compat
from ra_django.engine.backlog import Backlog, BacklogEntry, Outcome
from ra_django.http.identity import RequestIdentity
from ra_django.http.queueing.cpu import CpuQueue
from ra_django.http.queueing.database_errors import was_connection_refused
from ra_django.http.queueing.header import HeaderQueueTime, RequestStart, parse_request_start
from ra_django.http.queueing.idleness import IdleDetector
from ra_django.http.queueing.loop_lag import EventLoopLagMonitor
from ra_django.http.queueing.sockets import SocketQueueTime
from ra_django.http.urlconf import get_request_routes


class QueueMeasure(Enum):
    BACKLOG = auto()  # the requests in flight, their use of the CPU, and the loop's lag
    SOCKET = auto()
    HEADER = auto()


def list_queue_measures(request: HttpRequest) -> list[QueueMeasure]:
    """Return the measures that apply to `request`, and so to others on the same server."""
    socket_time = SocketQueueTime(time.monotonic).measure_queue_time(request)
    is_available = {
        QueueMeasure.BACKLOG: isinstance(request, ASGIRequest),
        QueueMeasure.SOCKET: socket_time is not None,
        QueueMeasure.HEADER: parse_request_start(request) is not None,
    }
    return [measure for measure in QueueMeasure if is_available[measure]]


class QueueTimeEstimator:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._first_request_at: float | None = None
        self._backlog = Backlog()
        self._cpu_queue = CpuQueue(clock)
        self._idle_detector = IdleDetector()
        self._header_queue_time = HeaderQueueTime()
        self._socket_queue_time = SocketQueueTime(clock)
        self._lag_monitor: EventLoopLagMonitor | None = None

    def measure_load(self, identity: RequestIdentity, started_at: float, is_alone: bool) -> None:
        """Set the identity's queue time. `started_at` is when the middleware got its request."""
        request = identity.request
        if self._first_request_at is None:
            self._first_request_at = started_at
        estimates = []
        socket_time = self._socket_queue_time.measure_queue_time(request)
        if socket_time is not None:
            socket_time -= self._clock() - started_at
            # A worker's first requests may have waited for the site to load, which is not load.
            estimates.append(min(socket_time, started_at - self._first_request_at))
        if header := parse_request_start(request):
            header_time = self._estimate_from_header(request, header, started_at, is_alone)
            if socket_time is None or self._header_queue_time.has_measured_offset:
                estimates.append(header_time)
        if isinstance(request, ASGIRequest):
            estimates.append(self._measure_loop_lag())
        if estimates:
            identity.queue_seconds = max(0, *estimates)
            self.measure_backlog(identity)

    def measure_backlog(self, identity: RequestIdentity) -> None:
        """Set the wait that the identity's request would have inside this worker."""
        if isinstance(identity.request, ASGIRequest):
            route = _get_route(identity.request)
            now = self._clock()
            identity.backlog_seconds = max(
                self._backlog.estimate_wait(route, now), self._cpu_queue.estimate_wait(route)
            )
            identity.lacks_database_connection = self._backlog.lacks_database_connection(route, now)

    def start_view(self, request: HttpRequest) -> BacklogEntry | None:
        """Requests are tracked without a guard too, so one that is added in an overload works."""
        self._header_queue_time.record_view_start()
        if not isinstance(request, ASGIRequest):
            return None
        route = _get_route(request)
        self._cpu_queue.add_request(request, route)
        return self._backlog.add_request(route, self._clock())

    def finish_view(self, request: HttpRequest, entry: BacklogEntry, status: int | None) -> None:
        """`status` is None if the request was cancelled, which a synchronous view outlasts."""
        now = self._clock()
        self._cpu_queue.remove_request(request)
        if was_connection_refused(request):
            self._backlog.record_refused_connection(entry, now)
        if status is not None:
            outcome = Outcome.COMPLETED if status < 500 else Outcome.FAILED
        elif (match := request.resolver_match) and not iscoroutinefunction(match.func):
            outcome = Outcome.COMPLETED
        else:
            outcome = Outcome.CANCELLED
        self._backlog.remove_request(entry, now, outcome)

    def record_request_end(self) -> None:
        self._idle_detector.record_request_end(self._clock())

    def _estimate_from_header(
        self, request: HttpRequest, header: RequestStart, started_at: float, is_alone: bool
    ) -> float:
        is_asgi = isinstance(request, ASGIRequest)
        has_body = (
            request.META.get("CONTENT_LENGTH", "0") not in ("", "0")
            or "HTTP_TRANSFER_ENCODING" in request.META
        )
        if is_asgi and has_body:  # Django has waited for the whole upload
            return 0
        was_idle = self._idle_detector.record_request_start(
            started_at, is_alone=is_alone, has_thread=not is_asgi
        )
        header = RequestStart(header.age - (self._clock() - started_at), header.resolution)
        return self._header_queue_time.estimate_queue_time(
            header, started_at, was_idle=was_idle, has_body=has_body
        )

    def _measure_loop_lag(self) -> float:
        loop = compat.find_server_event_loop()
        if loop is None or loop.is_closed():
            return 0
        if not self._lag_monitor or self._lag_monitor.loop is not loop:
            self._lag_monitor = EventLoopLagMonitor(loop)
        return self._lag_monitor.measure_lag()


class HeaderOnlyQueueTimeEstimator(QueueTimeEstimator):
    """For a site's own tests, in which an old X-Request-Start simulates a long queue."""

    @override
    def measure_load(self, identity: RequestIdentity, started_at: float, is_alone: bool) -> None:
        if header := parse_request_start(identity.request):
            identity.queue_seconds = max(header.age, 0)

    @override
    def start_view(self, request: HttpRequest) -> None:
        """Leave the backlog empty."""


def _get_route(request: HttpRequest) -> str:
    try:
        return get_request_routes(request).get_endpoint(request.path_info).route
    except Exception:  # a site's path converter may need a query, or raise Http404
        return ""
