"""Decides how much quota a worker may prefetch, from what it has seen of one counter."""

from dataclasses import dataclass

from ra_django.engine.counters import CounterRequest
from ra_django.stores.sliding_window import MAX_BATCH_TTL

# A worker prefetches only after this many requests with no idle time between them.
MIN_BUSY_REQUESTS = 8
MIN_BATCH_REQUESTS = 4
MAX_BATCH_COST = 256
# This fraction of a quota is never prefetched, so an unused batch cannot cause a refusal.
RESERVE_FRACTION = 1 / 5
# A batch is refunded after this many idle seconds. uvicorn exits on a signal, without running
# atexit, 0.1 s after its last response.
IDLE_TIMEOUT = 0.035


def get_batch_ttl(request: CounterRequest) -> float:
    """Return the seconds for which a batch may be used."""
    return min(request.rate.period / 20, MAX_BATCH_TTL)


@dataclass(slots=True, kw_only=True)
class UsageStats:
    """One worker's view of one counter since `started_at`."""

    limit: int
    started_at: float
    initial_remaining: int
    remaining: int  # includes the unused part of this worker's batch
    request_count: int = 0
    consumed: int = 0
    other_workers_rate: float = 0  # cost per second

    def record_request(self, cost: int) -> None:
        self.request_count += 1
        self.consumed += cost
        self.remaining -= cost

    def record_store_result(self, cost: int, remaining: int, now: float) -> None:
        """Record a request that reached the store, which showed that `remaining` is left."""
        self.record_request(cost)
        consumed_by_others = max(self.initial_remaining - self.consumed - remaining, 0)
        self.other_workers_rate = consumed_by_others / max(now - self.started_at, 1e-3)
        self.remaining = remaining

    def get_batch_cost(self, request: CounterRequest, now: float) -> int:
        """Return the cost to prefetch, a multiple of `request.cost`, or 0 to prefetch nothing."""
        if self.request_count < MIN_BUSY_REQUESTS:
            return 0
        batch_ttl = get_batch_ttl(request)
        elapsed = max(now - self.started_at, 1e-6)
        if elapsed > min(2 * batch_ttl, self.request_count * IDLE_TIMEOUT):
            return 0
        # Exclude the reserve, and what other workers will consume within three batch TTLs.
        others_usage = self.other_workers_rate * 3 * batch_ttl
        available = self.remaining - self.limit * RESERVE_FRACTION - others_usage
        # 80% of the expected usage, because refunding a surplus costs a round trip too.
        own_usage = self.consumed * min(2, 0.8 * batch_ttl / elapsed)
        batch_requests = int(min(own_usage, MAX_BATCH_COST, available / 8)) // request.cost
        return batch_requests * request.cost if batch_requests >= MIN_BATCH_REQUESTS else 0
