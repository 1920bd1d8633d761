"""A quota outlives eviction, a flush and an outage of its store."""

import shutil
import time

import pytest

from tests.harness.app_servers import Gunicorn, Uvicorn
from tests.harness.http_client import count_admitted, get_remaining, send_round_robin_requests
from tests.harness.processes import wait_until
from tests.servers.backends import POSTGRES_REDIS, SQLITE_MEMCACHED

ADD_OTHER_RECORDS = """
from array import array
import time
log = bytes(array("d", [1, time.time() + 1e5, 1])).hex()
KeptCount.objects.bulk_create(
    KeptCount(id=f"{index:024x}", name=f"c{index}", log=log, expires=2e9, changed=index + 1)
    for index in range(20_000)
)
"""


def evict_all_counters(redis):
    """Make Redis evict every key that has a TTL, and leave the rules, as volatile-lru does."""
    redis.execute_command("CONFIG", "SET", "maxmemory-policy", "volatile-lru", "maxmemory", 1)
    wait_until(lambda: not redis.execute_command("KEYS", "*ip:*"))
    redis.execute_command("CONFIG", "SET", "maxmemory", 0)


@pytest.mark.parametrize("config", [Gunicorn(workers=2, threads=4), Uvicorn()], ids=str)
def test_a_spent_quota_stays_spent_whatever_redis_loses(
    create_site, redis, start_app_server, config
):
    site = create_site(POSTGRES_REDIS)
    site.run_python(ADD_OTHER_RECORDS)
    site.create_rate_limit("100/month")
    server = start_app_server(site, config)
    assert server.get_statuses(100) == [200] * 100
    time.sleep(1.5)

    evict_all_counters(redis)
    assert server.get_statuses(48) == [429] * 48
    time.sleep(0.3)  # until the workers' cached refusals have expired
    redis.execute_command("FLUSHALL")
    assert server.get_statuses(48) == [429] * 48
    time.sleep(0.3)
    redis.kill()
    assert server.get_statuses(48) == [429] * 48
    redis.start()
    wait_until(lambda: server.get().status == 429 and "has recovered" in server.read_log())
    assert server.get_statuses(48) == [429] * 48


def test_a_spent_quota_outlives_the_embedded_store_under_asgi(site, start_app_server):
    site.create_rate_limit("20/month")
    server = start_app_server(site, Uvicorn())
    assert server.get_statuses(20) == [200] * 20
    time.sleep(1)
    (state_directory,) = site.directory.glob("ra_django-*")
    shutil.rmtree(state_directory)
    assert server.get_statuses(24) == [429] * 24


def test_usage_on_two_hosts_while_redis_is_down_is_summed(create_hosts, redis, start_app_server):
    hosts = create_hosts(2, POSTGRES_REDIS)
    hosts[0].create_rate_limit("500/month", paths="/a/")
    servers = [start_app_server(host, Gunicorn(workers=2)) for host in hosts]
    assert count_admitted(send_round_robin_requests(servers, 60)) == 60
    redis.suspend()
    assert count_admitted(send_round_robin_requests(servers, 195)) == 195
    redis.resume()
    for _ in range(12):
        time.sleep(0.25)
        send_round_robin_requests(servers, 8, "/b/")
    assert [get_remaining(server.get()) for server in servers] == [500 - 256, 500 - 257]


def test_a_memcached_site_counts_in_sliding_windows_and_shares_its_rules_there(
    create_site, start_app_server, tmp_path
):
    site = create_site(SQLITE_MEMCACHED)
    site.create_rate_limit("5/h", paths="/a/")
    server = start_app_server(site, Gunicorn(workers=2))
    assert server.get_sequential_statuses(4) == [200] * 4
    site.run_python("RateLimit.objects.update(rate='6/h')")
    time.sleep(1)
    assert server.get_sequential_statuses(4) == [200, 200, 429, 429]

    site.run_command("maintenance", "on", "--hold")
    (tmp_path / "db.sqlite3").rename(tmp_path / "hidden.sqlite3")
    new_host = site.create_replica(tmp_path / "new")
    assert start_app_server(new_host, Gunicorn()).get().status == 503
