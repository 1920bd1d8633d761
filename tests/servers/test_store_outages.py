"""A store fails under a running site."""

import time
from contextlib import contextmanager

import pytest

from tests.harness.app_servers import Gunicorn, Uvicorn
from tests.harness.http_client import MAX_ADDED_SECONDS, get_duration
from tests.harness.processes import reserve_port, wait_until
from tests.servers.backends import SQLITE_FIXED_WINDOW, SQLITE_REDIS


@contextmanager
def kill_store(store):
    store.kill()
    yield
    store.start()


@contextmanager
def suspend_store(store):
    store.suspend()
    yield
    store.resume()


@contextmanager
def exhaust_redis_memory(redis):
    redis.execute_command("CONFIG", "SET", "maxmemory", 1)
    yield
    redis.execute_command("CONFIG", "SET", "maxmemory", 0)


@contextmanager
def make_redis_read_only(redis):
    with reserve_port() as unreachable_master:
        redis.execute_command("REPLICAOF", *unreachable_master.getsockname())
        yield
        redis.execute_command("REPLICAOF", "NO", "ONE")


@pytest.mark.parametrize(
    ("config", "backends", "inject_fault"),
    [
        (Gunicorn(), SQLITE_REDIS, kill_store),
        (Gunicorn(), SQLITE_REDIS, suspend_store),
        (Gunicorn(), SQLITE_REDIS, exhaust_redis_memory),
        (Gunicorn(), SQLITE_REDIS, make_redis_read_only),
        (Uvicorn(), SQLITE_REDIS, suspend_store),
        (Gunicorn(), SQLITE_FIXED_WINDOW, kill_store),
        (Gunicorn(), SQLITE_FIXED_WINDOW, suspend_store),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_limits_fall_back_to_the_host_until_the_store_recovers(
    request, create_site, start_app_server, config, backends, inject_fault
):
    site = create_site(backends)
    site.create_rate_limit("10/h")
    server = start_app_server(site, config)
    assert server.get().status == 200

    with inject_fault(
        request.getfixturevalue("redis" if backends is SQLITE_REDIS else "memcached")
    ):
        responses = [server.get() for _ in range(40)]
        assert [response.status for response in responses] == [200] * 10 + [429] * 30
        # Only the request that detected the fault waited for the timeout.
        assert sum(get_duration(response) > 0.14 for response in responses) <= 1
        for _ in range(8):
            time.sleep(0.3)
            assert server.get().status == 429

    wait_until(lambda: server.get().status == 200)
    assert server.get_log_levels() == ["WARNING", "INFO"]


HOLD_EMBEDDED_LOCK = """
    import pathlib, time
    from ra_django.conf import get_config
    from ra_django.stores.factory import create_stores
    from ra_django.tasks import Scheduler

    def hold_lock(transaction):
        marker = pathlib.Path({marker!r})
        marker.touch()
        deadline = time.monotonic() + 20
        while marker.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    create_stores(get_config(), Scheduler()).embedded.environment.run_transaction(hold_lock)
"""


@pytest.mark.parametrize("config", [Gunicorn(), Uvicorn()], ids=str)
def test_a_process_that_keeps_the_embedded_lock_delays_no_request_past_the_deadline(
    site, executor, start_app_server, tmp_path, config
):
    site.create_rate_limit("1000/h")
    server = start_app_server(site, config)
    assert server.get().status == 200
    marker = tmp_path / "locked"
    holder = executor.submit(site.run_python, HOLD_EMBEDDED_LOCK.format(marker=str(marker)))
    wait_until(marker.exists)
    responses = []
    for _ in range(15):
        responses.append(server.get())
        time.sleep(0.1)
    marker.unlink()
    holder.result()
    assert {response.status for response in responses} == {200}
    assert max(map(get_duration, responses)) <= MAX_ADDED_SECONDS
    wait_until(lambda: server.get() and "store has recovered" in server.read_log())


def test_redis_restart_that_loses_our_script_and_rules_logs_no_failure(
    create_site, redis, start_app_server
):
    site = create_site(SQLITE_REDIS)
    site.create_rate_limit("3/h")
    server = start_app_server(site, Gunicorn())
    assert server.get().status == 200
    time.sleep(0.5)
    redis.kill()
    redis.start()
    assert server.get_sequential_statuses(4) == [200, 200, 200, 429]
    assert "ra_django" not in server.read_log()
