"""Operating a site with `manage.py maintenance`, `limits`, `throttled` and `loaddata`."""

import json
from datetime import timedelta

import pytest
from django.core.management import CommandError

from ra_django.models import ClientOverride, MaintenanceWindow, RateLimit
from tests.harness.in_process import NOON, create_rate_limit, create_window, run_command


def test_maintenance_on_extend_and_off_control_one_window(send_request, admin_client):
    for _ in range(2):
        run_command("maintenance", "on", "--for", "30 Min", "--message", "Upgrading")
    MaintenanceWindow.objects.update(spread=0)
    response = send_request()
    assert response["Retry-After"] == "1800"
    assert response.json()["detail"] == "Upgrading"

    run_command("maintenance", "extend", "0.25h")
    assert send_request()["Retry-After"] == "2700"
    assert json.loads(run_command("maintenance", "status", "--json"))["active"]

    assert '"manual" is off' in run_command("maintenance", "off")
    assert "was not active" in run_command("maintenance", "off")
    assert send_request().status_code == 200

    window = MaintenanceWindow.objects.get()
    history = admin_client.get(f"/admin/ra_django/maintenancewindow/{window.pk}/history/")
    assert "maintenance extend (15 minutes)" in history.text


def test_hold_keeps_window_active_after_its_estimated_end(send_request, clock):
    run_command("maintenance", "on", "--for", "1m", "--hold", "--read-only")
    clock.shift(3600)
    assert send_request(method="GET").status_code == 200
    assert send_request(method="POST").status_code == 503


def test_extending_open_ended_window_leaves_it_open_ended(send_request, clock):
    run_command("maintenance", "on")
    run_command("maintenance", "extend", "5m")
    clock.shift(3600)
    assert send_request().status_code == 503


def test_off_lists_other_active_windows_and_off_all_keeps_future_ones(send_request):
    create_window(name="Deploy")
    create_window(name="later", starts_at=NOON + timedelta(days=1))
    run_command("maintenance", "on")
    assert 'Still holding: "Deploy"' in run_command("maintenance", "off")

    run_command("maintenance", "off", "--all")
    assert send_request().status_code == 200
    assert [window.name for window in MaintenanceWindow.objects.filter(enabled=True)] == ["later"]

    run_command("maintenance", "on", "--name", " deploy")
    assert MaintenanceWindow.objects.get(name="Deploy").enabled


def test_on_keeps_hold_and_saved_message_but_off_clears_command_options(send_request):
    create_window(name="manual", enabled=False, message="Saved in the admin")
    run_command("maintenance", "on", "--hold", "--settings", "tests.site.settings")
    assert run_command("maintenance", "on", "--for", "1m").startswith("Before:")
    assert send_request().json()["detail"] == "Saved in the admin"
    assert MaintenanceWindow.objects.get().hold

    run_command("maintenance", "on", "--message", "Back at 3")
    run_command("maintenance", "off")
    run_command("maintenance", "on")
    window = MaintenanceWindow.objects.get()
    assert window.message == ""
    assert not window.hold


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["maintenance", "on", "--for", "30"], "not a duration"),
        (["maintenance", "on", "--for", "1month"], "write 30d"),
        (["maintenance", "on", "--name", "x" * 200], "at most 100"),
        (["maintenance", "extend", "5m"], "not active"),
        (["maintenance", "off", "--name", "typo"], "No window is named"),
        (["limits", "on", "typo"], "No limit is named"),
        (["probe", "file:///etc/passwd"], "must begin with http"),
    ],
)
def test_invalid_arguments_raise_command_error(db, arguments, expected_error):
    with pytest.raises(CommandError, match=expected_error):
        run_command(*arguments)
    assert not MaintenanceWindow.objects.exists()


def test_limits_command_lists_disables_and_enables_limits(send_request):
    create_rate_limit("1/h", name="API")
    RateLimit.objects.create(name="bad", rate="5/ms")
    run_command("limits", "off", "api")
    assert send_request.repeat(2) == [200, 200]

    _header, *rows = run_command("limits", "list").splitlines()
    assert [row.split()[:2] for row in rows] == [["API", "off"], ["bad", "broken"]]

    run_command("limits", "on", "API")
    assert send_request.repeat(2) == [200, 429]


def test_throttled_since_counts_back_from_now(send_request, clock):
    def get_total(since):
        return json.loads(run_command("throttled", "--json", "--since", since))["total"]

    create_window()
    for _ in range(3):
        send_request.repeat(2)
        clock.shift(5000)
    assert get_total(since="1h") == 0
    assert get_total(since="3h") == 4
    assert get_total(since="1d") == 6
    assert "ip:192.0.2.1  6" in run_command("throttled", "--since", "1d")


def test_loaddata_matches_rules_by_name_not_primary_key(db, tmp_path):
    limit = create_rate_limit("5/m", name="API")
    ClientOverride.objects.create(client="ip:192.0.2.1", limit=limit)
    ClientOverride.objects.create(client="ip:192.0.2.1")
    create_window(paths="/a/")
    models = ["ra_django.MaintenanceWindow", "ra_django.RateLimit", "ra_django.ClientOverride"]
    fixture = tmp_path / "rules.json"
    fixture.write_text(run_command("dumpdata", *models, "--natural-primary", "--natural-foreign"))

    RateLimit.objects.update(name="unrelated")
    create_rate_limit("9/m", name="API")
    for _ in range(2):
        run_command("loaddata", fixture)

    assert dict(RateLimit.objects.values_list("name", "rate")) == {"API": "5/m", "unrelated": "5/m"}
    assert ClientOverride.objects.count() == 3
    assert MaintenanceWindow.objects.count() == 1
