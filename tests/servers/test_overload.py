"""Concurrency limits and load shedding on real workers."""

import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection

import pytest

from tests.harness.app_servers import ColdAppServer, Gunicorn, Uvicorn, Uwsgi
from tests.harness.certificates import create_certificate
from tests.harness.http_client import (
    get_retry_after,
    send_concurrent_requests,
    send_round_robin_requests,
)
from tests.harness.processes import wait_until
from tests.servers.backends import POSTGRES_DEFAULT, POSTGRES_REDIS

THREADED_GUNICORN = Gunicorn(workers=2, threads=8)


def get_peak_concurrency(responses):
    """Return the most views that ran at one time. Each body holds a start and an end timestamp."""
    intervals = [
        [float(timestamp) for timestamp in response.text.split()]
        for response in responses
        if response.status == 200
    ]
    return max(
        sum(start <= timestamp < end for start, end in intervals) for timestamp, _ in intervals
    )


@pytest.mark.parametrize("backends", [POSTGRES_REDIS, POSTGRES_DEFAULT], ids=str)
def test_concurrency_limit_is_exact_across_hosts_and_leases_of_killed_workers_expire(
    create_hosts, executor, start_app_server, backends
):
    wsgi_host, asgi_host = create_hosts(2, backends)
    wsgi_host.create_overload_rule(at_once=3, paths="/slow/*")
    wsgi_server = start_app_server(wsgi_host, THREADED_GUNICORN)
    asgi_server = start_app_server(asgi_host, Uvicorn(workers=2))
    wsgi_server.warm_up()
    asgi_server.warm_up()
    responses = send_round_robin_requests([wsgi_server, asgi_server], 400, "/slow/0.1/")
    assert get_peak_concurrency(responses) == 3
    assert {response.status for response in responses} == {200, 503}

    for _ in range(3):
        executor.submit(wsgi_server.get, "/slow/25/")
    time.sleep(8)  # longer than a lease, so the workers must have renewed theirs
    assert asgi_server.get_sequential_statuses(5, "/slow/0/") == [503] * 5
    wsgi_server.kill_workers()
    wait_until(lambda: asgi_server.get("/slow/0/").status == 200, timeout=7)


@pytest.mark.parametrize(
    "config", [THREADED_GUNICORN, Uvicorn(workers=2), Uwsgi(workers=2)], ids=str
)
def test_streaming_response_holds_its_lease_until_the_client_disconnects(
    site, start_app_server, config
):
    site.create_overload_rule(at_once=1, paths="/slow/*")
    server = start_app_server(site, config)
    with server.connect() as client:
        client.sendall(b"GET /slow/25/stream/ HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b" 200 " in client.recv(100)
        time.sleep(7)  # longer than a lease
        assert server.get("/slow/0/").status == 503
    wait_until(lambda: server.get("/slow/0/").status == 200, timeout=2)
    assert server.get_sequential_statuses(3, "/slow/0.1/stream/").count(200) >= 2


@pytest.mark.parametrize("config", [Gunicorn(), Gunicorn(threads=2), Uwsgi()], ids=str)
def test_without_x_request_start_queued_requests_are_shed_and_a_slow_upload_is_not(
    site, executor, start_app_server, config
):
    site.create_overload_rule(max_queue_ms=200, except_paths="/b/")
    server = start_app_server(site, config)
    assert server.get().status == 200
    with server.connect() as client:
        for chunk in (b"POST /size/ HTTP/1.1\r\n", b"Host: a\r\nContent-Length: 2\r\n\r\nx", b"x"):
            time.sleep(0.4)
            client.sendall(chunk)
        assert b" 200 " in client.recv(100)

    futures = [executor.submit(server.get, "/slow/0.6/") for _ in range(8)]
    time.sleep(0.1)
    assert server.get("/b/").status == 200
    assert [future.result().status for future in futures].count(503) in (6, 7)
    assert server.get().status == 200


def test_the_backlog_of_a_gunicorn_that_terminates_tls_is_shed(
    site, executor, start_app_server, tmp_path
):
    certificate_path, key_path = create_certificate(tmp_path)
    site.create_overload_rule(max_queue_ms=200)
    config = Gunicorn(options=(f"--certfile={certificate_path}", f"--keyfile={key_path}"))
    server = start_app_server(site, config, server_class=ColdAppServer)
    context = ssl.create_default_context(cafile=certificate_path)

    def get_status(path):
        with closing(HTTPSConnection("127.0.0.1", server.port, context=context)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    assert get_status("/a/") == 200
    assert list(executor.map(get_status, ["/slow/0.6/"] * 8)).count(503) in (5, 6)
    assert get_status("/a/") == 200


def send_spaced_requests(server, path, *, count, interval, **headers):
    """Send requests without waiting for their responses, and return their status codes."""
    with ThreadPoolExecutor(count) as executor:
        futures = []
        for _ in range(count):
            futures.append(executor.submit(server.get, path, **headers))
            time.sleep(interval)
    return [future.result().status for future in futures]


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        pytest.param("/service/0.1/", {}, id="async view on a service"),
        pytest.param("/cpu/0.05/", {}, id="sync view on the CPU"),
        pytest.param("/block/0.05/", {}, id="async view on the CPU"),
        pytest.param("/block/0.05/", {"X_Forwarded_For": "192.0.2.1"}, id="behind a proxy"),
    ],
)
def test_uvicorn_sheds_what_exceeds_its_capacity_with_no_header(
    site, start_app_server, path, headers
):
    site.create_overload_rule(max_queue_ms=300)
    server = start_app_server(site, Uvicorn())
    assert server.get_sequential_statuses(3, path, **headers) == [200] * 3
    statuses = send_spaced_requests(server, path, count=150, interval=0.02, **headers)
    assert 30 < statuses.count(200) < 110
    assert set(statuses) == {200, 503}
    time.sleep(0.1)
    assert server.get(path, **headers).status == 200
    assert "ra_django" not in server.read_log()


def test_uvicorn_sheds_nothing_for_long_requests_or_after_one_stall(site, start_app_server):
    site.create_overload_rule(max_queue_ms=300)
    server = start_app_server(site, Uvicorn())
    assert server.get("/slow/0/").status == 200
    assert send_spaced_requests(server, "/slow/1/", count=100, interval=0.02) == [200] * 100
    assert server.get_sequential_statuses(3, "/block/0.5/") == [200] * 3


def test_requests_for_which_the_database_has_no_connection_are_shed(create_site, start_app_server):
    site = create_site(POSTGRES_DEFAULT)
    site.create_overload_rule(max_queue_ms=500)
    server = start_app_server(site, Uvicorn())
    responses = send_concurrent_requests(server.port, 140, "/hold-connection/3/", threads=140)
    assert {response.status for response in responses} == {200, 503}
    assert all(get_retry_after(response) for response in responses if response.status == 503)
