"""Keeping rules in a TOML file with `manage.py rules`, and loading them with `loaddata`."""

import json
import tomllib
from datetime import time
from io import BytesIO, TextIOWrapper

import pytest
from django.core.management import CommandError, call_command

from ra_django.models import ClientOverride, CommandEntry, MaintenanceWindow, RateLimit
from tests.harness.in_process import (
    NOON,
    RequestSender,
    create_rate_limit,
    create_window,
    run_command,
)

RULES_TOML = """\
[windows."Nightly 备份"]
paths = [
  "/a/",
  "/b/",
]
message = "Say \\"hi\\""
starts_at = 2030-03-10 21:00:00+09:00
repeat_from = 03:00:00
repeat_until = 03:30:00
time_zone = "Asia/Tokyo"

[limits.API]
paths = "/api/*"
rate = "100/d"
observe_only = true
"""


@pytest.fixture
def run_rules_command(db, clock, tmp_path):
    """A function that writes `toml` to a file and runs `manage.py rules SUBCOMMAND FILE`."""

    def run_with_file(subcommand, toml, *options, encoding="utf-8"):
        rules_file = tmp_path / "rules.toml"
        rules_file.write_bytes(toml.encode(encoding))
        return run_command("rules", subcommand, rules_file, *options)

    return run_with_file


def dump_rules(output_directory, **last_rule_changes):
    """Write the windows and limits to a fixture with `dumpdata`, and return its path."""
    models = ["ra_django.MaintenanceWindow", "ra_django.RateLimit"]
    objects = json.loads(run_command("dumpdata", *models, "--natural-primary", "--natural-foreign"))
    objects[-1]["fields"] |= last_rule_changes
    fixture = output_directory / "rules.json"
    fixture.write_text(json.dumps(objects))
    return fixture


def test_export_omits_defaults_and_runtime_state_and_round_trips(run_rules_command):
    RateLimit.objects.create(name="API", rate="100 per day", paths="api/*", observe_only=True)
    create_window(
        name="Nightly 备份",
        spread=60,
        paths="/a/\n/b/",
        message='Say "hi"',
        starts_at=NOON.replace(year=2030),
        repeat_from=time(3),
        repeat_until=time(3, 30),
        time_zone="Asia/Tokyo",
        bypass_nonce="a" * 32,
        adjusted_at=NOON,
        adjusted_end=NOON,
    )
    run_command("maintenance", "on", "--hold", "--message", "Just this once")
    assert run_command("rules", "export") == RULES_TOML
    assert "as the file says" in run_rules_command("diff", RULES_TOML)
    assert "already" in run_rules_command("apply", RULES_TOML, "--prune")
    assert MaintenanceWindow.objects.filter(bypass_nonce="a" * 32).exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_apply_is_idempotent_and_recorded_in_history(run_rules_command, encoding):
    toml = RULES_TOML.replace("\n", "\r\n")
    assert '+ rate limit "API"' in run_rules_command("apply", toml, encoding=encoding)
    assert "already" in run_rules_command("apply", toml, encoding=encoding)
    assert run_command("rules", "export") == RULES_TOML
    assert CommandEntry.objects.count() == 2


def test_diff_exits_with_1_and_apply_updates_rules_in_place(run_rules_command):
    original_limit = create_rate_limit("1/h", name="api", message="Old")
    extra_limit = create_rate_limit(name="extra", paths="/b/")
    ClientOverride.objects.create(client="192.0.2.9", limit=extra_limit)
    send_request = RequestSender("wsgi")
    send_request()
    toml = '[Limits.API]\nRate = "2 per hour"'

    with pytest.raises(CommandError) as error:
        run_rules_command("diff", toml)
    assert error.value.returncode == 1

    assert run_rules_command("apply", toml).splitlines() == [
        '~ rate limit "API"',
        '    name: "api" -> "API"',
        '    message: "Old" -> (default)',
        '    rate: "1/h" -> "2/h"',
        '- rate limit "extra" is not in the file, and is kept, with its overrides (1)',
    ]
    assert send_request.repeat(2) == [200, 429]

    run_rules_command("apply", toml, "--prune")
    assert RateLimit.objects.get().pk == original_limit.pk


@pytest.mark.parametrize(
    ("invalid_toml", "expected_error"),
    [
        ('[limits.B]\nrate = "lots"', 'limits "B", rate: “lots” is not a rate'),
        ('[limits.B]\nrat = "1/m"', "rat: No such field. Did you mean rate"),
        ("[limits.B]\nrate = 5", "rate: Give text in quotes"),
        ('[limits.B]\nrate = "1/m"\nenabled = "no"', "enabled: Give a value like true"),
        ("[limits.B]", 'limits "B", rate: This field cannot be blank'),
        ('[limits.B]\nrate = "1/m"\napplies_to = "authenticated"', '"B", applies_to'),
        ('[limit.B]\nrate = "1/m"', "Did you mean limits"),
        ('[[windows]]\nname = "B"', "one table of its own"),
        ('[limits." A"]\nrate = "1/m"', "twice"),
        ("[windows.W]\nends_at = 2030-01-01", "ends_at: Give a date and a time"),
        ('[windows.W]\nrepeat_from = "noon"', 'windows "W", repeat_from'),
        ('[windows.W]\nbypass_nonce = "x"', "No such field"),
        ("[windows.Manual]\nenabled = true", "Starting maintenance sets this"),
        ("[windows.W]", "--close-site"),
        ("[limits.B\n", "not valid TOML.*line 3"),
    ],
)
def test_invalid_file_exits_with_2_and_applies_nothing(
    run_rules_command, invalid_toml, expected_error
):
    with pytest.raises(CommandError, match=expected_error) as error:
        run_rules_command("apply", f'[limits.A]\nrate = "1/m"\n{invalid_toml}')
    assert error.value.returncode == 2
    assert run_command("rules", "export") == ""


def test_apply_warns_about_ineffective_rule(run_rules_command):
    toml = '[windows.W]\npaths = "/typo/*"\nends_at = 2020-01-01T00:00:00'
    output = run_rules_command("apply", toml)
    assert "! No URL on this site" in output
    assert "! It has ended" in output


def test_prune_rejects_empty_file(run_rules_command):
    create_rate_limit()
    with pytest.raises(CommandError, match="empty"):
        run_rules_command("apply", "# a note\n[limits]", "--prune")


def test_apply_does_not_start_or_end_manual_maintenance(run_rules_command):
    send_request = RequestSender("wsgi")
    toml = '[windows.manual]\nexcept_paths = "/b/"\n'
    run_rules_command("apply", toml)
    assert send_request().status_code == 200

    run_command("maintenance", "on", "--hold", "--message", "Now")
    assert run_command("rules", "export") == toml
    run_rules_command("apply", toml + "allow_staff = true")
    run_rules_command("apply", "# nothing", "--prune")
    assert send_request("/a/").json()["detail"] == "Now"
    assert send_request("/b/").status_code == 200


@pytest.mark.parametrize(
    ("state_at_dump", "state_at_load", "expected_status"),
    [("off", "on", 503), ("on", "off", 200), ("on", "deleted", 200)],
)
def test_loaddata_does_not_start_or_end_manual_maintenance(
    db, clock, tmp_path, state_at_dump, state_at_load, expected_status
):
    run_command("maintenance", "on")
    run_command("maintenance", state_at_dump)
    fixture = dump_rules(tmp_path)
    if state_at_load == "deleted":
        MaintenanceWindow.objects.all().delete()
    else:
        run_command("maintenance", state_at_load)
    run_command("loaddata", fixture)
    assert RequestSender("wsgi")("/a/").status_code == expected_status


@pytest.mark.parametrize("invalid_fields", [{"rate": "lots"}, {"applies_to": "authenticated"}])
def test_loaddata_rejects_invalid_rule(db, tmp_path, invalid_fields):
    create_rate_limit("1/h")
    fixture = dump_rules(tmp_path, **invalid_fields)
    with pytest.raises(CommandError, match='rate limit "limit" is wrong'):
        run_command("loaddata", fixture)
    limit = RateLimit.objects.get()
    assert limit.rate == "1/h"
    assert limit.applies_to == ""


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_export_is_utf_8_under_any_locale(db, encoding):
    create_rate_limit(name="搜索", message="café")
    output = TextIOWrapper(BytesIO(), encoding=encoding, write_through=True)
    call_command("rules", "export", stdout=output)
    assert tomllib.loads(output.buffer.getvalue().decode())["limits"]["搜索"]["message"] == "café"


def test_diff_of_a_long_list_shows_only_the_entries_that_differ(db, tmp_path):
    networks = [f"45.{index}.0.0/16" for index in range(200)]
    create_rate_limit(when="address: " + ", ".join(networks))
    rule_file = tmp_path / "rules.toml"
    rule_file.write_text(run_command("rules", "export").replace("45.7.0.0/16", "46.0.0.0/8"))
    output = run_command("rules", "apply", str(rule_file))
    assert output.splitlines()[1:] == ["    when: - 45.7.0.0/16, + 46.0.0.0/8"]
