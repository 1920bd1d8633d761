"""Using `ra_django.limits` and `ra_django.maintenance` from application code."""

from datetime import time

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import AnonymousUser, Group
from django.core import serializers
from django.core.exceptions import ValidationError

from ra_django import limits, maintenance
from ra_django.limits import Allowance
from ra_django.models import ClientOverride, RateLimit, ThrottledRequest
from tests.harness.in_process import (
    CLIENT_IP,
    NOON,
    RequestSender,
    create_rate_limit,
    create_window,
)

pytestmark = pytest.mark.usefixtures("db", "clock")

PHONE_NUMBER = "+15555550100"


@pytest.mark.parametrize(
    ("take", "peek", "reset"),
    [
        pytest.param(limits.take, limits.peek, limits.reset, id="sync"),
        pytest.param(*map(async_to_sync, [limits.atake, limits.apeek, limits.areset]), id="async"),
    ],
)
def test_take_consumes_peek_reads_and_reset_restores_quota(clock, take, peek, reset):
    create_rate_limit("5/h", name="SMS", key="code")
    two_remaining = Allowance(allowed=True, limit=5, remaining=2, retry_after=0)
    assert take("SMS", PHONE_NUMBER, cost=3) == two_remaining
    clock.shift(600)
    assert peek(" sms ", f" {PHONE_NUMBER}") == two_remaining

    refused = Allowance(allowed=False, limit=5, remaining=2, retry_after=3000)
    assert take("SMS", PHONE_NUMBER, cost=3) == refused
    assert not peek("SMS", PHONE_NUMBER, cost=3)
    assert take("SMS", "another", cost=5)

    reset("SMS", PHONE_NUMBER)
    assert peek("SMS", PHONE_NUMBER).remaining == 5
    assert peek("SMS", "another").remaining == 0

    event = ThrottledRequest.objects.get()
    assert event.rule == "SMS"
    assert event.endpoint == "(code)"
    assert event.count == 1
    assert PHONE_NUMBER not in serializers.serialize("json", [event])

    # A limit with key="code" matches no HTTP request.
    assert RequestSender("wsgi").repeat(9) == [200] * 9


def test_take_and_middleware_share_counters(rf, ann):
    create_rate_limit("9/h", name="users", key="user")
    create_rate_limit("9/h", name="keys", key="header:X-Key")
    create_rate_limit("9/h", name="addresses", key="ip")
    send_request = RequestSender("wsgi")
    send_request.client.force_login(ann)
    send_request(headers={"X-Key": "Bearer k"})

    request = rf.get("/", headers={"X-Key": "k"}, REMOTE_ADDR=CLIENT_IP)
    request.user = ann
    for limit_name, client in {"users": ann, "keys": "k", "addresses": CLIENT_IP}.items():
        assert limits.take(limit_name, client).remaining == 7
        assert limits.take(limit_name, request).remaining == 6
    assert limits.peek("users", ann.pk).remaining == 6


def test_disabled_limit_allows_and_unknown_name_raises():
    create_rate_limit("1/h", name="SMS", key="code", enabled=False)
    for _ in range(2):
        assert limits.take("SMS", PHONE_NUMBER, cost=9) == Allowance(allowed=True)
    with pytest.raises(limits.UnknownLimitError, match="Did you mean 'SMS'"):
        limits.take("SMSs", PHONE_NUMBER)


@pytest.mark.parametrize(
    ("key", "client", "cost", "expected_exception"),
    [
        ("code", PHONE_NUMBER, 6, limits.CostTooHighError),
        ("code", PHONE_NUMBER, 0, ValueError),
        ("code", PHONE_NUMBER, -1, ValueError),
        ("code", PHONE_NUMBER, 1.5, ValueError),
        ("code", PHONE_NUMBER, "2", ValueError),
        ("code", " ", 1, ValueError),
        ("code", None, 1, ValueError),
        ("code", AnonymousUser(), 1, ValueError),
        ("ip", "ann", 1, ValueError),
        ("user", "ann", 1, ValueError),
    ],
)
def test_take_raises_for_invalid_client_or_cost(key, client, cost, expected_exception):
    create_rate_limit("5/h", key=key)
    with pytest.raises(expected_exception):
        limits.take("limit", client, cost=cost)


def test_take_reports_unknown_user_primary_key():
    create_rate_limit("5/h", key="user")
    with pytest.raises(ValueError, match="no user has the primary key"):
        limits.take("limit", 987654)


def test_code_limit_with_paths_fails_validation():
    with pytest.raises(ValidationError, match="matches no request"):
        create_rate_limit(key="code", paths="/a/")


def test_take_applies_plans_penalties_and_observe_only(ann):
    ann.groups.add(Group.objects.create(name="Pro"))
    create_rate_limit("1/m", key="code", plans="Pro: 2/m", penalty="1h")
    assert [limits.take("limit", ann).retry_after for _ in range(3)] == [0, 0, 3600]

    RateLimit.objects.update(observe_only=True)
    assert all(limits.take("limit", PHONE_NUMBER) for _ in range(3))
    assert ThrottledRequest.objects.get(observed=True).count == 2


def test_override_replaces_previous_override_and_stores_no_api_key():
    create_rate_limit("1/h", name="API", key="header:X-Key")
    limits.override("api", "SECRET", rate="2/h")
    limits.override("api", "SECRET", rate="3 per hour")
    assert RequestSender("wsgi").repeat(4, headers={"X-Key": "SECRET"}) == [200, 200, 200, 429]

    limits.override("API", "SECRET", action="block")
    assert limits.take("API", "SECRET") == Allowance(allowed=False, retry_after=None)
    assert "SECRET" not in serializers.serialize("json", [ClientOverride.objects.get()])


def test_current_and_upcoming_return_only_site_wide_windows():
    create_window(name="one path", paths="/a/")
    create_window(name="one host", when="host: a.test")
    assert maintenance.current() is None
    assert maintenance.upcoming() is None

    create_window(name="daily", repeat_from=time(11), repeat_until=time(13), read_only=True)
    assert maintenance.current().read_only is True
    assert maintenance.upcoming().starts_at.day == 11

    ends_at = NOON.replace(minute=30)
    create_window(name="closed", message="Moving", ends_at=ends_at)
    assert async_to_sync(maintenance.acurrent)() == maintenance.Maintenance(
        name="closed", message="Moving", read_only=False, starts_at=None, ends_at=ends_at
    )


@pytest.mark.parametrize("key", ["header:X-Api-Key", "post:email"])
def test_address_rate_does_not_apply_to_client_without_address(key):
    create_rate_limit("1/h", name="API", key=key, address_rate="3/h")
    for customer_number in range(5):
        assert limits.take("API", f"customer-{customer_number}").allowed
    assert not limits.take("API", "customer-0").allowed


def test_address_rate_does_not_apply_to_user_without_request(django_user_model):
    create_rate_limit("1/h", name="API", key="user", address_rate="3/h")
    for user_number in range(5):
        assert limits.take("API", django_user_model.objects.create_user(f"user{user_number}"))


def test_requests_from_unknown_address_share_address_rate(rf):
    create_rate_limit("1/h", name="API", key="header:X-Api-Key", address_rate="3/h")
    requests = [rf.get("/", REMOTE_ADDR="", HTTP_X_API_KEY=f"key-{index}") for index in range(4)]
    allowed = [limits.take("API", request).allowed for request in requests]
    assert allowed == [True, True, True, False]
