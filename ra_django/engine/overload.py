"""Overload rules, which refuse a request for its queue time or for too much concurrency."""

from collections.abc import Sequence
from dataclasses import dataclass

from ra_django.engine.counters import CounterRequest, CounterStore, Reservation, get_reservations
from ra_django.engine.decision import LoadSample
from ra_django.engine.leases import ConcurrencyLimiter
from ra_django.rules.client_keys import ALL_CLIENTS, ClientKey
from ra_django.rules.compiled import OverloadRule
from ra_django.rules.identity import ClientIdentity


@dataclass(frozen=True, slots=True, kw_only=True)
class OverloadViolation:
    rule: OverloadRule
    client_key: ClientKey
    threshold: str  # as the log shows it, such as "500 ms" or "4 at once"
    estimated_seconds: float  # until the overload may have passed


@dataclass(slots=True)
class OverloadResult:
    samples: list[LoadSample]
    violations: list[OverloadViolation]  # at most one for each rule
    leases: Sequence[Reservation] = ()

    def find_enforced_violation(self) -> OverloadViolation | None:
        for violation in self.violations:
            if not violation.rule.dry_run:
                return violation
        return None


def get_concurrency_limiter(rule: OverloadRule) -> ConcurrencyLimiter:
    return ConcurrencyLimiter(
        counter=rule.counter,
        max_concurrent=rule.max_concurrent,
        dry_run_group=rule.counter if rule.dry_run else "",
    )


def find_queue_violation(rule: OverloadRule, identity: ClientIdentity) -> OverloadViolation | None:
    """A database with no connection left counts as a queue that is too long."""
    if not rule.max_queue_seconds:
        return None
    queue_seconds = identity.get_total_queue_time() or 0
    if queue_seconds > rule.max_queue_seconds:
        threshold = f"{rule.max_queue_seconds * 1000:.0f} ms"
    elif identity.lacks_database_connection:
        threshold = "database full"
    else:
        return None
    return OverloadViolation(
        rule=rule, client_key=ALL_CLIENTS, threshold=threshold, estimated_seconds=queue_seconds
    )


def check_overload(
    rules: Sequence[OverloadRule], identity: ClientIdentity, store: CounterStore, *, peek: bool
) -> OverloadResult:
    """Check `max_queue_ms` and `at_once`. The caller must refund the result's `leases`."""
    result = OverloadResult(samples=[], violations=[])
    concurrency_samples = []
    for rule in rules:
        if rule.has_conditions and rule.conditions.find_exemption(identity):
            continue
        queue_seconds = identity.get_total_queue_time() if rule.max_queue_seconds else None
        sample = LoadSample(rule, queue_seconds)
        result.samples.append(sample)
        if violation := find_queue_violation(rule, identity):
            result.violations.append(violation)
        elif rule.max_concurrent:
            concurrency_samples.append(sample)
    if concurrency_samples and not result.find_enforced_violation():
        _acquire_leases(result, concurrency_samples, identity, store, peek=peek)
    return result


def _acquire_leases(
    result: OverloadResult,
    samples: Sequence[LoadSample],
    identity: ClientIdentity,
    store: CounterStore,
    *,
    peek: bool,
) -> None:
    """Request a lease for each sample's rule, and record the outcome in `samples` and `result`."""
    sample_by_request: dict[CounterRequest, LoadSample] = {}
    for sample in samples:
        rule = sample.rule
        limiters = [get_concurrency_limiter(rule)]
        if rule.dry_run:  # the requests that it would refuse still run, so it counts them too
            peak_counter = rule.peak_counter
            limiters.append(ConcurrencyLimiter(counter=peak_counter, dry_run_group=peak_counter))
        client_keys = identity.get_client_keys(rule.key, rule.name)
        for limiter in limiters:
            for client_key in client_keys:
                sample_by_request[limiter.create_lease_request(client_key)] = sample

    lease_results = store.consume_quota(list(sample_by_request), peek=peek)
    result.leases = get_reservations(lease_results)
    for lease_result in lease_results:
        sample = sample_by_request[lease_result.request]
        sample.concurrency = lease_result.used
        rule = sample.rule
        if lease_result.has_capacity or any(known.rule is rule for known in result.violations):
            continue
        violation = OverloadViolation(
            rule=rule,
            client_key=ClientKey(lease_result.request.client),
            threshold=f"{rule.max_concurrent} at once",
            estimated_seconds=rule.average_duration,
        )
        result.violations.append(violation)
