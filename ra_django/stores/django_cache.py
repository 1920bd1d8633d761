"""Any other Django cache, in which django-ratelimit counts with fixed windows."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from contextvars import Context
from copy import copy
from functools import partial
from typing import Any

from django.conf import settings
from django.core.cache import BaseCache, caches
from django.core.cache.backends.dummy import DummyCache
from django.core.cache.backends.memcached import PyMemcacheCache
from django.utils.module_loading import import_string
from django_ratelimit.core import get_usage

from ra_django.engine.counters import (
    CounterRequest,
    CounterResult,
    Reservation,
    get_reservations,
    is_refused,
)
from ra_django.stores.base import LogStore, Store, StoreScope
from ra_django.stores.connection_pool import STORE_TIMEOUT, ConnectionPool
from ra_django.stores.partitioned import PartitionableStore


class CacheStore(PartitionableStore):
    """Requests that fixed windows cannot count go to `sliding_window_store`."""

    kind = "cache"
    scope = StoreScope.SITE
    supports_event_loop = False

    def __init__(self, alias: str, namespace: str, sliding_window_store: Store) -> None:
        self._alias = alias
        self._sliding_window_store = sliding_window_store
        self._has_used_sliding_window = False
        self._key_prefix = f"ra:{hashlib.sha256(namespace.encode()).hexdigest()[:12]}:"
        self._pool = ConnectionPool(partial(_create_cache, alias), lambda cache: cache.close())

    @property
    def location(self) -> str:
        return self._alias

    @property
    def is_blocking(self) -> bool:
        return True

    @property
    def log_store(self) -> LogStore:
        return self._sliding_window_store.log_store

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        results = []
        if sliding := [request for request in requests if not request.supports_fixed_window]:
            results += self._sliding_window_store.consume_quota(
                sliding, peek=peek, require_current=require_current
            )
            self._has_used_sliding_window = True
        should_increment = not (peek or is_refused(results))
        for request in requests:
            if request.supports_fixed_window:
                increment = should_increment and request.cost > 0
                results.append(self._pool.run_operation(self._count_request, request, increment))
        if is_refused(results):
            self.refund_quota(get_reservations(results))
            for result in results:
                # A fixed window has no refund, so the wait must cover one that this filled.
                if result.request.supports_fixed_window and not result.remaining:
                    result.has_capacity = False
                result.expires_at = 0
        return sorted(results, key=lambda result: requests.index(result.request))

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        if reservations:
            self._sliding_window_store.refund_quota(reservations)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        self._sliding_window_store.reset_counters(requests)
        recorder = _KeyRecordingCache()
        for request in requests:
            self._count_request(recorder, request, increment=False)
        self._pool.run_operation(lambda cache: cache.delete_many(recorder.added_keys))

    def invalidate_logs(self) -> None:
        if self._has_used_sliding_window:
            self._sliding_window_store.invalidate_logs()

    def create_partition(self, prefix: str) -> CacheStore:
        partition = copy(self)  # it shares the connections
        partition._key_prefix += prefix
        return partition

    def get_values(self, *keys: str) -> list[bytes | None]:
        cache_keys = [self._key_prefix + key for key in keys]
        values = self._pool.run_operation(lambda cache: cache.get_many(cache_keys))
        return [values.get(key) for key in cache_keys]

    def set_values(self, values: Mapping[str, bytes]) -> None:
        items = {self._key_prefix + key: value for key, value in values.items()}
        failed_keys = self._pool.run_operation(lambda cache: cache.set_many(items, timeout=None))
        if failed_keys:
            raise ConnectionError(f"The cache {self._alias!r} did not store {failed_keys}")

    def try_acquire_lock(self, name: str, ttl: int) -> bool:
        key = self._key_prefix + name
        return bool(self._pool.run_operation(lambda cache: cache.add(key, b"1", ttl)))

    def is_locked(self, name: str, ttl: int) -> bool:
        return self.get_values(name) != [None]

    def run_housekeeping(self) -> None:
        if self._has_used_sliding_window:  # otherwise it does not even need to connect
            self._sliding_window_store.run_housekeeping()

    def close(self) -> None:
        self._pool.close()

    def _count_request[R: CounterRequest](
        self, cache: BaseCache, request: R, increment: bool
    ) -> CounterResult[R]:
        if increment and request.cost > 1:
            # A fixed window has no refund, so a cost that does not fit must not be added.
            result = self._count_request(cache, request, increment=False)
            if not result.has_capacity:
                return result
            cache = _WeightedCache(cache, request.cost)
        usage = Context().run(self._get_usage, cache, request, increment)
        if usage is None or usage["limit"] == 0:
            raise ConnectionError(f"The cache {self._alias!r} did not return a count")
        remaining = request.rate.requests - usage["count"]
        now = time.time()
        return CounterResult(
            request,
            has_capacity=remaining >= 0 if increment else remaining >= (request.cost or 1),
            remaining=max(remaining, 0),
            wait_seconds=max(usage["time_left"], 0) + 1 - now % 1,  # to its last second's end
            timestamp=now,
        )

    def _get_usage(
        self, cache: BaseCache, request: CounterRequest, increment: bool
    ) -> dict[str, int] | None:
        """Call it in a new context: `get_usage` reads `caches`, which is local to a context."""
        caches[getattr(settings, "RATELIMIT_USE_CACHE", "default")] = cache
        client = request.client.encode(errors="backslashreplace").decode()
        # No strings as key or rate: django-ratelimit misparses some, and imports any with a dot.
        usage: dict[str, int] | None = get_usage(
            request=None,
            group=f"{self._key_prefix}{request.counter}.{request.rate.period}:",
            key=lambda _group, _request: client,
            rate=request.rate,
            increment=increment,
        )
        return usage


class _KeyRecordingCache(DummyCache):
    """Records the cache keys that `get_usage` uses, which django-ratelimit does not expose."""

    def __init__(self) -> None:
        super().__init__("", {})
        self.added_keys: list[str] = []

    def add(self, key: str, *args: Any, **kwargs: Any) -> bool:
        self.added_keys.append(key)
        return True


class _WeightedCache(DummyCache):
    """Makes `get_usage`, which counts in steps of 1, add `cost` to the count in `cache`."""

    def __init__(self, cache: BaseCache, cost: int) -> None:
        super().__init__("", {})
        self._cache = cache
        self._cost = cost

    def add(self, key: str, value: Any, *args: Any, **kwargs: Any) -> bool:
        self._cache.add(key, 0, *args, **kwargs)
        return False  # so that `get_usage` calls `incr`

    def incr(self, key: str, delta: int = 1, version: int | None = None) -> int:
        return self._cache.incr(key, self._cost, version)


def _create_cache(alias: str) -> BaseCache:
    """Create a separate instance of the cache `alias`, with our timeout if it accepts one."""
    params: dict[str, Any] = dict(settings.CACHES[alias])
    backend = import_string(params.pop("BACKEND"))
    if issubclass(backend, PyMemcacheCache):
        params["OPTIONS"] = {
            "no_delay": True,
            **params.get("OPTIONS", {}),
            "timeout": STORE_TIMEOUT,
            "connect_timeout": STORE_TIMEOUT,
        }
    cache: BaseCache = backend(params.pop("LOCATION", ""), params)
    return cache
