"""Shedding load by queue time (`max_queue_ms`) and by concurrency (`at_once`)."""

import time

import pytest
from django.core.exceptions import ValidationError

from ra_django.admin.guards import PRESETS
from ra_django.models import OverloadGuard
from ra_django.runtime.factory import get_runtime
from tests.harness.in_process import (
    NOON,
    RequestSender,
    create_overload_guard,
    create_rate_limit,
    create_window,
    run_command,
    wsgi_only,
)

DASHBOARD_URL = "/back-office/ra_django/throttledrequest/"
GUARDS_URL = "/back-office/ra_django/overloadguard/"


def build_queue_headers(queue_seconds):
    """Return the header that a proxy sets on a request it received `queue_seconds` ago."""
    return {"X-Request-Start": f"t={time.time() - queue_seconds:.3f}"}


@pytest.mark.parametrize(
    "header_format",
    ["t={seconds:.3f}", "{seconds:.3f}", "{ms}", "t={ms}", "t={ms}000", "{ms}000000", " {ms}, 5"],
)
def test_request_queued_longer_than_max_queue_ms_is_shed(send_request, header_format):
    def get_status(queue_seconds):
        received_at = time.time() - queue_seconds
        header = header_format.format(seconds=received_at, ms=round(received_at * 1000))
        return send_request(headers={"X-Request-Start": header}).status_code

    create_overload_guard(max_queue_ms=500)
    assert get_status(queue_seconds=0.49) == 200
    assert get_status(queue_seconds=0.51) == 503
    assert get_status(queue_seconds=-9) == 200


@pytest.mark.parametrize("header", ["", "t=", "0", "nan", "-1", "t=1e99", "1" * 5000, "١٦٠٠٠٠٠٠٠٠"])
def test_invalid_request_start_header_is_ignored(send_request, header):
    create_overload_guard(max_queue_ms=10)
    response = send_request(headers={"X-Request-Start": header.encode().decode("latin-1")})
    assert response.status_code == 200


def test_guards_with_different_thresholds_shed_low_priority_requests_first(send_request):
    create_overload_guard(**PRESETS["crawlers"] | {"name": "crawlers"})
    create_overload_guard(max_queue_ms=500, except_paths="/b/")
    create_rate_limit("1/h", paths="/a/")
    short_queue = build_queue_headers(queue_seconds=0.2)
    long_queue = build_queue_headers(queue_seconds=9)

    assert send_request(headers=short_queue | {"User-Agent": "Googlebot/2.1"}).status_code == 503
    assert send_request("/a/", headers=long_queue).status_code == 503
    assert send_request("/b/", headers=long_queue).status_code == 200
    assert send_request("/healthz", headers=long_queue).status_code == 200
    assert send_request("/admin/login/", headers=long_queue).status_code == 200
    # The shed requests consumed none of the 1/h quota.
    assert send_request("/a/", headers=short_queue).status_code == 200


@wsgi_only
def test_retry_after_grows_with_queue_time_and_has_jitter(send_request):
    def get_retry_after(queue_seconds):
        return int(send_request(headers=build_queue_headers(queue_seconds))["Retry-After"])

    create_overload_guard(max_queue_ms=100)
    for queue_seconds, minimum, maximum in ((0.2, 1, 5), (10, 10, 35)):
        delays = {get_retry_after(queue_seconds) for _ in range(60)}
        assert min(delays) >= minimum
        assert max(delays) <= maximum
        assert len(delays) >= 4

    create_window(starts_at=NOON.replace(second=1), ends_at=NOON.replace(minute=10))
    assert get_retry_after(queue_seconds=2) == 600


@pytest.mark.parametrize(
    ("key", "same_client_status", "other_client_status"), [("all", 503, 503), ("ip", 429, 200)]
)
def test_streaming_response_holds_lease_until_closed(
    db, clock, key, same_client_status, other_client_status
):
    create_overload_guard(at_once=2, key=key)
    send_request = RequestSender("wsgi")
    first_stream = send_request("/stream/")
    second_stream = send_request("/stream/")
    assert send_request().status_code == same_client_status
    assert send_request(remote_addr="192.0.2.9").status_code == other_client_status

    # The test client closes a streaming response when its content is exhausted.
    assert first_stream.getvalue() == b"onetwo"
    assert send_request.repeat(3) == [200] * 3
    second_stream.getvalue()


def test_lease_is_released_when_view_raises_or_rate_limit_refuses(send_request):
    create_overload_guard(at_once=1)
    create_rate_limit("1/h", paths="/b/")
    send_request.client.raise_request_exception = False
    assert send_request.repeat(2, "/crash/") == [500, 500]
    assert send_request.repeat(3, "/b/") == [200, 429, 429]
    assert send_request().status_code == 200
    assert not get_runtime().inflight.start_times


def test_lease_is_released_when_outer_middleware_discards_stream(db, clock, settings):
    settings.MIDDLEWARE = ["tests.site.middleware.replace_response", *settings.MIDDLEWARE]
    create_overload_guard(at_once=1)
    RequestSender("wsgi")("/stream/")
    assert not get_runtime().inflight.start_times


def test_dashboard_shows_queue_time_concurrency_and_shed_requests(db, clock, admin_client):
    send_request = RequestSender("wsgi")
    create_overload_guard(name="queue", max_queue_ms=500)
    dry_run_guard = create_overload_guard(name="watching", at_once=1, observe_only=True)
    assert send_request(headers=build_queue_headers(queue_seconds=0.1)).status_code == 200
    assert send_request(headers=build_queue_headers(queue_seconds=0.2)).status_code == 200
    assert send_request(headers=build_queue_headers(queue_seconds=0.9)).status_code == 503
    open_stream = send_request("/stream/")
    assert send_request().status_code == 200

    page = admin_client.get(DASHBOARD_URL)
    queue_row, dry_run_row = page.context["guards"]
    assert queue_row.load.mean_queue_ms == 400
    assert queue_row.load.peak_queue_ms == 900
    assert queue_row.load.shed_count == 1
    assert dry_run_row.inflight_count == 1
    assert dry_run_row.load.peak_concurrency == 2
    assert dry_run_row.load.observed_count == 1
    assert dry_run_row.load.shed_count == 0
    assert "Would have shed 1." in page.text

    # The page warns about the header only if its own request lacks it.
    assert "proxy_set_header" in page.text
    page = admin_client.get(DASHBOARD_URL, headers=build_queue_headers(queue_seconds=0))
    assert "proxy_set_header" not in page.text
    assert "comes from: your proxy&#x27;s X-Request-Start header." in page.text

    admin_client.post(DASHBOARD_URL + "do/enforce_guard/", {"pk": dry_run_guard.pk})
    assert send_request().status_code == 503
    assert "now enforced" in admin_client.get(f"{GUARDS_URL}{dry_run_guard.pk}/history/").text
    open_stream.getvalue()


@pytest.mark.parametrize("url", [DASHBOARD_URL, GUARDS_URL + "{}/change/"])
def test_under_asgi_the_console_names_its_measure_and_asks_for_no_header(admin_user, url):
    guard = create_overload_guard(max_queue_ms=500)
    send_request = RequestSender("asgi")
    send_request.client.force_login(admin_user)
    page = send_request(url.format(guard.pk))
    assert "comes from: the number and latency of the requests in progress" in page.text
    assert "proxy_set_header" not in page.text


@pytest.mark.parametrize(
    ("method", "has_guard", "expected_status"),
    [("GET", True, 503), ("POST", True, 500), ("GET", False, 500)],
)
def test_a_safe_request_that_the_database_had_no_connection_for_is_shed(
    send_request, method, has_guard, expected_status
):
    send_request.client.raise_request_exception = False
    create_rate_limit("1/h")
    if has_guard:
        create_overload_guard(max_queue_ms=500)
    assert send_request("/database-full/", method).status_code == expected_status
    was_refunded = send_request().status_code == 200
    assert was_refunded == (expected_status == 503)


def test_another_error_is_not_shed(send_request):
    send_request.client.raise_request_exception = False
    create_overload_guard(max_queue_ms=500)
    assert send_request("/crash/").status_code == 500


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_saves_unedited_and_round_trips_through_toml(admin_client, preset, tmp_path):
    form = admin_client.get(f"{GUARDS_URL}add/?preset={preset}").context["adminform"].form
    form_data = {field.name: field.value() or "" for field in form}
    page = admin_client.post(GUARDS_URL + "add/", form_data, follow=True)
    needs_proxy_header = "max_queue_ms" in PRESETS[preset]
    assert ("proxy_set_header" in page.text) == needs_proxy_header

    exported_toml = run_command("rules", "export")
    assert exported_toml.startswith("[guards.")
    rules_file = tmp_path / "rules.toml"
    rules_file.write_text(exported_toml)
    OverloadGuard.objects.all().delete()
    run_command("rules", "apply", rules_file)
    assert run_command("rules", "export") == exported_toml


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({}, "longest wait, or the most at once"),
        ({"max_queue_ms": 1}, "greater than or equal to 10"),
        ({"max_queue_ms": 500, "key": "ip"}, "matters only"),
        ({"at_once": 1, "key": "account"}, "cannot count"),
    ],
)
def test_ineffective_guard_fails_validation(db, fields, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        create_overload_guard(**fields)
