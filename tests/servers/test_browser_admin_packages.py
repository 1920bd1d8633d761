"""The admin in Chromium, in new projects that replace its login or its theme."""

import time
from base64 import b32decode

import pytest
from cryptography.hazmat.primitives.hashes import SHA1
from cryptography.hazmat.primitives.twofactor.totp import TOTP
from playwright.sync_api import expect

from tests.harness.admin_client import DASHBOARD_PATH, OPERATOR_PASSWORD, OPERATOR_USERNAME
from tests.harness.app_servers import Gunicorn
from tests.harness.browser import Browser
from tests.harness.processes import wait_until
from tests.harness.sites import ROOT, NewProject

ALLAUTH_SETTINGS = """
INSTALLED_APPS += ["ra_django", "allauth", "allauth.account", "allauth.mfa"]
MIDDLEWARE.insert(
    MIDDLEWARE.index("django.contrib.auth.middleware.AuthenticationMiddleware") + 1,
    "ra_django.middleware.RetryAfterMiddleware",
)
MIDDLEWARE += [
    "allauth.account.middleware.AccountMiddleware", "whitenoise.middleware.WhiteNoiseMiddleware"
]
AUTHENTICATION_BACKENDS = ["allauth.account.auth_backends.AuthenticationBackend"]
"""
ALLAUTH_URLS = """
from allauth.account.decorators import secure_admin_login
from django.http import HttpResponse
from django.urls import include
admin.site.login = secure_admin_login(admin.site.login)
urlpatterns = [
    path("admin/", admin.site.urls),
    path("accounts/", include("allauth.urls")),
    path("favicon.ico", lambda request: HttpResponse(status=204)),
]
"""
THEME_SETTINGS = """
INSTALLED_APPS = ["{theme}", *INSTALLED_APPS, "ra_django"]
MIDDLEWARE += ["ra_django.middleware.RetryAfterMiddleware"]
MIDDLEWARE += ["whitenoise.middleware.WhiteNoiseMiddleware"]
JAZZMIN_SETTINGS = dict(use_google_fonts_cdn=False)
"""
TOTP_PERIOD_SECONDS = 30


def generate_totp_code(secret):
    """Return a code that stays valid for at least three seconds."""
    if time.time() % TOTP_PERIOD_SECONDS > TOTP_PERIOD_SECONDS - 3:
        time.sleep(3)
    totp = TOTP(b32decode(secret), length=6, algorithm=SHA1(), time_step=TOTP_PERIOD_SECONDS)
    return totp.generate(time.time()).decode()


def test_operator_logs_in_with_allauth_totp_during_maintenance_and_ends_it(
    chromium, tmp_path, start_app_server
):
    site = NewProject(tmp_path, settings_code=ALLAUTH_SETTINGS, urls_code=ALLAUTH_URLS).migrate()
    site.create_operator()
    secret = site.run_python("""
        from allauth.mfa.totp.internal.auth import TOTP, generate_totp_secret
        from django.contrib.auth.models import User
        secret = generate_totp_secret()
        TOTP.activate(User.objects.get(), secret)
        print(secret)
    """)
    site.run_command("maintenance", "on", "--hold")
    server = start_app_server(site, Gunicorn(workers=2))
    assert server.get("/accounts/signup/").status == 503

    with Browser(chromium, server) as browser:
        page = browser.open_page()
        page.goto(DASHBOARD_PATH)
        page.fill("#id_login", OPERATOR_USERNAME)
        page.fill("#id_password", OPERATOR_PASSWORD)
        page.click("form [type=submit]")
        page.fill("#id_code", generate_totp_code(secret))
        page.press("#id_code", "Enter")
        page.get_by_role("button", name="End now").click()
        expect(page.locator("#ra-status")).to_contain_text("The site is open")
    wait_until(lambda: server.get("/accounts/signup/").status == 200)


def read_unfold_urls_from_docs():
    section = (ROOT / "docs/recipes.md").read_text().partition("## Unfold")[2]
    recipe = section.split("```")[1].removeprefix("python")
    return recipe + "urlpatterns = [path('admin/', admin.site.urls)]\n"


@pytest.mark.parametrize("theme", ["jazzmin", "unfold"])
def test_window_can_be_added_and_ended_under_an_admin_theme(
    chromium, tmp_path, start_app_server, theme
):
    site = NewProject(
        tmp_path,
        settings_code=THEME_SETTINGS.format(theme=theme),
        urls_code=read_unfold_urls_from_docs() if theme == "unfold" else "",
    )
    site.migrate().create_operator()
    server = start_app_server(site, Gunicorn(workers=2))

    with Browser(chromium, server) as browser:
        page = browser.open_page()
        page.goto("/admin/ra_django/maintenancewindow/")
        page.fill("[name=username]", OPERATOR_USERNAME)
        page.fill("[name=password]", OPERATOR_PASSWORD)
        page.press("[name=password]", "Enter")
        page.locator("a[href$='maintenancewindow/add/']:visible").last.click()
        page.fill("#id_name", "Moving")
        page.click("[name=_save]")
        page.check("#id_confirm")
        page.click("[name=_save]")
        wait_until(lambda: server.get("/").status == 503)

        page.goto("/admin/ra_django/clientoverride/")
        expect(page.get_by_role("searchbox", name="Address, username, key or note")).to_be_visible()
        page.goto(DASHBOARD_PATH)
        page.get_by_role("button", name="End now").click()
        expect(page.get_by_text("The site is open")).to_be_visible()
        # The theme's own errors are outside our control.
        browser.errors = [error for error in browser.errors if "ra_django" in error]
