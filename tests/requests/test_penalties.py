"""Counting only failed or successful responses, and banning clients that exceed a limit."""

import pytest
from django.core.exceptions import ValidationError

from ra_django.admin.limits import PRESETS
from ra_django.models import ClientOverride, RateLimit, ThrottledRequest
from tests.harness.in_process import (
    CLIENT_IP,
    NOON,
    advance_past_retry_after,
    create_rate_limit,
    create_window,
    run_command,
)

DAY_SECONDS = 86400


def exceed_limit(send_request, **options):
    """Send requests until one gets 429, and return that response."""
    for _ in range(10):
        response = send_request(**options)
        if response.status_code == 429:
            return response
    pytest.fail("None of 10 requests got 429.")


def get_remaining_quota(response):
    return int(response["X-RateLimit-Remaining"])


def test_counts_failures_counts_only_4xx_responses(send_request, clock):
    create_rate_limit("2/m", counts="failures")
    responses = [send_request(f"/status/{code}/") for code in (200, 302, 500, 404, 200, 401, 200)]
    assert [get_remaining_quota(response) for response in responses] == [2, 2, 2, 1, 1, 0, 0]
    assert responses[-1].status_code == 429
    advance_past_retry_after(clock, responses[-1])
    assert send_request.repeat(5) == [200] * 5


def test_counts_successes_counts_statuses_below_400_but_address_rate_counts_all(send_request):
    create_rate_limit("2/m", key="header:X-Key", counts="successes", address_rate="6/m")
    responses = [
        send_request(f"/status/{code}/", headers={"X-Key": "a"})
        for code in (500, 200, 404, 400, 302, 200)
    ]
    assert [response.status_code for response in responses] == [500, 200, 404, 400, 302, 429]
    assert [get_remaining_quota(response) for response in responses] == [2, 1, 1, 1, 0, 0]
    assert send_request.repeat(2, "/status/401/", headers={"X-Key": "b"}) == [401, 429]


def test_exhausted_observe_only_limit_does_not_stop_others_counting_failures(send_request):
    create_rate_limit("1/h", name="dry run", counts="failures", observe_only=True)
    create_rate_limit("3/h", counts="failures")
    assert send_request.repeat(4, "/missing/") == [404, 404, 404, 429]


def test_penalties_escalate_and_retry_after_is_exact(send_request, clock):
    create_rate_limit("2/m", penalty="15m, 1h, 1d")
    for penalty_seconds in (900, 3600, DAY_SECONDS, DAY_SECONDS):
        response = exceed_limit(send_request)
        assert response["Retry-After"] == str(penalty_seconds)
        assert response["X-RateLimit-Limit"] == "2"

        clock.shift(penalty_seconds - 1)
        assert [send_request()["Retry-After"] for _ in range(5)] == ["1"] * 5
        assert send_request(remote_addr="192.0.2.9").status_code == 200

        clock.shift(1)
        assert get_remaining_quota(send_request()) == 1


@pytest.mark.parametrize(
    ("idle_seconds", "next_penalty_seconds"), [(DAY_SECONDS - 1, DAY_SECONDS), (DAY_SECONDS, 900)]
)
def test_escalation_resets_one_day_after_last_penalty_ends(
    send_request, clock, idle_seconds, next_penalty_seconds
):
    create_rate_limit("2/m", penalty="15m, 1h, 1d")
    advance_past_retry_after(clock, exceed_limit(send_request))
    clock.shift(DAY_SECONDS - 1)
    advance_past_retry_after(clock, exceed_limit(send_request))
    clock.shift(idle_seconds)
    assert exceed_limit(send_request)["Retry-After"] == str(next_penalty_seconds)


def test_penalty_shorter_than_rate_period_does_not_escalate_within_it(send_request, clock):
    create_rate_limit("2/h", penalty="1m, 1d")
    assert exceed_limit(send_request)["Retry-After"] == "3600"
    clock.shift(600)
    assert send_request()["Retry-After"] == "3000"


def test_exceeding_address_rate_penalizes_ip_not_key(send_request):
    create_rate_limit("5/m", key="header:X-Key", address_rate="1/m", penalty="1h")
    assert exceed_limit(send_request, headers={"X-Key": "a"})["Retry-After"] == "3600"
    assert send_request(headers={"X-Key": "b"})["Retry-After"] == "3600"
    assert send_request(headers={"X-Key": "a"}, remote_addr="192.0.2.9").status_code == 200


def test_unblock_clears_penalty_and_escalation_and_exemption_ignores_it(send_request):
    create_rate_limit("2/m", penalty="15m, 1h")
    exceed_limit(send_request)
    run_command("limits", "unblock", CLIENT_IP)
    assert send_request.repeat(2) == [200, 200]
    assert send_request()["Retry-After"] == "900"
    ClientOverride.objects.create(client=CLIENT_IP, action="exempt")
    assert send_request().status_code == 200


def test_window_retry_after_extends_to_end_of_penalty(send_request):
    create_rate_limit("1/s", penalty="2h")
    exceed_limit(send_request)
    create_window(ends_at=NOON.replace(minute=5))
    assert send_request()["Retry-After"] == "7200"


def test_observe_only_penalty_is_recorded_but_never_enforced(send_request, clock):
    create_rate_limit("1/m", penalty="1h", observe_only=True)
    assert send_request.repeat(2) == [200, 200]
    clock.shift(600)
    assert send_request().status_code == 200
    assert ThrottledRequest.objects.filter(observed=True).count() == 2

    RateLimit.objects.update(observe_only=False)
    clock.shift(60)
    assert send_request().status_code == 200


def test_scanners_preset_bans_ip_after_sixty_404s(send_request):
    create_rate_limit(**PRESETS["scanners"] | {"name": "Scanners"})
    assert send_request.repeat(100) == [200] * 100
    statuses = [send_request(f"/{index}.php").status_code for index in range(61)]
    assert statuses == [404] * 60 + [429]
    assert send_request()["Retry-After"] == "900"


@pytest.mark.parametrize(
    "text", ["15m 1h 1d", " 15 Minutes; 60m\r\n1 day ", "１５ｍ，1h then 24h,"]
)
def test_penalty_is_normalized(db, text):
    assert create_rate_limit(penalty=text).penalty == "15m, 1h, 1d"


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"penalty": "15"}, "not a duration"),
        ({"penalty": "1d, 15m"}, "shortest first"),
        ({"penalty": "1h", "key": "all"}, "shut everybody out"),
        ({"penalty": "1h", "key": "host"}, "shut everybody out"),
        ({"counts": "404"}, "failures, successes"),
        ({"counts": "successes", "key": "account"}, "counts failures"),
    ],
)
def test_invalid_penalty_or_counts_fails_validation(db, fields, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        create_rate_limit(**fields)


@pytest.mark.parametrize(
    ("changes", "expected_retry_after"),
    [
        ({"penalty": "1h, 1d"}, "3000"),
        ({"penalty": "2h"}, "3000"),
        ({"rate": "1/m, 100/d"}, "3000"),
        ({"penalty": "20m"}, "1200"),
    ],
)
def test_active_penalty_survives_edit_of_limit(send_request, clock, changes, expected_retry_after):
    create_rate_limit("1/m", penalty="1h")
    assert send_request.repeat(2) == [200, 429]
    clock.shift(600)
    RateLimit.objects.update(**changes)
    response = send_request()
    assert response.status_code == 429
    assert response["Retry-After"] == expected_retry_after
    advance_past_retry_after(clock, response)
    assert send_request().status_code == 200


def test_earlier_violation_counts_after_step_is_added(send_request, clock):
    create_rate_limit("1/m", penalty="1h")
    assert send_request.repeat(2) == [200, 429]
    RateLimit.objects.update(penalty="1h, 1d")
    clock.shift(3600)
    assert send_request().status_code == 200
    assert send_request()["Retry-After"] == str(DAY_SECONDS)


def test_unblock_ends_penalty_that_began_before_edit(send_request):
    create_rate_limit("1/m", penalty="1h")
    assert send_request.repeat(2) == [200, 429]
    RateLimit.objects.update(penalty="1h, 1d")
    run_command("limits", "unblock", CLIENT_IP)
    assert send_request().status_code == 200
