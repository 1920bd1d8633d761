"""django-tenants. Our tables, and so the admin pages for them, belong in the public schema."""

from functools import cache

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_user_model
from django.http import HttpRequest

from ra_django.conf import clear_on_setting_change


def get_tenant_schema(request: HttpRequest) -> str:
    """Return the request's schema name, or "" for the public schema."""
    schema = getattr(getattr(request, "tenant", None), "schema_name", "")
    return "" if schema == _get_public_schema() else str(schema)


def get_user_schema(request: HttpRequest) -> str:
    """Return the schema that distinguishes this tenant's users, or "" if users are shared."""
    return get_tenant_schema(request) if _has_tenant_users() else ""


def is_tenant_app(app_name: str) -> bool:
    """Return whether each tenant has its own tables for the app."""
    entries = list(getattr(settings, "TENANT_APPS", ()))
    for tenant_type, options in getattr(settings, "TENANT_TYPES", {}).items():
        if tenant_type != _get_public_schema():
            entries += options["APPS"]
    return any(entry == app_name or entry.startswith(f"{app_name}.apps.") for entry in entries)


def _get_public_schema() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


@clear_on_setting_change
@cache
def _has_tenant_users() -> bool:
    if not apps.is_installed("django_tenants"):
        return False
    return is_tenant_app(get_user_model()._meta.app_config.name)
