"""Escalating penalties for clients that exceed a rate limit.

An active penalty is the only entry of a counter with capacity 1. So when parallel requests exceed
the limit, exactly one starts the penalty, and later requests cannot extend it. Each step has a
violation counter, whose entry shows that the step was reached.
"""

from collections.abc import Sequence
from dataclasses import replace

from ra_django.engine.counters import CounterRequest, CounterResult, CounterStore, Persistence
from ra_django.engine.limit_requests import (
    CapacityCheck,
    LimitResult,
    PenaltyCheck,
    RateLimitRequest,
)
from ra_django.rules.durations import DAY, MAX_PENALTY_STEPS
from ra_django.rules.rates import MAX_COUNT, Rate

# A violation is remembered for this many seconds after its penalty ends.
VIOLATION_TTL = DAY

# Counters are written under this period name, so that editing the steps releases nobody.
_PERIOD_NAME = "penalty"
# Version 0.2.0 stored them under their period in seconds, which the empty name selects.
_READ_PERIOD_NAMES = (_PERIOD_NAME, "")


class PenaltyTracker:
    """Tracks the penalty of the client that `request` counts."""

    def __init__(self, request: RateLimitRequest) -> None:
        self._request = request
        self._rule = request.rule
        # A separate counter, so that a dry run's penalties do not apply once it is enforced.
        suffix = "op" if self._rule.dry_run else "p"
        self._counter = request.counter + suffix

    def create_checks(self) -> list[PenaltyCheck]:
        return [self._create_check(period_name) for period_name in _READ_PERIOD_NAMES]

    def list_counters(self) -> list[CounterRequest]:
        """Return a request for each counter that may hold the penalty or a violation."""
        return [*self.create_checks(), *self._list_violation_counters(range(MAX_PENALTY_STEPS))]

    def start_penalty(self, store: CounterStore, *, min_seconds: float) -> LimitResult:
        """Start the next step's penalty, and return its check's result.

        It lasts at least `min_seconds`, which is the rate's own wait. A client that retried
        after a shorter penalty would exceed the rate again, and be given the next step.
        """
        step = self._find_next_step(store)
        seconds = min(max(self._rule.penalty_steps[step], min_seconds), self._rule.max_wait)
        check = self._create_check(_PERIOD_NAME)
        penalty = replace(check, cost=1, ttl=seconds, dry_run_group="")
        violation = self._create_violation_request(step, _PERIOD_NAME)
        violation = replace(violation, ttl=seconds + VIOLATION_TTL)
        result, _violation_result = store.consume_quota([penalty, violation])
        return _create_refusal_result(check, result.wait_seconds, result.timestamp)

    def _find_next_step(self, store: CounterStore) -> int:
        last_step = len(self._rule.penalty_steps) - 1
        step_by_request = {
            request: step
            for step in range(last_step + 1)
            for request in self._list_violation_counters([step])
        }
        results = store.consume_quota(list(step_by_request), peek=True)
        reached_steps = [step_by_request[result.request] for result in results if result.used]
        return min(max(reached_steps, default=-1) + 1, last_step)

    def _create_check(self, period_name: str) -> PenaltyCheck:
        return PenaltyCheck.derive_from(
            self._request,
            parent_request=self._request,
            counter=self._counter,
            period_name=period_name,
            rate=Rate(1, self._rule.max_wait),
            cost=0,
            month=None,
            persistence=Persistence.ON_USE if self._rule.max_wait >= DAY else Persistence.NONE,
        )

    def _list_violation_counters(self, steps: Sequence[int]) -> list[CounterRequest]:
        return [
            self._create_violation_request(step, period_name)
            for step in steps
            for period_name in _READ_PERIOD_NAMES
        ]

    def _create_violation_request(self, step: int, period_name: str) -> CounterRequest:
        return CounterRequest(
            counter=f"{self._counter}{step}",
            client=self._request.client,
            rate=Rate(MAX_COUNT, self._rule.max_wait + VIOLATION_TTL),
            period_name=period_name,
            supports_fixed_window=False,
            persistence=Persistence.ON_USE,
        )


def apply_capacity_checks(
    results: Sequence[LimitResult], store: CounterStore, *, peek: bool
) -> list[LimitResult]:
    """Start the penalties that are due, and refuse each request whose check failed.

    The returned results include no checks. With `peek`, no penalty is started.
    """
    if all(result.has_capacity for result in results):
        return [result for result in results if not isinstance(result.request, CapacityCheck)]

    rate_results: dict[RateLimitRequest, LimitResult] = {}
    penalty_results: dict[RateLimitRequest, list[LimitResult]] = {}
    for result in results:
        request = result.request
        if isinstance(request, PenaltyCheck):
            penalty_results.setdefault(request.parent_request, []).append(result)
        elif not isinstance(request, CapacityCheck):
            rate_results[request] = result
        elif not result.has_capacity:
            rate_results[request.parent_request] = replace(result, request=request.parent_request)

    for parent, check_results in penalty_results.items():
        waits = [
            result.wait_seconds
            for request, result in rate_results.items()
            if not result.has_capacity and _has_same_counter(request, parent)
        ]
        active_penalties = [result for result in check_results if not result.has_capacity]
        if waits and not active_penalties and not peek:
            active_penalties = [PenaltyTracker(parent).start_penalty(store, min_seconds=max(waits))]
        if active_penalties:
            waits += [result.wait_seconds for result in active_penalties]
            timestamp = active_penalties[0].timestamp
            rate_results[parent] = _create_refusal_result(parent, max(waits), timestamp)
    # Recording expects the results of one rule to be adjacent.
    return sorted(rate_results.values(), key=lambda result: result.request.rule.name)


def _has_same_counter(first: RateLimitRequest, second: RateLimitRequest) -> bool:
    """Return whether two requests differ at most in their rate."""
    return first.counter == second.counter and first.client == second.client


def _create_refusal_result(
    request: RateLimitRequest, wait_seconds: float, timestamp: float
) -> LimitResult:
    return CounterResult(
        request, has_capacity=False, remaining=0, wait_seconds=wait_seconds, timestamp=timestamp
    )
