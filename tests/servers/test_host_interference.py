"""We do not disturb the site's database, connections or files, and they do not disturb us."""

import asyncio
import subprocess
import time
from contextlib import suppress

import httpx
import pytest

from tests.harness.app_servers import ColdAppServer, Gunicorn
from tests.harness.http_client import count_admitted, send_round_robin_requests
from tests.harness.processes import find_program, wait_until
from tests.servers.backends import MYSQL_DEFAULT, POSTGRES_DEFAULT, POSTGRES_REDIS

LOCK_ROW = """
import time
from ra_django.stores.database_session import DatabaseSession
frozen_session = DatabaseSession("default")
frozen_session.lock_logs([b"row"])
time.sleep(3)
print(DatabaseSession("default").lock_logs([b"row"]))
"""


@pytest.mark.parametrize("journal_mode", ["DELETE", "WAL"])
def test_our_writes_fail_no_transaction_of_the_site_on_sqlite(
    site, start_app_server, executor, journal_mode
):
    def send_until_deadline(path):
        statuses = []
        while time.monotonic() < deadline:
            statuses.append(server.get(path).status)
            time.sleep(0.003)
        return statuses

    site.settings["DATABASES"]["default"]["OPTIONS"] = {
        "init_command": f"PRAGMA journal_mode={journal_mode}"
    }
    site.create_rate_limit("1/h", paths="/a/")
    server = start_app_server(site, Gunicorn(workers=4))
    deadline = time.monotonic() + 3.5
    limited_statuses, write_statuses = executor.map(send_until_deadline, ["/a/", "/write/"])
    assert set(write_statuses) == {200}
    wait_until(lambda: site.get_saved_refusal_count() == limited_statuses.count(429))


def test_mysql_counts_exactly_and_ends_a_session_that_is_frozen_before_commit(
    create_hosts, start_app_server
):
    hosts = create_hosts(2, MYSQL_DEFAULT)
    hosts[0].create_rate_limit("100/month")
    servers = [start_app_server(host, Gunicorn(workers=2)) for host in hosts]
    assert count_admitted(send_round_robin_requests(servers, 60)) == 60

    assert hosts[0].run_python(LOCK_ROW) == "{b'row': b''}"

    # The workers' own sessions have been idle for longer than the frozen one.
    assert count_admitted(send_round_robin_requests(servers, 100)) == 40
    for server in servers:
        assert "ra_django" not in server.read_log()


def test_health_checks_cost_nothing_and_polling_at_most_two_commands_a_second(
    create_site, postgres, redis, start_app_server
):
    def count_commands(path, *, seconds):
        redis.execute_command("CONFIG", "RESETSTAT")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            server.get(path)
            time.sleep(0.05)
        statistics = redis.execute_command("INFO", "commandstats")
        return sum(
            entry["calls"]
            for name, entry in statistics.items()
            if not any(own_command in name for own_command in ("config", "client", "hello"))
        )

    def count_sessions():
        return postgres.query_value(
            "SELECT sessions FROM pg_stat_database WHERE datname = 'postgres'"
        )

    site = create_site(POSTGRES_REDIS)
    site.create_rate_limit("9/month", paths="/b/")
    server = start_app_server(site, Gunicorn())
    count_commands("/a/", seconds=2)
    assert count_commands("/a/", seconds=6) <= 2 * 6

    time.sleep(0.5)
    initial_session_count = count_sessions()
    assert count_commands("/healthz", seconds=2) == 0
    assert count_sessions() == initial_session_count + 1  # the test's own


def test_rules_arrive_while_slow_views_hold_every_pooled_connection(
    create_hosts, postgres, executor, start_app_server
):
    serving_host, command_host = create_hosts(2, POSTGRES_DEFAULT)
    options = {"pool": {"min_size": 2, "max_size": 2}}
    serving_host.settings["DATABASES"]["default"] = postgres.database_settings | {
        "OPTIONS": options
    }
    server = start_app_server(serving_host, Gunicorn(threads=6))
    for _ in range(2):
        executor.submit(server.get, "/hold-connection/5/")
    time.sleep(0.3)
    command_host.run_command("maintenance", "on")
    wait_until(lambda: server.get().status == 503, timeout=2)


def test_refusing_an_upload_over_http_2_leaves_the_other_streams_open(site, start_app_server):
    site.create_window(paths="/size/")
    options = ("--http-protocols=h2,h1", "--http2-cleartext=prior-knowledge")
    server = start_app_server(
        site, Gunicorn(threads=4, options=options), server_class=ColdAppServer
    )

    async def upload_slowly():
        for _ in range(2):
            yield b"x" * 20_000
            await asyncio.sleep(0.6)

    async def send_requests():
        async with httpx.AsyncClient(http1=False, http2=True, trust_env=False) as client:
            await client.get(f"{server.url}/a/")
            headers = {"Content-Length": "40000"}
            upload = asyncio.create_task(
                client.post(f"{server.url}/size/", content=upload_slowly(), headers=headers)
            )
            await asyncio.sleep(0.1)
            other_response = await client.get(f"{server.url}/slow/0.5/")
            with suppress(httpx.LocalProtocolError):  # httpx goes on sending to the closed stream
                await upload
            return other_response.status_code

    assert asyncio.run(send_requests()) == 200
    wait_until(lambda: site.get_refusal_count(503) == 1)


def test_systemd_tmpfiles_does_not_delete_the_store(site, start_app_server, tmp_path_factory):
    site.create_rate_limit("1/h")
    server = start_app_server(site, Gunicorn())
    assert server.get_sequential_statuses(2) == [200, 429]
    (state_directory,) = site.directory.glob("ra_django-*")
    other_file = state_directory / "other"
    other_file.touch()
    config_path = tmp_path_factory.mktemp("tmpfiles") / "site.conf"
    config_path.write_text(f"e {state_directory} - - - 1s\n")
    time.sleep(1.5)
    subprocess.run([find_program("systemd-tmpfiles"), "--clean", config_path], check=True)
    assert not other_file.exists()
    assert server.get().status == 429
