"""Finds the rules that match a request, with a cache that lasts until the rules change."""

from functools import lru_cache

from django.http import HttpRequest
from django.utils import translation

from ra_django.distribution.poller import RuleSource
from ra_django.http.identity import find_host
from ra_django.http.matching import MAX_CACHED_MATCHES, LoginMatcher, RuleIndex, RuleMatcher
from ra_django.http.urlconf import MAX_CACHED_PATH_LENGTH, get_request_routes
from ra_django.rules.compiled import Rule
from ra_django.rules.ruleset import MatchedRules, RuleSet


class RequestMatcher:
    def __init__(self, rule_source: RuleSource) -> None:
        self._rule_source = rule_source
        self._cached_rule_set = rule_source.rule_set
        # Translated URLs resolve differently in each language, which matters only if we resolve.
        self._depends_on_language = False
        self._match_path_cached = lru_cache(MAX_CACHED_MATCHES)(self._match_path)
        self._get_rule_matcher = lru_cache(256)(_create_common_matcher)
        self._get_host_index = lru_cache(MAX_CACHED_MATCHES)(RuleIndex)
        self._get_login_matcher = lru_cache(256)(LoginMatcher)

    def match_request(self, request: HttpRequest) -> MatchedRules | None:
        """Return None if nothing applies, as for the admin, static files and health checks."""
        method = request.method or ""
        path = request.path
        is_cacheable = len(method) + len(path) <= MAX_CACHED_PATH_LENGTH
        match_path = self._match_path_cached if is_cacheable else self._match_path
        rule_set = self._rule_source.rule_set
        host_index = rule_set.host_index
        return match_path(
            rule_set,
            () if host_index.is_empty else host_index.find_rules(find_host(request)),
            getattr(request, "urlconf", None),
            translation.get_language() if self._depends_on_language else None,
            method,
            path,
            request.path_info,
        )

    def is_open_path(self, request: HttpRequest) -> bool:
        """Return whether it is for a health check or a static file that no limit names."""
        is_exempt = get_request_routes(request).is_health_or_static(request.path_info)
        return is_exempt and self.match_request(request) is None

    def match_login(self, request: HttpRequest | None) -> MatchedRules | None:
        """Return the limits on a password check, which may happen outside any request."""
        rule_set = self._rule_source.rule_set
        if not rule_set.login_limits:
            return None
        if request is None:
            limits = [
                limit for limit in rule_set.login_limits if not (limit.paths or limit.methods)
            ]
            return MatchedRules(rule_set, limits)
        request_rules = self.match_request(request)
        matcher = self._get_login_matcher(rule_set, getattr(request, "urlconf", None))
        return matcher.match_path(
            request.method or "",
            request.path,
            request.path_info,
            windows=request_rules.windows if request_rules else (),
        )

    def _match_path(
        self,
        rule_set: RuleSet,
        host_rules: tuple[Rule, ...],
        urlconf: str | None,
        language: str | None,
        method: str,
        path: str,
        path_info: str,
    ) -> MatchedRules | None:
        """`language` is only a part of the cache key."""
        if rule_set is not self._cached_rule_set:
            self._cached_rule_set = rule_set
            self._depends_on_language = False
            self._match_path_cached.cache_clear()
            self._get_rule_matcher.cache_clear()
            self._get_login_matcher.cache_clear()
            self._get_host_index.cache_clear()
        if not (rule_set.request_rules or rule_set.overrides.has_site_blocks):
            return None
        matcher = self._get_rule_matcher(rule_set, urlconf)
        host_index = self._get_host_index(host_rules, urlconf) if host_rules else None
        if matcher.resolves_urls or (host_index and host_index.resolves_urls):
            self._depends_on_language = True
        return matcher.match_path(method, path, path_info, host_index)


def _create_common_matcher(rule_set: RuleSet, urlconf: str | None) -> RuleMatcher:
    return RuleMatcher(rule_set, urlconf, rule_set.host_index.common_rules)
