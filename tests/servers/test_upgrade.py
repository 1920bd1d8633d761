"""An upgrade never opens a closed site, and loses nothing that a release stored."""

import json
import time
from contextlib import contextmanager

import pytest
import requests

from tests.harness.app_servers import AppServer, Gunicorn, Uvicorn, wait_for_rule_propagation
from tests.harness.http_client import get_remaining, get_retry_after
from tests.harness.in_process import SIGN_IN_GUARD_BACKENDS
from tests.harness.processes import wait_until
from tests.harness.releases import (
    LATEST_RELEASE,
    RELEASES,
    create_future_release,
    extract_release,
)
from tests.harness.services import Postgres
from tests.harness.sites import ROOT, Site, build_sqlite_settings
from tests.servers.backends import (
    POSTGRES_ONLY,
    POSTGRES_REDIS,
    SQLITE_DEFAULT,
    SQLITE_FIXED_WINDOW,
)

# Each release's own models save these, so that every column has a value other than its default.
VERSION_1_RULES = """
from datetime import time, timedelta
from django.utils import timezone
next_month = timezone.now() + timedelta(days=30)
MaintenanceWindow.objects.create(name="manual", enabled=False, except_paths="/b/")
MaintenanceWindow.objects.create(
    name="nightly", paths="/api/*", except_paths="/api/x/", message="夜间", read_only=True,
    retry_after_form="date", starts_at=next_month, ends_at=next_month + timedelta(days=30),
    spread=5, repeat_from=time(3), repeat_until=time(3, 30), weekdays="mon, fri",
    time_zone="Asia/Tokyo", allow_staff=True, allowed_addresses="192.0.2.0/24",
    bypass_nonce="a" * 32, occasion_message="once", adjusted_at=next_month,
    adjusted_end=next_month,
)
key_limit = RateLimit.objects.create(
    name="keys", paths="/b/", key="header:x-key", rate="30/300d", address_rate="900/300d",
    methods="GET", message="Slow down",
)
RateLimit.objects.create(
    name="dry run", paths="/login/", rate="1/h", observe_only=True, applies_to="anonymous",
    exempt_staff=True,
)
ClientOverride.objects.create(client="ip:198.51.100.0/24", action="block", note="a scraper")
ClientOverride.objects.create(
    client="ip:203.0.113.7", limit=key_limit, action="rate", rate="1/300d", expires_at=next_month
)
"""
VERSION_2_RULES = """
RateLimit.objects.create(
    name="monthly", paths="/orders/*", key="header:x-key", rate="50/month", counts="successes",
    costs="/orders/7/ = 7", when="header:X-Key: *", unless="get:free: yes",
)
RateLimit.objects.create(
    name="plans", paths="/drf/priced/*", key="user", rate="50/month", plans="Pro: 200/month"
)
RateLimit.objects.create(name="hourly", paths="/loose/", rate="5/h")
RateLimit.objects.create(name="penalty", paths="/stream/", rate="1/h", penalty="2d, 7d")
RateLimit.objects.create(name="login", key="account", rate="2/15m", counts="failures")
RateLimit.objects.create(name="SMS", key="code", rate="5/d")
OverloadGuard.objects.create(name="queue", paths="/things/", max_queue_ms=200)
OverloadGuard.objects.create(
    name="cap", paths="/slow/*", at_once=3, key="ip", observe_only=True, unless="staff"
)
"""
RULES = {"version-1": VERSION_1_RULES, "version-2": VERSION_1_RULES + VERSION_2_RULES}
RULE_MODELS = {
    "version-1": ["MaintenanceWindow", "RateLimit", "ClientOverride"],
    "version-2": ["MaintenanceWindow", "RateLimit", "ClientOverride", "OverloadGuard"],
}
KEY_LIMIT = 30
# The limit with the key "account" requires this.
LOGIN_SETTINGS = {"AUTHENTICATION_BACKENDS": SIGN_IN_GUARD_BACKENDS}
PRINT_SNAPSHOT_SERIAL = """
from ra_django.runtime.factory import get_runtime
print(int(get_runtime().publisher.store.get_values("head-2")[0]))
"""
CONSUME_SMS_QUOTA = "from ra_django import limits; print(limits.take('SMS', 7).remaining)"


class Deployment:
    """One host with an empty database, and a record of the responses that its clients got."""

    def __init__(self, directory, *, postgres, store_settings):
        self._postgres = postgres
        self._sqlite_directory = directory / "data"
        self._sqlite_directory.mkdir()
        self.database_settings = (
            postgres.database_settings
            if postgres
            else build_sqlite_settings(self._sqlite_directory)
        )
        self.site = Site(directory, self.database_settings, **LOGIN_SETTINGS, **store_settings)
        self.expected_remaining = KEY_LIMIT
        self.refusal_count = 0

    @contextmanager
    def stop_database(self):
        if self._postgres:
            self._postgres.stop()
            yield
            self._postgres.start()
        else:
            hidden_directory = self._sqlite_directory.rename(self.site.directory / "hidden")
            yield
            hidden_directory.rename(self._sqlite_directory)

    def get_status(self, server, path, **headers):
        status = server.get(path, **headers).status
        if status in (429, 503):
            self.refusal_count += 1
        return status

    def exhaust_key_limit(self, server):
        assert server.get_sequential_statuses(KEY_LIMIT, "/b/", X_Key="spent") == [200] * KEY_LIMIT

    def assert_rules_apply(self, *servers, site_status):
        """On each server, "/a/" gives `site_status`, and the limit and the block still apply."""
        wait_for_rule_propagation()
        for server in servers:
            assert [self.get_status(server, "/a/") for _ in range(6)] == [site_status] * 6
            assert self.get_status(server, "/b/", X_Key="spent") == 429
            assert server.get("/b/", X_Forwarded_For="198.51.100.9").status == 403
            self.expected_remaining -= 1
            assert get_remaining(server.get("/b/", X_Key="steady")) == self.expected_remaining

    def wait_until_refusals_are_logged(self, site):
        wait_until(lambda: site.get_refusal_count(429, 503) == self.refusal_count)


def dump_rules(site, release):
    labels = [f"ra_django.{model_name}" for model_name in RULE_MODELS[release]]
    return site.run_command("dumpdata", "--natural-primary", "--natural-foreign", *labels).stdout


def assert_dump_contains(actual_dump, expected_dump):
    """Both dumps have the same rows. Those of `actual_dump` may have additional fields."""
    rows = zip(json.loads(actual_dump), json.loads(expected_dump), strict=True)
    for actual_row, expected_row in rows:
        assert expected_row["fields"].items() <= actual_row["fields"].items()


@pytest.fixture(scope="module")
def code_directories(tmp_path_factory):
    directories = {
        "checkout": ROOT,
        "future": create_future_release(tmp_path_factory.mktemp("future")),
    }
    for name, commit in RELEASES.items():
        directories[name] = extract_release(commit, tmp_path_factory.mktemp(name))
    return directories


@pytest.fixture
def site(site):
    site.settings |= LOGIN_SETTINGS
    return site


@pytest.fixture
def deployment(tmp_path, start_server, configure_store, backends):
    return Deployment(
        tmp_path,
        postgres=start_server(Postgres()) if backends.database == "postgres" else None,
        store_settings=configure_store(backends.store),
    )


@pytest.mark.parametrize(
    ("old_version", "new_version", "backends"),
    [
        (LATEST_RELEASE, "checkout", SQLITE_DEFAULT),
        (LATEST_RELEASE, "checkout", POSTGRES_REDIS),
        (LATEST_RELEASE, "checkout", SQLITE_FIXED_WINDOW),
        (LATEST_RELEASE, "future", SQLITE_DEFAULT),
        ("checkout", "future", POSTGRES_REDIS),
    ],
    ids=str,
)
def test_old_and_new_workers_serve_side_by_side_during_a_deploy(
    code_directories, deployment, start_app_server, tmp_path, old_version, new_version
):
    old_site = deployment.site.with_code(code_directories[old_version])
    new_site = deployment.site.with_code(code_directories[new_version])
    old_site.migrate().run_python(RULES[LATEST_RELEASE])
    old_server = start_app_server(old_site, Gunicorn(workers=2))
    deployment.exhaust_key_limit(old_server)
    deployment.assert_rules_apply(old_server, site_status=200)

    old_site.run_command("maintenance", "on", "--for", "10m", "--hold")
    servers = [old_server, start_app_server(new_site, Gunicorn(workers=2))]
    deployment.assert_rules_apply(*servers, site_status=503)
    assert json.loads(new_site.run_command("maintenance", "status", "--json").stdout)["database"]
    new_site.run_command("maintenance", "extend", "5m")
    new_site.run_command("maintenance", "on", "--name", "created before migrating")
    old_site.run_command("maintenance", "off", "--name", "created before migrating")

    # A new container has an empty store, and the database does not have the new columns yet.
    container = Site(tmp_path / "container", deployment.database_settings, **LOGIN_SETTINGS)
    with AppServer(container.with_code(code_directories[new_version]), Uvicorn()) as server:
        assert deployment.get_status(server, "/a/") == 503
        # Its log rows may have to wait for the migration.
        new_site.migrate()
        deployment.wait_until_refusals_are_logged(old_site)

    old_site.create_rate_limit("1/h", name="created by old code", paths="/nowhere/")
    deployment.assert_rules_apply(*servers, site_status=503)

    with deployment.stop_database():
        new_site.run_command("maintenance", "off")
        deployment.assert_rules_apply(*servers, site_status=200)
        old_site.run_command("maintenance", "on", "--hold")
        deployment.assert_rules_apply(*servers, site_status=503)
    deployment.assert_rules_apply(*servers, site_status=503)

    new_site.run_command("maintenance", "off")
    deployment.assert_rules_apply(*servers, site_status=200)
    # Each version accepts the other's snapshot, so neither keeps publishing its own.
    checkout_site = deployment.site
    serial = checkout_site.run_python(PRINT_SNAPSHOT_SERIAL)
    deployment.assert_rules_apply(*servers, site_status=200)
    deployment.assert_rules_apply(*servers, site_status=200)
    assert checkout_site.run_python(PRINT_SNAPSHOT_SERIAL) == serial

    deployment.wait_until_refusals_are_logged(new_site)
    assert new_site.get_command_history().count("manage.py maintenance") == 7
    for server in servers:
        assert "ERROR" not in server.read_log()
        assert "broken" not in server.read_log()


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("backends", [SQLITE_DEFAULT, POSTGRES_REDIS], ids=str)
def test_snapshot_counters_and_spool_of_a_release_are_read_without_the_database(
    code_directories, deployment, start_app_server, tmp_path, release
):
    old_site = deployment.site.with_code(code_directories[release])
    new_site = deployment.site
    old_site.migrate().run_python(RULES[release])
    old_server = start_app_server(old_site, Gunicorn(workers=2))
    deployment.exhaust_key_limit(old_server)
    with deployment.stop_database():
        old_site.run_command("maintenance", "on", "--hold", "--message", "Not saved yet")
        deployment.assert_rules_apply(old_server, site_status=503)
        old_server.stop()
        assert list(tmp_path.glob("ra_django-*/spool-*"))
        new_server = start_app_server(new_site, Gunicorn(workers=2))
        deployment.assert_rules_apply(new_server, site_status=503)

    new_site.migrate()
    deployment.assert_rules_apply(new_server, site_status=503)
    saved_message = new_site.run_python("print(MaintenanceWindow.objects.get(hold=True).message)")
    assert saved_message == "Not saved yet"
    deployment.wait_until_refusals_are_logged(new_site)


@pytest.mark.parametrize("backends", [SQLITE_DEFAULT], ids=str)
def test_version_2_snapshot_keeps_conditions_costs_penalties_and_overload_rules(
    code_directories, deployment, start_app_server, executor
):
    old_site = deployment.site.with_code(code_directories["version-2"])
    old_site.migrate().run_python(RULES["version-2"])
    with deployment.stop_database():
        server = start_app_server(deployment.site, Gunicorn())
        assert get_remaining(server.get("/orders/7/", X_Key="customer")) == 43
        assert "X-RateLimit-Remaining" not in server.get("/orders/7/").headers
        assert "X-RateLimit-Remaining" not in server.get("/orders/7/?free=yes", X_Key="k").headers
        assert server.get("/stream/").status == 200
        assert get_retry_after(server.get("/stream/")) > 86400
        assert server.get("/things/").status == 200
        executor.submit(server.get, "/slow/1/")  # occupies the only worker
        time.sleep(0.3)
        assert server.get("/things/").status == 503


@pytest.mark.parametrize("backends", [SQLITE_DEFAULT, POSTGRES_REDIS, POSTGRES_ONLY], ids=str)
def test_version_2_counters_penalties_and_device_cookies_carry_over(
    code_directories, deployment, start_app_server, exit_stack
):
    def log_in(server, *, password, session=requests):
        credentials = {"username": "operator", "password": password}
        return session.post(f"{server.url}/sign-in/token/", credentials).status_code

    new_site = deployment.site
    old_site = new_site.with_code(code_directories["version-2"])
    old_site.migrate().run_python(RULES["version-2"])
    old_site.create_operator()
    known_device = exit_stack.enter_context(requests.Session())
    with AppServer(old_site, Gunicorn()) as old_server:
        assert get_remaining(old_server.get("/loose/")) == 4
        assert get_remaining(old_server.get("/orders/7/", X_Key="customer")) == 43
        assert old_server.get_sequential_statuses(2, "/stream/") == [200, 429]
        assert log_in(old_server, password="secret", session=known_device) == 200
        assert log_in(old_server, password="first guess") == 400
        assert log_in(old_server, password="second guess") == 400
    assert old_site.run_python(CONSUME_SMS_QUOTA) == "4"

    new_site.migrate()
    if new_site.settings.get("RA_DJANGO"):
        # On another host, the counters can only come from the shared store.
        new_site = new_site.create_replica(new_site.directory / "replica")
    new_server = start_app_server(new_site, Gunicorn())
    assert get_remaining(new_server.get("/loose/")) == 3
    assert get_remaining(new_server.get("/orders/1/", X_Key="customer")) == 42
    # The 2-day penalty is still running: a new violation would start the 7-day one.
    assert 2 * 86400 - 600 < get_retry_after(new_server.get("/stream/")) <= 2 * 86400
    assert log_in(new_server, password="secret") == 429
    assert log_in(new_server, password="secret", session=known_device) == 200
    assert new_site.run_python(CONSUME_SMS_QUOTA) == "3"


@pytest.mark.parametrize("backends", [POSTGRES_REDIS], ids=str)
def test_version_2_counter_backup_restores_an_empty_store(
    code_directories, deployment, start_app_server, redis
):
    old_site = deployment.site.with_code(code_directories["version-2"])
    old_site.migrate().run_python(RULES["version-2"])
    with AppServer(old_site, Gunicorn()) as old_server:
        assert get_remaining(old_server.get("/orders/7/", X_Key="customer")) == 43
        wait_until(lambda: old_site.get_row_count("KeptCount") == 1)
    redis.execute_command("FLUSHALL")

    new_server = start_app_server(deployment.site.migrate(), Gunicorn())
    assert get_remaining(new_server.get("/orders/1/", X_Key="customer")) == 42


@pytest.mark.parametrize("release", RELEASES)
def test_rules_of_a_release_survive_migration_and_load_from_its_dump(
    code_directories, tmp_path, site, release
):
    upgraded_site = Site(tmp_path / "upgraded", **LOGIN_SETTINGS)
    old_site = upgraded_site.with_code(code_directories[release])
    old_site.migrate().run_python(RULES[release])
    old_dump = dump_rules(old_site, release)
    dump_path = tmp_path / "rules.json"
    dump_path.write_text(old_dump)

    upgraded_site.migrate()
    site.run_command("loaddata", dump_path)

    for new_site in (upgraded_site, site):
        assert_dump_contains(dump_rules(new_site, release), old_dump)
        window_status = new_site.run_command("maintenance", "status").stdout
        assert '"nightly" is scheduled' in window_status
        assert "broken" not in window_status
        assert "broken" not in new_site.run_command("limits", "list").stdout


def test_version_2_log_and_history_survive_migration_and_load_from_its_dump(
    code_directories, tmp_path, site
):
    upgraded_site = Site(tmp_path / "upgraded", **LOGIN_SETTINGS)
    old_site = upgraded_site.with_code(code_directories["version-2"])
    old_site.migrate().run_python(RULES["version-2"])
    old_site.run_command("limits", "off", "keys")
    with AppServer(old_site, Gunicorn()) as old_server:
        assert old_server.get_sequential_statuses(8, "/loose/") == [200] * 5 + [429] * 3
        assert old_server.get_sequential_statuses(2, "/login/") == [200] * 2
    dump_path = tmp_path / "ra_django.json"
    dump_path.write_text(old_site.run_command("dumpdata", "ra_django").stdout)
    old_log = old_site.run_command("dumpdata", "ra_django.ThrottledRequest").stdout

    upgraded_site.migrate()
    site.run_command("loaddata", dump_path)

    for new_site in (upgraded_site, site):
        new_log = new_site.run_command("dumpdata", "ra_django.ThrottledRequest").stdout
        assert_dump_contains(new_log, old_log)
        assert new_site.get_refusal_count(429) == 3
        assert "manage.py limits off" in new_site.get_command_history()


def test_version_2_rule_file_matches_its_database_and_applies_to_an_empty_one(
    code_directories, tmp_path, site
):
    upgraded_site = Site(tmp_path / "upgraded", **LOGIN_SETTINGS)
    old_site = upgraded_site.with_code(code_directories["version-2"])
    old_site.migrate().run_python(RULES["version-2"])
    rule_file = tmp_path / "rules.toml"
    rule_file.write_text(old_site.run_command("rules", "export").stdout)

    upgraded_site.migrate()
    site.run_command("rules", "apply", rule_file)

    assert upgraded_site.run_command("rules", "diff", rule_file, check=False).returncode == 0
    assert site.get_row_count("RateLimit") == 8
    expected_export = upgraded_site.run_command("rules", "export").stdout
    assert site.run_command("rules", "export").stdout == expected_export


@pytest.mark.parametrize("backends", [SQLITE_DEFAULT], ids=str)
def test_rollback_to_the_latest_release_keeps_the_site_closed(
    code_directories, deployment, start_app_server
):
    deployment.site.migrate().run_command("maintenance", "on", "--hold")
    old_site = deployment.site.with_code(code_directories[LATEST_RELEASE])
    with deployment.stop_database():
        assert start_app_server(old_site, Gunicorn()).get().status == 503
