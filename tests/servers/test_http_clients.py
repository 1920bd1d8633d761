"""Third-party HTTP clients and our own, against a real server."""

import asyncio
import subprocess
import time

import httpx
import httpx_retries
import pytest
import requests
import urllib3

from ra_django.client import AsyncRetryTransport, RetryAdapter, RetryPolicy, RetryTransport
from tests.harness.app_servers import Gunicorn, wait_for_rule_propagation
from tests.harness.processes import find_program, reserve_port
from tests.harness.services import Nginx


def get_status_with_urllib3(url):
    with urllib3.PoolManager() as pool:
        return pool.request("GET", url, retries=urllib3.Retry(total=1)).status


def get_status_with_httpx_retries(url):
    transport = httpx_retries.RetryTransport(retry=httpx_retries.Retry(total=1))
    with httpx.Client(transport=transport) as client:
        return client.get(url).status_code


def get_status_with_curl(url):
    command = [find_program("curl"), "--silent", "--retry", "1", "--write-out", "%{http_code}", url]
    return int(subprocess.check_output(command, timeout=30)[-3:])


def get_status_with_retry_adapter(url):
    with requests.Session() as session:
        session.mount("http://", RetryAdapter(RetryPolicy(max_tries=2)))
        return session.get(url).status_code


def get_status_with_retry_transport(url):
    with httpx.Client(transport=RetryTransport(RetryPolicy(max_tries=2))) as client:
        return client.get(url).status_code


async def get_status_with_async_retry_transport(url):
    async with httpx.AsyncClient(transport=AsyncRetryTransport()) as client:
        return (await client.get(url)).status_code


# Each retries once.
CLIENTS = [
    get_status_with_urllib3,
    get_status_with_httpx_retries,
    get_status_with_curl,
    get_status_with_retry_adapter,
    get_status_with_retry_transport,
]


@pytest.mark.parametrize("retry_after_form", ["seconds", "date"])
def test_clients_pass_a_limit_and_a_window_on_their_first_retry(
    site, executor, start_server, start_app_server, retry_after_form
):
    site.settings["RA_DJANGO"] = {"RETRY_AFTER_FORM": retry_after_form}
    site.create_rate_limit("1/3s", paths="/a/", key="get:client")
    server = start_app_server(site, Gunicorn(workers=2))
    base_url = f"http://127.0.0.1:{start_server(Nginx(server)).port}"

    def get_status_after_exhausting_limit(get_status):
        path = f"/a/?client={get_status.__name__}"
        assert server.get(path).status == 200
        return get_status(base_url + path)

    assert list(executor.map(get_status_after_exhausting_limit, CLIENTS)) == [200] * 5

    site.run_command("maintenance", "on", "--for", "5s")
    wait_for_rule_propagation()
    assert list(executor.map(lambda get_status: get_status(f"{base_url}/b/"), CLIENTS)) == [200] * 5
    server.stop()
    assert site.get_refusal_count() == 10


def test_httpx_transports_use_the_proxy_from_the_environment(
    site, start_app_server, exit_stack, monkeypatch
):
    # The site acts as the proxy. Nothing listens on the URL's own port.
    proxy = start_app_server(site, Gunicorn())
    _, closed_port = exit_stack.enter_context(reserve_port()).getsockname()
    url = f"http://127.0.0.1:{closed_port}/a/"
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "example.invalid")
    assert get_status_with_retry_transport(url) == 200
    assert asyncio.run(get_status_with_async_retry_transport(url)) == 200

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(httpx.ConnectError):
        get_status_with_retry_transport(url)
    with httpx.Client(transport=RetryTransport(proxy=proxy.url)) as client:
        assert client.get(url).status_code == 200


@pytest.mark.parametrize(
    "max_retries", [3, urllib3.Retry(total=3, status_forcelist=[503], backoff_factor=9)]
)
def test_adapter_with_max_retries_does_not_sleep_longer_than_max_wait(
    site, start_app_server, monkeypatch, max_retries
):
    server = start_app_server(site, Gunicorn())
    sleep_durations = []
    with requests.Session() as session, monkeypatch.context() as patch:
        patch.setattr(time, "sleep", sleep_durations.append)
        session.mount("http://", RetryAdapter(RetryPolicy(max_wait=5), max_retries=max_retries))
        response = session.get(f"{server.url}/status/503/?retry_after=60")
    assert response.status_code == 503
    assert sleep_durations == []
