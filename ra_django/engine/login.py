"""The policy for a password check.

A limit with the key `account` counts failures. A check in progress may still become one, so it
holds a lease until its outcome is known, and there are only as many leases as failures remain.
"""

from collections.abc import Sequence

from ra_django.engine.counters import (
    CounterRequest,
    CounterResult,
    CounterStore,
    get_reservations,
    is_refused,
)
from ra_django.engine.decision import Decision
from ra_django.engine.leases import ConcurrencyLimiter
from ra_django.engine.limit_requests import LimitResult
from ra_django.engine.policy import decide
from ra_django.engine.refusals import create_limit_refusal
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.ruleset import MatchedRules

# These leases are not renewed, so this is how long those of a killed worker last.
LOGIN_LEASE_TTL = 60
# The Retry-After when quota remains, but checks in progress have leased all of it.
CONTENTION_RETRY_AFTER = 1


def decide_with_leases(
    rules: MatchedRules, identity: ClientIdentity, store: CounterStore, now: float
) -> Decision:
    """Call `decide`, and lease one failure from each rate. The caller must refund the leases."""
    decision = decide(rules, identity, store, now)
    enforced = [result for result in decision.results if not result.request.dry_run_group]
    if decision.refusal or not enforced:
        return decision

    # The rates are read again in the same atomic call, in case another check has just failed.
    lease_requests = [_create_lease_request(result) for result in enforced]
    results = store.consume_quota([*lease_requests, *(result.request for result in enforced)])
    leases = results[: len(enforced)]
    rechecks = results[len(enforced) :]
    for first_result, lease, recheck in zip(enforced, leases, rechecks, strict=True):
        new_failure_count = first_result.remaining - recheck.remaining
        if lease.has_capacity and recheck.has_capacity and lease.remaining >= new_failure_count:
            continue
        if not is_refused(results):
            store.refund_quota(get_reservations(leases))
        if not recheck.has_capacity:  # the quota is now exhausted, which has a longer wait
            return decide_with_leases(rules, identity, store, now)
        contended = CounterResult(
            first_result.request,
            has_capacity=False,
            remaining=0,
            wait_seconds=CONTENTION_RETRY_AFTER,
            timestamp=recheck.timestamp,
        )
        return _create_contention_decision(rules, identity, decision.results, contended)
    decision.leases = get_reservations(leases)
    return decision


def _create_lease_request(result: LimitResult) -> CounterRequest:
    request = result.request
    limiter = ConcurrencyLimiter(
        counter=f"{request.counter}i{request.rate.period}",
        max_concurrent=result.remaining,
        lease_ttl=LOGIN_LEASE_TTL,
    )
    return limiter.create_lease_request(request.client)


def _create_contention_decision(
    rules: MatchedRules,
    identity: ClientIdentity,
    results: Sequence[LimitResult],
    contended: LimitResult,
) -> Decision:
    refusal = create_limit_refusal(rules, contended, identity)
    return Decision(results=results, most_restrictive=contended, refusal=refusal)
