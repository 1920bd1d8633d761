"""Limiting password guesses with SignInGuard, and the cookie that identifies a known device."""

import json
from base64 import b64encode
from contextvars import Context
from urllib.parse import urlencode

import pytest
from django.contrib.auth import authenticate, user_login_failed
from django.contrib.auth.backends import ModelBackend
from django.core import checks
from django.core.exceptions import ValidationError

from ra_django.admin.limits import PRESETS
from ra_django.login.device_cookie import COOKIE_NAME
from ra_django.models import ClientOverride, RateLimit, ThrottledRequest
from tests.harness.in_process import (
    BROWSER_HEADERS,
    NOON,
    SIGN_IN_GUARD_BACKENDS,
    RequestSender,
    advance_past_retry_after,
    create_rate_limit,
    create_window,
    run_command,
)

pytestmark = [
    pytest.mark.usefixtures("sign_in_guard"),
    pytest.mark.filterwarnings("ignore:The HMAC key is"),
    # simplejwt passes its signing key to PyJWT as a string, which PyJWT 2.16 deprecates.
    pytest.mark.filterwarnings(
        "ignore:Passing a key that is not a jwt.Key:DeprecationWarning:rest_framework_simplejwt"
    ),
]

SIGN_IN_GUARD, MODEL_BACKEND = SIGN_IN_GUARD_BACKENDS
LOGIN_ENDPOINTS = {
    "form": "/sign-in/form/",
    "token": "/sign-in/token/",
    "jwt": "/sign-in/jwt/",
    "basic": "/sign-in/basic/",
    "bare": "/sign-in/bare/",  # calls authenticate() without a request
    "async": "/sign-in/async/",
    "ninja": "/sign-in/ninja/me",
    "admin": "/admin/login/",
    "second admin": "/back-office/login/",
}
# Takes a JSON list of credentials, calls authenticate() for each, and returns a list of booleans.
BATCH_LOGIN_URL = "/sign-in/batch/"


def attempt_login(sender, *, password="wrong", username="alice", endpoint="bare", **options):
    """POST credentials with a RequestSender, encoded as `endpoint` expects them."""
    credentials = {"username": username, "password": password}
    match endpoint:
        case "basic" | "ninja":
            encoded_credentials = b64encode(f"{username}:{password}".encode()).decode()
            options["headers"] = {"Authorization": f"Basic {encoded_credentials}"}
        case "form" | "admin" | "second admin":
            options["data"] = urlencode(credentials)
            options["content_type"] = "application/x-www-form-urlencoded"
        case _:
            options["data"] = json.dumps(credentials)
            options["content_type"] = "application/json"
    return sender(LOGIN_ENDPOINTS[endpoint], method="POST", **options)


def guess_passwords(sender, count, **options):
    """Attempt `count` logins with a wrong password and return the status codes."""
    return [attempt_login(sender, **options).status_code for _ in range(count)]


def is_login_success(response):
    return COOKIE_NAME in response.cookies and response.status_code < 400


@pytest.fixture
def alice(django_user_model, clock):
    return django_user_model.objects.create_user("alice", password="right", is_staff=True)


@pytest.fixture
def login_limit(sign_in_guard, alice):
    """The admin's login preset: 5 failures per account and 30 per IP, in 15 minutes."""
    return create_rate_limit(**PRESETS["login"] | {"name": "Login"})


@pytest.fixture
def attacker():
    """A RequestSender with the same IP as `send_request`, and its own cookies."""
    return RequestSender("wsgi")


@pytest.fixture
def checked_passwords(monkeypatch):
    """The passwords that reached ModelBackend."""
    passwords = []
    original_authenticate = ModelBackend.authenticate

    def record_password(self, request, username=None, password=None, **kwargs):
        passwords.append(password)
        return original_authenticate(self, request, username, password, **kwargs)

    monkeypatch.setattr(ModelBackend, "authenticate", record_password)
    return passwords


class TestFailedLoginCounting:
    @pytest.mark.parametrize("endpoint", LOGIN_ENDPOINTS)
    def test_sixth_attempt_is_refused_until_retry_after(
        self, send_request, clock, login_limit, endpoint
    ):
        assert 429 not in guess_passwords(send_request, count=5, endpoint=endpoint)
        response = attempt_login(send_request, password="right", endpoint=endpoint)
        assert response.status_code == 429
        assert response["Retry-After"] == "900"
        assert "sessionid" not in response.cookies
        assert COOKIE_NAME not in response.cookies
        advance_past_retry_after(clock, response)
        assert is_login_success(attempt_login(send_request, password="right", endpoint=endpoint))

    @pytest.mark.parametrize("endpoint", LOGIN_ENDPOINTS)
    def test_successful_logins_consume_no_quota(self, login_limit, endpoint):
        new_device = RequestSender("wsgi")
        for _ in range(40):
            new_device.client.cookies.clear()
            assert is_login_success(attempt_login(new_device, password="right", endpoint=endpoint))

    def test_successful_login_does_not_reset_failures(self, send_request, attacker, login_limit):
        guess_passwords(attacker, count=4)
        attempt_login(send_request, password="right")
        assert guess_passwords(attacker, count=2) == [401, 429]

    def test_refusal_does_not_reveal_whether_account_exists(self, send_request, login_limit):
        def get_sixth_response(username):
            guess_passwords(send_request, count=5, username=username)
            return attempt_login(send_request, username=username, headers=BROWSER_HEADERS)

        existing_response = get_sixth_response("alice")
        unknown_response = get_sixth_response("hunter2")
        assert existing_response.status_code == unknown_response.status_code
        assert existing_response.content == unknown_response.content
        assert dict(existing_response.headers) == dict(unknown_response.headers)
        # An unknown username may be a mistyped password, so it is not stored.
        assert sorted(ThrottledRequest.objects.values_list("username", flat=True)) == ["", "alice"]

    @pytest.mark.parametrize(
        "username",
        [
            "ALICE",
            " alice ",
            "álice",
            "a\u0301lice",
            "ａｌｉｃｅ",
            "alıce",
            "ałice",
            "al\u200bice\x01",
        ],
    )
    def test_username_variants_share_a_quota(self, send_request, login_limit, username):
        guess_passwords(send_request, count=5)
        response = attempt_login(send_request, username=username, remote_addr="192.0.2.9")
        assert response.status_code == 429
        assert attempt_login(send_request, username="alicia").status_code == 401

    def test_address_rate_limits_guesses_across_accounts(self, send_request, login_limit):
        responses = [attempt_login(send_request, username=f"user{index}") for index in range(31)]
        assert [response.status_code for response in responses] == [401] * 30 + [429]
        response = attempt_login(send_request, password="right", remote_addr="192.0.2.9")
        assert is_login_success(response)

    def test_each_attempt_in_one_request_is_counted(
        self, send_request, login_limit, checked_passwords
    ):
        def send_batch(password):
            attempts = [{"username": "alice", "password": password}] * 20
            return send_request(BATCH_LOGIN_URL, method="POST", data=json.dumps(attempts))

        assert send_batch(password="right").json() == [True] * 20
        assert send_batch(password="wrong").status_code == 429
        assert checked_passwords.count("wrong") == 5

    def test_login_during_pending_check_gets_short_retry_after_and_no_penalty(
        self, alice, monkeypatch, clock
    ):
        create_rate_limit("1/15m", key="account", penalty="1d")
        original_authenticate = ModelBackend.authenticate
        concurrent_responses = []

        def log_in_from_new_device():
            return attempt_login(RequestSender("wsgi"), password="right")

        def authenticate_after_concurrent_login(backend, request, **credentials):
            monkeypatch.setattr(ModelBackend, "authenticate", original_authenticate)
            # An empty Context isolates the nested request, as another thread would.
            concurrent_responses.append(Context().run(log_in_from_new_device))
            return original_authenticate(backend, request, **credentials)

        monkeypatch.setattr(ModelBackend, "authenticate", authenticate_after_concurrent_login)
        assert is_login_success(log_in_from_new_device())
        (concurrent_response,) = concurrent_responses
        assert concurrent_response.status_code == 429
        assert concurrent_response["Retry-After"] == "1"
        advance_past_retry_after(clock, concurrent_response)
        assert is_login_success(log_in_from_new_device())

    def test_authenticate_outside_request_counts_only_failures(self, login_limit, alice):
        for _ in range(9):
            assert authenticate(username="alice", password="right") == alice
        for _ in range(5):
            authenticate(username="alice", password="wrong")
        for index in range(35):
            authenticate(username=f"user{index}", password="wrong")
        assert authenticate(username="alice", password="right") is None

    def test_failure_on_uncovered_path_is_not_counted_for_earlier_login(self, alice, rf):
        create_rate_limit("1/h", key="account", paths="/login/")
        assert authenticate(rf.post("/login/"), username="alice", password="right") == alice
        assert authenticate(rf.post("/b/"), username="alice", password="wrong") is None
        assert authenticate(rf.post("/login/"), username="alice", password="right") == alice

    def test_login_without_password_is_not_counted(self, send_request, login_limit):
        body = '{"username": "alice", "token": "x"}'
        send_request.repeat(40, LOGIN_ENDPOINTS["bare"], method="POST", data=body)
        assert is_login_success(attempt_login(send_request, password="right"))

    def test_refused_logins_render_no_form_and_look_up_username_once(
        self, login_limit, attacker, django_assert_num_queries
    ):
        for _ in range(5):
            assert attempt_login(attacker, endpoint="form").templates
        assert attempt_login(attacker, endpoint="form").templates == []
        with django_assert_num_queries(0):
            assert guess_passwords(attacker, count=3, endpoint="form") == [429] * 3
        assert {event.username for event in ThrottledRequest.objects.all()} == {"alice"}


@pytest.mark.usefixtures("login_limit")
class TestDeviceCookie:
    def test_known_device_can_log_in_while_account_and_ip_are_locked(self, send_request, attacker):
        attempt_login(send_request, password="right", endpoint="admin")
        create_window()
        guess_passwords(attacker, count=5, endpoint="admin")
        for index in range(30):
            attempt_login(attacker, username=f"user{index}", endpoint="admin")
        assert attempt_login(attacker, password="right", endpoint="admin").status_code == 429

        del send_request.client.cookies["sessionid"]
        assert attempt_login(send_request, password="right", endpoint="admin").status_code == 302

    def test_stolen_cookie_has_one_quota_and_forged_cookie_has_none(self, send_request, attacker):
        cookie = attempt_login(send_request, password="right").cookies[COOKIE_NAME].value
        guess_passwords(attacker, count=5)
        for forged_cookie in (cookie[:-1], "x" + cookie, "é:", cookie.partition(":")[0]):
            attacker.client.cookies[COOKIE_NAME] = forged_cookie
            assert attempt_login(attacker).status_code == 429

        attacker.client.cookies[COOKIE_NAME] = cookie
        assert guess_passwords(attacker, count=4) == [401] * 4
        attempt_login(send_request, password="right")
        assert guess_passwords(attacker, count=2, remote_addr="192.0.2.9") == [401, 429]

    def test_cookie_is_not_valid_for_similar_username(
        self, send_request, attacker, django_user_model
    ):
        django_user_model.objects.create_user("álice", password="other")
        assert is_login_success(attempt_login(send_request, username="álice", password="other"))
        guess_passwords(attacker, count=5)
        assert attempt_login(send_request, username="alice").status_code == 429

    def test_total_guesses_from_known_devices_are_capped(self, checked_passwords):
        devices = [RequestSender("wsgi") for _ in range(8)]
        for device in devices:
            attempt_login(device, password="right")
        for device in devices:
            guess_passwords(device, count=6)
        assert checked_passwords.count("wrong") == 25

    def test_no_cookie_is_set_when_backend_raises(self, send_request):
        attempts = [{"username": "alice", "password": ["not", "text"]}]
        response = send_request(BATCH_LOGIN_URL, method="POST", data=json.dumps(attempts))
        assert COOKIE_NAME not in response.cookies

    def test_cookie_survives_secret_key_rotation_but_not_password_change(
        self, send_request, attacker, alice, settings
    ):
        attempt_login(send_request, password="right")
        guess_passwords(attacker, count=5)
        settings.SECRET_KEY_FALLBACKS = [settings.SECRET_KEY]
        settings.SECRET_KEY = "another"
        assert attempt_login(send_request).status_code == 401
        assert attempt_login(attacker).status_code == 429

        alice.set_password("new")
        alice.save()
        assert attempt_login(send_request, password="new").status_code == 429

    def test_cookie_uses_session_cookie_settings_and_holds_several_accounts(
        self, send_request, attacker, settings, django_user_model
    ):
        settings.SESSION_COOKIE_DOMAIN = ".example.com"
        settings.SESSION_COOKIE_SECURE = True
        settings.SESSION_COOKIE_SAMESITE = "Strict"
        cookie = attempt_login(send_request, password="right").cookies[COOKIE_NAME]
        assert cookie["domain"] == ".example.com"
        assert cookie["secure"] is True
        assert cookie["samesite"] == "Strict"
        assert cookie["httponly"] is True

        django_user_model.objects.create_user("bob", password="other")
        attempt_login(send_request, username="bob", password="other")
        guess_passwords(attacker, count=5)
        assert is_login_success(attempt_login(send_request, password="right"))

    def test_unblock_command_resets_account_and_device_counters(self, send_request, attacker):
        attempt_login(send_request, password="right")
        assert guess_passwords(send_request, count=6)[-1] == 429
        assert guess_passwords(attacker, count=6)[-1] == 429
        assert "alice" in run_command("limits", "unblock", " ALICE ")
        assert is_login_success(attempt_login(send_request, password="right"))
        assert is_login_success(attempt_login(attacker, password="right"))


class TestWithOtherRules:
    @pytest.mark.parametrize("endpoint", ["basic", "ninja"])
    def test_per_user_limit_does_not_repeat_password_check_or_signal(
        self, send_request, login_limit, checked_passwords, endpoint
    ):
        failure_signals = []

        def record_signal(**kwargs):
            failure_signals.append(kwargs)

        create_rate_limit("100/h", key="user")
        user_login_failed.connect(record_signal)
        assert "alice" in attempt_login(send_request, password="right", endpoint=endpoint).text
        send_request.client.cookies.clear()
        assert guess_passwords(send_request, count=5, endpoint=endpoint) == [401] * 5
        assert len(checked_passwords) == 6
        assert len(failure_signals) == 5

        assert attempt_login(send_request, password="right", endpoint=endpoint).status_code == 429
        assert len(checked_passwords) == 6
        assert user_login_failed.disconnect(record_signal)

    def test_exceeded_per_user_limit_does_not_reveal_correct_password(
        self, send_request, alice, settings
    ):
        def send_basic_auth(**options):
            return attempt_login(send_request, endpoint="basic", **options)

        settings.AUTHENTICATION_BACKENDS = [MODEL_BACKEND]
        create_rate_limit("2/h", key="user")
        assert send_basic_auth(password="right")["X-RateLimit-Remaining"] == "1"
        assert guess_passwords(send_request, count=2, endpoint="basic") == [401, 401]

        wrong_password_response = send_basic_auth(password="wrong")
        right_password_response = send_basic_auth(password="right")
        assert right_password_response.status_code == 429
        assert dict(right_password_response.headers) == dict(wrong_password_response.headers)
        assert send_basic_auth(password="right", remote_addr="192.0.2.9").status_code == 200

    def test_login_limit_supports_paths_conditions_and_composite_keys(self, send_request, alice):
        create_rate_limit(
            "1/h", key="account+ip", paths="/sign-in/bare/", unless="address: 198.51.100.0/24"
        )
        assert guess_passwords(send_request, count=2) == [401, 429]
        assert guess_passwords(send_request, count=2, remote_addr="192.0.2.9") == [401, 429]
        assert guess_passwords(send_request, count=2, remote_addr="198.51.100.1") == [401, 401]
        assert guess_passwords(send_request, count=2, endpoint="async") == [401, 401]

    def test_observe_only_login_limit_records_but_does_not_refuse(self, send_request, alice):
        create_rate_limit("1/h", key="account", observe_only=True)
        assert guess_passwords(send_request, count=3) == [401] * 3
        assert ThrottledRequest.objects.get(observed=True).count == 2

    def test_retry_after_extends_through_upcoming_window(self, send_request, login_limit):
        create_window(starts_at=NOON.replace(minute=10), ends_at=NOON.replace(minute=30))
        guess_passwords(send_request, count=5)
        assert attempt_login(send_request)["Retry-After"] == "1800"

    def test_blocked_ip_can_log_in_to_admin_within_login_limit(
        self, send_request, attacker, login_limit
    ):
        create_rate_limit("9/h", paths="/admin/login/")
        ClientOverride.objects.create(client="192.0.2.0/24", action="block")
        assert attempt_login(send_request, password="right", endpoint="form").status_code == 403
        assert attempt_login(send_request, password="right", endpoint="admin").status_code == 302
        assert guess_passwords(attacker, count=6, endpoint="admin")[-1] == 429


class TestAuthenticationBackends:
    def test_missing_or_misplaced_sign_in_guard_is_reported(self, login_limit, settings):
        settings.AUTHENTICATION_BACKENDS = [MODEL_BACKEND]
        with pytest.raises(ValidationError, match=r"AUTHENTICATION_BACKENDS = \[.ra_django"):
            create_rate_limit(key="account")
        assert RateLimit.objects.get().get_state() == "broken"
        messages = checks.run_checks(databases=["default"])
        (warning,) = [message for message in messages if message.id == "ra_django.W008"]
        assert SIGN_IN_GUARD in warning.hint

        settings.AUTHENTICATION_BACKENDS = [MODEL_BACKEND, SIGN_IN_GUARD]
        assert "ra_django.E009" in [message.id for message in checks.run_checks()]

    def test_session_stores_backend_that_checked_password(
        self, send_request, login_limit, alice, client
    ):
        attempt_login(send_request, password="right", endpoint="form")
        assert send_request.client.session["_auth_user_backend"] == MODEL_BACKEND
        client.force_login(alice)
        assert client.session["_auth_user_backend"] == MODEL_BACKEND

    def test_login_with_sign_in_guard_as_backend_stores_next_backend(self, alice, client):
        client.force_login(alice, backend=SIGN_IN_GUARD)
        assert client.session["_auth_user_backend"] == MODEL_BACKEND
        assert client.get("/admin/").wsgi_request.user == alice
