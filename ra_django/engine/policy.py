"""The admission policy. `decide` is the only path from an identity to a decision."""

from collections.abc import Sequence
from dataclasses import replace

from ra_django.engine.counters import CounterStore, refund_results
from ra_django.engine.decision import Decision, Refusal
from ra_django.engine.limit_requests import LimitResult, RateLimitRequest, extend_waits_to_month_end
from ra_django.engine.maintenance import is_exempt
from ra_django.engine.overload import check_overload, find_queue_violation
from ra_django.engine.penalties import apply_capacity_checks
from ra_django.engine.rate_limits import count_failure, get_limit_requests, refund_success
from ra_django.engine.refusals import (
    create_block_refusal,
    create_limit_refusal,
    create_maintenance_refusal,
    create_overload_refusal,
)
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.overrides import Override
from ra_django.rules.ruleset import MatchedRules


def decide(
    rules: MatchedRules,
    identity: ClientIdentity,
    store: CounterStore,
    now: float,
    *,
    peek: bool = False,
) -> Decision:
    """Check blocks, maintenance windows, overload rules and rate limits, in that order.

    Quota is consumed only if `identity` is admitted, and never with `peek`.
    """
    if rules.applies_site_blocks and (block := rules.overrides.find_site_block(identity, now)):
        return Decision(refusal=create_block_refusal(block))

    active_windows = rules.get_active_windows(now) if rules.windows else ()
    for window in active_windows:
        if not is_exempt(window, identity):
            return Decision(refusal=create_maintenance_refusal(rules, window, identity, store, now))

    check_rules = _check_overload_and_limits if rules.guards else _check_limits
    decision = check_rules(rules, identity, store, now, peek)
    if active_windows:
        decision.exempting_windows = [
            window
            for window in active_windows
            if window.conditions.varies_by_client or window.bypass_token
        ]
    return decision


def apply_response_status(decision: Decision, status: int, store: CounterStore) -> Decision:
    """Count a 4xx as a failure, and refund a presumed success after a 4xx or 5xx."""
    if status < 400:
        return decision
    changed_results = count_failure(decision.results, store) if status < 500 else []
    changed_results += refund_success(decision.results, store)
    changed_by_request = {result.request: result for result in changed_results}
    results = [changed_by_request.get(result.request, result) for result in decision.results]
    return replace(decision, results=results, most_restrictive=_find_most_restrictive(results))


def shed_admitted_request(
    rules: MatchedRules,
    identity: ClientIdentity,
    admission: Decision,
    store: CounterStore,
    now: float,
) -> Decision | None:
    """Refund `admission` and return a refusal, if the identity's load now exceeds a guard's."""
    for sample in admission.load_samples:
        if not sample.rule.dry_run and (violation := find_queue_violation(sample.rule, identity)):
            refund_results(admission.results, store)
            refusal = create_overload_refusal(rules, violation, identity, now)
            return Decision(refusal=refusal, load_samples=admission.load_samples)
    return None


def _check_overload_and_limits(
    rules: MatchedRules, identity: ClientIdentity, store: CounterStore, now: float, peek: bool
) -> Decision:
    """Overload is checked first, so that a request that is shed consumes no quota."""
    overload = check_overload(rules.guards, identity, store, peek=peek)
    if violation := overload.find_enforced_violation():
        refusal = create_overload_refusal(rules, violation, identity, now)
        return Decision(refusal=refusal, load_samples=overload.samples)

    decision = _check_limits(rules, identity, store, now, peek)
    decision.load_samples = overload.samples
    if decision.refusal:
        if overload.leases:
            store.refund_quota(overload.leases)
        return decision
    decision.leases = overload.leases
    for violation in overload.violations:
        refusal = create_overload_refusal(rules, violation, identity, now)
        decision.dry_run_refusals = [*decision.dry_run_refusals, refusal]
    return decision


def _check_limits(
    rules: MatchedRules, identity: ClientIdentity, store: CounterStore, now: float, peek: bool
) -> Decision:
    requests: list[RateLimitRequest] = []
    for limit in rules.limits:
        limit_requests = get_limit_requests(rules, limit, identity, now)
        if isinstance(limit_requests, Override):
            return Decision(refusal=create_block_refusal(limit_requests, limit))
        requests += limit_requests
    if not requests:
        return Decision()

    results = store.consume_quota(requests, peek=peek)
    if rules.uses_calendar_months:
        extend_waits_to_month_end(results)
    if rules.uses_capacity_checks:
        results = apply_capacity_checks(results, store, peek=peek)

    most_restrictive = _find_most_restrictive(results)
    decision = Decision(results, most_restrictive)
    if most_restrictive and not most_restrictive.has_capacity:
        decision.refusal = create_limit_refusal(rules, most_restrictive, identity, results)
        if most_restrictive.should_delay:
            decision.delay_seconds = most_restrictive.wait_seconds
    elif rules.has_dry_run_limits:
        decision.dry_run_refusals = _create_dry_run_refusals(rules, identity, results)
    return decision


def _get_restrictiveness(result: LimitResult) -> tuple[int, float]:
    """Rank a refusal highest, then the least remaining quota, then the longest wait."""
    return -result.remaining if result.has_capacity else 1, result.wait_seconds


def _find_most_restrictive(results: Sequence[LimitResult]) -> LimitResult | None:
    """Return the enforced result that the response headers describe."""
    most_restrictive = None
    for result in results:
        if not result.request.dry_run_group and (
            most_restrictive is None
            or _get_restrictiveness(result) > _get_restrictiveness(most_restrictive)
        ):
            most_restrictive = result
    return most_restrictive


def _create_dry_run_refusals(
    rules: MatchedRules, identity: ClientIdentity, results: Sequence[LimitResult]
) -> list[Refusal]:
    """Return a refusal for each exceeded limit, from its rate with the longest wait."""
    exceeded = [result for result in results if not result.has_capacity]
    if not exceeded:
        return []
    exceeded.sort(key=_get_restrictiveness)
    longest_by_rule = {result.request.rule: result for result in exceeded}
    return [
        create_limit_refusal(rules, result, identity, results)
        for result in longest_by_rule.values()
    ]
