"""The kinds of path that are exempt from rules, and how to find the views that have them."""

import re
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import Any

from django.conf import settings
from django.db import transaction
from django.urls import NoReverseMatch, URLPattern, get_resolver, reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe

from ra_django.http.route_tree import iter_routes


class ExemptPathKind(StrEnum):
    """Why a path is exempt. Except for CONSOLE, a rule that names the path still applies."""

    # Exempt from maintenance windows and rate limits.
    HEALTH = "health"
    STATIC = "static"
    STATUS = "status"
    ADMIN = "admin"
    # Exempt from maintenance windows only, so that an operator can log in.
    LOGIN = "login"
    LOGIN_STEP = "step"  # a path under LOGIN_URL
    # Exempt from rate limits only.
    QUOTA = "quota"
    # This app's own admin pages, where a mistaken rule is corrected. Exempt from every rule.
    CONSOLE = "console"


# A path under LOGIN_URL that matches this is not a login step.
SIGN_UP_PATTERN = re.compile(r"sign[-_]?up|regist", re.IGNORECASE)

# Regular expressions for URL names, by the package of the view.
# Single sign-on. The admin's login page may link to these without its view having been replaced.
_SINGLE_SIGN_ON_URL_NAMES = {
    "allauth.socialaccount.providers": r"\w+_(login|callback|acs|finish_acs)",
    "mozilla_django_oidc": r"oidc_authentication_(init|callback)",
    "social_django": r"begin|complete",
}
# The steps of a login that replaces the admin's own.
_LOGIN_STEP_URL_NAMES = {
    "allauth": r"account_(login|logout|reauthenticate)"
    r"|account_(request|confirm)_(login|reauthentication)_code"
    r"|mfa_((re)?authenticate|trust|(login|reauthenticate)_webauthn)",
    "two_factor": r"login",
}
_ARGUMENT_PLACEHOLDER = "0any0"
_EXEMPT_KIND_ATTRIBUTE = "ra_django_exempt_kind"


def exempt_view[V: Callable[..., Any]](kind: ExemptPathKind) -> Callable[[V], V]:
    """Decorate one of our views as exempt wherever it is mounted, and as needing no database."""

    def decorate_view(view: V) -> V:
        view = never_cache(require_safe(view))
        vars(view).update({_EXEMPT_KIND_ATTRIBUTE: kind, "login_required": False})
        for alias in settings.DATABASES:  # otherwise ATOMIC_REQUESTS would open a connection
            view = transaction.non_atomic_requests(alias)(view)
        return view

    return decorate_view


def get_exempt_kind(view: object) -> ExemptPathKind | None:
    """Return the kind that `exempt_view` gave to `view`."""
    return getattr(view, _EXEMPT_KIND_ATTRIBUTE, None)


def iter_login_urls(urlconf: str, *, is_admin_login_replaced: bool) -> Iterator[str]:
    """Yield the URLs that an operator visits to log in, with `<any>` for each argument."""
    url_names = _SINGLE_SIGN_ON_URL_NAMES
    if is_admin_login_replaced:
        url_names = url_names | _LOGIN_STEP_URL_NAMES
    for route in iter_routes(get_resolver(urlconf)):
        if not _is_login_view(route.url_pattern, url_names):
            continue
        view_name = f"{route.namespace_prefix}{route.url_pattern.name}"
        arguments = dict.fromkeys(route.argument_names, _ARGUMENT_PLACEHOLDER)
        try:
            url = reverse(view_name, urlconf, kwargs=arguments)
        except NoReverseMatch:
            continue
        yield url.replace(_ARGUMENT_PLACEHOLDER, "<any>")


def _is_login_view(url_pattern: URLPattern, url_names_by_package: Mapping[str, str]) -> bool:
    view = getattr(url_pattern.callback, "view_class", url_pattern.callback)
    modules = [base.__module__ for base in getattr(view, "__mro__", [view]) if base.__module__]
    return any(
        re.fullmatch(url_names, url_pattern.name or "")
        and any(module.startswith(package) for module in modules)
        for package, url_names in url_names_by_package.items()
    )
