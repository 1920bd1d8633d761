"""The settings that affect how rules are compiled and applied."""

from collections.abc import Callable, Collection, Container
from dataclasses import dataclass

SIGN_IN_GUARD = "ra_django.auth.SignInGuard"


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    retry_after_form: str = "seconds"
    default_retry_after: int = 60
    max_retry_after: int = 3600
    time_zone: str = "UTC"
    keys: Container[str] = ()  # the names of custom keys
    conditions: Collection[str] = ()  # the names of custom conditions
    limits_enabled: bool = True
    has_sign_in_guard: bool = False  # whether SignInGuard is the first authentication backend
    create_bypass_token: Callable[[str], str] = str  # from a window's nonce
    get_secret_ids: Callable[[], list[str]] = list  # of SECRET_KEY and its fallbacks
