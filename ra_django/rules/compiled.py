"""Rules compiled from their rows. Each constructor raises ValidationError for an invalid row."""

from collections.abc import Sequence
from copy import copy
from enum import StrEnum
from functools import cached_property
from math import inf
from zlib import crc32

from django.core.exceptions import ValidationError

from ra_django.rules.addresses import format_network, parse_networks
from ra_django.rules.condition_parser import parse_conditions
from ra_django.rules.conditions import ConditionKind, RuleConditions
from ra_django.rules.durations import CALENDAR_MONTH, DAY, parse_penalty
from ra_django.rules.keys import KeyKind, parse_key
from ra_django.rules.methods import SAFE_METHODS, parse_methods
from ra_django.rules.options import Options
from ra_django.rules.patterns import parse_patterns
from ra_django.rules.plans import Plan, PlanSelector, parse_costs, parse_plans
from ra_django.rules.rates import parse_rates
from ra_django.rules.schedule import Schedule
from ra_django.rules.schema import CountMode, LimitRow, OverloadRuleRow, RuleRow, WindowRow
from ra_django.rules.validation import get_limit_errors, get_overload_errors

BYPASS_PATH = "/.ra-django/bypass/"
# The weight of the newest sample in an overload rule's moving average of request durations.
_DURATION_SMOOTHING = 1 / 4


class RuleState(StrEnum):
    ACTIVE = "active"
    SCHEDULED = "scheduled"
    ENDED = "ended"
    OBSERVING = "observing"
    OFF = "off"
    BROKEN = "broken"

    @property
    def is_active_or_scheduled(self) -> bool:
        return self in (RuleState.ACTIVE, RuleState.SCHEDULED)

    @property
    def has_effect(self) -> bool:
        """Whether the rule refuses or observes requests, now or at a scheduled time."""
        return self in (RuleState.ACTIVE, RuleState.SCHEDULED, RuleState.OBSERVING)


class _BaseRule:
    def __init__(
        self,
        row: RuleRow,
        options: Options,
        *,
        implied_when: Sequence[str] = (),
        implied_unless: Sequence[str] = (),
    ) -> None:
        """The implied conditions are those that other fields stand for, such as `allow_staff`."""
        self.id = row.id or 0
        self.name = row.name
        self.message = row.message
        retry_after_form = row.retry_after_form.strip().lower() or options.retry_after_form
        self.uses_http_date = retry_after_form == "date"
        self.paths = parse_patterns(row.paths)
        self.except_paths = parse_patterns(row.except_paths)
        when_text = "\n".join([row.when, *implied_when])
        unless_text = "\n".join([row.unless, *implied_unless])
        self.conditions = RuleConditions(
            when=parse_conditions(when_text, options.conditions, all_required=True),
            unless=parse_conditions(unless_text, options.conditions, all_required=False),
        )
        self.has_conditions = bool(self.conditions)
        self.covers_all_paths = not self.paths or any(
            pattern.segments == ["*"] for pattern in self.paths
        )
        self.is_site_wide = self.covers_all_paths and not self.conditions.when


class MaintenanceRule(_BaseRule):
    """A maintenance window."""

    def __init__(self, row: WindowRow, options: Options) -> None:
        implied_unless = []
        if row.allowed_addresses.strip():
            networks = " ".join(map(format_network, parse_networks(row.allowed_addresses)))
            implied_unless.append(f"{ConditionKind.ADDRESS}: {networks}")
        if row.allow_staff:
            implied_unless.append(ConditionKind.STAFF)
        super().__init__(row, options, implied_unless=implied_unless)
        self.schedule = Schedule(row, options.time_zone)
        self.read_only = row.read_only
        self.max_jitter = row.spread
        self.bypass_token = (
            options.create_bypass_token(row.bypass_nonce) if row.bypass_nonce else ""
        )
        self.bypass_cookie_name = f"ra_bypass_{self.bypass_token[:6]}"

    def covers_method(self, method: str) -> bool:
        return not (self.read_only and method in SAFE_METHODS)

    def is_active(self, now: float) -> bool:
        return self.schedule.get_next_interval(now).start <= now

    def closes_site(self, now: float) -> bool:
        """Return whether it is active for every path and method."""
        return self.is_site_wide and not self.read_only and self.is_active(now)

    def get_state(self, now: float) -> RuleState:
        start = self.schedule.get_next_interval(now).start
        if start <= now:
            return RuleState.ACTIVE
        return RuleState.ENDED if start == inf else RuleState.SCHEDULED


class RateLimitRule(_BaseRule):
    def __init__(self, row: LimitRow, options: Options, database_id: int = 0) -> None:
        implied_when = [ConditionKind.SIGNED_IN] if row.applies_to == "signed_in" else []
        implied_unless = [ConditionKind.SIGNED_IN] if row.applies_to == "anonymous" else []
        if row.exempt_staff:
            implied_unless.append(ConditionKind.STAFF)
        super().__init__(row, options, implied_when=implied_when, implied_unless=implied_unless)
        self.key = parse_key(row.key, options.keys)
        self.rates = parse_rates(row.rate)
        self.address_rates = parse_rates(row.address_rate) if row.address_rate.strip() else ()
        self.plans = parse_plans(row.plans)
        self.costs = parse_costs(row.costs)
        self.methods = parse_methods(row.methods)
        self.penalty_steps = parse_penalty(row.penalty)
        if errors := get_limit_errors(row, options):
            raise ValidationError(list(errors.values()))

        self.dry_run = row.observe_only
        self.time_zone = options.time_zone
        self._limits_enabled = options.limits_enabled
        self.needs_user = self.key.needs_user
        self.is_login_limit = self.key.includes_kind(KeyKind.ACCOUNT)
        self.count_mode = CountMode.FAILURES if self.is_login_limit else CountMode(row.counts)
        self.default_plan = Plan(name="", rates=self.rates)
        self.plan_selector = PlanSelector(self.plans, self.default_plan) if self.plans else None

        plan_rates = [rate for plan in self.plans for rate in plan.rates]
        self.periods = {rate.period for rate in (*self.rates, *self.address_rates, *plan_rates)}
        self.max_wait = max([*self.periods, *self.penalty_steps])
        # Counters of a day or longer have records, and a penalty's violations last that long.
        self.is_persistent = self.max_wait >= DAY or bool(self.penalty_steps)
        self.supports_fixed_window = not (
            self.count_mode
            or self.penalty_steps
            or self.plans
            or self.costs
            or CALENDAR_MONTH in self.periods
            or self.key.kind is KeyKind.CODE
        )

        # Counter names are stored. They omit the rate and the name, so edits keep clients' usage.
        self.counter = f"{database_id + row.counter_salt:x}.{row.id}"
        self.address_counter = f"{self.counter}a"
        self.peak_counter = f"{row.id}m{self._hash_scope(row):x}"

    def _hash_scope(self, row: LimitRow) -> int:
        """Hash the fields that decide what is counted, so that editing them resets the peaks."""
        selectors = (row.paths, row.except_paths, row.when, row.unless, row.costs)
        scope = (str(self.key), self.methods, self.count_mode.value, selectors)
        return crc32(ascii(scope).encode(), row.counter_salt % 2**32)

    @cached_property
    def for_python_api(self) -> RateLimitRule:
        """This rule as `limits.take` applies it. With no response to await, every call counts."""
        if self.count_mode is not CountMode.FAILURES:
            return self
        variant = copy(self)
        variant.count_mode = CountMode.ALL
        return variant

    def covers_method(self, method: str) -> bool:
        methods = self.methods
        return not methods or method in methods or (method == "HEAD" and "GET" in methods)

    def get_state(self, now: float) -> RuleState:
        if not self._limits_enabled:
            return RuleState.OFF
        return RuleState.OBSERVING if self.dry_run else RuleState.ACTIVE


class OverloadRule(_BaseRule):
    """An overload guard."""

    def __init__(self, row: OverloadRuleRow, options: Options, database_id: int = 0) -> None:
        super().__init__(row, options)
        if errors := get_overload_errors(row, options):
            raise ValidationError(list(errors.values()))
        self.key = parse_key(row.key, options.keys)
        self.max_queue_seconds = (row.max_queue_ms or 0) / 1000  # 0 means no maximum
        self.max_concurrent = row.at_once or 0  # 0 means no maximum
        self.dry_run = row.observe_only
        self.counter = f"{database_id:x}.g{row.id}"
        self.peak_counter = f"{self.counter}m"
        self.average_duration = 0.0  # of its recent requests in this worker, in seconds

    def record_request_duration(self, seconds: float) -> None:
        weight = _DURATION_SMOOTHING if self.average_duration else 1
        self.average_duration += (seconds - self.average_duration) * weight

    def covers_method(self, method: str) -> bool:
        return True

    def get_state(self, now: float) -> RuleState:
        return RuleState.OBSERVING if self.dry_run else RuleState.ACTIVE


type Rule = MaintenanceRule | RateLimitRule | OverloadRule
