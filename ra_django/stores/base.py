"""The interfaces that every store implements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Protocol, override

from ra_django.engine.counters import CounterRequest, CounterResult, CounterStore
from ra_django.rules.rates import Rate
from ra_django.stores.sliding_window import INVALIDATION_REQUEST


class StoreScope(StrEnum):
    """Which workers share a store."""

    PROCESS = "process"
    HOST = "host"
    SITE = "site"


class KeyValueStore(Protocol):
    """Stores small values, any of which it may lose at any time."""

    def get_values(self, *keys: str) -> list[bytes | None]: ...

    def set_values(self, values: Mapping[str, bytes]) -> None: ...


class Store(CounterStore, KeyValueStore):
    """A back end, or a decorator around one."""

    kind: str  # as commands, the dashboard and the log name it
    scope: StoreScope
    supports_prefetch = False  # whether consuming in batches saves round trips
    supports_event_loop = True  # False if it would block the loop instead of suspending a greenlet

    @property
    def location(self) -> str:
        """A path, an address or an alias, for display."""
        return ""

    @property
    def is_blocking(self) -> bool:
        """Whether a call waits on the network."""
        return False

    @property
    def is_high_latency(self) -> bool:
        return False

    @property
    def is_healthy(self) -> bool:
        """False while a fallback is in use."""
        return True

    @property
    def active_backend(self) -> Store:
        """The back end that currently handles the calls."""
        return self

    @property
    @abstractmethod
    def log_store(self) -> LogStore:
        """The back end that currently holds the sliding-window logs."""

    @abstractmethod
    @override
    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        """Raise StaleLogError if a request in `require_current` has capacity in a stale log."""

    def invalidate_logs(self) -> None:
        """Mark each log as stale until it is next consumed from, since it may lack some usage."""
        self.consume_quota([INVALIDATION_REQUEST])

    def try_acquire_lock(self, name: str, ttl: int) -> bool:
        """Return True to one caller, and False to all others for `ttl` seconds."""
        return self.consume_quota([_create_lock_request(name, ttl)])[0].has_capacity

    def is_locked(self, name: str, ttl: int) -> bool:
        return not self.consume_quota([_create_lock_request(name, ttl)], peek=True)[0].has_capacity

    def check_health(self) -> None:
        """Raise unless it can write and count. A full or read-only Redis still answers PING."""
        self.set_values({"probe": b"1"})
        self.try_acquire_lock("probe", 1)

    def run_housekeeping(self) -> None:
        """Called off the request's thread, a few times a second while there is traffic."""

    def flush_refunds(self, timeout: float) -> None:
        """At process exit, wait up to `timeout` seconds for pending writes."""

    def close(self) -> None:
        """Release files and connections."""


def _create_lock_request(name: str, ttl: int) -> CounterRequest:
    return CounterRequest(counter="lease", client=name, rate=Rate(1, ttl))


class LogStore(Store):
    """A back end whose encoded logs can be read and replaced whole."""

    @property
    @override
    def log_store(self) -> LogStore:
        return self

    @abstractmethod
    def read_logs(self, names: Sequence[str]) -> list[bytes]:
        """Return the log of each counter name, or b"" if it has none."""

    @abstractmethod
    def restore_logs(self, logs: Mapping[str, bytes]) -> None:
        """Atomically replace each counter's log, if the given one has a higher total cost."""


class HashedLogStore(LogStore):
    """A back end whose keys are `hash_log_key(name)`."""

    @abstractmethod
    def write_hashed_logs(self, logs: Mapping[bytes, bytes]) -> None: ...
