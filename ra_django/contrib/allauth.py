"""django-allauth."""

from django.apps import apps
lazy from allauth.account import app_settings


def has_login_rate_limit() -> bool:
    """Return whether its own limit on failed logins is enabled, as it is by default."""
    if not apps.is_installed("allauth.account"):
        return False
    return bool(app_settings.RATE_LIMITS.get("login_failed"))
