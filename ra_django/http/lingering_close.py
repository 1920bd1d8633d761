"""Lets a refusal reach a client that is still sending its request body.

Closing a socket that has unread data resets the connection. nginx then responds with 502 instead
of the refusal, which it had not yet read.
"""

import select
import socket
import sys
import threading
import time
from contextlib import suppress
from io import Reader

from django.http import HttpRequest

DRAIN_TIMEOUT = 0.25  # seconds
# A body up to this size arrives at once, and gunicorn discards it by itself.
MAX_UNDRAINED_BYTES = 32 * 1024
_MAX_CONTENT_LENGTH_DIGITS = 19


def drain_request_body(request: HttpRequest) -> None:
    """Discard an unread body, once the response has been sent. ASGI servers have read it all."""
    environ = request.META
    if not environ.get("SERVER_PROTOCOL", "").startswith("HTTP/1"):
        return  # in HTTP/2 the socket carries other streams, and the server ends this one
    content_length = str(environ.get("CONTENT_LENGTH") or "")
    if not content_length.isdecimal() or len(content_length) > _MAX_CONTENT_LENGTH_DIGITS:
        return
    if int(content_length) <= MAX_UNDRAINED_BYTES:
        return
    with suppress(OSError):
        if "uwsgi.version" in environ:
            _half_close_and_drain(sys.modules["uwsgi"].connection_fd())
        elif connection := environ.get("gunicorn.socket"):
            if environ["wsgi.multithread"]:
                _drain_keep_alive_body(environ["wsgi.input"], connection)
            else:
                _half_close_and_drain(connection.fileno())


def _half_close_and_drain(descriptor: int) -> None:
    """Shut down the sending side, and discard input until the peer closes or DRAIN_TIMEOUT."""
    deadline = time.monotonic() + DRAIN_TIMEOUT
    poller = select.poll()
    with socket.socket(fileno=socket.dup(descriptor)) as connection:
        connection.shutdown(socket.SHUT_WR)
        poller.register(connection, select.POLLIN)
        while (timeout := deadline - time.monotonic()) > 0 and poller.poll(timeout * 1000):
            if not connection.recv(2**20):
                break


def _drain_keep_alive_body(body: Reader[bytes], connection: socket.socket) -> None:
    """Read through the server's own stream, since it must find where the next request starts."""

    def shut_down_connection() -> None:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(DRAIN_TIMEOUT, shut_down_connection)
    timer.start()
    try:
        while body.read(2**16):
            pass
    finally:
        timer.cancel()
