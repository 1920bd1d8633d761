"""System checks. None accesses the store, and only the one tagged `database` runs a query."""

import inspect
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal
from urllib.parse import urlsplit

from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register  # noqa: A004
from django.db import DatabaseError, connections
from django.urls import NoReverseMatch, get_resolver, reverse
from django.utils.module_loading import import_string

from ra_django.conf import parse_settings
from ra_django.contrib import allauth, tenants
from ra_django.models import RateLimit
from ra_django.persistence.database import get_database_alias
from ra_django.rules.options import SIGN_IN_GUARD
from ra_django.stores.database_session import DIALECTS

RETRY_AFTER_MIDDLEWARE = "ra_django.middleware.RetryAfterMiddleware"
_AUTHENTICATION_MIDDLEWARE = "django.contrib.auth.middleware.AuthenticationMiddleware"
_BACKEND_ORDER_HINT = (
    f'Put "{SIGN_IN_GUARD}" first in AUTHENTICATION_BACKENDS, before your other back ends.'
)
_NON_ATOMIC_CACHES = ("LocMemCache", "DummyCache", "FileBasedCache", "DatabaseCache")


@dataclass(frozen=True, kw_only=True)
class _OrderConstraint:
    """The position that RetryAfterMiddleware needs relative to another middleware."""

    position: Literal["above", "below"]
    other_middleware: str
    message_class: type[Error | Warning]
    check_id: str
    consequence: str  # of the wrong order


_ORDER_CONSTRAINTS = (
    _OrderConstraint(
        position="below",
        other_middleware=_AUTHENTICATION_MIDDLEWARE,
        message_class=Error,
        check_id="ra_django.E004",
        consequence="it sees no users",
    ),
    _OrderConstraint(
        position="above",
        other_middleware="django.middleware.cache.FetchFromCacheMiddleware",
        message_class=Error,
        check_id="ra_django.E005",
        consequence="no rule applies to cached pages",
    ),
    _OrderConstraint(
        position="below",
        other_middleware="corsheaders.middleware.CorsMiddleware",
        message_class=Warning,
        check_id="ra_django.W001",
        consequence="browser code cannot read refusals",
    ),
)


def _find_middleware_index(class_path: str) -> int | None:
    """Return the index in MIDDLEWARE of the class `class_path`, or of a subclass."""
    for index, middleware_path in enumerate(settings.MIDDLEWARE):
        try:
            base_classes = getattr(import_string(middleware_path), "__mro__", ())
        except ImportError:
            continue  # Django reports this when it loads the middleware
        if any(f"{cls.__module__}.{cls.__name__}" == class_path for cls in base_classes):
            return index
    return None


def _accesses_user_or_session(middleware_path: str) -> bool:
    """Guess from its source whether a third-party middleware reads the user or the session."""
    if middleware_path.startswith("django."):
        return False
    try:
        source = inspect.getsource(import_string(middleware_path))
    except ImportError, OSError, TypeError:
        return False
    return bool(re.search(r"\.(a?user|session)\b", source))


def _check_database_vendor(store_scheme: str) -> Iterator[CheckMessage]:
    vendor = connections[get_database_alias()].vendor
    if vendor not in (*DIALECTS, "sqlite"):
        yield Warning(
            f"ra_django cannot write its log to a database of the kind {vendor!r}.",
            hint="Route ra_django's models to PostgreSQL, MySQL, MariaDB or SQLite.",
            id="ra_django.W005",
        )
    if store_scheme == "database" and vendor not in DIALECTS:
        yield Error(
            "STORE is the database, which must be PostgreSQL, MySQL or MariaDB.",
            hint="Remove STORE to use the embedded store.",
            id="ra_django.E007",
        )


def _check_third_party_packages() -> Iterator[CheckMessage]:
    if tenants.is_tenant_app("ra_django"):
        yield Error(
            "ra_django is among the tenants' apps, where its rules would do nothing.",
            hint="List it in SHARED_APPS only.",
            id="ra_django.E008",
        )
    try:
        ninja_version = tuple(map(int, re.findall(r"\d+", version("django-ninja"))[:2]))
    except PackageNotFoundError:
        return
    if ninja_version < (1, 5):
        yield Warning(
            "Before django-ninja 1.5, users of its tokens are counted as anonymous.",
            hint="Upgrade to django-ninja 1.5.",
            id="ra_django.W006",
        )


def _check_middleware() -> Iterator[CheckMessage]:
    own_index = _find_middleware_index(RETRY_AFTER_MIDDLEWARE)
    if own_index is None:
        yield Error(
            "RetryAfterMiddleware is not in MIDDLEWARE, so no window or limit applies.",
            hint=f'Add "{RETRY_AFTER_MIDDLEWARE}" directly after AuthenticationMiddleware.',
            id="ra_django.E003",
        )
        return
    yield from _check_middleware_order(own_index)
    yield from _check_earlier_user_access(own_index)
    if settings.MIDDLEWARE.count(settings.MIDDLEWARE[own_index]) > 1:
        yield Error(
            "RetryAfterMiddleware is in MIDDLEWARE twice. The second entry is redundant.",
            hint="Remove one.",
            id="ra_django.E006",
        )


def _check_middleware_order(own_index: int) -> Iterator[CheckMessage]:
    for constraint in _ORDER_CONSTRAINTS:
        other_index = _find_middleware_index(constraint.other_middleware)
        if other_index is None:
            continue
        actual_position = "below" if other_index < own_index else "above"
        if actual_position != constraint.position:
            name = constraint.other_middleware.rpartition(".")[2]
            yield constraint.message_class(
                f"RetryAfterMiddleware is on the wrong side of {name}, "
                f"so {constraint.consequence}.",
                hint=f"Move it {constraint.position} {name}.",
                id=constraint.check_id,
            )


def _check_earlier_user_access(own_index: int) -> Iterator[CheckMessage]:
    authentication_index = _find_middleware_index(_AUTHENTICATION_MIDDLEWARE)
    if authentication_index is None:
        return
    earlier_middleware = settings.MIDDLEWARE[authentication_index + 1 : own_index]
    if names := ", ".join(filter(_accesses_user_or_session, earlier_middleware)):
        yield Warning(
            f"{names} runs before RetryAfterMiddleware and uses the user or the session, so "
            "with the database down, signed-in visitors get 500 instead of the maintenance page.",
            hint="Move RetryAfterMiddleware directly below AuthenticationMiddleware, unless that "
            "middleware decides who the user is.",
            id="ra_django.W004",
        )


def _check_authentication_backends(custom_keys: Container[str]) -> Iterator[CheckMessage]:
    backends = list(settings.AUTHENTICATION_BACKENDS)
    if SIGN_IN_GUARD not in backends:
        return
    if backends[0] != SIGN_IN_GUARD or backends.count(SIGN_IN_GUARD) > 1 or len(backends) == 1:
        yield Error(
            "SignInGuard must come once, before the back ends that check passwords.",
            hint=f"{_BACKEND_ORDER_HINT} "
            'Django\'s own is "django.contrib.auth.backends.ModelBackend".',
            id="ra_django.E009",
        )
    if "account" in custom_keys:
        yield Warning(
            "KEYS has a function named account, so no limit can count failed sign-ins.",
            hint="Rename it, and in your limits too.",
            id="ra_django.W009",
        )
    if allauth.has_login_rate_limit():
        yield Warning(
            "allauth's own limit on failed sign-ins comes first, and locks an account's owner out.",
            hint='Once a Login limit is saved, set ACCOUNT_RATE_LIMITS = {"login_failed": None}.',
            id="ra_django.W010",
        )


def _check_cache_backend(cache_alias: str) -> Iterator[CheckMessage]:
    backend = settings.CACHES[cache_alias]["BACKEND"].rpartition(".")[2]
    if backend in _NON_ATOMIC_CACHES:
        yield Warning(
            f"STORE is a {backend}, which cannot count exactly across workers.",
            hint="Remove STORE to use the embedded store, or name Redis or memcached.",
            id="ra_django.W002",
        )


@register(Tags.database)
def check_sign_in_limits(
    databases: Container[str] | None = None, **kwargs: Any
) -> list[CheckMessage]:
    """Warn about each limit with the key `account` if SignInGuard is not installed."""
    config = parse_settings().config
    if config.has_sign_in_guard or "account" in config.keys:
        return []
    if databases is None or get_database_alias() not in databases:
        return []
    limits = RateLimit.objects.using_primary().filter(enabled=True, key__iregex=r"(^|\+)account$")
    try:
        names = list(limits.values_list("name", flat=True))
    except DatabaseError:  # the table does not exist before the first migrate
        return []
    return [
        Warning(
            f"The limit {name!r} has the key account, and protects nothing without SignInGuard.",
            hint=_BACKEND_ORDER_HINT,
            id="ra_django.W008",
        )
        for name in names
    ]


def _has_console_urls(admin_site_name: str) -> bool:
    try:
        return bool(reverse("admin:ra_django_ratelimit_changelist", current_app=admin_site_name))
    except NoReverseMatch:
        return False


@register(Tags.urls)
def check_admin_site(**kwargs: Any) -> list[CheckMessage]:
    """Warn if the URLconf has admin sites, and none of them has our pages."""
    if not getattr(settings, "ROOT_URLCONF", None):
        return []
    mounted_names = get_resolver().app_dict.get("admin", [])
    if not mounted_names or any(map(_has_console_urls, mounted_names)):
        return []
    return [
        Warning(
            "The project's own AdminSite does not have ra_django's pages.",
            hint="Call ra_django.admin.register(your_site) before your_site.urls is read.",
            id="ra_django.W011",
        )
    ]


@register()
def check_installation(**kwargs: Any) -> list[CheckMessage]:
    parsed_settings = parse_settings()
    config = parsed_settings.config
    store_url = urlsplit(config.store)
    messages: list[CheckMessage] = [
        *parsed_settings.errors,
        *_check_middleware(),
        *_check_database_vendor(store_url.scheme),
        *_check_third_party_packages(),
        *_check_authentication_backends(config.keys),
    ]
    if store_url.scheme == "cache":
        messages.extend(_check_cache_backend(store_url.netloc))
    return messages


@register(Tags.security, deploy=True)
def check_trusted_proxies(**kwargs: Any) -> list[CheckMessage]:
    config = parse_settings().config
    if config.trusted_proxies is not None:
        return []
    return [
        Warning(
            "RA_DJANGO has no TRUSTED_PROXIES, so any private address may speak for a client, "
            "and no forwarded address can be exempted.",
            hint="List your proxies' networks, give the number of hops, or use [] for no proxy.",
            id="ra_django.W003",
        )
    ]
