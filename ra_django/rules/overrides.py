"""Client overrides, and an index whose lookup time does not depend on their number."""

import re
from collections.abc import Sequence
from math import inf, log

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.addresses import NetworkIndex, format_network, parse_network
from ra_django.rules.client_keys import HASHED_CLIENT_KINDS, ClientKey, ClientKind
from ra_django.rules.compiled import RateLimitRule, RuleState
from ra_django.rules.condition_parser import parse_host
from ra_django.rules.durations import DAY
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.normalization import normalize_text, strip_quotes
from ra_django.rules.options import Options
from ra_django.rules.plans import Plan
from ra_django.rules.rates import Rate, parse_rates
from ra_django.rules.schema import OverrideAction, OverrideRow


def parse_client_key(text: str) -> ClientKey:
    """Parse `user:PK`, `host:NAME`, a hashed key, or an address or network with optional `ip:`."""
    prefix, _colon, value = strip_quotes(normalize_text(text)).partition(":")
    kind = prefix.strip().lower()
    value = value.strip()
    if kind == ClientKind.USER and value:
        return ClientKey.from_value(ClientKind.USER, value)
    if kind == ClientKind.HOST:
        return ClientKey.from_value(ClientKind.HOST, parse_host(value))
    if kind in HASHED_CLIENT_KINDS:
        if not re.fullmatch("[0-9a-f]{24}", value):
            raise ValidationError(_("A key is stored as its fingerprint, never as itself."))
        return ClientKey.from_value(ClientKind(kind), value)
    network = parse_network(value if kind == ClientKind.IP else text)
    return ClientKey.from_value(ClientKind.IP, format_network(network))


class Override:
    def __init__(self, row: OverrideRow, options: Options) -> None:
        self.id = row.id or 0
        self.client_key = parse_client_key(row.client)
        if row.secret_ids and set(row.secret_ids.split()).isdisjoint(options.get_secret_ids()):
            raise ValidationError(_("It was made under another SECRET_KEY. Enter the key again."))
        if row.action not in OverrideAction:
            raise ValidationError(_("The action must be rate, exempt or block."))
        self.action = OverrideAction(row.action)
        self.is_block = self.action is OverrideAction.BLOCK
        self.limit_id = row.limit_id  # None means every limit
        self.is_site_block = self.is_block and self.limit_id is None
        self.expires_at = row.expires_at or inf
        self.rates = parse_rates(row.rate) if self.action is OverrideAction.RATE else ()
        is_network = self.client_key.kind == ClientKind.IP
        self.network = parse_network(self.client_key.value) if is_network else None

    def get_state(self, now: float) -> RuleState:
        return RuleState.ACTIVE if now < self.expires_at else RuleState.ENDED

    def is_stricter_than(self, plan: Plan) -> bool:
        """Return True for a block, or if no rate is higher than the plan's and one is lower.

        Each rate is compared with the plan's rate of the nearest period: 1/10s is below 10/m.
        """
        if self.is_block:
            return True
        differences = [_compute_excess_over_nearest_rate(rate, plan.rates) for rate in self.rates]
        return bool(differences) and max(differences) <= 0 and min(differences) < 0


def _compute_excess_over_nearest_rate(rate: Rate, candidates: Sequence[Rate]) -> int:
    """Return a positive number if `rate` is higher than the candidate of the nearest period."""
    nearest = min(
        candidates,
        key=lambda other: (round(abs(log(other.period / rate.period)), 9), -other.period),
    )
    return rate.requests * nearest.period - nearest.requests * rate.period


class OverrideIndex:
    def __init__(self, overrides: Sequence[Override]) -> None:
        self.is_empty = not overrides
        self.periods = {rate.period for override in overrides for rate in override.rates}
        self.has_long_periods = max(self.periods, default=0) >= DAY
        self._by_network = NetworkIndex(
            (override.network, override) for override in overrides if override.network
        )
        self._by_client_key: dict[ClientKey, list[Override]] = {}
        for override in overrides:
            if not override.network:
                self._by_client_key.setdefault(override.client_key, []).append(override)
        self._limit_ids_with_user_overrides = {
            override.limit_id
            for override in overrides
            if override.client_key.kind == ClientKind.USER
        }
        blocked_kinds = {
            override.client_key.kind for override in overrides if override.is_site_block
        }
        self.has_user_site_blocks = ClientKind.USER in blocked_kinds
        self.has_site_blocks = self.has_user_site_blocks or ClientKind.IP in blocked_kinds

    def has_user_overrides(self, limit: RateLimitRule) -> bool:
        limit_ids = self._limit_ids_with_user_overrides
        return limit.id in limit_ids or None in limit_ids

    def find_site_block(self, identity: ClientIdentity, now: float) -> Override | None:
        for override in self._find_by_identity(identity, include_user=self.has_user_site_blocks):
            if override.is_site_block and now < override.expires_at:
                return override
        return None

    def find_override(
        self,
        limit: RateLimitRule,
        plan: Plan,
        client_keys: Sequence[ClientKey],
        identity: ClientIdentity,
        now: float,
    ) -> Override | None:
        """Return the override that applies: a block, else one for `limit`, else the narrowest."""
        candidates = self._find_by_identity(identity, include_user=self.has_user_overrides(limit))
        for client_key in client_keys:
            for part in client_key.parts if client_key.is_composite else (client_key,):
                if part in self._by_client_key:
                    candidates = [*self._by_client_key[part], *candidates]
        if not candidates:
            return None
        applicable = []
        for override in candidates:
            if override.limit_id not in (None, limit.id) or now >= override.expires_at:
                continue
            # A client that may have forged its address or key gets only stricter overrides.
            is_trusted = (
                identity.is_ip_trusted if override.network else not identity.has_ambiguous_key
            )
            if is_trusted or override.is_stricter_than(plan):
                applicable.append(override)
        return min(
            applicable,
            key=lambda override: (not override.is_block, not override.limit_id),
            default=None,
        )

    def _find_by_identity(
        self, identity: ClientIdentity, *, include_user: bool
    ) -> Sequence[Override]:
        overrides = self._by_network.find_values(identity.address)
        if include_user and (user := identity.user):
            return [*self._by_client_key.get(user.client_key, ()), *overrides]
        return overrides
