"""PostgreSQL, MySQL or MariaDB: sliding-window logs in a table, on the server's clock.

The drivers have no sub-second timeout, so one thread owns the worker's connection, and requests
wait for that thread with a deadline. It runs all queued operations in one transaction.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores import sliding_window
from ra_django.stores.base import KeyValueStore, LogStore, StoreScope
from ra_django.stores.connection_pool import get_store_timeout
from ra_django.stores.database_session import DatabaseSession, LockedLogs
from ra_django.stores.sliding_window import StaleLogError, get_log_and_queue_keys, hash_log_key
from ra_django.tasks import Scheduler, wait_for_future

# The connection is closed after this many idle seconds.
IDLE_TIMEOUT = 60
# After this many idle seconds, a session's short timeout is relaxed.
RELAX_DELAY = 0.5
# The timeout of operations that no request is waiting for.
QUERY_TIMEOUT = 2


@dataclass(frozen=True, slots=True)
class ConsumeOutcome[R: CounterRequest]:
    results: list[CounterResult[R]]
    exhausted_logs: dict[bytes, bytes]  # those with no capacity left, by this host's clock


@dataclass(frozen=True, slots=True)
class _Operation[T]:
    keys: Sequence[bytes]  # of the rows to lock
    function: Callable[[LockedLogs], T]
    future: Future[T] = field(default_factory=Future)
    queued_at: float = field(default_factory=lambda: time.monotonic())


class DatabaseStore(LogStore):
    """Holds only counters. Values go to `value_store`, since rules are in the database anyway."""

    kind = "database"
    scope = StoreScope.SITE

    def __init__(
        self,
        alias: str,
        value_store: KeyValueStore,
        scheduler: Scheduler,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`clock` replaces the server's clock."""
        self._alias = alias
        self._value_store = value_store
        self._scheduler = scheduler
        self._session = DatabaseSession(alias, clock)
        self._queue: deque[_Operation[Any]] = deque()
        self._task = scheduler.create_task("database-store", self._process_queue)
        self._last_used_at = -inf

    @property
    def location(self) -> str:
        return self._alias

    @property
    def is_blocking(self) -> bool:
        return True

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        return self.consume_and_read_exhausted(
            requests, peek=peek, require_current=require_current
        ).results

    def consume_and_read_exhausted[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool, require_current: Sequence[R] = ()
    ) -> ConsumeOutcome[R]:
        def consume_locked(logs: LockedLogs) -> ConsumeOutcome[R] | None:
            try:
                results = sliding_window.consume_quota(
                    logs, requests, peek, logs.now, require_current
                )
            except StaleLogError:
                return None  # raising would fail the other operations in the transaction
            exhausted_keys = [
                hash_log_key(result.request.name)
                for result in results
                if not (result.has_capacity and result.remaining)
            ]
            return ConsumeOutcome(results, {key: logs[key] for key in exhausted_keys})

        with_retry_queue = [
            request
            for request in requests
            if request.retry_mode and request.rate.period <= sliding_window.MAX_RETRY_SLOT_SECONDS
        ]
        keys = [hash_log_key(request.name) for request in requests]
        keys += get_log_and_queue_keys(with_retry_queue)
        outcome = self._run_operation(keys, consume_locked)
        if outcome is None:
            raise StaleLogError

        # Convert from the server's clock to this host's.
        now = time.time()
        for key, log in outcome.exhausted_logs.items():
            clock_offset = now - outcome.results[0].timestamp
            outcome.exhausted_logs[key] = sliding_window.shift_timestamps(log, clock_offset)
        for result in outcome.results:
            result.timestamp = now
        return outcome

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        def refund_locked(logs: LockedLogs) -> None:
            sliding_window.refund_quota(logs, reservations, logs.now)
            logs.invalidated_keys.update(keys)

        keys = [hash_log_key(reservation.request.name) for reservation in reservations]
        if keys:
            self._run_operation(keys, refund_locked)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        def reset_locked(logs: LockedLogs) -> None:
            # The rows must last as long as an idle host could have a copy to invalidate.
            expires_at = logs.now + max(request.rate.period for request in requests)
            logs.update(dict.fromkeys(keys, b""))
            logs.row_expiries.update(dict.fromkeys(keys, expires_at))
            logs.invalidated_keys.update(keys)

        keys = get_log_and_queue_keys(requests)
        if keys:
            self._run_operation(keys, reset_locked, timeout=QUERY_TIMEOUT)

    def read_logs(self, names: Sequence[str]) -> list[bytes]:
        keys = [hash_log_key(name) for name in names]
        if not keys:
            return []
        return self._run_operation(
            keys, lambda logs: [logs[key] for key in keys], timeout=QUERY_TIMEOUT
        )

    def restore_logs(self, logs: Mapping[str, bytes]) -> None:
        if keys := [hash_log_key(name) for name in logs]:
            self._run_operation(
                keys, lambda locked: sliding_window.restore_logs(locked, logs, locked.now)
            )

    def get_values(self, *keys: str) -> list[bytes | None]:
        return self._value_store.get_values(*keys)

    def set_values(self, values: Mapping[str, bytes]) -> None:
        self._value_store.set_values(values)

    def check_health(self) -> None:
        self._run_operation([], _do_nothing, timeout=QUERY_TIMEOUT)  # connecting may be slow
        self.try_acquire_lock("probe", 1)

    def run_housekeeping(self) -> None:
        """After an idle period, reconnect while the first request is waiting for the rules."""
        if not self._queue and time.monotonic() - self._last_used_at > 1:
            self._enqueue_operation([], _do_nothing)

    def close(self) -> None:
        self._session.close()

    def _enqueue_operation[T](
        self, keys: Sequence[bytes], function: Callable[[LockedLogs], T]
    ) -> Future[T]:
        operation = _Operation(keys, function)
        self._queue.append(operation)
        self._task.schedule_run()
        return operation.future

    def _run_operation[T](
        self,
        keys: Sequence[bytes],
        function: Callable[[LockedLogs], T],
        *,
        timeout: float | None = None,
    ) -> T:
        """Call `function` with the logs of `keys` locked. The default timeout is a request's."""
        if timeout is None:
            pending = (queued for queued in list(self._queue) if not queued.future.done())
            timeout = get_store_timeout(next((queued.queued_at for queued in pending), None))
        future = self._enqueue_operation(keys, function)
        try:
            return wait_for_future(future, timeout)
        finally:
            future.cancel()

    def _process_queue(self) -> None:
        operations = [
            operation
            for operation in list(self._queue)
            if operation.future.set_running_or_notify_cancel()
        ]
        try:
            if operations:
                results = self._scheduler.run_in_native_thread(self._run_transaction, operations)
                for operation, result in zip(operations, results, strict=True):
                    operation.future.set_result(result)
                self._last_used_at = time.monotonic()
            elif (
                self._session.has_short_timeout
                and time.monotonic() - self._last_used_at >= RELAX_DELAY
            ):
                self._scheduler.run_in_native_thread(self._session.relax_timeout)
        except Exception as error:
            self.close()
            for operation in operations:
                operation.future.set_exception(error)
        while self._queue and self._queue[0].future.done():
            self._queue.popleft()
        if not self._queue and time.monotonic() - self._last_used_at >= IDLE_TIMEOUT:
            self.close()
        if self._session.is_connected:
            self._task.schedule_run(
                RELAX_DELAY if self._session.has_short_timeout else IDLE_TIMEOUT
            )

    def _run_transaction(self, operations: Sequence[_Operation[Any]]) -> list[object]:
        keys = {key for operation in operations for key in operation.keys}
        if not keys:
            self._session.ping_table()
            return [None for _operation in operations]
        logs = self._session.lock_logs(keys)
        results = [operation.function(logs) for operation in operations]
        self._session.commit_logs(logs)
        return results


def _do_nothing(logs: LockedLogs) -> None:
    """An operation that only makes the thread connect."""
