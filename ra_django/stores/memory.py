"""A store in one process's memory, for tests and for hosts with no writable directory."""

import threading
import time
from collections.abc import Mapping, Sequence

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores import sliding_window
from ra_django.stores.base import HashedLogStore, StoreScope

MAX_LOGS = 20_000


class _BoundedLogTable(dict[bytes, bytes]):
    def put(self, key: bytes, log: sliding_window.Log | bytes) -> None:
        if len(self) >= MAX_LOGS:
            self._evict_quarter()
        self[key] = bytes(log)

    def _evict_quarter(self) -> None:
        now = time.time()
        keys_by_priority = sorted(
            self, key=lambda key: sliding_window.get_eviction_priority(self[key], now) or ()
        )
        for key in keys_by_priority[: MAX_LOGS // 4]:
            del self[key]


class MemoryStore(HashedLogStore):
    kind = "memory"
    scope = StoreScope.PROCESS

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logs = _BoundedLogTable()
        self._values: dict[str, bytes] = {}

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        with self._lock:
            return sliding_window.consume_quota(self._logs, requests, peek, None, require_current)

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        with self._lock:
            sliding_window.refund_quota(self._logs, reservations, now=None)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        with self._lock:
            for key in sliding_window.get_log_and_queue_keys(requests):
                self._logs.pop(key, None)

    def read_logs(self, names: Sequence[str]) -> list[bytes]:
        return [self._logs.get(sliding_window.hash_log_key(name), b"") for name in names]

    def write_hashed_logs(self, logs: Mapping[bytes, bytes]) -> None:
        with self._lock:
            for key, log in logs.items():
                self._logs.put(key, log)

    def restore_logs(self, logs: Mapping[str, bytes]) -> None:
        with self._lock:
            sliding_window.restore_logs(self._logs, logs, now=None)

    def get_values(self, *keys: str) -> list[bytes | None]:
        return [self._values.get(key) for key in keys]

    def set_values(self, values: Mapping[str, bytes]) -> None:
        self._values.update(values)

    def close(self) -> None:
        """Discard the contents. The store remains usable."""
        self._logs = _BoundedLogTable()
        self._values = {}
