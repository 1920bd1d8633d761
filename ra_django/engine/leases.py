"""Concurrency limits. A lease is a counter entry that is refunded when its work ends.

A lease also expires unless it is renewed, so the leases of a killed worker are freed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ra_django.engine.counters import CounterRequest, CounterStore, Reservation, get_reservations
from ra_django.rules.rates import MAX_COUNT, Rate

LEASE_TTL = 6  # seconds


@dataclass(frozen=True, slots=True, kw_only=True)
class ConcurrencyLimiter:
    counter: str
    max_concurrent: int = MAX_COUNT  # for each client; by default it only counts
    lease_ttl: int = LEASE_TTL
    dry_run_group: str = ""

    def create_lease_request(self, client: str = "") -> CounterRequest:
        """Return the request for one lease, to be consumed together with others."""
        return CounterRequest(
            counter=self.counter,
            client=client,
            rate=Rate(self.max_concurrent, self.lease_ttl),
            dry_run_group=self.dry_run_group,
            supports_fixed_window=False,
            is_cacheable=False,
        )

    def acquire_lease(self, store: CounterStore, client: str = "") -> Reservation | None:
        (result,) = store.consume_quota([self.create_lease_request(client)])
        return result.get_reservation() if result.has_capacity else None

    def count_leases(self, store: CounterStore, client: str = "") -> int:
        (result,) = store.consume_quota([self.create_lease_request(client)], peek=True)
        return result.used


def duplicate_leases(store: CounterStore, leases: Sequence[Reservation]) -> list[Reservation]:
    """Acquire a new lease for each of `leases`, even above the maximum.

    The caller then refunds the old ones, so that the work is never without a lease.
    """
    requests = [
        replace(lease.request, rate=Rate(MAX_COUNT, lease.request.rate.period)) for lease in leases
    ]
    return get_reservations(store.consume_quota(requests))
