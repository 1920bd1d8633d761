"""The context of a client's page: its identity, its usage and what refuses it."""

import time
from dataclasses import dataclass

from django.utils.translation import gettext as _

from ra_django.admin.refusal_table import ClientLink, build_client_query_string, build_refusal_entry
from ra_django.conf import get_config
from ra_django.distribution import loader
from ra_django.engine.limit_requests import LimitResult
from ra_django.events import reports
from ra_django.models import ClientOverride
from ra_django.presentation import client_usage
from ra_django.presentation.client_lookup import ClientProfile
from ra_django.presentation.client_usage import ClientUsage
from ra_django.presentation.descriptions import (
    STATE_LABELS,
    describe_occurrence,
    describe_refusal_cause,
)
from ra_django.rules.client_keys import ALL_CLIENTS, ClientKind
from ra_django.rules.compiled import RateLimitRule, RuleState
from ra_django.rules.durations import describe_approximate_duration
from ra_django.rules.ruleset import RuleSet
from ra_django.runtime.runtime import Runtime

MAX_LISTED_ROWS = 50
MAX_LISTED_USERNAMES = 10
MAX_NESTED_BLOCKS = 10


@dataclass(frozen=True)
class RefusalCause:
    text: str
    block: ClientOverride | None  # the override to delete, if the cause is a block
    client_key: str  # the key to unblock, if that would help
    client_label: str


@dataclass(frozen=True)
class UsageBar:
    rate: str
    used: int
    width: str
    is_exhausted: bool


@dataclass(frozen=True)
class UsageEntry:
    limit: RateLimitRule | None
    client_label: str
    bars: list[UsageBar]
    notes: list[str]


@dataclass(frozen=True)
class OverrideEntry:
    override: ClientOverride
    state: RuleState

    @property
    def state_label(self) -> str:
        return str(STATE_LABELS[self.state])


@dataclass(frozen=True)
class ActiveWindow:
    name: str
    schedule: str


def _build_usage_bar(result: LimitResult) -> UsageBar:
    rate = result.request.rate
    return UsageBar(
        rate=str(rate),
        used=result.used,
        width=f"{100 * result.used / rate.requests:.0f}%",
        is_exhausted=not result.has_capacity,
    )


def _build_usage_entry(usage: ClientUsage, profile: ClientProfile) -> UsageEntry:
    notes = []
    if usage.is_plan_guessed:
        notes.append(_("A key's plan is not known here, so this may be another plan's rate."))
    elif usage.plan and usage.plan.name:
        notes.append(_("Plan: %s.") % usage.plan.name)
    if usage.override:
        notes.append(_("Has an override."))
    if usage.penalty_seconds:
        notes.append(_("Penalty: %s left.") % describe_approximate_duration(usage.penalty_seconds))
    return UsageEntry(
        limit=usage.limit,
        client_label=profile.describe_client_key(usage.client_key),
        bars=[_build_usage_bar(result) for result in usage.rate_results],
        notes=notes,
    )


def _read_blocks_inside_network(
    runtime: Runtime, rule_set: RuleSet, overrides: list[ClientOverride], now: float
) -> list[ClientUsage]:
    """Return the site-wide blocks among a network's `overrides`, such as of addresses in it."""
    blocked_keys = [
        override.client_key
        for override in overrides
        if override.action == "block" and override.limit is None
    ]
    usages = client_usage.read_usages(
        rule_set, runtime.store, blocked_keys[:MAX_NESTED_BLOCKS], now
    )
    return [usage for usage in usages if usage.is_blocked]


def _build_refusal_causes(
    usages: list[ClientUsage], overrides: list[ClientOverride], profile: ClientProfile
) -> list[RefusalCause]:
    overrides_by_id = {override.pk: override for override in overrides}
    # Keyed to list a blocked network once, although it matches each of the client's addresses.
    causes: dict[object, RefusalCause] = {}
    for usage in usages:
        if not usage.is_refused:
            continue
        block = usage.override if usage.is_blocked else None
        can_unblock = not usage.is_blocked and usage.client_key != ALL_CLIENTS
        causes[block or (usage.limit, usage.client_key)] = RefusalCause(
            text=describe_refusal_cause(usage, profile),
            block=overrides_by_id.get(block.id) if block and block.id else None,
            client_key=usage.client_key if can_unblock else "",
            client_label=profile.describe_client_key(usage.client_key),
        )
    return list(causes.values())


def _select_listed_usages(usages: list[ClientUsage], profile: ClientProfile) -> list[ClientUsage]:
    """Return the counters that are in use or are the client's own, those that refuse it first."""
    own_keys = profile.get_own_client_keys()
    selected = [
        usage
        for usage in usages
        if usage.limit
        and usage.client_key != ALL_CLIENTS
        and (
            usage.has_usage
            or (usage.matches_limit_key and usage.client_key == profile.primary_client_key)
        )
    ]
    selected.sort(
        key=lambda usage: (
            not usage.is_refused,
            not usage.has_usage,
            usage.client_key not in own_keys,
        )
    )
    return selected


def _build_related_links(
    profile: ClientProfile, listed_usages: list[ClientUsage]
) -> list[ClientLink]:
    """Link to the keys that the client shares, except networks that no limit has counted."""
    counted_keys = {usage.client_key for usage in listed_usages}
    hidden_keys = {ALL_CLIENTS, *profile.network_keys} - counted_keys
    return [
        ClientLink(profile.describe_client_key(client_key), build_client_query_string(client_key))
        for client_key in profile.get_shared_client_keys()
        if client_key not in hidden_keys
    ]


def _has_untrusted_ip_override(profile: ClientProfile, overrides: list[ClientOverride]) -> bool:
    if get_config().trusted_proxies is not None and profile.is_ip_trusted:
        return False
    return any(
        override.action != "block" and override.client_key.kind == ClientKind.IP
        for override in overrides
    )


def build_client_context(runtime: Runtime, profile: ClientProfile) -> dict[str, object]:
    now = time.time()
    rule_set = loader.load_rule_set()
    usages = client_usage.read_profile_usages(rule_set, runtime.store, profile, now)
    overrides = profile.find_overrides(profile.get_shared_client_keys())
    if profile.network:
        usages += _read_blocks_inside_network(runtime, rule_set, overrides, now)
    listed_usages = _select_listed_usages(usages, profile)
    refusals = profile.recent_refusals
    has_records = bool(refusals or overrides) or any(usage.has_usage for usage in listed_usages)
    active_windows = [window for window in rule_set.windows if window.is_active(now)]
    other_usernames = {row.username for row in refusals} - {"", profile.username}
    rule_names = reports.get_rule_names()
    return {
        "title": profile.label,
        "profile": profile,
        "is_unknown": profile.is_ambiguous and not has_records,
        "causes": _build_refusal_causes(usages, overrides, profile)[:MAX_LISTED_ROWS],
        "active_windows": [
            ActiveWindow(window.name, describe_occurrence(window, now))
            for window in active_windows[:MAX_LISTED_ROWS]
        ],
        "related_clients": _build_related_links(profile, listed_usages),
        "usernames": sorted(other_usernames)[:MAX_LISTED_USERNAMES],
        "usages": [_build_usage_entry(usage, profile) for usage in listed_usages[:MAX_LISTED_ROWS]],
        "omitted_usage_count": max(0, len(listed_usages) - MAX_LISTED_ROWS),
        "overrides": [
            OverrideEntry(override, override.get_state())
            for override in overrides[:MAX_LISTED_ROWS]
        ],
        "has_untrusted_exemption": _has_untrusted_ip_override(profile, overrides),
        "recent_refusals": [
            build_refusal_entry(row, rule_names) for row in refusals[:MAX_LISTED_ROWS]
        ],
    }
