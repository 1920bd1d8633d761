"""Creates the Refusal for each reason to refuse."""

from collections.abc import Sequence

from ra_django.engine.counters import CounterStore
from ra_django.engine.decision import Refusal, RefusalKind
from ra_django.engine.limit_requests import LimitResult, RateLimitRequest, extend_waits_to_month_end
from ra_django.engine.maintenance import is_exempt
from ra_django.engine.overload import OverloadViolation
from ra_django.engine.rate_limits import get_limit_requests
from ra_django.engine.retry_after import add_jitter, compute_retry_after, find_downtime_end
from ra_django.rules.client_keys import ALL_CLIENTS, HASHED_CLIENT_KINDS, ClientKind
from ra_django.rules.compiled import MaintenanceRule, RateLimitRule
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.overrides import Override
from ra_django.rules.ruleset import MatchedRules


def create_block_refusal(block: Override, limit: RateLimitRule | None = None) -> Refusal:
    """`limit` is the limit under which `block` was found, or None for a site-wide block."""
    return Refusal(
        status=403,
        kind=RefusalKind.OVERRIDE,
        rule=limit.name if limit else "",
        rule_id=limit.id if limit else 0,
        client=block.client_key,
    )


def create_maintenance_refusal(
    rules: MatchedRules,
    window: MaintenanceRule,
    identity: ClientIdentity,
    store: CounterStore,
    now: float,
) -> Refusal:
    uses_http_date = window.uses_http_date
    retry = compute_retry_after(rules, identity, now, min_seconds=0, uses_http_date=uses_http_date)
    # A limit that the client has exhausted may outlast the window.
    results = (
        _peek_limits(rules, identity, store, now, min_wait=retry.seconds) if rules.limits else ()
    )
    for result in results:
        if not result.has_capacity and result.timestamp + result.wait_seconds > retry.timestamp:
            retry = compute_retry_after(
                rules,
                identity,
                result.timestamp,
                min_seconds=result.wait_seconds,
                uses_http_date=uses_http_date,
            )
    ends_at = 0.0
    if retry.seconds >= rules.options.max_retry_after:
        applicable = [other for other in rules.windows if not is_exempt(other, identity)]
        ends_at = find_downtime_end(applicable, now, later_than=retry.timestamp) or 0
    return Refusal(
        status=503,
        kind=RefusalKind.WINDOW,
        rule=window.name,
        rule_id=window.id,
        client=identity.address.client_key,
        retry_after=retry.seconds,
        retry_at=retry.timestamp,
        uses_http_date=uses_http_date,
        message=window.message,
        ends_at=ends_at,
    )


def _peek_limits(
    rules: MatchedRules, identity: ClientIdentity, store: CounterStore, now: float, *, min_wait: int
) -> Sequence[LimitResult]:
    """Read the enforced limits that could make `identity` wait for `min_wait` seconds or more."""
    requests: list[RateLimitRequest] = []
    for limit in rules.limits:
        if limit.dry_run or limit.max_wait < min_wait:
            continue
        if identity.can_query_database or not rules.rule_may_query(limit):
            limit_requests = get_limit_requests(rules, limit, identity, now)
            if not isinstance(limit_requests, Override):  # a block has no wait
                requests += limit_requests
    if not requests:
        return ()
    results = store.consume_quota(requests, peek=True)
    extend_waits_to_month_end(results)
    return results


def create_overload_refusal(
    rules: MatchedRules, violation: OverloadViolation, identity: ClientIdentity, now: float
) -> Refusal:
    rule = violation.rule
    min_seconds = min(add_jitter(violation.estimated_seconds), rules.options.max_retry_after)
    retry = compute_retry_after(
        rules, identity, now, min_seconds=min_seconds, uses_http_date=rule.uses_http_date
    )
    is_site_full = violation.client_key == ALL_CLIENTS
    return Refusal(
        status=503 if is_site_full else 429,
        kind=RefusalKind.GUARD,
        rule=rule.name,
        rule_id=rule.id,
        client=identity.address.client_key if is_site_full else violation.client_key,
        retry_after=retry.seconds,
        retry_at=retry.timestamp,
        uses_http_date=rule.uses_http_date,
        message=rule.message,
        rate=violation.threshold,
    )


def create_limit_refusal(
    rules: MatchedRules,
    exceeded: LimitResult,
    identity: ClientIdentity,
    all_results: Sequence[LimitResult] = (),
) -> Refusal:
    """`all_results` are searched for the client's own key, if `exceeded` has another."""
    request = exceeded.request
    limit = request.rule
    # Measured from the store's reply, not from the request's arrival, so a date is never early.
    retry = compute_retry_after(
        rules,
        identity,
        exceeded.timestamp,
        min_seconds=exceeded.wait_seconds,
        uses_http_date=limit.uses_http_date,
    )
    is_site_full = request.client_key == ALL_CLIENTS  # so this client is not at fault
    has_secondary_key = request.is_address_rate or request.client_key.is_composite
    return Refusal(
        status=503 if is_site_full else 429,
        kind=RefusalKind.LIMIT,
        rule=limit.name,
        rule_id=limit.id,
        client=identity.address.client_key if is_site_full else request.client_key,
        retry_after=retry.seconds,
        retry_at=retry.timestamp,
        uses_http_date=limit.uses_http_date,
        message=limit.message,
        rate=str(request.rate),
        secondary_key=_find_secondary_key(limit, all_results) if has_secondary_key else "",
    )


def _find_secondary_key(limit: RateLimitRule, results: Sequence[LimitResult]) -> str:
    for result in results:
        if result.request.counter == limit.counter:
            return result.request.client_key.find_part(ClientKind.USER, *HASHED_CLIENT_KINDS) or ""
    return ""
