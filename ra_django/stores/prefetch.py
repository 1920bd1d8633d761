"""A decorator that consumes a busy counter's quota in batches, and refunds what is unused.

A batch is an ordinary request with a larger cost, whose entry lasts for the period plus the
batch's TTL. It is used only within that TTL, so each request still counts for a whole period.
"""

import threading
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace

from ra_django.engine.counters import (
    CounterRequest,
    CounterResult,
    Reservation,
    RetryMode,
    is_refused,
)
from ra_django.log import log_failure
from ra_django.stores.base import Store
from ra_django.stores.decorator import StoreDecorator
from ra_django.stores.prefetch_sizing import (
    IDLE_TIMEOUT,
    MIN_BUSY_REQUESTS,
    UsageStats,
    get_batch_ttl,
)
from ra_django.stores.sliding_window import MAX_BATCH_TTL
from ra_django.tasks import Scheduler

MAX_TRACKED_COUNTERS = 4096


@dataclass(slots=True, kw_only=True)
class _Batch:
    request: CounterRequest
    unused_cost: int
    expires_at: float  # of its log entry, by the store's clock
    resets_at: float  # when the counter's oldest entry expires, by this host's clock
    usable_until: float  # by the scheduler's clock
    last_used_at: float


class PrefetchingStore(StoreDecorator):
    def __init__(self, inner: Store, scheduler: Scheduler) -> None:
        super().__init__(inner)
        self._clock = scheduler.clock
        self._refund_task = scheduler.create_task("prefetch", self._refund_idle_batches)
        self._lock = threading.Lock()  # for the three collections below
        self._stats: dict[str, UsageStats] = {}  # by counter name
        self._batches: dict[str, _Batch] = {}  # by counter name
        self._pending_refunds: list[Reservation] = []

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        if peek:
            self._refund_batches({request.name for request in requests})
            return self.inner.consume_quota(requests, peek=True, require_current=require_current)
        if self._batches and (results := self._consume_all_from_batches(requests)):
            return results
        for request in requests:
            if request.can_prefetch:
                return self._consume_and_prefetch(requests, require_current)
        return self.inner.consume_quota(requests, require_current=require_current)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        names = {request.name for request in requests}
        with self._lock:
            self._pop_pending_refunds(names)
            for name in names:
                self._batches.pop(name, None)
                self._stats.pop(name, None)
        self.inner.reset_counters(requests)

    def run_housekeeping(self) -> None:
        cutoff = self._clock() - 2 * MAX_BATCH_TTL
        with self._lock:
            self._stats = {
                name: stats
                for name, stats in self._stats.items()
                if stats.started_at > cutoff or name in self._batches
            }
        self.inner.run_housekeeping()

    def flush_refunds(self, timeout: float) -> None:
        if self._batches or self._pending_refunds:
            with self._lock:
                for name in list(self._batches):
                    self._end_batch(name)
            self._refund_task.schedule_run()
            self._refund_task.wait_until_idle(timeout)

    def _consume_all_from_batches[R: CounterRequest](
        self, requests: Sequence[R]
    ) -> list[CounterResult[R]] | None:
        """Consume nothing and return None unless each request is covered by a batch."""
        now = self._clock()
        results: list[CounterResult[R]] = []
        with self._lock:
            for request in requests:
                if not (result := self._consume_from_batch(request, now)):
                    self._return_to_batches(results)
                    return None
                results.append(result)
        return results

    def _consume_and_prefetch[R: CounterRequest](
        self, requests: Sequence[R], require_current: Sequence[R]
    ) -> list[CounterResult[R]]:
        """Consume from batches where possible, and send the other requests to the store."""
        now = self._clock()
        with self._lock:
            batch_results = [self._consume_from_batch(request, now) for request in requests]
            uncovered = [
                request
                for request, result in zip(requests, batch_results, strict=True)
                if not result
            ]
            enlarged = [self._enlarge_to_batch(request, now) for request in uncovered]
        try:
            store_results = (
                self._consume_from_store(enlarged, uncovered, require_current) if uncovered else []
            )
        except BaseException:
            with self._lock:
                self._return_to_batches(filter(None, batch_results))
            raise
        with self._lock:
            if is_refused(store_results):
                self._return_to_batches(filter(None, batch_results))
            for request, store_result in zip(uncovered, store_results, strict=True):
                self._record_store_result(request, store_result, now)
                store_result.request = request
        remaining_results = iter(store_results)
        return [result or next(remaining_results) for result in batch_results]

    def _consume_from_store[R: CounterRequest](
        self, enlarged: Sequence[R], originals: Sequence[R], require_current: Sequence[R]
    ) -> list[CounterResult[R]]:
        """Consume `enlarged`. If a batch may have caused a refusal, retry with `originals`."""
        if require_current:
            pairs = zip(enlarged, originals, strict=True)
            require_current = [
                request for request, original in pairs if original in require_current
            ]
        results = self.inner.consume_quota(enlarged, require_current=require_current)
        if not is_refused(results):
            return results
        exhausted_names = {result.request.name for result in results if not result.has_capacity}
        was_too_large = any(
            request.name in exhausted_names and request not in originals for request in enlarged
        )
        was_refunded = self._refund_batches(exhausted_names)
        return self.inner.consume_quota(originals) if was_refunded or was_too_large else results

    def _refund_batches(self, names: Container[str]) -> bool:
        """End the batches of the counters `names`. Return whether anything was refunded."""
        if not (self._batches or self._pending_refunds):
            return False
        with self._lock:
            for name in [name for name in self._batches if name in names]:
                self._end_batch(name)
            refunds = self._pop_pending_refunds(names)
        if refunds:
            self.inner.refund_quota(refunds)
        return bool(refunds)

    def _refund_idle_batches(self) -> None:
        now = self._clock()
        with self._lock:
            for name, batch in list(self._batches.items()):
                if now >= min(batch.usable_until, batch.last_used_at + IDLE_TIMEOUT):
                    self._end_batch(name)
            refunds = self._pending_refunds
            self._pending_refunds = []
        try:
            if refunds:
                self.inner.refund_quota(refunds)
        except Exception as error:
            log_failure("batch", "Could not refund unused prefetched quota", error)
        if self._batches:
            self._refund_task.schedule_run(IDLE_TIMEOUT)

    # The caller of each method below holds `_lock`.

    def _consume_from_batch[R: CounterRequest](
        self, request: R, now: float
    ) -> CounterResult[R] | None:
        batch = self._batches.get(request.name)
        stats = self._stats.get(request.name)
        if not (batch and stats and request.can_prefetch and now < batch.usable_until):
            return None
        if request.cost > batch.unused_cost or request.rate.requests != stats.limit:
            return None
        batch.unused_cost -= request.cost
        batch.last_used_at = now
        stats.record_request(request.cost)
        timestamp = time.time()
        wait_seconds = max(batch.resets_at - timestamp, 0)
        return CounterResult(
            request, True, stats.remaining, wait_seconds, timestamp, batch.expires_at
        )

    def _return_to_batches[R: CounterRequest](self, results: Iterable[CounterResult[R]]) -> None:
        """Undo `_consume_from_batch`, and update `results` to show that nothing was consumed."""
        for result in results:
            request = result.request
            batch = self._batches.get(request.name)
            if batch and batch.expires_at == result.expires_at:
                batch.unused_cost += request.cost
                self._stats[request.name].record_request(-request.cost)
            else:  # the batch has ended since
                self._pending_refunds.append(result.get_reservation())
                self._refund_task.schedule_run(IDLE_TIMEOUT)
            result.remaining += request.cost
            result.expires_at = 0

    def _enlarge_to_batch[R: CounterRequest](self, request: R, now: float) -> R:
        """Return a request for a whole batch if the counter is busy, and otherwise `request`."""
        stats = self._stats.get(request.name)
        if not (stats and request.can_prefetch and request.rate.requests == stats.limit):
            return request
        if not (batch_cost := stats.get_batch_cost(request, now)):
            return request
        stats.request_count = 0  # so that other threads do not prefetch at the same time
        ttl = request.rate.period + get_batch_ttl(request)
        return replace(request, cost=batch_cost, ttl=ttl, retry_mode=RetryMode.NONE)

    def _record_store_result[R: CounterRequest](
        self, request: R, result: CounterResult[R], now: float
    ) -> None:
        """Keep any batch in `result`, update the statistics, and correct `result.remaining`."""
        name = request.name
        is_batch = result.request is not request
        stats = self._stats.get(name)
        if not (result.expires_at and request.can_prefetch):
            if is_batch and stats:  # another limit refused, so the next request prefetches
                stats.request_count = MIN_BUSY_REQUESTS
            return
        if is_batch:
            self._start_batch(request, result, now)
        if batch := self._batches.get(name):
            result.remaining += batch.unused_cost

        limit = request.rate.requests
        other_workers_rate = 0.0
        if stats and stats.limit == limit:
            stats.record_store_result(request.cost, result.remaining, now)
            other_workers_rate = stats.other_workers_rate
        if stats:
            should_restart = stats.limit != limit or now - stats.started_at > get_batch_ttl(request)
        else:
            should_restart = len(self._stats) < MAX_TRACKED_COUNTERS
        if is_batch or should_restart:
            self._stats[name] = UsageStats(
                limit=limit,
                started_at=now,
                initial_remaining=result.remaining,
                remaining=result.remaining,
                other_workers_rate=other_workers_rate,
            )

    def _start_batch[R: CounterRequest](
        self, request: R, result: CounterResult[R], now: float
    ) -> None:
        self._end_batch(request.name)
        self._batches[request.name] = _Batch(
            request=result.request,
            unused_cost=result.request.cost - request.cost,
            expires_at=result.expires_at,
            resets_at=result.timestamp + result.wait_seconds,
            usable_until=now + get_batch_ttl(request),
            last_used_at=now,
        )
        self._refund_task.schedule_run(IDLE_TIMEOUT)

    def _end_batch(self, name: str) -> None:
        batch = self._batches.pop(name, None)
        if batch and batch.unused_cost:
            refund = Reservation(batch.request, cost=batch.unused_cost, expires_at=batch.expires_at)
            self._pending_refunds.append(refund)

    def _pop_pending_refunds(self, names: Container[str]) -> list[Reservation]:
        refunds = self._pending_refunds
        self._pending_refunds = [refund for refund in refunds if refund.request.name not in names]
        return [refund for refund in refunds if refund.request.name in names]
