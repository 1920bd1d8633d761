"""Saving a rule that another operator changed after the form was loaded.

The form's hidden `seen` field holds the values that it was loaded with.
"""

from django.contrib.admin.models import LogEntry

from ra_django.models import MaintenanceWindow, RateLimit
from tests.admin.helpers import (
    get_change_url,
    get_form,
    get_initial_form_data,
    post_and_get_messages,
)
from tests.harness.in_process import NOON, create_rate_limit, create_window, run_command


def test_edits_to_different_fields_are_merged(admin_client):
    window = create_window(ends_at=NOON.replace(hour=13))
    url = get_change_url(window)
    stale_data = get_initial_form_data(admin_client, url)
    run_command("maintenance", "extend", "1h", "--name", "window")

    messages = post_and_get_messages(admin_client, url, stale_data | {"message": "edited"})
    assert "somebody had changed: Ends" in messages
    window.refresh_from_db()
    assert window.ends_at == NOON.replace(hour=14)
    assert window.message == "edited"
    assert LogEntry.objects.get().get_change_message() == "Changed Message."


def test_conflicting_edit_to_same_field_requires_resubmission(admin_client):
    url = get_change_url(create_rate_limit("1/m"))
    form_data = get_initial_form_data(admin_client, url) | {"rate": "3/m"}
    RateLimit.objects.update(rate="2/m", message="concurrent edit")

    conflict_page = admin_client.post(url, form_data)
    assert "somebody has changed this to “2/m”" in conflict_page.text

    admin_client.post(url, form_data | {"seen": get_form(conflict_page)["seen"].value()})
    limit = RateLimit.objects.get()
    assert limit.rate == "3/m"
    assert limit.message == "concurrent edit"


def test_time_zone_edit_conflicts_with_end_time_edit(admin_client):
    window = create_window(
        paths="/a/", starts_at=NOON.replace(hour=14), ends_at=NOON.replace(hour=15)
    )
    url = get_change_url(window)
    stale_data = get_initial_form_data(admin_client, url)
    admin_client.post(url, stale_data | {"time_zone": "America/Lima"})

    form_data = stale_data | {"ends_at_1": "16:00"}
    conflict_page = admin_client.post(url, form_data)
    assert "changed this to “America/Lima”" in conflict_page.text

    admin_client.post(url, form_data | {"seen": get_form(conflict_page)["seen"].value()})
    saved_window = MaintenanceWindow.objects.get()
    assert saved_window.starts_at.hour == 14
    assert saved_window.ends_at.hour == 16
    assert saved_window.time_zone == ""
