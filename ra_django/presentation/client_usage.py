"""A particular client's usage under each limit, and resetting it."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from ra_django.engine.counters import CounterRequest, CounterStore
from ra_django.engine.limit_requests import (
    LimitResult,
    PenaltyCheck,
    RateLimitRequest,
    extend_waits_to_month_end,
)
from ra_django.engine.penalties import PenaltyTracker
from ra_django.engine.quotas import ClientQuota
from ra_django.http.user_identity import UserIdentity, create_user
from ra_django.presentation.client_lookup import ClientProfile
from ra_django.rules.addresses import Address
from ra_django.rules.calendar_periods import get_month
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.identity import ClientIdentity, User
from ra_django.rules.overrides import Override
from ra_django.rules.plans import Plan
from ra_django.rules.rates import MAX_COUNT, Rate
from ra_django.rules.ruleset import RuleSet

# Few enough requests for a remote store to reply within its timeout.
_STORE_BATCH_SIZE = 250


@dataclass(kw_only=True)
class ClientUsage:
    """One client under one limit. If `limit` is None, `override` blocks it from the whole site."""

    client_key: ClientKey
    limit: RateLimitRule | None = None
    plan: Plan | None = None
    is_plan_guessed: bool = False
    override: Override | None = None
    results: list[LimitResult] = field(default_factory=list)

    @property
    def rate_results(self) -> list[LimitResult]:
        return [result for result in self.results if not isinstance(result.request, PenaltyCheck)]

    @property
    def penalty_seconds(self) -> float:
        """How long its active penalty still lasts, or 0."""
        return _get_longest_wait(
            result for result in self.results if isinstance(result.request, PenaltyCheck)
        )

    @property
    def wait_seconds(self) -> float:
        return _get_longest_wait(self.results)

    @property
    def is_blocked(self) -> bool:
        return bool(self.override and self.override.is_block)

    @property
    def is_refused(self) -> bool:
        is_dry_run = self.limit is not None and self.limit.dry_run
        return not is_dry_run and (self.is_blocked or self.wait_seconds > 0)

    @property
    def has_usage(self) -> bool:
        return any(result.used > 0 for result in self.results)

    @property
    def matches_limit_key(self) -> bool:
        """Whether the limit's key produces this kind of client, rather than falling back to it."""
        if self.limit is None or self.client_key.is_composite:
            return False
        return self.limit.key.produces_client_kind(self.client_key.kind)


def read_usages(
    rule_set: RuleSet,
    store: CounterStore,
    client_keys: Iterable[str],
    now: float,
    profile: ClientProfile | None = None,
) -> list[ClientUsage]:
    """Return the usage of each client key under each limit that can count it.

    `profile` is the client that the operator looked up, which tells the plan.
    """
    usages = []
    usage_by_request: dict[RateLimitRequest, ClientUsage] = {}
    for client_key in map(ClientKey, client_keys):
        identity = _create_identity(client_key, profile)
        site_block = rule_set.overrides.find_site_block(identity, now)
        if site_block:
            usages.append(ClientUsage(client_key=client_key, override=site_block))
        for limit in rule_set.enabled_limits:
            if not _can_count(limit, client_key):
                continue
            known_plan = _find_known_plan(limit, client_key, profile)
            plan = known_plan or _guess_plan(limit, client_key, profile, store)
            override = rule_set.overrides.find_override(limit, plan, [client_key], identity, now)
            usage = ClientUsage(
                client_key=client_key,
                limit=limit,
                plan=plan,
                is_plan_guessed=known_plan is None,
                override=None if override is site_block else override,
            )
            usages.append(usage)
            rate_override = None if usage.is_blocked else usage.override
            for request in _create_requests(limit, plan, client_key, rate_override):
                usage_by_request[request] = usage
    for requests in batched(usage_by_request, _STORE_BATCH_SIZE, strict=False):
        results = store.consume_quota(requests, peek=True)
        extend_waits_to_month_end(results)
        for result in results:
            usage_by_request[result.request].results.append(result)
    return usages


def read_profile_usages(
    rule_set: RuleSet, store: CounterStore, profile: ClientProfile, now: float
) -> list[ClientUsage]:
    """Return the client's own usages, then those that it shares, such as its address's."""
    own_keys = [ClientKey(key) for key in profile.get_own_client_keys()]
    shared_keys = profile.get_shared_client_keys()
    identity = _create_identity(ClientKey.from_parts([*shared_keys[:1], *own_keys[:1]]), profile)
    own_usages = read_usages(rule_set, store, own_keys, now, profile)
    narrowed = (
        _narrow_to_profile(usage, rule_set, profile, now, own_keys=own_keys, identity=identity)
        for usage in read_usages(rule_set, store, shared_keys, now, profile)
    )
    return [*own_usages, *filter(None, narrowed)]


def reset_limit_usage(
    rule_set: RuleSet, store: CounterStore, limit: RateLimitRule, client_keys: Iterable[ClientKey]
) -> None:
    store.reset_counters(
        [request for key in client_keys for request in _list_all_counters(rule_set, limit, key)]
    )


def unblock_client(
    rule_set: RuleSet, store: CounterStore, profile: ClientProfile, now: float
) -> list[ClientUsage]:
    """Reset the client's quotas, penalties and violations. Return the usages that were not zero."""
    usages = read_usages(rule_set, store, profile.get_own_client_keys(), now, profile)
    requests = [
        request
        for usage in usages
        if usage.limit
        for request in _list_all_counters(rule_set, usage.limit, usage.client_key)
    ]
    for batch in batched(requests, _STORE_BATCH_SIZE, strict=False):
        store.reset_counters(batch)
    return [usage for usage in usages if usage.has_usage]


def _get_longest_wait(results: Iterable[LimitResult]) -> float:
    return max((result.wait_seconds for result in results if not result.has_capacity), default=0)


def _can_count(limit: RateLimitRule, client_key: ClientKey) -> bool:
    if client_key.is_composite:
        return bool(limit.key.parts) or limit.is_login_limit
    return (
        client_key.kind == ClientKind.IP  # any limit counts a request without its key by address
        or limit.key.produces_client_kind(client_key.kind)
        # django-ninja's authentication may return a token instead of a user.
        or (client_key.kind == ClientKind.API_KEY and limit.needs_user)
    )


def _create_identity(client_key: ClientKey, profile: ClientProfile | None) -> ClientIdentity:
    """Return an identity with the user and the address that are parts of `client_key`."""
    user_key = client_key.find_part(ClientKind.USER)
    address_key = client_key.find_part(ClientKind.IP)
    return ClientIdentity(
        address=Address(address_key.value.partition("/")[0] if address_key else ""),
        user=User(client_key=user_key) if user_key else None,
        is_ip_trusted=profile is None or profile.is_ip_trusted,
    )


def _create_requests(
    limit: RateLimitRule, plan: Plan, client_key: ClientKey, override: Override | None = None
) -> list[RateLimitRequest]:
    is_address = client_key.kind == ClientKind.IP and not client_key.is_composite
    quota = ClientQuota(
        rule=limit,
        plan=plan,
        client_keys=[client_key],
        override=override,
        address_key=client_key if is_address else None,
        month=get_month(time.time(), limit.time_zone),
    )
    return quota.create_rate_and_penalty_requests()


def _find_known_plan(
    limit: RateLimitRule, client_key: ClientKey, profile: ClientProfile | None
) -> Plan | None:
    """Return None for an API key, whose plan only a request with that key would tell."""
    if not (limit.plan_selector and profile):
        return limit.default_plan
    if profile.user and client_key == profile.lookup_id:
        identity = UserIdentity(user=create_user(profile.user))
        return limit.plan_selector.select_plan(identity, client_key, time.time())
    return limit.default_plan if client_key.kind == ClientKind.IP else None


def _guess_plan(
    limit: RateLimitRule, client_key: ClientKey, profile: ClientProfile | None, store: CounterStore
) -> Plan:
    """Return the plan that last refused the client, or the largest if it has used more since."""
    plans = [limit.default_plan, *limit.plans]
    largest_plan = max(plans, key=lambda plan: _get_longest_rate(plan.rates).requests)
    refused_rates = (
        refusal.rate
        for refusal in (profile.recent_refusals if profile else ())
        if refusal.rule_id == limit.id and refusal.client == client_key
    )
    last_refused_rate = next(refused_rates, "")
    matching_plans = (plan for plan in plans if last_refused_rate in map(str, plan.rates))
    likely_plan = next(matching_plans, largest_plan)

    requests = _create_requests(limit, likely_plan, client_key)[: len(likely_plan.rates)]
    unbounded = [
        replace(request, rate=Rate(MAX_COUNT, request.rate.period)) for request in requests
    ]
    results = store.consume_quota(unbounded, peek=True)
    is_within_plan = all(
        result.used <= rate.requests
        for result, rate in zip(results, likely_plan.rates, strict=True)
    )
    return likely_plan if is_within_plan else largest_plan


def _get_longest_rate(rates: Sequence[Rate]) -> Rate:
    return max(rates, key=lambda rate: rate.period)


def _narrow_to_profile(
    usage: ClientUsage,
    rule_set: RuleSet,
    profile: ClientProfile,
    now: float,
    *,
    own_keys: Sequence[ClientKey],
    identity: ClientIdentity,
) -> ClientUsage | None:
    """Return the part of a shared client's `usage` that affects the requests of `profile`.

    `own_keys` are the profile's own client keys, and `identity` is that of its typical request.
    """
    if usage.limit is None or usage.plan is None or usage.is_blocked:
        # A block found for its /24 may be a neighbour's. Its own address reports a real one.
        return None if usage.client_key in profile.network_keys else usage
    override = rule_set.overrides.find_override(usage.limit, usage.plan, own_keys, identity, now)
    if override and not override.is_stricter_than(usage.plan):
        return None
    has_own_key = any(
        key.kind != ClientKind.IP and _can_count(usage.limit, key) for key in own_keys
    )
    if usage.client_key.kind == ClientKind.IP and has_own_key:
        # It shares its address's address rate, but not the quota of requests that lack the key.
        results = [result for result in usage.results if result.request.is_address_rate]
        return replace(usage, results=results)
    return usage


def _list_all_counters(
    rule_set: RuleSet, limit: RateLimitRule, client_key: ClientKey
) -> list[CounterRequest]:
    """Return the counters for the periods of every plan and override, and those of penalties."""
    periods = limit.periods | rule_set.overrides.periods
    plan = Plan(name="", rates=tuple(Rate(1, period) for period in periods))
    counters: list[CounterRequest] = []
    penalised_requests: set[RateLimitRequest] = set()
    for request in _create_requests(limit, plan, client_key):
        if isinstance(request, PenaltyCheck):
            penalised_requests.add(request.parent_request)
        else:
            counters.append(request)
    for request in penalised_requests:
        counters += PenaltyTracker(request).list_counters()
    return counters
