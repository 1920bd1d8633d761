"""Shares up to three Redis connections among all of a worker's threads and coroutines.

One thread at a time uses a connection directly. The commands of the others are queued for a sender
thread, which writes all of them at once. An event loop has its own pipeline.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Lock
from typing import Any

from ra_django.greenlets import find_loop_greenlet
from ra_django.stores.connection_pool import MAX_CONNECT_ALLOWANCE, STORE_TIMEOUT, ConnectionPool
from ra_django.stores.redis_discovery import RedisConnection
from ra_django.stores.redis_pipeline import EventLoopPipeline
from ra_django.tasks import Scheduler

MAX_CONNECTIONS = 3
# The connections are closed after this many seconds without a command.
IDLE_TIMEOUT = 30
# The pool bounds each batch, and a command waits for at most two: the current one and its own.
_QUEUE_TIMEOUT = 2 * (STORE_TIMEOUT + MAX_CONNECT_ALLOWANCE)


@dataclass(frozen=True, slots=True)
class _QueuedCommand:
    command: bytes
    future: Future[Any] = field(default_factory=Future)


class SharedConnections:
    """Commands are passed already encoded in the Redis protocol."""

    def __init__(self, connect: Callable[[], RedisConnection], scheduler: Scheduler) -> None:
        self.last_latency = 0.0  # of a round trip, in seconds
        self._connect = connect
        self._scheduler = scheduler
        self._pool = ConnectionPool(
            self._open_connection, lambda connection: connection.disconnect(), MAX_CONNECTIONS
        )
        self._direct_use_lock = Lock()
        self._queue: deque[_QueuedCommand] = deque()
        self._sender_task = scheduler.create_task("redis", self._run_sender_task)
        self._pipeline: EventLoopPipeline | None = None

    def execute_script(self, command: bytes) -> bytes:
        """Run a script that returns a string, for a request that is waiting."""
        if caller := find_loop_greenlet():
            pipeline = self._pipeline
            if not pipeline or pipeline.loop is not caller.loop:
                pipeline = self._pipeline = EventLoopPipeline(caller.loop, self._pool)
            if (reply := pipeline.execute_command(command, caller)) is not None:
                return reply
        result: bytes = self.execute_command(command, with_deadline=True)
        return result

    def execute_command(self, command: bytes, *, with_deadline: bool = False) -> Any:
        if not find_loop_greenlet() and self._direct_use_lock.acquire(blocking=False):
            try:
                return self._pool.run_operation(
                    self._exchange_commands, [command], [], with_deadline=with_deadline
                )[0]
            finally:
                self._direct_use_lock.release()
        queued = _QueuedCommand(command)
        self._queue.append(queued)
        self._sender_task.schedule_run()
        return self._scheduler.wait_for_result(queued.future, _QUEUE_TIMEOUT)

    def close(self) -> None:
        self._pool.close()

    def _open_connection(self) -> RedisConnection:
        connection = self._connect()
        self._sender_task.schedule_run(IDLE_TIMEOUT)
        return connection

    def _exchange_commands(
        self, connection: RedisConnection, commands: Sequence[bytes], replies: list[Any]
    ) -> list[Any]:
        """Add the replies to `replies`, so that a retry sends only the unanswered commands."""
        started_at = time.monotonic()
        connection.send_packed_command([b"".join(commands[len(replies) :])], check_health=False)
        while len(replies) < len(commands):
            replies.append(connection.read_response())
        self.last_latency = time.monotonic() - started_at
        return replies

    def _run_sender_task(self) -> None:
        if batch := self._take_queued_commands():
            self._send_batch(batch)
        idle_seconds = time.monotonic() - self._pool.last_used_at
        if idle_seconds >= IDLE_TIMEOUT:
            self._pool.close()
        else:
            self._sender_task.schedule_run(IDLE_TIMEOUT - idle_seconds)

    def _send_batch(self, batch: Sequence[_QueuedCommand]) -> None:
        commands = [queued.command for queued in batch]
        try:
            replies = self._pool.run_operation(
                self._exchange_commands, commands, [], with_deadline=True
            )
        except Exception as error:
            # The commands that were queued meanwhile must not wait for a second timeout.
            for queued in (*batch, *self._take_queued_commands()):
                queued.future.set_exception(error)
        else:
            for queued, reply in zip(batch, replies, strict=True):
                queued.future.set_result(reply)

    def _take_queued_commands(self) -> list[_QueuedCommand]:
        return [self._queue.popleft() for _ in range(len(self._queue))]
