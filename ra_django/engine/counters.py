"""The interface between the policy and a store: requests, results and reservations."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol

from ra_django.rules.rates import Rate

# A rate with a lower count is never prefetched, so each of its requests goes to the store.
MIN_PREFETCH_COUNT = 1000


class RetryMode(IntEnum):
    """What a store does for a refused request. The Redis script uses the same numbers."""

    NONE = 0  # report the time until there is capacity
    RESERVE = 1  # reserve a retry slot, so that parallel clients do not all return together
    DELAY_OR_RESERVE = 2  # as RESERVE, unless capacity is so near that a short delay will do


class Persistence(IntEnum):
    """When a counter has a record in the database, from which a store's log can be restored."""

    NONE = 0
    NEAR_LIMIT = 1  # a daily rate, once the client has used a significant part of it
    ON_USE = 2  # a penalty, or a count of failures, which few clients have
    QUOTA = 3  # a rate whose period exceeds a day. Its record is the sum of all usage


@dataclass(slots=True, eq=False, kw_only=True)
class CounterRequest:
    """An operation on one client's counter. It holds only what a store needs."""

    counter: str
    client: str
    rate: Rate
    cost: int = 1  # at most `rate.requests`; 0 requires capacity for 1 and consumes nothing
    ttl: float = 0  # seconds for which the cost counts; 0 means `rate.period`
    period_name: str = ""  # replaces `rate.period` in `name`
    # A request in a dry-run group refuses nothing outside it. The group is consumed only if all
    # of its requests, and all enforced requests, have capacity.
    dry_run_group: str = ""
    retry_mode: RetryMode = RetryMode.NONE
    supports_fixed_window: bool = True  # False if the counter ever takes a refund
    persistence: Persistence = Persistence.NONE
    is_cacheable: bool = True  # False if another worker may free capacity at any moment
    name: str = field(init=False)  # the log's key in every release
    can_prefetch: bool = field(init=False)

    def __post_init__(self) -> None:
        self.name = f"{self.counter}.{self.period_name or self.rate.period}:{self.client}"
        self.can_prefetch = (
            self.rate.requests >= MIN_PREFETCH_COUNT
            and self.cost > 0
            and self.is_cacheable
            and not (self.dry_run_group or self.ttl)
        )


@dataclass(frozen=True, slots=True, eq=False)
class Reservation:
    """Consumed quota that can be refunded.

    `expires_at` identifies the log entry. Refunding another entry could free capacity too early.
    """

    request: CounterRequest
    cost: int
    expires_at: float  # by the store's clock


@dataclass(slots=True)
class CounterResult[R: CounterRequest]:
    request: R
    has_capacity: bool  # the cost was consumed only if the other requests had capacity too
    remaining: int
    wait_seconds: float  # until there is capacity; if there already is, until there is more
    timestamp: float  # when the store replied, by this host's clock
    expires_at: float = 0  # when the consumed cost expires; 0 if nothing was consumed
    is_retry_reserved: bool = False  # `wait_seconds` leads to a slot for this request alone
    should_delay: bool = False  # no slot was reserved, because capacity is near

    @property
    def used(self) -> int:
        return self.request.rate.requests - self.remaining

    def get_reservation(self) -> Reservation:
        return Reservation(self.request, cost=self.request.cost, expires_at=self.expires_at)


def is_refused[R: CounterRequest](results: Iterable[CounterResult[R]]) -> bool:
    """Return whether any enforced request lacked capacity."""
    return not all(result.has_capacity or result.request.dry_run_group for result in results)


def get_reservations[R: CounterRequest](results: Iterable[CounterResult[R]]) -> list[Reservation]:
    """Return a reservation for each request whose cost was consumed."""
    return [result.get_reservation() for result in results if result.expires_at]


class CounterStore(Protocol):
    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False
    ) -> list[CounterResult[R]]:
        """Atomically consume all of `requests` or none. With `peek`, consume nothing."""

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        """Refund each reservation, which must not be refunded again. Expired ones are ignored."""

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        """Set the counters that `requests` name to zero."""


def refund_results[R: CounterRequest](
    results: Iterable[CounterResult[R]], store: CounterStore
) -> None:
    """Refund whatever `results` consumed. If that is nothing, `store` is not called."""
    if reservations := get_reservations(results):
        store.refund_quota(reservations)
