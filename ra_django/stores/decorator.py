"""The base class of stores that add one behaviour to another store."""

from collections.abc import Mapping, Sequence

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores.base import LogStore, Store


class StoreDecorator(Store):
    """Delegates everything to `inner`."""

    def __init__(self, inner: Store) -> None:
        self.inner = inner
        self.kind = inner.kind
        self.scope = inner.scope
        self.supports_prefetch = inner.supports_prefetch
        self.supports_event_loop = inner.supports_event_loop

    @property
    def location(self) -> str:
        return self.inner.location

    @property
    def is_blocking(self) -> bool:
        return self.inner.is_blocking

    @property
    def is_high_latency(self) -> bool:
        return self.inner.is_high_latency

    @property
    def is_healthy(self) -> bool:
        return self.inner.is_healthy

    @property
    def active_backend(self) -> Store:
        return self.inner.active_backend

    @property
    def log_store(self) -> LogStore:
        return self.inner.log_store

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        return self.inner.consume_quota(requests, peek=peek, require_current=require_current)

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        self.inner.refund_quota(reservations)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        self.inner.reset_counters(requests)

    def invalidate_logs(self) -> None:
        self.inner.invalidate_logs()

    def get_values(self, *keys: str) -> list[bytes | None]:
        return self.inner.get_values(*keys)

    def set_values(self, values: Mapping[str, bytes]) -> None:
        self.inner.set_values(values)

    def try_acquire_lock(self, name: str, ttl: int) -> bool:
        return self.inner.try_acquire_lock(name, ttl)

    def is_locked(self, name: str, ttl: int) -> bool:
        return self.inner.is_locked(name, ttl)

    def check_health(self) -> None:
        self.inner.check_health()

    def run_housekeeping(self) -> None:
        self.inner.run_housekeeping()

    def flush_refunds(self, timeout: float) -> None:
        self.inner.flush_refunds(timeout)

    def close(self) -> None:
        self.inner.close()
