"""Sites whose users log in through a third-party package."""

import json
from dataclasses import dataclass, field

import pytest

from tests.harness.app_servers import Gunicorn
from tests.harness.http_client import send_http_request
from tests.harness.in_process import SIGN_IN_GUARD_BACKENDS
from tests.servers.test_login_limits import LOGIN_PRESET
from tests.site.settings import INSTALLED_APPS, MIDDLEWARE


@dataclass(frozen=True, kw_only=True)
class LoginPackage:
    name: str
    apps: list[str]
    settings: dict = field(default_factory=dict)
    login_paths: list[str] = field(default_factory=list)
    other_paths: list[str] = field(default_factory=list)

    def install(self, site):
        site.settings |= self.settings
        site.settings["INSTALLED_APPS"] = INSTALLED_APPS + self.apps
        site.settings["ROOT_URLCONF"] = "tests.site.login_package_urls"
        site.settings["LOGIN_PACKAGE"] = self.name
        site.migrate()


ALLAUTH = LoginPackage(
    name="allauth",
    apps=[
        "allauth",
        "allauth.account",
        "allauth.mfa",
        "allauth.socialaccount",
        "allauth.socialaccount.providers.github",
    ],
    settings={
        "LOGIN_URL": "account_login",
        "MIDDLEWARE": [*MIDDLEWARE, "allauth.account.middleware.AccountMiddleware"],
    },
    login_paths=[
        "/accounts/login/",
        "/accounts/2fa/authenticate/",
        "/accounts/reauthenticate/",
        "/accounts/github/login/",
        "/accounts/github/login/callback/",
    ],
    other_paths=[
        "/accounts/signup/",
        "/accounts/3rdparty/signup/",
        "/accounts/email/",
        "/accounts/password/reset/",
    ],
)
TWO_FACTOR = LoginPackage(
    name="two_factor",
    apps=[
        "django_otp",
        "django_otp.plugins.otp_static",
        "django_otp.plugins.otp_totp",
        "two_factor",
    ],
    settings={"LOGIN_URL": "two_factor:login"},
    login_paths=["/account/login/"],
    other_paths=["/account/two_factor/", "/account/two_factor/disable/"],
)
SOCIAL_AUTH = LoginPackage(
    name="social_django",
    apps=["social_django"],
    login_paths=["/login/github/", "/complete/github/"],
    other_paths=["/disconnect/github/"],
)
OIDC = LoginPackage(
    name="mozilla_django_oidc",
    apps=["mozilla_django_oidc"],
    login_paths=["/oidc/callback/", "/oidc/authenticate/"],
    other_paths=["/oidc/"],
)
OAUTH_TOOLKIT = LoginPackage(name="oauth2_provider", apps=["oauth2_provider"])


@pytest.mark.parametrize(
    "package", [ALLAUTH, TWO_FACTOR, SOCIAL_AUTH, OIDC], ids=lambda package: package.name
)
def test_only_login_paths_stay_open_during_maintenance(site, package):
    package.install(site)
    site.run_command("maintenance", "on")
    expected_refused_paths = [*package.other_paths, "/a/"]
    output = site.run_python(f"""
        from django.test import Client
        client = Client(raise_request_exception=False)
        for path in {package.login_paths + expected_refused_paths}:
            if client.get(path).status_code == 503:
                print(path)
    """)
    assert output.split() == expected_refused_paths


def test_oauth_toolkit_user_is_identified_despite_a_large_upload(site):
    OAUTH_TOOLKIT.install(site)
    site.create_rate_limit("1/h", key="user", applies_to="signed_in")
    output = site.run_python("""
        import io
        from django.contrib.auth import get_user_model
        from django.test import Client
        from oauth2_provider.models import AccessToken
        user = get_user_model().objects.get()
        AccessToken.objects.create(user=user, token="t", expires="2999-01-01T00:00Z")
        client = Client(headers={"Authorization": "Bearer t"})
        for _ in range(2):
            print(client.post("/who/", {"file": io.BytesIO(bytes(2**21))}).status_code)
    """)
    assert output.split() == ["200", "429"]


def log_in_with_allauth(server, *, interface, credentials, device_cookie=""):
    """`interface` is "form", or one of the headless API's clients: "app" or "browser"."""
    csrf_token = "x" * 32
    headers = {
        "Cookie": f"csrftoken={csrf_token}; ra_device={device_cookie}",
        "X-CSRFToken": csrf_token,
    }
    if interface == "form":
        path = "/accounts/login/"
        headers["Content-Type"] = "application/x-www-form-urlencoded"
        login = credentials.get("username") or credentials["email"]
        body = f"login={login}&password={credentials['password']}"
    else:
        path = f"/_allauth/{interface}/v1/auth/login"
        body = json.dumps(credentials)
    return send_http_request(server.port, path, method="POST", headers=headers, body=body)


@pytest.mark.parametrize("interface", ["form", "app", "browser"])
@pytest.mark.parametrize("identifier", [{"username": "ann"}, {"email": "a@b.test"}], ids=str)
def test_login_preset_protects_allauth(site, start_app_server, interface, identifier):
    def log_in(password, device_cookie=""):
        credentials = identifier | {"password": password}
        return log_in_with_allauth(
            server, interface=interface, credentials=credentials, device_cookie=device_cookie
        )

    site.settings |= {
        "AUTHENTICATION_BACKENDS": [
            *SIGN_IN_GUARD_BACKENDS,
            "allauth.account.auth_backends.AuthenticationBackend",
        ],
        "ACCOUNT_LOGIN_METHODS": ["username", "email"],
        "ACCOUNT_SIGNUP_FIELDS": ["username*", "email*", "password1*"],
        "ACCOUNT_EMAIL_VERIFICATION": "none",
    }
    ALLAUTH.install(site)
    site.settings["INSTALLED_APPS"].append("allauth.headless")
    assert "ra_django.W010" in site.run_command("check").stderr
    site.settings["ACCOUNT_RATE_LIMITS"] = {"login_failed": None}
    site.run_python("""
        from tests.site.models import Member
        Member.objects.create_user("ann", email="a@b.test", password="correct")
    """)
    site.create_rate_limit(**LOGIN_PRESET)
    server = start_app_server(site, Gunicorn())

    cookies = ";".join(log_in("correct").headers.get_all("Set-Cookie"))
    device_cookie = cookies.split("ra_device=")[1].partition(";")[0]
    assert 429 not in [log_in("wrong").status for _ in range(5)]
    assert log_in("wrong").status == 429
    assert log_in("correct").status == 429
    assert log_in("correct", device_cookie).status in (200, 302)
