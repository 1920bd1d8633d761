"""What a rate limit consumes for an identity, before the view runs and after it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from ra_django.engine.counters import CounterStore, RetryMode, refund_results
from ra_django.engine.limit_requests import (
    CapacityCheck,
    LimitResult,
    PeakRequest,
    RateLimitRequest,
    extend_waits_to_month_end,
)
from ra_django.engine.quotas import ClientQuota
from ra_django.rules.calendar_periods import Month, get_month
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.keys import KeyKind
from ra_django.rules.overrides import Override
from ra_django.rules.plans import Plan, PlanSelector
from ra_django.rules.ruleset import MatchedRules
from ra_django.rules.schema import CountMode


def get_limit_requests(
    rules: MatchedRules, limit: RateLimitRule, identity: ClientIdentity, now: float
) -> list[RateLimitRequest] | Override:
    """Return the counter requests of `limit` for `identity`, or the override that blocks it.

    The list may be shared between requests, so it must not be modified.
    """
    if limit.has_conditions and limit.conditions.find_exemption(identity):
        return []
    address = identity.address
    client_keys: tuple[ClientKey, ...] = (address.client_key,)
    if limit.key.kind is not KeyKind.IP:
        client_keys = identity.get_client_keys(limit.key, limit.name)
    plan = limit.default_plan
    if limit.plan_selector:
        plan = _select_plan(limit.plan_selector, identity, client_keys, now)

    override = None
    if not rules.overrides.is_empty:
        override = rules.overrides.find_override(limit, plan, client_keys, identity, now)
    if override and override.is_block:
        if not rules.is_admin_path:
            return [] if limit.dry_run else override
        override = None

    # Requests from unknown addresses share one address rate. A client that code has named has no
    # address, and sharing the rate among logins would let one attacker lock everybody out.
    has_address_rate = limit.address_rates and (
        address.text or (identity.is_remote and not limit.is_login_limit)
    )
    requests = _create_cached_requests(
        limit,
        plan,
        client_keys,
        override,
        address.client_key if has_address_rate else None,
        get_month(now, limit.time_zone) if rules.uses_calendar_months else None,
        rules.costs.get(limit, 1) if rules.costs else 1,
        identity.is_preflight,
        identity.can_reserve_retry,
        identity.can_delay,
    )
    if limit.needs_user and identity.user and identity.user.is_password_authenticated:
        return [*requests, *_create_anonymous_checks(rules, limit, identity, now)]
    return requests


def _select_plan(
    selector: PlanSelector, identity: ClientIdentity, client_keys: tuple[ClientKey, ...], now: float
) -> Plan:
    # The plan belongs to a user or an API key. Several users may share any other client key.
    user_key = None
    if client_keys[0].kind not in (ClientKind.USER, ClientKind.API_KEY) and identity.user:
        user_key = identity.user.client_key
    # The Python API may know less about a client than a request does, so it is cached apart.
    return selector.select_plan(identity, (client_keys, user_key, type(identity).__name__), now)


@lru_cache(4096)
def _create_cached_requests(
    rule: RateLimitRule,
    plan: Plan,
    client_keys: tuple[ClientKey, ...],
    override: Override | None,
    address_key: ClientKey | None,
    month: Month | None,
    cost: int,
    is_preflight: bool,
    can_reserve_retry: bool,
    can_delay: bool,
    /,
) -> list[RateLimitRequest]:
    """The parameters are the cache key. They are positional because every request builds it."""
    quota = ClientQuota(
        rule=rule,
        plan=plan,
        client_keys=client_keys,
        override=override,
        address_key=address_key,
        month=month,
    )
    retry_mode = RetryMode.NONE
    if can_reserve_retry:
        retry_mode = RetryMode.DELAY_OR_RESERVE if can_delay else RetryMode.RESERVE
    requests = quota.create_rate_and_penalty_requests(
        cost=cost, is_preflight=is_preflight, retry_mode=retry_mode
    )
    return [*requests, *quota.create_peak_requests(requests)]


def _create_anonymous_checks(
    rules: MatchedRules, limit: RateLimitRule, identity: ClientIdentity, now: float
) -> list[RateLimitRequest]:
    """Return checks that refuse a correct password whenever a wrong one would be refused.

    Wrong passwords are counted by address. If the correct one passed once the address is over
    its limit, the response would reveal it.
    """
    anonymous = ClientIdentity(
        address=identity.address, is_remote=identity.is_remote, is_ip_trusted=identity.is_ip_trusted
    )
    requests = get_limit_requests(rules, limit, anonymous, now)
    if isinstance(requests, Override):
        return []
    return [
        request
        if isinstance(request, CapacityCheck)
        else CapacityCheck.derive_from(request, parent_request=request, cost=0)
        for request in requests
        if not isinstance(request, PeakRequest)
    ]


def count_failure(results: Sequence[LimitResult], store: CounterStore) -> list[LimitResult]:
    """Consume 1 for each request that was only checked. Return the results that changed."""
    exceeded_rules = {result.request.rule for result in results if not result.has_capacity}
    checked_requests = [
        request
        for request in (result.request for result in results)
        if request.cost == 0
        and (request.rule not in exceeded_rules or isinstance(request, PeakRequest))
    ]
    if not checked_requests:
        return []
    # Each is its own dry-run group, so that one that has filled since does not stop the others.
    new_results = store.consume_quota(
        [replace(request, cost=1, dry_run_group=request.name) for request in checked_requests]
    )
    extend_waits_to_month_end(new_results)
    return [
        replace(result, request=request, has_capacity=True)
        for request, result in zip(checked_requests, new_results, strict=True)
    ]


def select_presumed_successes(results: Sequence[LimitResult]) -> list[LimitResult]:
    """Return the results that were consumed under a limit that counts only successes."""
    return [
        result
        for result in results
        if result.expires_at
        and result.request.rule.count_mode is CountMode.SUCCESSES
        and not result.request.is_address_rate
    ]


def refund_success(results: Sequence[LimitResult], store: CounterStore) -> list[LimitResult]:
    """Refund the limits that count only successes. Return the results that changed."""
    refunded = select_presumed_successes(results)
    refund_results(refunded, store)
    return [
        replace(result, remaining=result.remaining + result.request.cost) for result in refunded
    ]
