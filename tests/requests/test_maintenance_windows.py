"""Scheduling maintenance, announcing it, and letting some visitors bypass it."""

from collections import Counter
from datetime import UTC, datetime, time, timedelta
from itertools import islice

import pytest
from django.core.management import CommandError

from ra_django.rules.compiled import BYPASS_PATH
from tests.harness.in_process import (
    BROWSER_HEADERS,
    NOON,
    advance_past_retry_after,
    create_window,
    run_command,
)


def add_to_noon(**duration):
    return NOON + timedelta(**duration)


def get_retry_after_per_ip(client, ip_count):
    """Send one request from each of `ip_count` addresses and return the Retry-After seconds."""
    return [
        int(client.get("/a/", REMOTE_ADDR=f"198.51.100.{index}")["Retry-After"])
        for index in range(ip_count)
    ]


def format_next_two_occurrences(window, from_date):
    """Return each occurrence as "DD HH:MM-DD HH:MM", in UTC."""
    from_timestamp = datetime.fromisoformat(from_date).replace(tzinfo=UTC).timestamp()
    intervals = window.compile_rule().schedule.iter_intervals(from_timestamp)
    return [
        f"{datetime.fromtimestamp(interval.start, UTC):%d %H:%M}"
        f"-{datetime.fromtimestamp(interval.end, UTC):%d %H:%M}"
        for interval in islice(intervals, 2)
    ]


@pytest.mark.parametrize(
    ("retry_after_form", "expected"),
    [("seconds", "240"), ("date", "Wed, 10 Mar 2027 12:05:01 GMT")],
)
def test_window_starts_and_ends_on_schedule(send_request, clock, retry_after_form, expected):
    create_window(
        starts_at=add_to_noon(minutes=1),
        ends_at=add_to_noon(minutes=5),
        retry_after_form=retry_after_form,
    )
    assert send_request().status_code == 200
    clock.shift(60)
    response = send_request()
    assert response["Retry-After"] == expected
    advance_past_retry_after(clock, response)
    assert send_request().status_code == 200


def test_read_only_window_refuses_only_unsafe_methods(send_request):
    create_window(read_only=True, paths="/a/")
    for method in ("GET", "HEAD", "OPTIONS"):
        assert send_request("/a/", method=method).status_code == 200
    for method in ("POST", "DELETE"):
        assert send_request("/a/", method=method).status_code == 503
    assert send_request("/b/", method="POST").status_code == 200


def test_overdue_or_open_ended_window_uses_default_retry_after(send_request, clock):
    window = create_window(hold=True, ends_at=add_to_noon(seconds=10), spread=60)
    assert send_request()["Retry-After"] in ("10", "11")
    clock.shift(100)
    assert send_request()["Retry-After"] == "60"

    window.delete()
    create_window(retry_after_form="date")
    assert send_request()["Retry-After"] == "Wed, 10 Mar 2027 12:02:41 GMT"


def test_retry_after_extends_through_adjacent_matching_windows(send_request):
    create_window(name="first", starts_at=add_to_noon(minutes=-20), ends_at=add_to_noon(minutes=10))
    create_window(name="second", starts_at=add_to_noon(minutes=10), ends_at=add_to_noon(minutes=40))
    create_window(
        name="other path",
        starts_at=add_to_noon(minutes=40),
        ends_at=add_to_noon(minutes=50),
        paths="/b/",
    )
    assert send_request()["Retry-After"] == "2400"


def test_retry_after_is_capped_for_long_window(send_request):
    create_window(ends_at=add_to_noon(days=2))
    assert send_request()["Retry-After"] == "3600"


@pytest.mark.parametrize(
    ("duration_seconds", "spread", "minimum", "maximum"),
    [(600, 60, 600, 660), (100, 60, 100, 110), (600, 5, 600, 605), (9000, 60, 3600, 3660)],
)
def test_spread_adds_uniform_jitter_that_is_stable_per_client(
    client, db, clock, duration_seconds, spread, minimum, maximum
):
    create_window(ends_at=add_to_noon(seconds=duration_seconds), spread=spread)
    delays = get_retry_after_per_ip(client, ip_count=250)
    assert min(delays) == minimum
    assert max(delays) == maximum
    mean_clients_per_second = len(delays) / (maximum - minimum + 1)
    assert max(Counter(delays).values()) < 3 * mean_clients_per_second
    assert get_retry_after_per_ip(client, ip_count=250) == delays


def test_jitter_does_not_reach_into_next_window(client, db, clock):
    create_window(name="first", ends_at=add_to_noon(seconds=600), spread=60)
    create_window(
        name="second", starts_at=add_to_noon(seconds=610), ends_at=add_to_noon(seconds=2000)
    )
    assert max(get_retry_after_per_ip(client, ip_count=99)) < 610


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize(
    ("repeat_from", "repeat_until", "weekdays", "from_date", "expected"),
    [
        ("03:00", "03:30", "", "2027-03-27", ["27 02:00-27 02:30", "28 01:00-28 01:30"]),
        ("23:30", "00:30", "", "2027-03-10", ["10 22:30-10 23:30", "11 22:30-11 23:30"]),
        ("02:15", "02:45", "", "2027-03-28", ["28 01:15-28 01:45", "29 00:15-29 00:45"]),
        ("02:30", "03:30", "", "2027-03-28", ["28 01:30-28 02:30", "29 00:30-29 01:30"]),
        ("02:15", "02:45", "", "2027-10-31", ["31 00:15-31 00:45", "01 01:15-01 01:45"]),
        ("23:00", "02:00", "Sunday, TUE", "2027-03-15", ["14 22:00-15 01:00", "16 22:00-17 01:00"]),
    ],
    ids=["DST starts", "midnight", "skipped hour", "skipped start", "repeated hour", "weekdays"],
)
def test_recurring_window_follows_its_time_zone(
    db, settings, use_tz, repeat_from, repeat_until, weekdays, from_date, expected
):
    settings.USE_TZ = use_tz
    window = create_window(
        repeat_from=time.fromisoformat(repeat_from),
        repeat_until=time.fromisoformat(repeat_until),
        weekdays=weekdays,
        time_zone="europe/berlin",
    )
    assert format_next_two_occurrences(window, from_date) == expected


def test_naive_datetimes_use_site_time_zone(send_request, settings):
    settings.USE_TZ = False
    settings.TIME_ZONE = "Asia/Tokyo"
    create_window(starts_at=datetime(2027, 3, 10, 20, 55), ends_at=datetime(2027, 3, 10, 21, 5))
    assert send_request(headers=BROWSER_HEADERS)["Retry-After"] == "300"


def test_extending_or_ending_recurring_window_changes_only_current_occurrence(send_request, clock):
    window = create_window(repeat_from=time(11, 50), repeat_until=time(12, 10))
    window.extend_by(600)
    window.save()
    assert send_request()["Retry-After"] == "1200"
    window.end_now()
    window.save()
    assert send_request().status_code == 200
    clock.shift(timedelta(days=1))
    assert send_request()["Retry-After"] == "600"


def test_staff_bypass_window_only_with_allow_staff(send_request, admin_user):
    window = create_window()
    send_request.client.force_login(admin_user)
    assert send_request().status_code == 503
    window.allow_staff = True
    window.save()
    assert send_request("/shared/")["Cache-Control"] == "max-age=60, private"
    send_request.client.logout()
    assert send_request().status_code == 503


def test_allow_staff_includes_superusers(send_request, django_user_model):
    create_window(allow_staff=True)
    superuser = django_user_model.objects.create_user("root", is_superuser=True)
    send_request.client.force_login(superuser)
    assert send_request().status_code == 200


def test_bypass_link_applies_to_one_window_and_expires_with_it(client, db, clock):
    window = create_window(ends_at=add_to_noon(minutes=5))
    window.rotate_bypass_nonce()
    window.save()
    bypass_url = BYPASS_PATH + window.compile_rule().bypass_token
    assert client.get(bypass_url + "0").status_code == 503
    assert client.get(bypass_url, follow=True).status_code == 200

    create_window(name="another", paths="/b/")
    assert client.get("/b/").status_code == 503

    clock.shift(600)
    window.ends_at = add_to_noon(hours=1)
    window.save()
    assert client.get("/a/").status_code == 503
    assert client.get(bypass_url).status_code == 503


def test_link_command_is_idempotent_and_cookie_uses_session_domain(client, db, settings):
    settings.SESSION_COOKIE_DOMAIN = ".example.com"
    with pytest.raises(CommandError, match="not active"):
        run_command("maintenance", "link")

    run_command("maintenance", "on")
    bypass_url = run_command("maintenance", "link").strip()
    assert run_command("maintenance", "link").strip() == bypass_url
    (cookie,) = client.get(bypass_url).cookies.values()
    assert cookie["domain"] == ".example.com"
    assert client.get("/a/").status_code == 200


def test_maintenance_page_has_refresh_header_except_for_post(send_request):
    create_window(ends_at=add_to_noon(minutes=5))
    assert send_request(headers=BROWSER_HEADERS)["Refresh"] == "300; url=/a/"
    assert "Refresh" not in send_request(method="POST", headers=BROWSER_HEADERS)


def test_maintenance_page_shows_end_time_when_retry_after_is_capped(send_request):
    window = create_window(ends_at=add_to_noon(hours=6))
    response = send_request(headers=BROWSER_HEADERS)
    assert "back by Wed 2027-03-10 18:00 UTC" in response.text
    assert response["Retry-After"] == "3600"
    window.ends_at = None
    window.save()
    assert "back by" not in send_request(headers=BROWSER_HEADERS).text


def test_notice_tag_announces_upcoming_and_read_only_windows(
    send_request, clock, django_assert_num_queries
):
    window = create_window(
        starts_at=add_to_noon(hours=25),
        ends_at=add_to_noon(hours=26),
        read_only=True,
        message="<b>",
    )
    assert send_request("/notice/").text.strip() == ""

    clock.shift(timedelta(hours=2))
    with django_assert_num_queries(0):
        assert "Maintenance starts at Thu 2027-03-11 13:00 UTC" in send_request("/notice/").text

    clock.move_to(window.starts_at)
    notice = send_request("/notice/").text
    assert "read-only" in notice
    assert "&lt;b&gt;" in notice


def test_notice_tag_prefers_site_wide_window_to_partial_ones(send_request):
    create_window(name="hooks", paths="/hooks/*", starts_at=add_to_noon(minutes=1))
    assert "Maintenance of part of the site starts" in send_request("/notice/").text
    create_window(name="shop", paths="/shop/*", read_only=True)
    create_window(name="everything", starts_at=add_to_noon(minutes=5))
    assert "Maintenance starts at Wed 2027-03-10 12:05 UTC" in send_request("/notice/").text
