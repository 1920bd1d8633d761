"""Finds the rules that cover a path, however the path is spelled."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from django.urls import ResolverMatch

from ra_django.http.exempt_paths import SIGN_UP_PATTERN, ExemptPathKind
from ra_django.http.urlconf import get_routes
from ra_django.rules.compiled import BYPASS_PATH, MaintenanceRule, RateLimitRule, Rule
from ra_django.rules.pattern_index import PatternIndex
from ra_django.rules.patterns import Pattern
from ra_django.rules.ruleset import MatchedRules, RuleSet

# More than the number of limits, so that one for each host fits.
MAX_CACHED_MATCHES = 8192
# A longer method is truncated, which bounds the caches in bytes.
_MAX_METHOD_LENGTH = 20
_LOGIN_PATH_KINDS = frozenset((ExemptPathKind.LOGIN, ExemptPathKind.LOGIN_STEP))
_ADMIN_PATH_KINDS = _LOGIN_PATH_KINDS | {ExemptPathKind.ADMIN, ExemptPathKind.CONSOLE}


@dataclass(frozen=True, slots=True)
class _PathEntry:
    """A pattern from a rule's `paths`."""

    rule: Rule
    names_exempt_path: bool


@dataclass(frozen=True, slots=True)
class _ExceptionEntry:
    """A pattern from a rule's `except_paths`."""

    rule: Rule


@dataclass(frozen=True, slots=True)
class _CostEntry:
    """A pattern from a limit's `costs`."""

    rule: RateLimitRule
    line_number: int
    cost: int


type _Entry = _PathEntry | _ExceptionEntry | _CostEntry


class _ViewCall(NamedTuple):
    """Identifies a page by its route and arguments, whichever spelling of its path was used."""

    route: str
    args: str
    kwargs: str


@dataclass(frozen=True, slots=True)
class _Coverage:
    rules: frozenset[Rule]
    entries: list[_Entry]
    exempt_kinds: set[ExemptPathKind]

    @property
    def is_admin_path(self) -> bool:
        return not self.exempt_kinds.isdisjoint(_ADMIN_PATH_KINDS)


class RuleIndex:
    """The patterns of some rules, indexed for one URLconf."""

    def __init__(self, rules: Sequence[Rule], urlconf: str | None) -> None:
        self._routes = get_routes(urlconf)
        self._rules_without_paths = frozenset(rule for rule in rules if not rule.paths)
        entries = [entry for rule in rules for entry in self._list_entries(rule)]
        self._pattern_index = PatternIndex(entries)
        # A route with a converter or a regex accepts several spellings (/orders/1/ and
        # /orders/001/), so literal patterns are also indexed by the view call that they resolve to.
        self._entries_by_view_call: dict[_ViewCall, list[_Entry]] = {}
        for pattern, entry in entries:
            path = None if isinstance(entry, _ExceptionEntry) else pattern.literal_path
            if path and (match := self._routes.resolve_canonical_path(path)):
                self._entries_by_view_call.setdefault(self._get_view_call(match), []).append(entry)
        self.resolves_urls = (
            bool(self._entries_by_view_call)
            or self._pattern_index.has_url_names
            or self._routes.exempt_paths.has_url_names
        )

    def find_coverage(self, path: str, path_info: str) -> _Coverage:
        routes = self._routes
        unprefixed = routes.strip_language_prefix(path_info)
        entries: list[_Entry] = []
        exempt_kinds = {ExemptPathKind.STATIC} if routes.is_static_file(path_info) else set()
        # With and without the script prefix and the language prefix.
        for spelling in {path_info, unprefixed, path, path.removesuffix(path_info) + unprefixed}:
            entries += self._pattern_index.find_by_path(spelling)
            exempt_kinds.update(routes.exempt_paths.find_by_path(spelling))

        stem, dot, extension = unprefixed.rstrip("/").rpartition(".")
        has_extension = dot and "/" not in extension
        if (self.resolves_urls or has_extension) and (match := routes.resolve_path(path_info)):
            if self._entries_by_view_call:
                entries += self._entries_by_view_call.get(self._get_view_call(match), ())
            if match.url_name:
                entries += self._pattern_index.find_by_url_name(match.view_name)
                exempt_kinds.update(routes.exempt_paths.find_by_url_name(match.view_name))
            if dot and "format" in match.kwargs:  # DRF serves /orders.json as /orders/
                entries += self._pattern_index.find_by_path(stem)

        rules = self._rules_without_paths
        if entries:
            included = [entry.rule for entry in entries if isinstance(entry, _PathEntry)]
            excluded = [entry.rule for entry in entries if isinstance(entry, _ExceptionEntry)]
            rules = rules.union(included).difference(excluded)
        if exempt_kinds == {ExemptPathKind.LOGIN_STEP} and SIGN_UP_PATTERN.search(path_info):
            exempt_kinds = set()
        return _Coverage(rules, entries, exempt_kinds)

    def _list_entries(self, rule: Rule) -> list[tuple[Pattern, _Entry]]:
        entries: list[tuple[Pattern, _Entry]] = [
            (pattern, _PathEntry(rule, self._routes.names_exempt_path(pattern)))
            for pattern in rule.paths
        ]
        entries += [(pattern, _ExceptionEntry(rule)) for pattern in rule.except_paths]
        if isinstance(rule, RateLimitRule):
            entries += [
                (path_cost.pattern, _CostEntry(rule, line_number, path_cost.cost))
                for line_number, path_cost in enumerate(rule.costs)
            ]
        return entries

    def _get_view_call(self, match: ResolverMatch) -> _ViewCall:
        return _ViewCall(self._routes.format_route(match), repr(match.args), repr(match.kwargs))


class RuleMatcher:
    """Matches requests against windows, overload rules and limits."""

    def __init__(
        self, rule_set: RuleSet, urlconf: str | None, rules: Sequence[Rule] | None = None
    ) -> None:
        """`rules` are those to match, by default all that apply to requests."""
        self._rule_set = rule_set
        self._index = RuleIndex(rule_set.request_rules if rules is None else rules, urlconf)
        self.resolves_urls = self._index.resolves_urls
        self._windows_by_bypass_path = {
            BYPASS_PATH + window.bypass_token: window
            for window in rule_set.windows
            if window.bypass_token
        }
        # Paths with the same rules share one MatchedRules.
        self._get_matched_rules = lru_cache(MAX_CACHED_MATCHES)(self._create_matched_rules)

    def match_path(
        self, method: str, path: str, path_info: str, host_index: RuleIndex | None = None
    ) -> MatchedRules | None:
        """`path` includes the script prefix, and `path_info` does not.

        `host_index` has further rules, for the request's host.
        """
        if window := self._windows_by_bypass_path.get(path_info):
            return MatchedRules(self._rule_set, bypassed_window=window)
        coverage = self._index.find_coverage(path, path_info)
        if ExemptPathKind.CONSOLE in coverage.exempt_kinds:  # where a mistaken rule is corrected
            return None
        if host_index:
            host_coverage = host_index.find_coverage(path, path_info)
            coverage = _Coverage(
                rules=coverage.rules | host_coverage.rules,
                entries=coverage.entries + host_coverage.entries,
                exempt_kinds=coverage.exempt_kinds,
            )
        return self._get_matched_rules(
            method[:_MAX_METHOD_LENGTH],
            _apply_exemptions(coverage) if coverage.exempt_kinds else coverage.rules,
            _get_costs(coverage.entries),
            is_exempt_path=bool(coverage.exempt_kinds),
            is_admin_path=coverage.is_admin_path,
        )

    def _create_matched_rules(
        self,
        method: str,
        rules: frozenset[Rule],
        costs: frozenset[tuple[RateLimitRule, int]],
        *,
        is_exempt_path: bool,
        is_admin_path: bool,
    ) -> MatchedRules | None:
        covering_rules = [rule for rule in rules if rule.covers_method(method)]
        applies_site_blocks = self._rule_set.overrides.has_site_blocks and not is_exempt_path
        if not (covering_rules or applies_site_blocks):
            return None
        return MatchedRules(
            self._rule_set,
            covering_rules,
            costs=dict(costs),
            applies_site_blocks=applies_site_blocks,
            is_admin_path=is_admin_path,
        )


class LoginMatcher:
    """Matches password checks against login limits, from which no path is exempt."""

    def __init__(self, rule_set: RuleSet, urlconf: str | None) -> None:
        self._rule_set = rule_set
        self._index = RuleIndex(rule_set.login_limits, urlconf)
        self._get_matched_rules = lru_cache(4096)(self._create_matched_rules)

    def match_path(
        self, method: str, path: str, path_info: str, *, windows: Iterable[MaintenanceRule] = ()
    ) -> MatchedRules | None:
        """`windows` are those that cover the request. They affect only Retry-After."""
        coverage = self._index.find_coverage(path, path_info)
        return self._get_matched_rules(
            method[:_MAX_METHOD_LENGTH], coverage.rules, tuple(windows), coverage.is_admin_path
        )

    def _create_matched_rules(
        self,
        method: str,
        limits: frozenset[Rule],
        windows: tuple[MaintenanceRule, ...],
        is_admin_path: bool,
    ) -> MatchedRules | None:
        covering_limits = [limit for limit in limits if limit.covers_method(method)]
        if not covering_limits:
            return None
        return MatchedRules(
            self._rule_set, covering_limits, is_admin_path=is_admin_path, unenforced_windows=windows
        )


def _apply_exemptions(coverage: _Coverage) -> frozenset[Rule]:
    """Return the rules that still apply on an exempt path. ExemptPathKind describes which."""
    windows = {rule for rule in coverage.rules if isinstance(rule, MaintenanceRule)}
    if coverage.exempt_kinds <= _LOGIN_PATH_KINDS:
        return coverage.rules - windows
    naming_rules = {
        entry.rule
        for entry in coverage.entries
        if isinstance(entry, _PathEntry) and entry.names_exempt_path
    }
    if ExemptPathKind.QUOTA in coverage.exempt_kinds:
        return coverage.rules & (naming_rules | windows)
    return (coverage.rules - windows) & naming_rules


def _get_costs(entries: Iterable[_Entry]) -> frozenset[tuple[RateLimitRule, int]]:
    """Return each limit with the cost of its first matching line."""
    cost_entries = [entry for entry in entries if isinstance(entry, _CostEntry)]
    cost_entries.sort(key=lambda entry: entry.line_number, reverse=True)
    return frozenset({entry.rule: entry.cost for entry in cost_entries}.items())
