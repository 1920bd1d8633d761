"""Django system checks report mistakes in settings, middleware order and the database."""

import re
from pathlib import Path

import pytest
from django.contrib.admin import AdminSite
from django.core import checks
from django.db import connections
from django.urls import path

from ra_django.admin import register
from ra_django.checks import RETRY_AFTER_MIDDLEWARE, check_admin_site, check_installation
from ra_django.conf import SETTING_SPECS
from tests.harness.in_process import create_rate_limit

REPOSITORY_ROOT = Path(__file__).parents[2]
AUTH_MIDDLEWARE = "django.contrib.auth.middleware.AuthenticationMiddleware"


def run_ra_django_checks(**options):
    """Run all system checks and return the messages whose ID belongs to ra_django."""
    messages = checks.run_checks(**options)
    return [message for message in messages if str(message.id).startswith("ra_django")]


def get_check_ids(messages):
    return [message.id for message in messages]


def test_default_settings_warn_only_in_deployment_checks(settings):
    assert run_ra_django_checks() == []
    messages = run_ra_django_checks(include_deployment_checks=True)
    assert get_check_ids(messages) == ["ra_django.W003"]

    settings.RA_DJANGO = {"TRUSTED_PROXIES": []}
    assert run_ra_django_checks(include_deployment_checks=True) == []


@pytest.mark.parametrize(
    ("ra_django_settings", "expected_code", "expected_hint"),
    [
        ({"retention_day": 1}, "E001", "RETENTION_DAYS"),
        ([], "E002", "{...}"),
        ({"STORE": "mysql://root:hunter2@db"}, "E002", "redis://"),
        ({"STORE": "cache://missing"}, "E002", "cache://default"),
        ({"STORE": "file://relative"}, "E002", "file:///"),
        ({"STORE": "database://other"}, "E002", "database://"),
        ({"STORE": "database://"}, "E007", "embedded"),
        ({"STORE": "cache://default"}, "W002", "embedded"),
        ({"RETRY_AFTER_FORM": "minutes"}, "E002", "date"),
        ({"DEFAULT_RETRY_AFTER": 0}, "E002", "60"),
        ({"MAX_RETRY_AFTER": True}, "E002", "3600"),
        ({"TRUSTED_PROXIES": "10.0.0.0/8"}, "E002", '["10.0.0.0/8"]'),
        ({"ALWAYS_OPEN": ["^/health$"]}, "E002", "/healthz"),
        ({"QUOTA_HEADERS": ["draft"]}, "E002", "ietf"),
        ({"KEYS": {"tenant": "no.such.function"}}, "E002", "tenant"),
        ({"NAMESPACE": ""}, "E002", "shop"),
    ],
)
def test_invalid_setting_is_reported_with_hint_and_without_password(
    settings, ra_django_settings, expected_code, expected_hint
):
    settings.RA_DJANGO = ra_django_settings
    (message,) = run_ra_django_checks()
    assert message.id == f"ra_django.{expected_code}"
    assert expected_hint in message.hint
    assert "hunter2" not in message.msg


def test_requests_are_served_and_limited_despite_invalid_setting(send_request, settings):
    settings.RA_DJANGO = {"TRUSTED_PROXIES": ["nonsense"]}
    create_rate_limit("2/h")
    assert send_request.repeat(3) == [200, 200, 429]


@pytest.mark.parametrize(
    ("middleware", "expected_code"),
    [
        ([AUTH_MIDDLEWARE], "E003"),
        ([RETRY_AFTER_MIDDLEWARE, AUTH_MIDDLEWARE], "E004"),
        (["django.middleware.cache.FetchFromCacheMiddleware", RETRY_AFTER_MIDDLEWARE], "E005"),
        ([RETRY_AFTER_MIDDLEWARE, RETRY_AFTER_MIDDLEWARE], "E006"),
        (
            [AUTH_MIDDLEWARE, "tests.site.middleware.load_user_eagerly", RETRY_AFTER_MIDDLEWARE],
            "W004",
        ),
        ([RETRY_AFTER_MIDDLEWARE, "corsheaders.middleware.CorsMiddleware"], "W001"),
    ],
)
def test_missing_duplicate_or_misordered_middleware_is_reported(
    settings, middleware, expected_code
):
    settings.MIDDLEWARE = middleware
    assert get_check_ids(run_ra_django_checks()) == [f"ra_django.{expected_code}"]


def test_unsupported_database_and_old_dependency_are_reported(monkeypatch):
    monkeypatch.setattr(type(connections["default"]), "vendor", "oracle")
    monkeypatch.setattr("ra_django.checks.version", lambda package_name: "1.4.3")
    assert get_check_ids(check_installation()) == ["ra_django.W005", "ra_django.W006"]


@pytest.mark.parametrize(
    ("is_registered", "expected_ids"), [(False, ["ra_django.W011"]), (True, [])]
)
def test_an_admin_site_without_our_pages_is_reported(settings, is_registered, expected_ids):
    site = AdminSite(name="own")
    if is_registered:
        register(site)
    settings.ROOT_URLCONF = (path("admin/", site.urls),)
    assert get_check_ids(check_admin_site()) == expected_ids


def test_every_setting_and_check_id_is_documented():
    documentation = (REPOSITORY_ROOT / "docs/settings.md").read_text()
    source = "".join(module.read_text() for module in REPOSITORY_ROOT.glob("ra_django/*.py"))
    check_ids = re.findall(r"ra_django\.[EW]\d+", source)
    names = [*SETTING_SPECS, *check_ids]
    undocumented = [name for name in names if f"`{name}`" not in documentation]
    assert undocumented == []
