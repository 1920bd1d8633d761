"""Forwarded addresses and refused uploads, behind a reverse proxy."""

import time

import pytest

from tests.harness.app_servers import Daphne, Gunicorn, Uvicorn, Uwsgi
from tests.harness.http_client import send_http_request
from tests.harness.services import Nginx

MEBIBYTE = 2**20


@pytest.mark.parametrize("settings", [{}, {"TRUSTED_PROXIES": ["127.0.0.1"]}], ids=str)
@pytest.mark.parametrize(
    "config",
    [Uvicorn(options=("--forwarded-allow-ips=*",)), Daphne(options=("--proxy-headers",))],
    ids=str,
)
def test_spoofed_address_is_ignored_when_the_server_trusts_the_leftmost_entry(
    site, start_app_server, config, settings
):
    def get_status(path, spoofed_address, *, real_address="198.51.100.7"):
        forwarded_for = f"{spoofed_address}, {real_address}"
        return server.get(path, X_Forwarded_For=forwarded_for, X_Forwarded_Port="443").status

    site.settings["RA_DJANGO"] = settings
    site.create_rate_limit("2/h", paths="/a/")
    site.create_window(paths="/b/", allowed_addresses="192.0.2.1")
    server = start_app_server(site, config)

    assert [get_status("/a/", f"203.0.113.{index}") for index in range(3)] == [200, 200, 429]
    assert get_status("/a/", "203.0.113.1", real_address="198.51.100.8") == 200
    statuses_with_port = [get_status("/a/", f"203.0.113.{index}:{index}1") for index in range(3, 9)]
    assert statuses_with_port[2:] == [429] * 4
    assert get_status("/b/", "192.0.2.1") == 503
    assert get_status("/b/", "192.0.2.1:555") == 503


@pytest.mark.parametrize(
    "config",
    [Gunicorn(), Gunicorn(threads=3), Gunicorn(options=("--worker-class=gevent",)), Uwsgi()],
    ids=str,
)
def test_refusal_of_a_large_upload_reaches_the_client_through_nginx(
    site, start_server, start_app_server, config
):
    site.run_command("maintenance", "on")
    nginx = start_server(Nginx(start_app_server(site, config)))
    statuses = [
        send_http_request(nginx.port, method="POST", body=bytes(size * MEBIBYTE)).status
        for size in [1, 3, 7, 20] * 10
    ]
    assert statuses == [503] * 40


def test_stalled_upload_is_refused_immediately_and_does_not_block_the_worker(
    site, start_app_server
):
    site.run_command("maintenance", "on")
    server = start_app_server(site, Uwsgi())
    with server.connect() as stalled_client:
        stalled_client.sendall(b"POST /a/ HTTP/1.1\r\nHost: x\r\nContent-Length: 9000000\r\n\r\nx")
        assert stalled_client.recv(999).startswith(b"HTTP/1.1 503")
        started_at = time.monotonic()
        assert server.get().status == 503
        assert time.monotonic() - started_at < 2
