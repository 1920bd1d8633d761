"""Limits and windows on one host with several workers."""

import time

import pytest

from tests.harness.app_servers import Gunicorn, Uvicorn
from tests.harness.http_client import count_admitted, send_concurrent_requests
from tests.harness.sites import Site
from tests.servers import scenarios
from tests.servers.backends import SQLITE_DEFAULT, SQLITE_MEMCACHED, SQLITE_REDIS


@pytest.mark.parametrize(
    "config",
    [Gunicorn(workers=4), Gunicorn(workers=4, options=("--preload",)), Uvicorn(workers=4)],
    ids=str,
)
def test_limits_and_windows_added_in_the_admin_apply_on_every_worker(
    site, start_app_server, config
):
    server = start_app_server(site, config)
    scenarios.assert_limit_is_exact_and_refusals_are_logged(server, "/a/")
    scenarios.assert_window_closes_every_worker_and_ends_on_time(server, "/b/")
    scenarios.assert_client_is_admitted_after_retry_after(server, "/loose/")
    assert "ra_django" not in server.read_log()


@pytest.mark.parametrize("config", [Gunicorn(workers=3), Uvicorn(workers=3)], ids=str)
@pytest.mark.parametrize("backends", [SQLITE_DEFAULT, SQLITE_REDIS, SQLITE_MEMCACHED], ids=str)
def test_limit_is_exact_for_a_concurrent_burst_on_new_workers(
    create_site, start_app_server, config, backends
):
    site = create_site(backends)
    site.create_rate_limit("10/30d")
    server = start_app_server(site, config)
    assert count_admitted(send_concurrent_requests(server.port, 50, threads=50)) == 10
    server.stop()
    assert site.get_refusal_count() == 40


def test_raw_sql_changes_apply_and_rolled_back_changes_do_not(site, start_app_server):
    def execute_sql(statement):
        site.run_python(f"""
            from django.db import connection
            connection.cursor().execute({statement!r})
        """)
        time.sleep(2)  # nothing publishes this change, so workers find it by polling

    server = start_app_server(site, Gunicorn(workers=2))
    site.run_python("""
        from django.db import transaction
        with transaction.atomic():
            MaintenanceWindow.objects.create(name="rolled back")
            transaction.set_rollback(True)
        MaintenanceWindow.objects.create(name="held", hold=True, enabled=False)
    """)
    assert server.get_statuses(20) == [200] * 20
    execute_sql("UPDATE ra_django_maintenancewindow SET enabled = 1")
    assert server.get_statuses(20) == [503] * 20
    execute_sql("DELETE FROM ra_django_maintenancewindow")
    assert server.get_statuses(20) == [200] * 20


def test_process_that_forks_after_serving_shares_its_counters_with_the_child(site):
    site.create_rate_limit("3/h")
    output = site.run_python("""
        import os
        from django.test import Client

        def print_status():
            print(Client().get("/a/").status_code, flush=True)

        print_status()
        if os.fork() == 0:
            print_status()
            os._exit(0)
        os.wait()
        print_status()
        print_status()
    """)
    assert output.split() == ["200", "200", "200", "429"]


def test_site_serves_before_the_first_migration(tmp_path, start_app_server):
    server = start_app_server(Site(tmp_path), Gunicorn())
    assert server.get_statuses(20) == [200] * 20
    assert "ERROR" not in server.read_log()
