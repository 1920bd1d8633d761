"""Creating and editing maintenance windows in the admin."""

from datetime import time

import pytest
from django.contrib.admin.models import LogEntry

from ra_django.models import MaintenanceWindow
from tests.admin.helpers import (
    DEFAULT_SITE_DASHBOARD_URL,
    WINDOW_FORM_DATA,
    WINDOWS_URL,
    get_change_url,
    get_initial_form_data,
)
from tests.harness.in_process import NOON, create_window, run_command

ADD_URL = WINDOWS_URL + "add/"
# Returns the live summary that is displayed beside the unsaved form.
SUMMARY_URL = WINDOWS_URL + "describe/"


def test_immediate_site_wide_window_requires_confirmation_once(admin_client):
    assert "closes the whole site right now" in admin_client.post(ADD_URL, WINDOW_FORM_DATA).text
    assert not MaintenanceWindow.objects.exists()

    admin_client.post(ADD_URL, WINDOW_FORM_DATA | {"confirm": "on"})
    change_url = get_change_url(MaintenanceWindow.objects.get())
    response = admin_client.post(change_url, WINDOW_FORM_DATA | {"message": "edited"})
    assert response.status_code == 302


@pytest.mark.parametrize(
    "form_data",
    [{"paths": "/a/"}, {"read_only": "on"}, {"starts_at_0": "2099-01-01", "starts_at_1": "3:00"}],
)
def test_partial_read_only_or_future_window_needs_no_confirmation(admin_client, form_data):
    assert admin_client.post(ADD_URL, WINDOW_FORM_DATA | form_data).status_code == 302


def test_enable_action_requires_confirmation_and_actions_are_logged(admin_client):
    selection = {"_selected_action": create_window(enabled=False).pk}
    page = admin_client.post(WINDOWS_URL, selection | {"action": "enable_rules"})
    assert "Close the whole site now?" in page.text
    assert admin_client.get("/a/").status_code == 200

    admin_client.post(WINDOWS_URL, selection | {"action": "enable_rules", "confirm": ""})
    assert admin_client.get("/a/").status_code == 503

    admin_client.post(WINDOWS_URL, selection | {"action": "disable_rules"})
    change_messages = [entry.change_message for entry in LogEntry.objects.order_by("pk")]
    assert change_messages == ["Enabled.", "Disabled."]


def test_recurring_window_shows_next_occurrences_time_zone_and_preview(admin_client):
    recurrence = {
        "repeat_from": "03:00",
        "repeat_until": "03:30",
        "time_zone": "Europe/Berlin",
        "weekdays": ["mon", "fri"],
    }
    admin_client.post(ADD_URL, WINDOW_FORM_DATA | recurrence)
    window = MaintenanceWindow.objects.get(weekdays="mon, fri")
    html = admin_client.get(get_change_url(window)).text
    assert "Fri 2027-03-12 03:00 CET, until 03:30 CET" in html
    assert "Mon 2027-03-15" in html
    assert "Time zone: Europe" in html
    assert "try again in 30 minutes" in admin_client.get(f"{WINDOWS_URL}{window.pk}/preview/").text


def test_pages_render_for_stored_window_that_ends_in_year_9999(admin_client, settings):
    # At UTC+14, the local end time is within an hour of datetime.max.
    settings.TIME_ZONE = "Pacific/Kiritimati"
    ends_at = NOON.replace(year=9999, month=12, day=31, hour=9)
    window = MaintenanceWindow.objects.create(name="far future", ends_at=ends_at)
    for url in (WINDOWS_URL, get_change_url(window), DEFAULT_SITE_DASHBOARD_URL):
        assert admin_client.get(url).status_code == 200
    assert "Maintenance is on" in run_command("maintenance", "status")


@pytest.mark.parametrize("use_tz", [True, False])
def test_form_reads_and_displays_times_in_windows_time_zone(admin_client, settings, use_tz):
    settings.USE_TZ = use_tz
    start = {"starts_at_0": "2030-01-01", "starts_at_1": "11:30 PM", "time_zone": "asia/shanghai"}
    admin_client.post(ADD_URL, WINDOW_FORM_DATA | start)
    url = get_change_url(MaintenanceWindow.objects.get())
    assert "2030-01-01 23:30 CST" in admin_client.get(url).text

    admin_client.post(url, get_initial_form_data(admin_client, url) | {"message": "edited"})
    window = MaintenanceWindow.objects.get()
    assert window.message == "edited"
    assert f"{window.starts_at:%d %H:%M}" == "01 15:30"


def test_manually_extended_or_ended_occurrence_is_consistent_across_pages(admin_client):
    window = create_window(
        repeat_from=time(11), repeat_until=time(13), paths="/a/", bypass_nonce="a" * 32
    )
    url = get_change_url(window)

    def get_summary_html():
        form_data = get_initial_form_data(admin_client, url)
        return admin_client.post(f"{SUMMARY_URL}?pk={window.pk}", form_data).text

    def save_form(**changes):
        admin_client.post(url, get_initial_form_data(admin_client, url) | changes)

    run_command("maintenance", "extend", "1h", "--name", "window")
    assert "Now, until 14:00" in get_summary_html()
    assert "Now, until 14:00" in admin_client.get(WINDOWS_URL).text

    save_form(message="Still extended")
    assert "extended by hand" in admin_client.get(url).text

    # Changing the schedule discards the extension.
    save_form(repeat_until="12:30")
    assert admin_client.get("/a/")["Retry-After"] == "1800"

    run_command("maintenance", "off", "--name", "window")
    summary_html = get_summary_html()
    assert "ended by hand" in summary_html
    assert "Now" not in summary_html
    assert MaintenanceWindow.objects.get().bypass_nonce == ""


def test_summary_reports_disabled_state_exemptions_and_exempt_paths(admin_client):
    form_data = {
        "spread": 0,
        "paths": "/healthz\n/admin/*\n/a/",
        "allow_staff": "on",
        "allowed_addresses": "192.0.2.7",
    }
    summary = admin_client.post(SUMMARY_URL, form_data)
    assert "It is off, and does nothing" in summary.text
    assert "if the address is in 192.0.2.7, or if the user is staff" in summary.text
    health_check_warning, admin_warning = summary.context["summary"].alerts
    assert health_check_warning.startswith("“/healthz”")
    assert admin_warning.startswith("“/admin/*”")
