"""Rate limits from Python code, such as a view, a task or a command."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from functools import lru_cache
from typing import Literal

from asgiref.sync import sync_to_async
from django.core.exceptions import ValidationError
from django.db import Error as DatabaseError
from django.db import transaction

from ra_django.contrib.named_clients import NamedClient, create_identity, may_load_user
from ra_django.distribution.poller import compile_rule_set
from ra_django.engine.counters import refund_results
from ra_django.engine.decision import Decision
from ra_django.engine.rate_limits import get_limit_requests
from ra_django.http.identity import RequestIdentity
from ra_django.log import active_failures
from ra_django.models import Checkpoint, ClientOverride, RateLimit
from ra_django.persistence.database import get_database_alias
from ra_django.presentation.client_usage import reset_limit_usage
from ra_django.rules.client_keys import ClientKey
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.keys import KeyKind
from ra_django.rules.overrides import Override, parse_client_key
from ra_django.rules.ruleset import MatchedRules, RuleSet
from ra_django.runtime.factory import get_runtime
from ra_django.runtime.runtime import Runtime

__all__ = [
    "Allowance",
    "CostTooHighError",
    "UnknownLimitError",
    "aoverride",
    "apeek",
    "areset",
    "atake",
    "override",
    "peek",
    "reset",
    "take",
]


class UnknownLimitError(LookupError):
    """No limit has that name."""


class CostTooHighError(ValueError):
    """The cost exceeds the client's whole quota, so no wait would make it fit."""


@dataclass(frozen=True)
class Allowance:
    """Truthy if `allowed`. `limit` and `remaining` are None if no rate applies to the client."""

    allowed: bool
    limit: int | None = None
    remaining: int | None = None
    retry_after: int | None = 0  # seconds; None for a blocked client

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(frozen=True, slots=True)
class _LimitLookup:
    rule_set: RuleSet
    limit: RateLimitRule | None  # None if it is disabled or invalid, or the rules are unavailable


@dataclass(slots=True)
class _LimitCheck:
    """One call of `take` or `peek`."""

    runtime: Runtime
    rules: MatchedRules  # exactly one limit
    identity: ClientIdentity
    cost: int
    decision: Decision | None = None

    def run_check(self, peek: bool) -> Allowance:
        limit = self.rules.limits[0]
        if self.cost > 1 and not limit.dry_run:
            _validate_cost(self.rules, limit, self.identity, self.cost)
        decision = self.decision = self.runtime.make_decision(self.rules, self.identity, peek=peek)
        if not peek:
            self.runtime.recorder.record_decision(decision, self.identity)
        return _create_allowance(decision)

    async def arun_check(self, peek: bool) -> Allowance:
        runtime = self.runtime
        try:
            if self._may_query_database():
                return await sync_to_async(self.run_check)(peek)
            if runtime.may_wait_for_store(self.rules):
                return await runtime.run_store_operation(self.run_check, peek)
        except asyncio.CancelledError:
            # If the check is on a thread, this queues behind it.
            await asyncio.shield(sync_to_async(self._refund_cost)())
            raise
        return self.run_check(peek)

    def _may_query_database(self) -> bool:
        is_request = isinstance(self.identity, RequestIdentity)
        return (
            self.runtime.recorder.is_blocking
            or (is_request and self.rules.limits[0].key.kind is KeyKind.CODE)  # it counts the user
            or self.rules.may_query_database(self.identity)
        )

    def _refund_cost(self) -> None:
        if self.decision:
            refund_results(self.decision.results, self.runtime.store)


def take(name: str, client: NamedClient, *, cost: int = 1) -> Allowance:
    """Consume `cost` of the quota of `client` (text, a user or a request), if enough remains."""
    return _check_limit(name, client, cost, peek=False)


def peek(name: str, client: NamedClient, *, cost: int = 1) -> Allowance:
    """Return whether `take` would be allowed, and what remains. Nothing is consumed."""
    return _check_limit(name, client, cost, peek=True)


def reset(name: str, client: NamedClient) -> None:
    """Restore the client's whole quota under this limit, and end its penalty."""
    lookup = _look_up_limit(name)
    if limit := lookup.limit:
        client_keys = _get_client_keys(limit, client)
        reset_limit_usage(lookup.rule_set, get_runtime().store, limit, client_keys)


def override(
    name: str,
    client: NamedClient,
    *,
    rate: str = "",
    action: Literal["rate", "exempt", "block"] = "rate",
    expires_at: datetime | None = None,
    note: str = "",
) -> ClientOverride:
    """Create or replace the client's override under this limit. A key is stored as its hash."""
    using = get_database_alias()
    with transaction.atomic(using):
        Checkpoint.acquire_write_lock(using)
        stored_limit = _load_limit(name)
        limit = stored_limit.compile_rule()
        if limit.key.kind in (KeyKind.COMPOSITE, KeyKind.ALL):
            raise ValidationError(f"Under the key {limit.key}, add the override in the admin.")
        client_key = parse_client_key(_get_client_keys(limit, client)[0])
        existing = ClientOverride.objects.using_primary().filter(
            client=client_key, limit=stored_limit
        )
        client_override = existing.first() or ClientOverride(client=client_key, limit=stored_limit)
        client_override.action = action
        client_override.rate = rate
        client_override.expires_at = expires_at
        client_override.note = note
        client_override.full_clean()
        client_override.save()
    return client_override


async def atake(name: str, client: NamedClient, *, cost: int = 1) -> Allowance:
    """Like `take`. If it is cancelled, nothing is consumed."""
    return await _acheck_limit(name, client, cost, peek=False)


async def apeek(name: str, client: NamedClient, *, cost: int = 1) -> Allowance:
    return await _acheck_limit(name, client, cost, peek=True)


areset = sync_to_async(reset)
aoverride = sync_to_async(override)


def _check_limit(name: str, client: NamedClient, cost: int, *, peek: bool) -> Allowance:
    _require_positive_cost(cost)
    check = _prepare_check(_look_up_limit(name), client, cost)
    return check.run_check(peek) if check else Allowance(allowed=True)


async def _acheck_limit(name: str, client: NamedClient, cost: int, *, peek: bool) -> Allowance:
    """Leave the event loop only for a step that may query the database."""
    _require_positive_cost(cost)
    runtime = get_runtime()
    rule_set = await runtime.aget_fresh_rule_set()
    lookup = _find_limit(rule_set, name) or await sync_to_async(_look_up_limit)(name)
    if lookup.limit and may_load_user(lookup.limit, client):
        check = await sync_to_async(_prepare_check)(lookup, client, cost)
    else:
        check = _prepare_check(lookup, client, cost)
    return await check.arun_check(peek) if check else Allowance(allowed=True)


def _require_positive_cost(cost: int) -> None:
    if type(cost) is not int or cost < 1:
        raise ValueError(f"cost must be a whole number from 1, not {cost!r}.")


def _prepare_check(lookup: _LimitLookup, client: NamedClient, cost: int) -> _LimitCheck | None:
    """Return None if no limit is in force."""
    if lookup.limit is None:
        return None
    limit = lookup.limit.for_python_api
    runtime = get_runtime()
    can_query_database = runtime.rule_source.is_database_available
    identity = create_identity(limit, client, can_query_database=can_query_database)
    return _LimitCheck(runtime, _create_matched_rules(lookup.rule_set, limit, cost), identity, cost)


@lru_cache(64)
def _create_matched_rules(rule_set: RuleSet, limit: RateLimitRule, cost: int) -> MatchedRules:
    applies_site_blocks = rule_set.overrides.has_site_blocks
    return MatchedRules(
        rule_set, [limit], costs={limit: cost}, applies_site_blocks=applies_site_blocks
    )


def _validate_cost(
    rules: MatchedRules, limit: RateLimitRule, identity: ClientIdentity, cost: int
) -> None:
    requests = get_limit_requests(rules, limit, identity, time.time())
    if isinstance(requests, Override):
        return
    for request in requests:
        if request.counter == limit.counter and request.cost < cost:  # it was capped at the rate
            raise CostTooHighError(
                f"A cost of {cost} never fits {request.rate}, under {limit.name!r}."
            )


def _create_allowance(decision: Decision) -> Allowance:
    refusal = decision.refusal
    retry_after = (refusal.retry_after or None) if refusal else 0
    result = decision.most_restrictive
    if result is None:
        return Allowance(allowed=not refusal, retry_after=retry_after)
    return Allowance(
        allowed=not refusal,
        limit=result.request.rate.requests,
        remaining=result.remaining,
        retry_after=retry_after,
    )


def _get_client_keys(limit: RateLimitRule, client: NamedClient) -> Sequence[ClientKey]:
    identity = create_identity(limit, client, can_query_database=True)
    return identity.get_client_keys(limit.key, limit.name)


def _find_limit(rule_set: RuleSet, name: str) -> _LimitLookup | None:
    stored_name = rule_set.find_limit_name(name.strip())
    if stored_name is None:
        return None
    return _LimitLookup(rule_set, rule_set.limits_by_name[stored_name])


def _look_up_limit(name: str) -> _LimitLookup:
    runtime = get_runtime()
    rule_set = runtime.get_fresh_rule_set()
    if lookup := _find_limit(rule_set, name):
        return lookup
    # The limit may have been created a moment ago.
    is_database_down = "database" in active_failures
    if not is_database_down:
        try:
            rule_set = compile_rule_set(runtime.publish_rules())
        except DatabaseError, TimeoutError:
            is_database_down = True
    if is_database_down and not rule_set.limits_by_name:
        return _LimitLookup(rule_set, limit=None)
    if lookup := _find_limit(rule_set, name):
        return lookup
    message = f"No limit is named {name!r}."
    if suggestions := get_close_matches(name.strip(), rule_set.limits_by_name, n=1):
        message += f" Did you mean {suggestions[0]!r}?"
    raise UnknownLimitError(message)


def _load_limit(name: str) -> RateLimit:
    limits = RateLimit.objects.using_primary()
    limit = limits.filter(name=name).first() or limits.filter(name__iexact=name.strip()).first()
    if limit is None:
        raise UnknownLimitError(f"No limit is named {name!r}.")
    return limit
