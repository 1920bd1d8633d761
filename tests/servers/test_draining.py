"""`maintenance on --drain` waits for in-flight requests."""

import time

import pytest

from tests.harness.app_servers import Gunicorn, Uvicorn
from tests.servers.backends import POSTGRES_DEFAULT, POSTGRES_REDIS


@pytest.mark.parametrize("backends", [POSTGRES_REDIS, POSTGRES_DEFAULT], ids=str)
def test_drain_waits_for_every_host_but_not_for_exempt_requests(
    create_hosts, executor, start_app_server, backends
):
    asgi_host, wsgi_host = create_hosts(2, backends)
    asgi_host.create_window(name="manual", enabled=False, except_paths="/slow/20/")
    asgi_server = start_app_server(asgi_host, Uvicorn())
    wsgi_server = start_app_server(wsgi_host, Gunicorn(workers=3))
    asgi_server.warm_up()
    wsgi_server.warm_up()
    exempt_request = executor.submit(wsgi_server.get, "/slow/20/")
    asgi_request = executor.submit(asgi_server.get, "/slow/4/stream/")
    wsgi_request = executor.submit(wsgi_server.get, "/slow/6/")
    time.sleep(0.3)

    result = asgi_host.run_command("maintenance", "on", "--drain", "30s")

    assert asgi_request.done()
    assert wsgi_request.done()
    assert not exempt_request.done()
    assert "still in progress: 2" in result.stdout
    assert asgi_server.get().status == 503
    assert wsgi_server.get().status == 503
    wsgi_server.kill_workers()  # or the executor would wait for the exempt request


def test_drain_timeout_leaves_the_site_closed_and_killed_workers_count_as_drained(
    site, executor, start_app_server
):
    server = start_app_server(site, Gunicorn(workers=2))
    executor.submit(server.get, "/slow/25/")
    time.sleep(0.3)
    result = site.run_command("maintenance", "on", "--drain", "3s", check=False)
    assert result.returncode == 1
    assert "after 3 s: 1" in result.stderr
    assert server.get().status == 503

    server.kill_workers()
    assert "Drained" in site.run_command("maintenance", "on", "--drain", "10s").stdout


def test_sync_view_under_asgi_stays_in_flight_after_its_client_disconnects(site, start_app_server):
    site.create_overload_rule(at_once=1, paths="/slow/*")
    server = start_app_server(site, Uvicorn())
    started_at = time.monotonic()
    with server.connect() as client:
        client.sendall(b"GET /slow/5/ HTTP/1.1\r\nHost: a\r\n\r\n")
        time.sleep(0.5)
    time.sleep(0.5)
    assert server.get("/slow/0/").status == 503
    site.run_command("maintenance", "on", "--drain", "20s")
    assert time.monotonic() - started_at > 5


def test_drain_fails_if_the_window_ends_first(site):
    result = site.run_command("maintenance", "on", "--for", "1s", "--drain", "9s", check=False)
    assert "site is open" in result.stderr
    assert "No worker has used" in result.stdout
