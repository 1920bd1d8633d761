"""Parses and validates the RA_DJANGO setting."""

import hashlib
import ipaddress
import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cache, partial
from typing import Any, Protocol
from urllib.parse import urlsplit

from django.conf import settings
from django.core.checks import Error
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.crypto import salted_hmac
from django.utils.module_loading import import_string
lazy from redis.connection import parse_url as parse_redis_url

from ra_django.log import log_failure
from ra_django.rules.addresses import Network
from ra_django.rules.conditions import ConditionKind
from ra_django.rules.options import SIGN_IN_GUARD, Options
from ra_django.rules.patterns import Pattern, parse_patterns

# The site's own functions. Their `Any` parameter is the site's user object, or None.
type KeyFunction = Callable[[str, HttpRequest], object]
type ConditionFunction = Callable[[HttpRequest, Any], object]
type PlanFunction = Callable[[HttpRequest | None, Any], object]

DEFAULT_ALWAYS_OPEN = (
    "/health",
    "/healthz",
    "/healthcheck",
    "/health-check",
    "/ht",
    "/up",
    "/ping",
    "/livez",
    "/readyz",
    "/health/live",
    "/health/ready",
    "/metrics",
    "/robots.txt",
    "/.well-known/acme-challenge/*",
)
DEFAULT_IPV4_PREFIX_LENGTH = 32
DEFAULT_IPV6_PREFIX_LENGTH = 64
_MAX_INTEGER_SETTING = 10**8


def compute_signatures(salt: str, text: str = "") -> list[bytes]:
    """Return the HMAC of `text` under SECRET_KEY, then under each of SECRET_KEY_FALLBACKS."""
    secret_keys = [settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS]
    return [salted_hmac(salt, text, key, algorithm="sha256").digest() for key in secret_keys]


def secret_ids() -> list[str]:
    """Return a short fingerprint of each secret key. A released migration imports this name."""
    return [signature.hex()[:6] for signature in compute_signatures("ra_django.secret-id")]


def _sign_bypass_nonce(nonce: str) -> str:
    return compute_signatures("ra_django.bypass", nonce)[0].hex()[:40]


def _derive_namespace() -> str:
    # The database's host is omitted, so that the namespace survives a move to another server.
    project_name = str(getattr(settings, "ROOT_URLCONF", "")).partition(".")[0]
    database_name = settings.DATABASES.get("default", {}).get("NAME", "")
    return hashlib.sha256(f"{project_name}\n{database_name}".encode()).hexdigest()[:12]


def compute_site_fingerprints() -> tuple[str, ...]:
    """Return a hash, under each secret key, of the settings that tell two sites apart."""
    database: dict[str, Any] = settings.DATABASES.get("default", {})
    options = database.get("OPTIONS", {})
    cache_alias = getattr(settings, "RATELIMIT_USE_CACHE", "default")
    values = [
        *(database.get(name) or "" for name in ("HOST", "PORT")),
        # These options select a server or a schema.
        *(options.get(name, "") for name in ("service", "options", "read_default_file")),
        settings.CACHES.get(cache_alias, {}).get("KEY_PREFIX", ""),
    ]
    signatures = compute_signatures("ra_django.site", "\n".join(map(str, values)))
    return tuple(signature.hex()[:12] for signature in signatures)


@dataclass(frozen=True, kw_only=True, eq=False)
class Config(Options):
    """The parsed settings. Each key of RA_DJANGO sets the field of that name in lower case."""

    store: str = ""
    # Networks, or a hop count. None trusts private networks to name a client for counting, but
    # not for an exemption.
    trusted_proxies: tuple[Network, ...] | int | None = None
    always_open: tuple[Pattern, ...] = field(
        default_factory=lambda: _parse_path_patterns(DEFAULT_ALWAYS_OPEN)
    )
    also_open: tuple[Pattern, ...] = ()
    quota_headers: tuple[str, ...] = ("x-ratelimit",)
    keys: Mapping[str, KeyFunction] = field(default_factory=dict)
    conditions: Mapping[str, ConditionFunction] = field(default_factory=dict)
    plan: PlanFunction | None = None
    retention_days: int = 7
    namespace: str = field(default_factory=_derive_namespace)
    has_explicit_namespace: bool = False  # then it alone identifies the site
    # From django-ratelimit's RATELIMIT_IPV4_MASK and RATELIMIT_IPV6_MASK.
    ipv4_prefix_length: int = DEFAULT_IPV4_PREFIX_LENGTH
    ipv6_prefix_length: int = DEFAULT_IPV6_PREFIX_LENGTH


def _parse_string_list(value: object) -> list[str]:
    if not isinstance(value, list | tuple | set):
        raise ValueError(f"{value!r} is not a list")
    return [str(item).strip() for item in value]


def _parse_mapping(value: object) -> Mapping[object, object]:
    if not isinstance(value, Mapping):
        raise ValueError(f"expected a dict, not {type(value).__name__}")
    return value


def _parse_choice(value: object, *, choices: tuple[str, ...]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}")
    return choice


def _parse_positive_integer(value: object) -> int:
    text = str(value).strip()
    if not (text.isdecimal() and 0 < int(text) <= _MAX_INTEGER_SETTING):
        raise ValueError(f"{value!r} is not an integer from 1 to {_MAX_INTEGER_SETTING:,}")
    return int(text)


def _parse_store_url(value: object) -> str:
    # The URL may contain a password, so no message repeats it.
    text = str(value or "").strip()
    if not text:
        return ""
    url = urlsplit(text)
    schemes = ("redis", "rediss", "unix", "cache", "file", "database")
    match _parse_choice(url.scheme, choices=schemes):
        case "cache":
            if url.netloc not in settings.CACHES:
                raise ValueError(f"CACHES has no alias {url.netloc!r}")
        case "file":
            if url.netloc or not url.path.startswith("/"):
                raise ValueError("the directory is not an absolute path")
            if not re.fullmatch(r"(mb=[1-9]\d{0,4})?", url.query):
                raise ValueError("the only option is ?mb=SIZE")
        case "database":
            if url.netloc or url.path or url.query:
                raise ValueError("database:// takes no host, path or options")
        case _:
            parse_redis_url(text)  # type: ignore[no-untyped-call]
    return text


def _parse_trusted_proxies(value: object) -> tuple[Network, ...] | int:
    text = str(value).strip()
    if text.isdecimal():
        return int(text) or ()
    networks = _parse_string_list(value)
    return tuple(ipaddress.ip_network(network, strict=False) for network in networks if network)


def _parse_path_patterns(value: object) -> tuple[Pattern, ...]:
    return parse_patterns("\n".join(_parse_string_list(value)))


def _parse_quota_headers(value: object) -> tuple[str, ...]:
    styles = _parse_string_list(value)
    return tuple(_parse_choice(style, choices=("x-ratelimit", "ietf")) for style in styles)


def _parse_function(value: object) -> Callable[..., object]:
    """Accept a callable or its dotted path."""
    function: object = import_string(value) if isinstance(value, str) else value
    if not callable(function):
        raise ValueError(f"{value!r} is not callable")
    return function


def _parse_named_functions(
    value: object, *, reserved_names: Container[str]
) -> dict[str, Callable[..., object]]:
    functions = {}
    for name, function in _parse_mapping(value).items():
        normalized_name = str(name).strip().lower()
        if not re.fullmatch(r"[\w-]+", normalized_name):
            raise ValueError(f"the name {name!r} is not one word")
        if normalized_name.replace("-", "_") in reserved_names:
            raise ValueError(f"{name!r} is built in")
        functions[normalized_name] = _parse_function(function)
    return functions


def _parse_namespace(value: object) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{value!r} is not a non-empty string")
    return value.strip()


def _parse_prefix_length(value: object, *, zero_address: str) -> int:
    return ipaddress.ip_network(f"{zero_address}/{value}").prefixlen


@dataclass(frozen=True)
class SettingSpec[T]:
    parse_value: Callable[[object], T]
    example: str  # a valid value, for the hint of a system check


SETTING_SPECS: dict[str, SettingSpec[object]] = {
    "STORE": SettingSpec(
        _parse_store_url,
        '"redis://localhost:6379/0", "cache://default", "database://" or "file:///var/lib/site"',
    ),
    "RETRY_AFTER_FORM": SettingSpec(
        partial(_parse_choice, choices=("seconds", "date")), '"seconds" or "date"'
    ),
    "DEFAULT_RETRY_AFTER": SettingSpec(_parse_positive_integer, "60"),
    "MAX_RETRY_AFTER": SettingSpec(_parse_positive_integer, "3600"),
    "TRUSTED_PROXIES": SettingSpec(
        _parse_trusted_proxies, '["10.0.0.0/8"], or a number of hops such as 1'
    ),
    "ALWAYS_OPEN": SettingSpec(_parse_path_patterns, '["/healthz", "/webhooks/*"]'),
    "ALSO_OPEN": SettingSpec(_parse_path_patterns, '["/webhooks/*"]'),
    "QUOTA_HEADERS": SettingSpec(_parse_quota_headers, '["x-ratelimit", "ietf"] or []'),
    "KEYS": SettingSpec(
        partial(_parse_named_functions, reserved_names=("ip", "user", "user_or_ip", "all")),
        '{"tenant": "myapp.keys.tenant"}',
    ),
    "CONDITIONS": SettingSpec(
        partial(_parse_named_functions, reserved_names=ConditionKind),
        '{"on_trial": "myapp.rules.on_trial"}',
    ),
    "PLAN": SettingSpec(_parse_function, '"myapp.billing.plan"'),
    "RETENTION_DAYS": SettingSpec(_parse_positive_integer, "7"),
    "NAMESPACE": SettingSpec(_parse_namespace, '"shop-production"'),
}


@dataclass(frozen=True)
class ParsedSettings:
    config: Config
    errors: list[Error]


def parse_settings() -> ParsedSettings:
    """Parse the Django settings. A setting with an invalid value keeps its default."""
    errors: list[Error] = []

    def parse_setting[T](name: str, value: object, spec: SettingSpec[T]) -> T | None:
        try:
            return spec.parse_value(value)
        except (ValueError, TypeError, ImportError, ValidationError) as error:
            message = error.messages[0] if isinstance(error, ValidationError) else error
            errors.append(Error(f"{name}: {message}", f"Try {spec.example}.", id="ra_django.E002"))
            return None

    def read_prefix_length(name: str, *, zero_address: str, default: int) -> int:
        spec = SettingSpec(partial(_parse_prefix_length, zero_address=zero_address), str(default))
        prefix_length = parse_setting(name, getattr(settings, name, default), spec)
        return default if prefix_length is None else prefix_length

    fields: dict[str, Any] = {
        "time_zone": settings.TIME_ZONE,
        "create_bypass_token": _sign_bypass_nonce,
        "get_secret_ids": secret_ids,
        "limits_enabled": getattr(settings, "RATELIMIT_ENABLE", True),
        "has_sign_in_guard": SIGN_IN_GUARD in settings.AUTHENTICATION_BACKENDS[:1],
        "ipv4_prefix_length": read_prefix_length(
            "RATELIMIT_IPV4_MASK",
            zero_address="0.0.0.0",  # noqa: S104
            default=DEFAULT_IPV4_PREFIX_LENGTH,
        ),
        "ipv6_prefix_length": read_prefix_length(
            "RATELIMIT_IPV6_MASK", zero_address="::", default=DEFAULT_IPV6_PREFIX_LENGTH
        ),
    }
    root_spec = SettingSpec(_parse_mapping, "RA_DJANGO = {...}")
    values = parse_setting("RA_DJANGO", getattr(settings, "RA_DJANGO", {}), root_spec) or {}
    for key, value in values.items():
        if not isinstance(key, str) or key not in SETTING_SPECS:
            errors.append(_build_unknown_key_error(key))
            continue
        parsed_value = parse_setting(f"RA_DJANGO[{key!r}]", value, SETTING_SPECS[key])
        if parsed_value is not None:
            fields[key.lower()] = parsed_value
    fields["has_explicit_namespace"] = "namespace" in fields
    return ParsedSettings(Config(**fields), errors)


def _build_unknown_key_error(key: object) -> Error:
    if similar_keys := get_close_matches(str(key).upper(), SETTING_SPECS, n=1):
        hint = f"Did you mean {similar_keys[0]}?"
    else:
        hint = f"The keys are {', '.join(SETTING_SPECS)}."
    return Error(f"RA_DJANGO has no key {key!r}.", hint, id="ra_django.E001")


class _CachedFunction(Protocol):
    def cache_clear(self) -> None: ...


_settings_caches: list[_CachedFunction] = []


def clear_on_setting_change[F: _CachedFunction](cached_function: F) -> F:
    """Register a functools cache whose results depend on settings, for `override_settings`."""
    _settings_caches.append(cached_function)
    return cached_function


def clear_settings_caches(**kwargs: object) -> None:
    """Receive the `setting_changed` signal."""
    for cached_function in _settings_caches:
        cached_function.cache_clear()


@clear_on_setting_change
@cache
def get_config() -> Config:
    parsed_settings = parse_settings()
    for error in parsed_settings.errors:
        log_failure("settings", f"Using the default for an invalid setting. {error.msg}")
    return parsed_settings.config
