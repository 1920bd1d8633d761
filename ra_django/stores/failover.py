"""A circuit breaker that uses a fallback store while the primary is failing."""

from collections.abc import Callable, Mapping, Sequence

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.log import log_failure, log_recovery
from ra_django.stores.base import LogStore, Store
from ra_django.stores.decorator import StoreDecorator
from ra_django.stores.sliding_window import StaleLogError
from ra_django.tasks import Scheduler

# How many seconds pass between health checks of a failing primary.
HEALTH_CHECK_INTERVAL = 1.0


class FailoverStore(StoreDecorator):
    """`inner` is the primary. An exception opens the circuit, and a health check closes it."""

    def __init__(self, primary: Store, fallback: Store, scheduler: Scheduler) -> None:
        super().__init__(primary)
        self.fallback = fallback
        self._is_healthy = True
        self._is_primary_blocking = primary.is_blocking
        self._log_category = f"{self.kind}-store"
        self._health_check_task = scheduler.create_task("health-check", self.check_health)

    @property
    def is_healthy(self) -> bool:
        return self._is_healthy

    @property
    def is_blocking(self) -> bool:
        return self._is_healthy and self._is_primary_blocking  # a fallback is always local

    @property
    def is_high_latency(self) -> bool:
        return self.active_backend.is_high_latency

    @property
    def active_backend(self) -> Store:
        return self._get_current_store().active_backend

    @property
    def log_store(self) -> LogStore:
        return self._get_current_store().log_store

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        if self._is_healthy:  # as in `_call_with_failover`, without a closure for each request
            try:
                return self.inner.consume_quota(
                    requests, peek=peek, require_current=require_current
                )
            except StaleLogError:
                raise
            except Exception as error:
                self._mark_primary_failed(error)
        return self.fallback.consume_quota(requests, peek=peek, require_current=require_current)

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        self._call_with_failover(lambda store: store.refund_quota(reservations))

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        """Reset both stores, since the fallback may have counts from an earlier outage."""
        self.fallback.reset_counters(requests)
        self._call_with_failover(lambda store: store.reset_counters(requests))

    def invalidate_logs(self) -> None:
        self._call_with_failover(lambda store: store.invalidate_logs())

    def get_values(self, *keys: str) -> list[bytes | None]:
        return self._call_with_failover(lambda store: store.get_values(*keys))

    def set_values(self, values: Mapping[str, bytes]) -> None:
        self._call_with_failover(lambda store: store.set_values(values))

    def try_acquire_lock(self, name: str, ttl: int) -> bool:
        return self._call_with_failover(lambda store: store.try_acquire_lock(name, ttl))

    def is_locked(self, name: str, ttl: int) -> bool:
        return self._call_with_failover(lambda store: store.is_locked(name, ttl))

    def check_health(self) -> None:
        """Open or close the circuit. Unlike a back end's check, this does not raise."""
        try:
            self.inner.check_health()
            if not self._is_healthy:
                self.inner.invalidate_logs()  # they lack what the fallback has counted
        except Exception as error:
            self._mark_primary_failed(error)
        else:
            self._is_healthy = True
            log_recovery(self._log_category, f"The {self.kind} store has recovered")

    def run_housekeeping(self) -> None:
        """Also schedule a health check while the circuit is open, so only traffic causes one."""
        self.fallback.run_housekeeping()
        if self._is_healthy:
            self._call_with_failover(lambda store: store.run_housekeeping())
        if not self._is_healthy:
            self._health_check_task.schedule_run(HEALTH_CHECK_INTERVAL)

    def close(self) -> None:
        self.inner.close()
        self.fallback.close()

    def _get_current_store(self) -> Store:
        return self.inner if self._is_healthy else self.fallback

    def _call_with_failover[T](self, operation: Callable[[Store], T]) -> T:
        if self._is_healthy:
            try:
                return operation(self.inner)
            except Exception as error:
                self._mark_primary_failed(error)
        return operation(self.fallback)

    def _mark_primary_failed(self, error: Exception) -> None:
        if self._is_healthy:
            self.fallback.invalidate_logs()  # any that it has are from an earlier outage
        self._is_healthy = False
        message = f"The {self.kind} store is failing; using the {self.fallback.kind} store instead"
        log_failure(self._log_category, message, error)
