"""Running a paid API: plans, per-path costs, monthly quotas, and the quota and status views."""

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import ValidationError

from ra_django import limits
from ra_django.models import ClientOverride
from ra_django.presentation.rule_warnings import get_rule_warnings
from tests.harness.in_process import (
    NOON,
    advance_past_retry_after,
    create_rate_limit,
    create_token_headers,
    create_window,
)

DASHBOARD_URL = "/admin/ra_django/throttledrequest/"
API_KEY_HEADERS = {"X-Key": "k"}
PLAN_CACHE_SECONDS = 5


def assign_plan(user, plan_name):
    """Without a PLAN setting, a user's plans are the names of their groups."""
    user.groups.add(Group.objects.create(name=plan_name))


def test_plan_change_applies_after_cache_expires_and_keeps_usage(send_request, ann, clock):
    create_rate_limit("2/month", key="user", plans="Team: 9/month\nPRO: 5/month\nOld: 3/month")
    send_request.client.force_login(ann)
    assert send_request.repeat(3) == [200, 200, 429]
    assign_plan(ann, "Old")
    assign_plan(ann, "Pro")
    clock.shift(PLAN_CACHE_SECONDS)
    assert send_request.repeat(4) == [200, 200, 200, 429]


def test_plan_is_cached_and_reused_if_next_lookup_raises(send_request, settings, clock):
    lookups = []

    def get_plan_once(request, user):
        lookups.append(user)
        if len(lookups) > 1:
            raise RuntimeError("plan lookup failed")
        return {"k": "Pro"}[request.headers["X-Key"]]

    settings.RA_DJANGO = {"PLAN": get_plan_once}
    create_rate_limit("1/h", key="header:X-Key", plans="Pro: 30/h")
    assert send_request.repeat(20, headers=API_KEY_HEADERS) == [200] * 20
    assert len(lookups) == 1
    clock.shift(PLAN_CACHE_SECONDS)
    assert send_request(headers=API_KEY_HEADERS)["X-RateLimit-Limit"] == "30"


def test_clients_at_one_ip_do_not_share_a_plan(send_request, ann):
    create_rate_limit("1/h", plans="Pro: 9/h")
    assign_plan(ann, "Pro")
    send_request.client.force_login(ann)
    assert send_request.repeat(2) == [200, 200]
    send_request.client.logout()
    assert send_request().status_code == 429


def test_first_matching_cost_applies_to_every_form_of_path(send_request):
    costs = "/orders/1/ = 20\n/orders/* = 5\n/b/ = 50"
    create_rate_limit("100/h", paths="/orders/*\n/a/", costs=costs)
    assert send_request("/orders/001/")["X-RateLimit-Remaining"] == "80"
    assert send_request("/ORDERS/1/")["X-RateLimit-Remaining"] == "60"
    assert send_request("/orders/2/")["X-RateLimit-Remaining"] == "55"
    assert send_request("/a/")["X-RateLimit-Remaining"] == "54"
    assert "X-RateLimit-Remaining" not in send_request("/b/")


def test_retry_after_is_time_until_whole_cost_is_available(send_request, clock):
    create_rate_limit("10/m", costs="/b/ = 8")
    for _ in range(4):
        send_request()
        clock.shift(10)
    response = send_request("/b/")
    assert response["Retry-After"] == "30"
    advance_past_retry_after(clock, response)
    assert send_request("/b/").status_code == 200


def test_monthly_quota_resets_at_midnight_in_site_time_zone(send_request, clock, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    settings.RA_DJANGO = {"QUOTA_HEADERS": ["ietf"]}
    create_rate_limit("9/s, 1/month", retry_after_form="date")
    # Daylight saving time starts in March, so the month is 31 days less an hour: 2,674,800 s.
    expected_policy = '"limit (per s)";q=9;w=1, "limit (per month)";q=1;w=2674800'
    assert send_request()["RateLimit-Policy"] == expected_policy
    response = send_request()
    assert response["Retry-After"] == "Wed, 31 Mar 2027 22:00:00 GMT"
    advance_past_retry_after(clock, response)
    assert send_request.repeat(2) == [200, 429]


def test_override_rate_below_a_cost_fails_validation(db):
    create_rate_limit("9/m", costs="/a/ = 5")
    with pytest.raises(ValidationError, match="never fits 4/m"):
        ClientOverride(client="192.0.2.1", action="rate", rate="4/m").full_clean()


def test_quota_view_reports_callers_limits_without_consuming_quota(send_request, ann):
    create_rate_limit(
        "1/month", name="API", key="user", plans="Pro: 9/s, 2/month", paths="/api/*\n/drf/*"
    )
    create_rate_limit("9/m", name="capacity", key="all", paths="/a/")
    create_rate_limit("9/m", name="dry run", observe_only=True)
    assign_plan(ann, "Pro")
    headers = create_token_headers(ann)
    assert send_request.repeat(3, "/drf/token/", headers=headers) == [200, 200, 429]

    response = send_request("/api/quota/?path=https://a.test/drf/token?x=1", headers=headers)
    (api_quota,) = response.json()["limits"]
    seconds_to_april = round((NOON.replace(month=4, day=1, hour=0) - NOON).total_seconds())
    assert api_quota["name"] == "API"
    assert api_quota["plan"] == "Pro"
    assert api_quota["rates"][0]["remaining"] == 7
    assert api_quota["rates"][1] == {
        "rate": "2/month",
        "per": "client",
        "limit": 2,
        "remaining": 0,
        "reset_after": seconds_to_april,
        "retry_after": seconds_to_april,
    }

    for _ in range(3):
        anonymous_response = send_request("/api/quota/")
        assert anonymous_response.json()["limits"][0]["rates"][0]["remaining"] == 1
        assert "no-store" in anonymous_response["Cache-Control"]

    send_request.client.force_login(ann)
    assert send_request("/api/quota/").json()["limits"] == [api_quota]
    create_window()
    assert send_request("/api/quota/").status_code == 503


def test_status_view_is_exempt_from_rules_and_makes_no_query(
    send_request, django_assert_num_queries
):
    assert send_request("/api/status/").json() == {
        "active": False,
        "partly": False,
        "current": None,
        "upcoming": None,
    }

    create_rate_limit("1/h")
    create_window(name="now", message="Soon", ends_at=NOON.replace(hour=13, microsecond=0))
    create_window(name="later", starts_at=NOON.replace(hour=15, microsecond=0), read_only=True)
    create_window(name="elsewhere", when="host: other.test", paths="/b/")
    with django_assert_num_queries(0):
        send_request.repeat(2, "/api/status/")
        status = send_request("/api/status/").json()
    assert status["active"] is True
    assert status["partly"] is False
    assert status["current"]["ends_at"] == "2027-03-10T13:00:00Z"
    assert status["upcoming"] == {
        "name": "later",
        "message": "",
        "read_only": True,
        "starts_at": "2027-03-10T15:00:00Z",
        "ends_at": None,
    }


def test_client_page_shows_users_plan(send_request, ann, admin_client):
    create_rate_limit("1/month", key="user", plans="Pro: 5/month")
    assign_plan(ann, "Pro")
    send_request.client.force_login(ann)
    send_request.repeat(2)
    page = admin_client.get(DASHBOARD_URL + "client/", {"id": f"user:{ann.pk}"})
    assert "2 of 5/month" in page.text
    assert "Plan: Pro." in page.text
    assert page.context["causes"] == []


def test_api_key_upgrade_applies_to_take_requests_and_client_page(
    send_request, settings, clock, admin_client
):
    pro_keys = set()

    def get_plan(request, user):
        return "Pro" if request.headers["X-Key"] in pro_keys else ""

    def get_refusal_causes():
        page = admin_client.post(DASHBOARD_URL + "search/", {"q": "k"}, follow=True)
        return [cause.text for cause in page.context["causes"]]

    settings.RA_DJANGO = {"PLAN": get_plan}
    create_rate_limit("1/month", key="header:X-Key", plans="Pro: 5/month")
    send_request(headers=API_KEY_HEADERS)
    assert "this month's quota" in send_request(headers=API_KEY_HEADERS).json()["detail"]
    assert "unless its plan has changed" in get_refusal_causes()[0]

    pro_keys.add("k")
    clock.shift(PLAN_CACHE_SECONDS)
    assert limits.take("limit", "k").remaining == 3
    assert send_request(headers=API_KEY_HEADERS).status_code == 200
    assert get_refusal_causes() == []


@pytest.mark.parametrize(
    ("fields", "expected_warning"),
    [
        ({"costs": "/orders/* = 2\n/orders/1/ = 5"}, "“/orders/1/” never gets its cost"),
        ({"costs": "/b/ = 2", "paths": "/a/"}, "“/b/” never gets its cost"),
        ({"plans": "Pro: 100/m"}, "has no rate like 50/month"),
        ({"plans": "Pro: 90/month", "key": "header:X-Key"}, "set PLAN"),
    ],
)
def test_ineffective_cost_or_plan_produces_warning(db, fields, expected_warning):
    limit = create_rate_limit("50/month", **{"key": "user"} | fields)
    assert expected_warning in " ".join(get_rule_warnings(limit))
