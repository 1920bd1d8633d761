"""How a rate limit counts requests, and the Retry-After that it sends."""

from datetime import timedelta

import pytest

from ra_django.models import ThrottledRequest
from tests.harness.in_process import (
    BROWSER_HEADERS,
    NOON,
    advance_past_retry_after,
    create_rate_limit,
    create_window,
    get_refusal_count,
)

PREFLIGHT_HEADERS = {"Origin": "https://app.example", "Access-Control-Request-Method": "POST"}


@pytest.mark.parametrize("retry_after_form", ["seconds", "date"])
@pytest.mark.parametrize("elapsed_seconds", [0, 0.4, 30.7, 59.99])
def test_retry_succeeds_at_retry_after_but_not_one_second_earlier(
    send_request, clock, retry_after_form, elapsed_seconds
):
    create_rate_limit("1/m", retry_after_form=retry_after_form)
    send_request()
    clock.shift(elapsed_seconds)
    advance_past_retry_after(clock, send_request())
    clock.shift(-1)
    assert send_request().status_code == 429
    clock.shift(1)
    assert send_request().status_code == 200


def test_lowering_and_renaming_a_limit_keeps_usage(send_request, clock):
    limit = create_rate_limit("10/m")
    for _ in range(8):
        send_request()
        clock.shift(1)
    limit.rate = "5/m"
    limit.name = "renamed"
    limit.save()
    response = send_request()
    assert response.status_code == 429
    assert response["Retry-After"] == "55"
    advance_past_retry_after(clock, response)
    assert send_request().status_code == 200


def test_refused_request_consumes_no_quota_of_any_limit(send_request, clock):
    create_rate_limit("1/m, 2/h")
    create_rate_limit("2/d", name="daily")
    assert send_request.repeat(9) == [200] + [429] * 8
    clock.shift(60)
    assert send_request().status_code == 200
    assert send_request()["Retry-After"] == str(86400 - 60)


def test_limit_shared_by_all_clients_returns_503(send_request):
    create_rate_limit("2/h", key="all")
    responses = [send_request(remote_addr=f"192.0.2.{index}") for index in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 503]
    assert ThrottledRequest.objects.get().client == "ip:192.0.2.2"


def test_observe_only_limit_records_but_does_not_refuse(send_request):
    create_rate_limit("2/h", observe_only=True)
    assert send_request.repeat(5) == [200] * 5
    assert "X-RateLimit-Limit" not in send_request()
    assert ThrottledRequest.objects.get(observed=True).count == 4
    assert get_refusal_count() == 0


def test_limit_retry_after_extends_through_upcoming_window(send_request):
    create_rate_limit("1/m")
    create_window(starts_at=NOON + timedelta(seconds=30), ends_at=NOON + timedelta(seconds=300))
    assert send_request().status_code == 200
    assert send_request()["Retry-After"] == "300"


def test_window_retry_after_extends_until_quota_is_available(send_request):
    create_rate_limit("1/d")
    send_request()
    create_window(ends_at=NOON + timedelta(minutes=5))
    response = send_request()
    assert response.status_code == 503
    assert response["Retry-After"] == "86400"
    assert send_request(remote_addr="192.0.2.2")["Retry-After"] == "300"


def test_burst_of_refusals_gets_staggered_retry_slots(send_request):
    create_rate_limit("2/s")
    delays = [int(send_request().get("Retry-After", 0)) for _ in range(40)]
    assert delays[:8] == [0, 0, 1, 1, 2, 2, 3, 3]
    # No slot is reserved more than 16 seconds ahead.
    assert delays[32:] == [16, 16, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        pytest.param({"rate": "1/s"}, BROWSER_HEADERS, id="browser"),
        pytest.param({"rate": "1/16s"}, {}, id="long period"),
        pytest.param({"rate": "1/s", "retry_after_form": "date"}, {}, id="date form"),
    ],
)
def test_no_retry_slots_for_browsers_long_periods_or_dates(send_request, fields, headers):
    create_rate_limit(**fields)
    send_request()
    assert len({send_request(headers=headers)["Retry-After"] for _ in range(5)}) == 1


def test_cors_preflights_have_separate_quota_and_skip_view_when_refused(send_request):
    create_rate_limit("2/h")
    preflight = {"method": "OPTIONS", "headers": PREFLIGHT_HEADERS}
    responses = [send_request(**preflight) for _ in range(5)]
    assert [response.status_code for response in responses] == [200, 200, 204, 204, 204]
    assert [response.text for response in responses] == ["view", "view", "", "", ""]
    assert send_request.repeat(3, method="GET", headers=PREFLIGHT_HEADERS) == [200, 200, 429]

    create_window()
    assert send_request.repeat(5, remote_addr="192.0.2.2", **preflight) == [204] * 5


def test_append_slash_redirect_and_its_target_count_as_one_request(send_request):
    create_rate_limit("2/h")
    assert send_request("/a").status_code == 301
    assert send_request("/a/").status_code == 200
    assert send_request("/missing").status_code == 404
    assert send_request("/a").status_code == 429
