"""Rules and commands keep working while the database is unavailable."""

import json
import shutil
import time

import pytest

from tests.harness.app_servers import ColdAppServer, Gunicorn, Uvicorn, wait_for_rule_propagation
from tests.harness.http_client import get_retry_after
from tests.harness.processes import wait_until
from tests.harness.services import Postgres
from tests.servers.backends import POSTGRES_DEFAULT, POSTGRES_ONLY, POSTGRES_REDIS

SESSION_COOKIE = "sessionid=" + "a" * 32


@pytest.fixture
def site(create_site):
    return create_site(POSTGRES_DEFAULT)


@pytest.mark.parametrize("fault", ["stopped", "hung", "locked"])
def test_rules_apply_and_commands_work_during_an_outage(
    site, postgres, start_app_server, exit_stack, fault
):
    site.create_rate_limit("2/h", paths="/b/", key="ip" if fault == "hung" else "user")
    server = start_app_server(site, Gunicorn(workers=2))
    assert server.get_statuses(10) == [200] * 10
    match fault:
        case "stopped":
            postgres.stop()
            end_outage = postgres.start
        case "hung":
            postgres.suspend()
            end_outage = postgres.resume
        case "locked":
            lock_holder = exit_stack.enter_context(postgres.connect())
            lock_holder.execute("LOCK ra_django_maintenancewindow, ra_django_throttledrequest")
            end_outage = lock_holder.rollback

    assert server.get_sequential_statuses(3, "/b/", Cookie=SESSION_COOKIE) == [200, 200, 429]
    assert "embedded store" in site.run_command("maintenance", "on", "--for", "5m").stdout
    wait_for_rule_propagation()
    assert server.get_statuses(20) == [503] * 20

    server.stop()
    server.start()
    site.run_command("maintenance", "extend", "10m")
    wait_for_rule_propagation()
    response = server.get("/a/", Cookie=SESSION_COOKIE)
    assert response.status == 503
    assert get_retry_after(response) > 800

    site.run_command("maintenance", "off")
    wait_for_rule_propagation()
    assert server.get("/a/").status == 200
    assert server.get("/b/").status == 429
    site.run_command("maintenance", "on", "--message", "Still going")

    def is_window_saved():
        server.get("/admin/login/")  # an idle worker does not poll
        code = "print(list(MaintenanceWindow.objects.values_list('enabled', 'message')))"
        return site.run_python(code) == "[(True, 'Still going')]"

    end_outage()
    wait_until(is_window_saved)
    assert site.get_command_history().count("manage.py maintenance") == 4
    wait_until(lambda: site.get_refusal_count() == 23)
    assert "ERROR" not in server.read_log()


def test_gevent_worker_with_psycopg2_is_not_blocked_by_a_hung_database(
    create_site, postgres, start_app_server
):
    site = create_site(POSTGRES_ONLY, HIDDEN_MODULES=["psycopg"])
    site.create_rate_limit("5/h", paths="/b/")
    site.create_window(paths="/a/")
    server = start_app_server(site, Gunicorn(options=("--worker-class=gevent",)))
    assert server.get_statuses(9, "/b/") == [200] * 5 + [429] * 4
    assert "ra_django" not in server.read_log()

    postgres.suspend_with_children()
    started_at = time.monotonic()
    statuses = []
    for path in ["/a/", "/healthz", "/b/"] * 6:
        time.sleep(0.2)
        statuses.append(server.get(path).status)
    postgres.resume_with_children()
    assert statuses == [503, 200, 429] * 6
    assert time.monotonic() - started_at < 10
    wait_until(lambda: site.get_refusal_count() == 16)


def test_health_checks_during_maintenance_use_neither_the_store_nor_the_database(
    create_site, postgres, redis, start_app_server
):
    site = create_site(POSTGRES_REDIS)
    site.run_command("maintenance", "on")
    redis.execute_command("CONFIG", "RESETSTAT")
    postgres.stop()
    server = start_app_server(site, Gunicorn(workers=2), server_class=ColdAppServer)
    assert server.get_statuses(20, "/healthz") == [200] * 20
    assert "cmdstat_mget" not in redis.execute_command("INFO", "commandstats")
    assert "ra_django" not in server.read_log()


def test_window_that_allows_staff_gives_503_when_the_session_cannot_be_loaded(
    site, postgres, start_app_server
):
    site.create_window(allow_staff=True)
    postgres.stop()
    assert start_app_server(site, Uvicorn()).get(Cookie=SESSION_COOKIE).status == 503


def test_commands_fail_with_a_reason_when_they_cannot_reach_the_workers(site, postgres):
    site.create_rate_limit("1/h")
    postgres.stop()
    result = site.run_command("maintenance", "on", check=False)
    assert result.returncode == 1
    assert "Cannot reach the workers" in result.stderr
    assert "database is not available" in site.run_command("limits", "list", check=False).stderr


def assert_site_stays_closed(server):
    for _ in range(8):
        assert server.get_statuses(6) == [503] * 6
        time.sleep(0.3)


def test_held_window_survives_a_restore_and_a_move_to_another_database(
    site, postgres, start_server, start_app_server, tmp_path
):
    site.run_command("maintenance", "on", "--name", "earlier")
    site.run_command("maintenance", "off", "--all")
    dump_path = tmp_path / "old.dump"
    postgres.run_client("pg_dump", "--format=custom", "--file", dump_path, "postgres")
    site.run_command("maintenance", "on", "--hold")
    server = start_app_server(site, Gunicorn(workers=2))

    # One section at a time, so that requests arrive during each stage of the restore.
    postgres.run_client("psql", "-c", "DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    for section in ("pre-data", "data", "post-data"):
        postgres.run_client(
            "pg_restore", "--exit-on-error", f"--section={section}", "--dbname=postgres", dump_path
        )
        assert_site_stays_closed(server)
    wait_until(lambda: server.get() and "Kept through a restore" in site.get_command_history())

    server.stop()
    postgres.run_client("pg_dump", "--format=custom", "--file", dump_path, "postgres")
    postgres.stop()
    new_postgres = start_server(Postgres())
    new_postgres.run_client("pg_restore", "--dbname=postgres", dump_path)
    site.settings["DATABASES"] = {"default": new_postgres.database_settings}
    server = start_app_server(site, Gunicorn(workers=2))
    assert_site_stays_closed(server)
    site.run_command("maintenance", "off")
    wait_for_rule_propagation()
    assert server.get_statuses(6) == [200] * 6


def test_window_reaches_another_host_through_redis_and_survives_the_loss_of_every_store(
    create_hosts, postgres, redis, start_app_server
):
    command_host, serving_host = create_hosts(2, POSTGRES_REDIS)
    server = start_app_server(serving_host, Gunicorn())
    assert server.get().status == 200
    postgres.stop()
    assert "redis store" in command_host.run_command("maintenance", "on").stdout
    wait_until(lambda: server.get().status == 503)

    redis.execute_command("FLUSHALL")
    shutil.rmtree(next(serving_host.directory.glob("ra_django-*")))
    for _ in range(5):
        time.sleep(0.3)
        assert server.get().status == 503

    redis.kill()
    server.stop()
    server.start()
    assert server.get().status == 503
    report = json.loads(serving_host.run_command("maintenance", "status", "--json").stdout)
    assert report["database"] is False


def test_workers_hold_no_connection_and_ignore_read_replicas_and_atomic_requests(
    site, postgres, start_app_server
):
    site.settings["DATABASES"] = {
        "default": postgres.database_settings | {"ATOMIC_REQUESTS": True},
        "replica": postgres.database_settings | {"NAME": "does_not_exist"},
    }
    site.settings["DATABASE_ROUTERS"] = ["tests.site.routers.ReadReplicaRouter"]
    # By default a new host counts in the database at first, and holds a connection for that.
    site.settings["RA_DJANGO"] = {"STORE": f"file://{site.directory}"}
    site.create_rate_limit("2/h")
    server = start_app_server(site, Gunicorn(workers=2))
    assert server.get_statuses(5) == [200] * 2 + [429] * 3
    wait_until(lambda: site.get_refusal_count() == 3)
    wait_until(lambda: postgres.count_client_connections() == 0, timeout=3)
    assert "ra_django" not in server.read_log()
