"""Starting, extending and ending maintenance with the dashboard's buttons.

Each button submits `seen`, the version of the window that the page displayed.
"""

import re
from datetime import time, timedelta

from django.contrib.admin.models import LogEntry

from ra_django.models import MaintenanceWindow
from tests.admin.helpers import DASHBOARD_URL, WINDOWS_URL, run_action
from tests.harness.in_process import NOON, create_window, run_command

START_URL = DASHBOARD_URL + "do/start/"
EXTEND_URL = DASHBOARD_URL + "do/extend/"
END_URL = DASHBOARD_URL + "do/end/"


def test_start_extend_and_end_take_effect_and_are_logged(send_request, admin_client):
    admin_client.post(START_URL, {"duration": "15m", "mode": "read_only", "message": "Hi"})
    assert send_request(method="GET").status_code == 200
    assert send_request(method="POST").json()["detail"] == "Hi"

    window = MaintenanceWindow.objects.get()
    admin_client.post(EXTEND_URL, {"pk": window.pk, "by": "15m"})
    assert 1800 <= send_request(method="POST").json()["retry_after"] <= 1860

    admin_client.post(END_URL, {"pk": window.pk})
    assert send_request(method="POST").status_code == 200
    assert LogEntry.objects.count() == 3

    # "²".isdigit() is true, but int("²") raises.
    assert "no longer exists" in admin_client.post(END_URL, {"pk": "²"}, follow=True).text


def test_start_covers_whole_site_regardless_of_previous_manual_paths(send_request, admin_client):
    create_window(name="manual", enabled=False, paths="/b/")
    admin_client.post(START_URL, {"mode": "full"})
    assert send_request().status_code == 503


def test_action_with_stale_version_is_rejected(admin_client):
    window = create_window(name="A", ends_at=NOON.replace(hour=13))
    create_window(name="B", ends_at=NOON.replace(hour=13))
    window.refresh_from_db()
    form_data = {"pk": window.pk, "seen": window.get_version(), "by": "1h"}
    message = run_action(admin_client, "extend", **form_data)
    assert "“A”: Extended maintenance by 1 hour. Now, until 14:00" in message

    assert "“A” had changed" in run_action(admin_client, "extend", **form_data)
    assert "“A” had changed" in run_action(admin_client, "end", **form_data)
    window.refresh_from_db()
    assert window.enabled is True
    assert window.ends_at.hour == 14

    message = run_action(admin_client, "end", pk=window.pk, seen=window.get_version())
    assert message == "“A”: Ended maintenance. Still active: “B”."


def test_end_action_from_previous_occurrence_is_rejected(admin_client, clock):
    window = create_window(repeat_from=time(11), repeat_until=time(13))
    previous_version = window.get_version()
    clock.shift(timedelta(days=1))
    assert "had changed" in run_action(admin_client, "end", pk=window.pk, seen=previous_version)


def test_start_requires_confirmation_to_replace_active_manual_window(admin_client):
    run_command("maintenance", "on", "--for", "2h")
    page = admin_client.post(START_URL, {"duration": "5m", "seen": "", "message": "Hi"})
    assert "It replaces “manual”: Now, until 14:00" in page.text
    assert MaintenanceWindow.objects.get().ends_at.hour == 14

    admin_client.post(START_URL, dict(page.context["hidden_fields"]))
    assert MaintenanceWindow.objects.get().ends_at.minute == 5
    assert admin_client.get("/a/").json()["detail"] == "Hi"


def test_history_and_state_are_shown_in_readers_language(admin_client):
    chinese_headers = {"Accept-Language": "zh-hans"}
    admin_client.post(START_URL, {"duration": "15m", "mode": "read_only"}, headers=chinese_headers)
    history_url = f"{WINDOWS_URL}{MaintenanceWindow.objects.get().pk}/history/"
    assert "Made the site read-only for 15 minutes." in admin_client.get(history_url).text
    assert re.search("只读.*15 分钟", admin_client.get(history_url, headers=chinese_headers).text)

    MaintenanceWindow.objects.update(enabled=False)
    assert "已停用" in admin_client.get(WINDOWS_URL, headers=chinese_headers).text
