"""The counter requests that a rate limit makes, with what the policy must know about each."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from ra_django.engine.counters import CounterRequest, CounterResult
from ra_django.rules.calendar_periods import Month
from ra_django.rules.client_keys import ClientKey
from ra_django.rules.compiled import RateLimitRule

# No wait is shorter, since 0 would tell a client to retry at once.
MIN_WAIT_SECONDS = 0.001


@dataclass(slots=True, eq=False, kw_only=True)
class RateLimitRequest(CounterRequest):
    """Counts one client against one of a limit's rates."""

    rule: RateLimitRule
    client_key: ClientKey
    plan_name: str = ""
    month: Month | None = None  # set for a rate per calendar month
    is_address_rate: bool = False

    @classmethod
    def derive_from(cls, request: RateLimitRequest, **changes: Any) -> Self:
        """Create an instance of this class with the fields of `request`, and `changes`."""
        values = {name: getattr(request, name) for name in _INIT_FIELD_NAMES}
        return cls(**values | changes)


_INIT_FIELD_NAMES = [field.name for field in fields(RateLimitRequest) if field.init]


@dataclass(slots=True, eq=False, kw_only=True)
class PeakRequest(RateLimitRequest):
    """Counts a dry-run limit's client with no maximum, to measure how far above the rate it is."""


@dataclass(slots=True, eq=False, kw_only=True)
class CapacityCheck(RateLimitRequest):
    """Consumes nothing. If it lacks capacity, `parent_request` is refused."""

    parent_request: RateLimitRequest


@dataclass(slots=True, eq=False, kw_only=True)
class PenaltyCheck(CapacityCheck):
    """Lacks capacity while the client of `parent_request` has an active penalty."""


type LimitResult = CounterResult[RateLimitRequest]


def extend_waits_to_month_end(results: Sequence[LimitResult]) -> None:
    """Correct the waits of monthly rates in place, since a store has no calendar."""
    for result in results:
        if month := result.request.month:
            result.wait_seconds = max(month.end - result.timestamp, MIN_WAIT_SECONDS)
