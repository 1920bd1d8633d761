"""All of a site's compiled rules, and the subset that matches one request."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from django.core.exceptions import ValidationError

from ra_django.rules.compiled import MaintenanceRule, OverloadRule, RateLimitRule, Rule
from ra_django.rules.durations import CALENDAR_MONTH
from ra_django.rules.host_index import HostIndex
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.keys import KeyKind
from ra_django.rules.options import Options
from ra_django.rules.overrides import Override, OverrideIndex
from ra_django.rules.schema import Row, RuleRow, RuleRows


@dataclass(frozen=True)
class InvalidRow:
    row: Row
    error_message: str


class RuleSet:
    """Disabled rows are left out, and rows that do not compile are listed in `invalid_rows`."""

    def __init__(self, options: Options, rows: RuleRows) -> None:
        self.options = options
        self.invalid_rows: list[InvalidRow] = []
        database_id = rows.database_id
        self.windows = self._compile_rows(rows.windows, lambda row: MaintenanceRule(row, options))
        self.limits = self._compile_rows(
            rows.limits, lambda row: RateLimitRule(row, options, database_id)
        )
        self.guards = self._compile_rows(
            rows.guards, lambda row: OverloadRule(row, options, database_id)
        )
        self.overrides = OverrideIndex(
            self._compile_rows(rows.overrides, lambda row: Override(row, options))
        )

        self.site_wide_windows = [window for window in self.windows if window.is_site_wide]
        self.enabled_limits = self.limits if options.limits_enabled else []
        self.login_limits = [limit for limit in self.enabled_limits if limit.is_login_limit]
        self.request_limits = [
            limit
            for limit in self.enabled_limits
            if not limit.key.includes_kind(KeyKind.ACCOUNT, KeyKind.CODE)
        ]
        self.request_rules: list[Rule] = [*self.windows, *self.guards, *self.request_limits]

        self.host_index = HostIndex(self.request_rules)
        # The value is None for a limit that exists, but is disabled or invalid.
        self.limits_by_name: dict[str, RateLimitRule | None] = {
            **dict.fromkeys(row.name for row in rows.limits),
            **{limit.name: limit for limit in self.enabled_limits},
        }
        self._limit_names_by_casefold = {name.casefold(): name for name in self.limits_by_name}
        self.has_persistent_counters = self.overrides.has_long_periods or any(
            limit.is_persistent for limit in self.enabled_limits
        )

    def find_limit_name(self, name: str) -> str | None:
        """Return the stored name that equals `name`, ignoring case if there is no exact match."""
        if name in self.limits_by_name:
            return name
        return self._limit_names_by_casefold.get(name.casefold())

    def _compile_rows[R: Row, T](self, rows: Iterable[R], compile_row: Callable[[R], T]) -> list[T]:
        compiled = []
        for row in rows:
            if isinstance(row, RuleRow) and not row.enabled:
                continue
            try:
                compiled.append(compile_row(row))
            except Exception as error:
                message = error.messages[0] if isinstance(error, ValidationError) else repr(error)
                self.invalid_rows.append(InvalidRow(row=row, error_message=message))
        return compiled


@dataclass(frozen=True, slots=True)
class _ActiveWindows:
    windows: Sequence[MaintenanceRule] = ()
    valid_from: float = inf
    valid_until: float = inf


class MatchedRules:
    """The rules that cover one method and path, sorted by name. Requests share instances."""

    def __init__(
        self,
        rule_set: RuleSet,
        rules: Iterable[Rule] = (),
        *,
        costs: Mapping[RateLimitRule, int] | None = None,
        applies_site_blocks: bool = False,
        is_admin_path: bool = False,
        unenforced_windows: Iterable[MaintenanceRule] = (),
        bypassed_window: MaintenanceRule | None = None,
    ) -> None:
        """
        `costs` has the request's cost for each limit where that is not 1. `is_admin_path` marks
        the admin and its login pages, where no block applies. `unenforced_windows` refuse nothing,
        but postpone Retry-After. `bypassed_window` is set if the path is its bypass link.
        """
        self.options = rule_set.options
        self.overrides = rule_set.overrides
        self.costs = costs
        self.applies_site_blocks = applies_site_blocks
        self.is_admin_path = is_admin_path
        self.bypassed_window = bypassed_window
        sorted_rules = sorted(rules, key=lambda rule: rule.name)
        self.windows = [rule for rule in sorted_rules if isinstance(rule, MaintenanceRule)]
        self.limits = [rule for rule in sorted_rules if isinstance(rule, RateLimitRule)]
        self.guards = [rule for rule in sorted_rules if isinstance(rule, OverloadRule)]
        self.retry_windows = [*self.windows, *unenforced_windows]

        # These let a request skip the features that none of its rules use.
        self.uses_store = bool(self.limits) or any(guard.max_concurrent for guard in self.guards)
        self.uses_queue_time = any(guard.max_queue_seconds for guard in self.guards)
        self.uses_response_status = any(limit.count_mode for limit in self.limits)
        self.uses_calendar_months = CALENDAR_MONTH in self.overrides.periods or any(
            CALENDAR_MONTH in limit.periods for limit in self.limits
        )
        self.has_dry_run_limits = any(limit.dry_run for limit in self.limits)
        self.uses_capacity_checks = any(
            limit.penalty_steps or limit.needs_user for limit in self.limits
        )
        self.uses_persistent_counters = bool(self.limits) and (
            self.overrides.has_long_periods or any(limit.is_persistent for limit in self.limits)
        )
        self._querying_rules = [rule for rule in sorted_rules if self.rule_may_query(rule)]
        self._active_windows = _ActiveWindows()

    def rule_may_query(self, rule: Rule) -> bool:
        """Return whether `rule` may load the session or the user, or call a site's function."""
        if rule.conditions.may_query_database:
            return True
        if isinstance(rule, MaintenanceRule):
            return False
        if rule.key.needs_user or rule.key.includes_kind(KeyKind.CUSTOM):
            return True
        return isinstance(rule, RateLimitRule) and (
            bool(rule.plans) or self.overrides.has_user_overrides(rule)
        )

    def may_query_database(self, identity: ClientIdentity) -> bool:
        """Return whether a decision about `identity` may run a query or the site's code."""
        for rule in self._querying_rules:
            if not rule.conditions.find_exemption(identity, allow_queries=False):
                return True
        return self.applies_site_blocks and self.overrides.has_user_site_blocks

    def get_active_windows(self, now: float) -> Sequence[MaintenanceRule]:
        """Return the windows that are active at `now`, cached until one starts or ends."""
        cached = self._active_windows
        if cached.valid_from <= now < cached.valid_until:
            return cached.windows
        active_windows = []
        next_change = inf
        for window in self.windows:
            interval = window.schedule.get_next_interval(now)
            if interval.start <= now:
                active_windows.append(window)
            next_change = min(
                next_change, interval.end if interval.start <= now else interval.start
            )
        self._active_windows = _ActiveWindows(
            windows=active_windows, valid_from=now, valid_until=next_change
        )
        return active_windows
