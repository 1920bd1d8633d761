"""Sends the script calls of one event loop iteration to Redis in one write.

It borrows a connection that is already open, until it finds itself idle. Whatever it cannot
do without blocking, such as connecting or following a redirect, it leaves to its caller.
"""

import asyncio
import socket
import ssl
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from ra_django import compat
from ra_django.greenlets import LoopGreenlet
from ra_django.stores.connection_pool import STORE_TIMEOUT, ConnectionPool
from ra_django.stores.redis_discovery import RedisConnection

_READ_SIZE = 65_536
_BULK_STRING_TYPE = ord("$")
# After a deadline, the loop gets this many seconds to read a reply that it was too busy to read.
_GRACE_SECONDS = 0.001
# Until a loop has sent this many batches, it returns the connection after each, since it may be
# the short-lived loop of `async_to_sync`. Borrowing for each batch doubles a lone request's cost.
_LONG_LIVED_BATCH_COUNT = 16


@dataclass(slots=True, kw_only=True)
class _BorrowedConnection:
    connection: RedisConnection
    socket: socket.socket
    timer: asyncio.TimerHandle
    unparsed_data: bytes = b""


class EventLoopPipeline:
    def __init__(
        self, loop: asyncio.AbstractEventLoop, pool: ConnectionPool[RedisConnection]
    ) -> None:
        self.loop = loop
        self._pool = pool
        self._unsent_commands: list[bytes] = []
        self._unsent_callers: list[LoopGreenlet] = []
        # In the order of their replies, each with its deadline.
        self._waiting_callers: deque[tuple[LoopGreenlet, float]] = deque()
        self._borrowed: _BorrowedConnection | None = None
        self._batch_count = 0

    def execute_command(self, command: bytes, caller: LoopGreenlet) -> bytes | None:
        """Return the string that Redis replies, or None if a thread must send `command` instead."""
        if not self._unsent_commands:
            self.loop.call_soon(self._send_commands)
        self._unsent_commands.append(command)
        self._unsent_callers.append(caller)
        outcome: bytes | OSError | None = caller.suspend_call()
        if isinstance(outcome, OSError):
            raise outcome
        return outcome

    def _send_commands(self) -> None:
        data = b"".join(self._unsent_commands)
        callers = self._unsent_callers
        self._unsent_commands = []
        self._unsent_callers = []
        borrowed = self._borrowed or self._borrow_connection()
        if borrowed is None:
            for caller in callers:
                caller.switch(None)
            return
        self._batch_count += 1
        deadline = time.monotonic() + STORE_TIMEOUT
        self._waiting_callers += [(caller, deadline) for caller in callers]
        try:
            _send_data(borrowed.socket, data)
        except OSError as error:
            self._discard_connection(borrowed, error)

    def _read_replies(self) -> None:
        borrowed = self._borrowed
        if borrowed is None:
            return
        try:
            data = borrowed.socket.recv(_READ_SIZE)
            if not (data and self._waiting_callers):
                raise ConnectionResetError("Redis closed the connection")
        except BlockingIOError, ssl.SSLWantReadError:
            return
        except OSError as error:
            self._discard_connection(borrowed, error)
            return
        replies, borrowed.unparsed_data = parse_replies(borrowed.unparsed_data + data)
        callers = [self._waiting_callers.popleft()[0] for _reply in replies]
        if self._batch_count < _LONG_LIVED_BATCH_COUNT and not self._waiting_callers:
            self._return_connection(borrowed)
        for caller, reply in zip(callers, replies, strict=True):
            caller.switch(reply)

    def _check_deadline(self, overdue_deadline: float | None = None) -> None:
        """`overdue_deadline` is the deadline that had passed at the previous check, if any."""
        borrowed = self._borrowed
        if borrowed is None:
            return
        if not self._waiting_callers:
            self._return_connection(borrowed)
            return
        _caller, deadline = self._waiting_callers[0]
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds > 0:
            borrowed.timer = self.loop.call_later(remaining_seconds, self._check_deadline)
        elif deadline != overdue_deadline:
            borrowed.timer = self.loop.call_later(_GRACE_SECONDS, self._check_deadline, deadline)
        else:
            error = TimeoutError(f"Redis did not reply within {STORE_TIMEOUT} s")
            self._discard_connection(borrowed, error)

    def _borrow_connection(self) -> _BorrowedConnection | None:
        if sys.platform == "win32":  # its default event loop has no `add_reader`
            return None
        connection = self._pool.take_idle_connection()
        if connection is None:
            return None
        connection_socket = compat.get_redis_socket(connection)
        if connection_socket is None:
            self._pool.release_connection(connection)
            return None
        connection_socket.setblocking(False)
        self.loop.add_reader(connection_socket.fileno(), self._read_replies)
        timer = self.loop.call_later(STORE_TIMEOUT, self._check_deadline)
        self._borrowed = _BorrowedConnection(
            connection=connection, socket=connection_socket, timer=timer
        )
        return self._borrowed

    def _return_connection(self, borrowed: _BorrowedConnection) -> None:
        self._stop_watching(borrowed)
        borrowed.socket.settimeout(STORE_TIMEOUT)
        self._pool.release_connection(borrowed.connection)

    def _stop_watching(self, borrowed: _BorrowedConnection) -> None:
        self._borrowed = None
        self.loop.remove_reader(borrowed.socket.fileno())
        borrowed.timer.cancel()

    def _discard_connection(self, borrowed: _BorrowedConnection, error: OSError) -> None:
        """A timeout is final. After another error, as on a closed connection, callers retry."""
        self._stop_watching(borrowed)
        self._pool.discard_connection(borrowed.connection)
        callers = [caller for caller, _deadline in self._waiting_callers]
        self._waiting_callers.clear()
        for caller in callers:
            caller.switch(error if isinstance(error, TimeoutError) else None)


def _send_data(connection_socket: socket.socket, data: bytes) -> None:
    """Block the loop only for what the socket's buffer cannot hold."""
    sent_size = 0
    with suppress(BlockingIOError, ssl.SSLWantWriteError):
        sent_size = connection_socket.send(data)
    if sent_size < len(data):
        connection_socket.settimeout(STORE_TIMEOUT)
        connection_socket.sendall(data[sent_size:])
        connection_socket.setblocking(False)


def parse_replies(data: bytes) -> tuple[list[bytes | None], bytes]:
    """Return the complete replies and the rest of `data`. An error, such as NOSCRIPT, is None."""
    replies: list[bytes | None] = []
    offset = 0
    while (line_end := data.find(b"\r\n", offset)) >= 0:
        body_start = line_end + 2
        if data[offset] != _BULK_STRING_TYPE:
            replies.append(None)
            offset = body_start
            continue
        body_end = body_start + int(data[offset + 1 : line_end])
        if len(data) < body_end + 2:
            break
        replies.append(data[body_start:body_end])
        offset = body_end + 2
    return replies, data[offset:]
