"""The queue time that Linux reports for a request's TCP connection.

It is the time since the request's last byte arrived, which excludes a slow upload.
"""

import socket
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from math import inf

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest

from ra_django.http.queueing.accept_queue import AcceptQueueMonitor
from ra_django.http.queueing.sock_diag import (
    TCP_INFO_SIZE,
    TcpAddress,
    find_connection,
    parse_seconds_since_last_data,
)

# Looking up an ASGI request's connection takes several system calls. So after one that had waited
# for less than this, the requests within the same time are taken not to have waited.
_NEGLIGIBLE_SECONDS = 0.01


class SocketQueueTime:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._get_accept_queue_monitor = lru_cache(16)(AcceptQueueMonitor)
        self._next_lookup_at = -inf

    def measure_queue_time(self, request: HttpRequest) -> float | None:
        """Return None if it cannot be measured, for example on a Unix socket."""
        if sys.platform != "linux":
            return None
        with suppress(OSError):
            if isinstance(request, ASGIRequest):
                return self._measure_asgi_request(request)
            if connection := request.META.get("gunicorn.socket"):
                return self._measure_gunicorn_connection(connection)
            if "uwsgi.version" in request.META:
                descriptor = socket.dup(sys.modules["uwsgi"].connection_fd())
                with socket.socket(fileno=descriptor) as connection:
                    return _get_seconds_since_last_data(connection)
        return None

    def _measure_gunicorn_connection(self, connection: socket.socket) -> float:
        queue_time = _get_seconds_since_last_data(connection)
        if isinstance(connection, ssl.SSLSocket):
            server = TcpAddress(*connection.getsockname()[:2])
            queue_time = max(queue_time, self._measure_accept_queue(server) or 0)
        return queue_time

    def _measure_asgi_request(self, request: ASGIRequest) -> float | None:
        server = _parse_scope_address(request.scope.get("server"))
        if server is None:
            return None
        now = self._clock()
        if client := _parse_scope_address(request.scope.get("client")):
            if now < self._next_lookup_at:
                return 0
            if connection := find_connection(server, client):
                queue_time = connection.get_seconds_since_last_data()
                if queue_time < _NEGLIGIBLE_SECONDS:
                    self._next_lookup_at = now + _NEGLIGIBLE_SECONDS
                return queue_time
        return self._measure_accept_queue(server)

    def _measure_accept_queue(self, server: TcpAddress) -> float | None:
        return self._get_accept_queue_monitor(server).measure_queue_time(self._clock())


def _parse_scope_address(address: object) -> TcpAddress | None:
    """A Unix socket has no port, and a client's port is 0 if a proxy's header named it."""
    if isinstance(address, tuple | list) and (port := int(address[1] or 0)):
        return TcpAddress(address[0], port) if port < 2**16 else None
    return None


def _get_seconds_since_last_data(connection: socket.socket) -> float:
    tcp_info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO_SIZE)
    return parse_seconds_since_last_data(tcp_info)
