"""Concurrent callers share a few Redis connections, from an event loop or from threads."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvloop
from redis import ConnectionPool

from ra_django.greenlets import run_in_greenlet
from ra_django.stores import redis_connections
from ra_django.stores.redis import RedisStore
from ra_django.stores.redis_discovery import RedisDiscovery
from ra_django.stores.redis_pipeline import parse_replies
from ra_django.tasks import Scheduler
from tests.harness.certificates import create_certificate
from tests.harness.http_client import MAX_ADDED_SECONDS
from tests.harness.processes import find_free_port, wait_until
from tests.harness.services import LatencyProxy, Redis, start_redis_cluster
from tests.stores.helpers import create_request

pytestmark = pytest.mark.servers

REQUEST = create_request(limit=500, period=3600)


@pytest.fixture
def redis(start_server):
    return start_server(Redis())


@pytest.fixture
def create_store(request):
    def create_store(url):
        pool = ConnectionPool.from_url(url)
        store = RedisStore(RedisDiscovery(lambda: [pool]), "site", Scheduler())
        request.addfinalizer(store.close)
        store.check_health()  # connects
        return store

    return create_store


@pytest.fixture
def store(create_store, redis):
    return create_store(redis.url)


@pytest.fixture(params=[asyncio.new_event_loop, uvloop.new_event_loop], ids=["asyncio", "uvloop"])
def run_async(request):
    with asyncio.Runner(loop_factory=request.param) as runner:
        yield runner.run


async def consume_concurrently(store, count):
    """Return each call's result, or its exception."""
    calls = [run_in_greenlet(store.consume_quota, [REQUEST]) for _ in range(count)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    return [outcome[0] if isinstance(outcome, list) else outcome for outcome in outcomes]


def get_statistic(redis, name):
    return redis.execute_command("INFO")[name]


def count_our_connections(redis):
    return get_statistic(redis, "connected_clients") - 1


def test_one_loop_iteration_is_one_write_and_each_caller_gets_its_own_reply(
    store, redis, run_async
):
    reads_before = get_statistic(redis, "total_reads_processed")
    results = run_async(consume_concurrently(store, 50))
    assert [result.remaining for result in results] == list(range(499, 449, -1))
    assert get_statistic(redis, "total_reads_processed") - reads_before < 10


def test_threads_and_a_loop_count_exactly_on_three_connections(store, redis, run_async):
    async def consume_in_batches():
        return [result for _ in range(20) for result in await consume_concurrently(store, 20)]

    with ThreadPoolExecutor(32) as executor:
        futures = [executor.submit(store.consume_quota, [REQUEST]) for _ in range(400)]
        results = run_async(consume_in_batches()) + [future.result()[0] for future in futures]
    assert sorted(result.remaining for result in results if result.has_capacity) == list(range(500))
    assert count_our_connections(redis) <= 3
    run_async(asyncio.sleep(0.2))  # the loop returns its connection


def test_idle_connections_are_closed(create_store, redis, monkeypatch):
    monkeypatch.setattr(redis_connections, "IDLE_TIMEOUT", 0.2)
    store = create_store(redis.url)
    assert count_our_connections(redis) == 1
    wait_until(lambda: count_our_connections(redis) == 0)
    assert store.consume_quota([REQUEST])[0].remaining == 499


@pytest.mark.parametrize("command", [("SCRIPT", "FLUSH"), ("CLIENT", "KILL", "TYPE", "normal")])
def test_a_lost_script_or_connection_counts_each_call_once(store, redis, run_async, command):
    redis.execute_command(*command)
    results = run_async(consume_concurrently(store, 50))
    assert sorted(result.remaining for result in results) == list(range(450, 500))


def test_all_callers_share_one_deadline_when_redis_hangs(store, redis, run_async):
    redis.suspend()
    started_at = time.monotonic()
    outcomes = run_async(consume_concurrently(store, 200))
    elapsed = time.monotonic() - started_at
    redis.resume()
    assert {type(outcome) for outcome in outcomes} == {TimeoutError}
    assert elapsed < MAX_ADDED_SECONDS


def test_a_blocked_event_loop_is_not_a_timeout(create_store, redis, start_server, run_async):
    proxy = start_server(LatencyProxy(redis, round_trip_seconds=0.03))
    store = create_store(f"redis://127.0.0.1:{proxy.port}")

    async def consume_while_blocked():
        asyncio.get_running_loop().call_later(0.01, time.sleep, 0.3)
        return await consume_concurrently(store, 2)

    assert [result.remaining for result in run_async(consume_while_blocked())] == [499, 498]


def test_a_cancellation_is_raised_once_the_call_has_ended(store, run_async):
    results = []

    async def cancel_call():
        call = run_in_greenlet(lambda: results.extend(store.consume_quota([REQUEST])))
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        assert results == []
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    run_async(cancel_call())
    assert results[0].remaining == 499


def test_a_loop_reaches_redis_over_tls(create_store, start_server, tmp_path):
    certificate_path, key_path = create_certificate(tmp_path)
    port = find_free_port()
    tls_options = ("--tls-cert-file", certificate_path, "--tls-key-file", key_path)
    start_server(Redis("--tls-port", port, "--tls-auth-clients", "no", *tls_options))
    store = create_store(f"rediss://127.0.0.1:{port}?ssl_cert_reqs=none")
    results = asyncio.run(consume_concurrently(store, 500))  # the replies fill several records
    assert [result.remaining for result in results] == list(range(499, -1, -1))


def test_a_loop_reaches_the_cluster_node_that_has_its_keys(create_store, start_server):
    nodes = start_redis_cluster(start_server)
    for index, node in enumerate(nodes):
        store = create_store(f"redis://127.0.0.1:{node.port}")
        store.close()
        results = asyncio.run(consume_concurrently(store, 10))
        results += asyncio.run(consume_concurrently(store, 10))
        assert min(result.remaining for result in results) == 480 - 20 * index


def test_replies_are_parsed_wherever_the_data_is_split():
    data = b"$4\r\n\r\n$1\r\n-NOSCRIPT No matching script\r\n$0\r\n\r\n"
    for index in range(len(data) + 1):
        first_replies, rest = parse_replies(data[:index])
        later_replies, rest = parse_replies(rest + data[index:])
        assert first_replies + later_replies == [b"\r\n$1", None, b""]
        assert rest == b""
