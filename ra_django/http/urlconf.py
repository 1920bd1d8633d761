"""Answers questions about paths from the site's URLconf."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.conf.urls.i18n import is_language_prefix_patterns_used
from django.contrib.staticfiles import finders
from django.http import HttpRequest
from django.shortcuts import resolve_url
from django.urls import (
    NoReverseMatch,
    Resolver404,
    ResolverMatch,
    get_resolver,
    get_script_prefix,
    reverse,
)
from django.urls.resolvers import RegexPattern
from django.utils import translation
from django.utils.functional import cached_property

from ra_django.conf import clear_on_setting_change, get_config
from ra_django.http.exempt_paths import ExemptPathKind, get_exempt_kind, iter_login_urls
from ra_django.http.route_tree import Route, iter_routes
from ra_django.rules.pattern_index import PatternIndex
from ra_django.rules.patterns import Pattern

# Longer paths are not cached, which bounds the caches in bytes as well as in entries.
MAX_CACHED_PATH_LENGTH = 300
_STATIC_VIEW_MODULES = ("django.views.static", "django.contrib.staticfiles.views")
_ADMIN_SITES_MODULE = "django.contrib.admin.sites"

type _ExemptPattern = tuple[Pattern, ExemptPathKind]


@dataclass(frozen=True, slots=True)
class Endpoint:
    route: str  # logged instead of the path, which may contain a secret
    view: Callable[..., object] | None


_UNRESOLVED_ENDPOINT = Endpoint(route="-", view=None)


class Routes:
    """One URLconf. None stands for ROOT_URLCONF."""

    def __init__(self, urlconf: str | None) -> None:
        config = get_config()
        self._urlconf = urlconf or settings.ROOT_URLCONF
        self._resolver = get_resolver(self._urlconf)
        self._has_language_prefix = (
            settings.USE_I18N and is_language_prefix_patterns_used(self._urlconf)[0]
        )
        self._has_common_middleware = any(
            "CommonMiddleware" in path for path in settings.MIDDLEWARE
        )
        self._resolve_endpoint_cached = lru_cache(4096)(self._resolve_endpoint)
        self._static_prefix = _to_path_info(settings.STATIC_URL) if settings.STATIC_URL else None
        self._health_patterns = [
            (pattern, ExemptPathKind.HEALTH) for pattern in (*config.always_open, *config.also_open)
        ]
        self._health_index = PatternIndex(self._health_patterns, exact=True)

    @cached_property
    def exempt_paths(self) -> PatternIndex[ExemptPathKind]:
        """Built on first use: it traverses the URLconf, which a site without rules never needs."""
        return PatternIndex(self._iter_exempt_patterns(), exact=True)

    def strip_language_prefix(self, path: str) -> str:
        if self._has_language_prefix and translation.get_language_from_path(path):
            return "/" + path.removeprefix("/").partition("/")[2]
        return path

    def to_rule_path(self, url: str) -> str:
        """Return `url` as a rule would name it: without host, script prefix or language."""
        return self.strip_language_prefix(_to_path_info(url))

    def resolve_path(self, path: str) -> ResolverMatch | None:
        """Resolve `path` in the language of its prefix. Return None instead of raising."""
        language = self._has_language_prefix and translation.get_language_from_path(path)
        try:
            if language and language != translation.get_language():
                with translation.override(language):
                    return self._resolver.resolve(path)
            return self._resolver.resolve(path)
        except Resolver404:
            return None

    def resolve_rule_path(self, path: str) -> ResolverMatch | None:
        """Resolve a path from a rule, which lacks its trailing slash and language prefix."""
        prefixes = ["", f"/{settings.LANGUAGE_CODE}"] if self._has_language_prefix else [""]
        for prefix in prefixes:
            for suffix in ("/", ""):
                if match := self.resolve_path(prefix + path + suffix):
                    return match
        return None

    def resolve_canonical_path(self, path: str) -> ResolverMatch | None:
        """Resolve `path` only if it is the canonical form of a URL that may have other forms.

        For example, /orders/1/ is canonical for a route that also accepts /orders/001/.
        """
        match = self.resolve_rule_path(path)
        if match is None or not (match.kwargs or _is_regex_match(match)):
            return None
        view = match.view_name if match.url_name else match.func
        try:
            canonical_url = reverse(view, self._urlconf, match.args, match.kwargs)
        except NoReverseMatch:
            return None
        # The two differ for a catch-all route, whose other paths are different pages.
        return match if self.to_rule_path(canonical_url).rstrip("/") == path else None

    def matches_no_route(self, pattern: Pattern) -> bool:
        """Return whether `pattern` cannot match any URL of this URLconf."""
        if (path := pattern.literal_path) is not None:
            return not any(map(self.resolve_rule_path, {path, path.lower()}))
        if pattern.url_name:
            return not self._has_url_name(pattern.url_name)
        pattern = Pattern(self.strip_language_prefix(pattern.text))
        is_static = self._static_prefix and pattern.text.startswith(self._static_prefix)
        return not (is_static or any(self._iter_candidate_routes([pattern])))

    def get_argument_names(self, patterns: Sequence[Pattern]) -> set[str]:
        """Return the names of the URL arguments of the routes that `patterns` may match."""
        routes = self._iter_candidate_routes(patterns)
        return {name for route in routes for name in route.argument_names}

    def format_route(self, match: ResolverMatch) -> str:
        return self.strip_language_prefix("/" + match.route.removeprefix("^"))

    def get_endpoint(self, path: str) -> Endpoint:
        """Return the route and view that serve `path`. The route is "-" if there is none."""
        if len(path) <= MAX_CACHED_PATH_LENGTH:
            return self._resolve_endpoint_cached(path)
        return self._resolve_endpoint(path)

    def is_redirected(self, path: str) -> bool:
        """Return whether Django's middleware redirects `path` by adding a slash or a language."""
        alternatives = []
        if settings.APPEND_SLASH and self._has_common_middleware and not path.endswith("/"):
            alternatives.append(f"{path}/")
        if self._has_language_prefix and not translation.get_language_from_path(path):
            language = translation.get_language()
            alternatives += [f"/{language}{variant}" for variant in (path, *alternatives)]
        if self.get_endpoint(path).view:
            return False
        return any(self.get_endpoint(alternative).view for alternative in alternatives)

    def is_health_or_static(self, path: str) -> bool:
        return bool(self._health_index.find_by_path(path)) or self.is_static_file(path)

    def is_static_file(self, path: str) -> bool:
        """Return whether `path` is under STATIC_URL and is served as a static file.

        The prefix alone is not enough, since it may be a CDN's path, or the site's root.
        """
        if not (self._static_prefix and path.startswith(self._static_prefix) and "." in path):
            return False
        name = path.removeprefix(self._static_prefix)
        segments = name.replace("\\", "/").split("/")
        if not {"", ".", ".."}.isdisjoint(segments):
            return False
        if settings.STATIC_ROOT and os.path.isfile(os.path.join(settings.STATIC_ROOT, name)):
            return True
        view_module = getattr(self.get_endpoint(path).view, "__module__", "")
        return view_module in _STATIC_VIEW_MODULES or bool(finders.find(name))

    def names_exempt_path(self, pattern: Pattern) -> bool:
        """Return whether `pattern` targets an exempt path, as /admin/login/ does and /* not."""
        if pattern.url_name:
            return True
        # Exempt paths are case-sensitive, and a rule's patterns are not.
        path = self.strip_language_prefix(pattern.text)
        lowercase_path = self.strip_language_prefix(pattern.text.lower())
        if self.exempt_paths.find_by_path(path) or self.exempt_paths.find_by_path(lowercase_path):
            return True
        static_prefix = self._static_prefix
        if static_prefix and static_prefix != "/" and path.startswith(static_prefix):
            return True
        if not self.exempt_paths.has_url_names:
            return False
        match = self.resolve_rule_path(pattern.text.rstrip("/"))
        return bool(
            match and match.url_name and any(self.exempt_paths.find_by_url_name(match.view_name))
        )

    def _resolve_endpoint(self, path: str) -> Endpoint:
        match = self.resolve_path(path)
        if match is None:
            return _UNRESOLVED_ENDPOINT
        return Endpoint(route=self.format_route(match).removesuffix("$"), view=match.func)

    def _has_url_name(self, url_name: str) -> bool:
        *namespaces, name = url_name.split(":")
        resolver = self._resolver
        for namespace in namespaces:
            if namespace not in resolver.namespace_dict:
                return False
            _, resolver = resolver.namespace_dict[namespace]
        return name == "*" or name in resolver.reverse_dict

    def _iter_candidate_routes(self, patterns: Sequence[Pattern]) -> Iterator[Route]:
        """Yield the routes that `patterns` may match, judging by their literal prefixes."""
        if not patterns or any(pattern.url_name for pattern in patterns):
            yield from iter_routes(self._resolver)
            return
        pattern_prefixes = tuple(
            re.split("[*<]", pattern.text.lower())[0].lstrip("/") for pattern in patterns
        )
        for route in iter_routes(self._resolver):
            if self._may_match_route(pattern_prefixes, route):
                yield route

    def _may_match_route(self, pattern_prefixes: tuple[str, ...], route: Route) -> bool:
        template = route.template.lower().removesuffix("$")
        route_prefix, *variable_parts = re.split(r"[<(\[\\.]", template)
        unlocalized_prefix = self.strip_language_prefix(f"/{route_prefix}").removeprefix("/")
        unlocalized_prefix = unlocalized_prefix.rstrip("/")
        for prefix in (route_prefix.rstrip("/"), unlocalized_prefix):
            if f"{prefix}/".startswith(pattern_prefixes):
                return True
        # A pattern may also continue into the variable part of the route.
        return bool(variable_parts) and any(
            prefix.startswith((route_prefix, unlocalized_prefix)) for prefix in pattern_prefixes
        )

    def _iter_exempt_patterns(self) -> Iterator[_ExemptPattern]:
        yield from self._health_patterns
        for route in iter_routes(self._resolver):
            if kind := get_exempt_kind(route.url_pattern.callback):
                path = self.strip_language_prefix("/" + route.template.removesuffix("$"))
                yield Pattern(path), kind
        admin_sites = getattr(sys.modules.get(_ADMIN_SITES_MODULE), "all_sites", ())
        for site_name in {site.name for site in admin_sites}:
            try:
                yield from self._iter_admin_patterns(site_name)
            except NoReverseMatch:
                continue  # the site is not mounted in this URLconf

    def _iter_admin_patterns(self, site_name: str) -> Iterator[_ExemptPattern]:
        root = self.to_rule_path(reverse(f"{site_name}:index", self._urlconf))
        yield Pattern(f"name:{site_name}:*" if root == "/" else f"{root}*"), ExemptPathKind.ADMIN
        yield Pattern(f"{root}ra_django/*"), ExemptPathKind.CONSOLE
        is_replaced = self._is_admin_login_replaced(site_name)
        for url in iter_login_urls(self._urlconf, is_admin_login_replaced=is_replaced):
            yield Pattern(self.to_rule_path(url)), ExemptPathKind.LOGIN
        if is_replaced:  # it is assumed to send the operator through LOGIN_URL
            login_path = self.to_rule_path(resolve_url(settings.LOGIN_URL))
            yield Pattern(login_path), ExemptPathKind.LOGIN
            if login_path != "/":
                yield Pattern(login_path.rstrip("/") + "/*"), ExemptPathKind.LOGIN_STEP

    def _is_admin_login_replaced(self, site_name: str) -> bool:
        """Return whether a package such as allauth has wrapped or replaced the login view."""
        match = self.resolve_path(_to_path_info(reverse(f"{site_name}:login", self._urlconf)))
        # Django's own login view is a bound method of AdminSite.
        function = getattr(match.func, "__func__", None) if match else None
        return getattr(function, "__module__", "") != _ADMIN_SITES_MODULE


def _to_path_info(url: str) -> str:
    path = unquote(urlsplit(url).path)
    return "/" + path.removeprefix(get_script_prefix()).removeprefix("/")


def _is_regex_match(match: ResolverMatch) -> bool:
    """Return whether the innermost URL pattern of `match` is a `re_path`."""
    if not match.tried:
        return False
    matched_patterns = match.tried[-1]
    return isinstance(matched_patterns[-1].pattern, RegexPattern)


@clear_on_setting_change
@lru_cache(256)
def get_routes(urlconf: str | None) -> Routes:
    return Routes(urlconf)


def get_request_routes(request: HttpRequest) -> Routes:
    return get_routes(getattr(request, "urlconf", None))
