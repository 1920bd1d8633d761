"""A decorator that repeats a recent refusal, so that a flood does not reach the store."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores.base import Store
from ra_django.stores.decorator import StoreDecorator
from ra_django.tasks import Scheduler

REFUSAL_TTL = 0.25  # seconds
MAX_CACHED_REFUSALS = 4096


@dataclass(slots=True)
class _CachedRefusal:
    results: list[CounterResult[Any]]
    expires_at: float


class RefusalCachingStore(StoreDecorator):
    def __init__(self, inner: Store, scheduler: Scheduler) -> None:
        super().__init__(inner)
        self._clock = scheduler.clock
        # A dict, because every request reads it, and cachetools' expiring caches need a lock.
        self._refusals: dict[Hashable, _CachedRefusal] = {}

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        if self._refusals and (cached_results := self._find_refusal(requests, peek)):
            return cached_results
        requested_at = self._clock()
        results = self.inner.consume_quota(requests, peek=peek, require_current=require_current)
        for result in results:
            if not (result.has_capacity or result.request.dry_run_group):
                self._cache_refusal((peek, *requests), results, requested_at)
                break
        return results

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        self._refusals.clear()
        self.inner.refund_quota(reservations)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        self._refusals.clear()
        self.inner.reset_counters(requests)

    def run_housekeeping(self) -> None:
        now = self._clock()
        self._refusals = {
            key: refusal
            for key, refusal in self._refusals.copy().items()
            if now < refusal.expires_at
        }
        self.inner.run_housekeeping()

    def _find_refusal[R: CounterRequest](
        self, requests: Sequence[R], peek: bool
    ) -> list[CounterResult[R]] | None:
        refusal = self._refusals.get((peek, *requests))
        return refusal.results if refusal and self._clock() < refusal.expires_at else None

    def _cache_refusal[R: CounterRequest](
        self, key: Hashable, results: list[CounterResult[R]], requested_at: float
    ) -> None:
        is_reusable = all(
            result.request.is_cacheable and not (result.is_retry_reserved or result.should_delay)
            for result in results
        )
        if not is_reusable or len(self._refusals) >= MAX_CACHED_REFUSALS:
            return
        if not self.inner.is_healthy:  # a fallback's refusal must not outlast the outage
            return
        # A wait of 2.1 s is sent as 3, which is correct only for another 0.1 s.
        valid_seconds = min(
            result.wait_seconds % 1 or 1 for result in results if not result.has_capacity
        )
        expires_at = requested_at + min(REFUSAL_TTL, valid_seconds)
        self._refusals[key] = _CachedRefusal(results, expires_at)
