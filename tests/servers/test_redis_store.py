"""Redis topologies, client libraries and restrictions."""

import re
import threading
import time
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from redis import ConnectionPool
from redis import TimeoutError as RedisTimeoutError

from ra_django.stores.redis import RedisStore
from ra_django.stores.redis_discovery import RedisDiscovery
from ra_django.tasks import Scheduler
from tests.harness.app_servers import ColdAppServer, Gunicorn, Uvicorn
from tests.harness.http_client import (
    MAX_ADDED_SECONDS,
    count_admitted,
    get_duration,
    send_round_robin_requests,
)
from tests.harness.processes import wait_until
from tests.harness.services import (
    LatencyProxy,
    Redis,
    Sentinel,
    build_sentinel_cache_settings,
    start_redis_cluster,
)
from tests.harness.sites import ROOT

CACHE_BACKENDS = {
    "django": "django.core.cache.backends.redis.RedisCache",
    "django-redis": "django_redis.cache.RedisCache",
    "valkey": "django_valkey.cache.ValkeyCache",
    "async valkey": "django_valkey.async_cache.cache.AsyncValkeyCache",
    "valkey cluster": "django_valkey.cluster_cache.cache.ClusterValkeyCache",
}


@pytest.fixture
def configure_client(redis, start_server):
    """Return a function that returns the settings for reaching Redis through the named client."""

    def configure_client(client_name):
        match client_name:
            case "url":
                return {"RA_DJANGO": {"STORE": redis.url}}
            case "sentinel":
                cache = build_sentinel_cache_settings(start_server(Sentinel(redis)))
            case "sharded":
                cache = {
                    "BACKEND": CACHE_BACKENDS["django-redis"],
                    "LOCATION": [redis.url, start_server(Redis()).url],
                    "OPTIONS": {"CLIENT_CLASS": "django_redis.client.ShardClient"},
                }
            case "valkey cluster":
                first_node, *_ = start_redis_cluster(start_server)
                cache = {"BACKEND": CACHE_BACKENDS[client_name], "LOCATION": first_node.url}
            case _:
                cache = {"BACKEND": CACHE_BACKENDS[client_name], "LOCATION": redis.url}
        return {"CACHES": {"default": cache}}

    return configure_client


@pytest.mark.parametrize("client_name", ["valkey", "async valkey", "sharded", "valkey cluster"])
def test_hosts_share_counters_through_other_cache_back_ends(
    site, configure_client, start_app_server, tmp_path, client_name
):
    site.settings |= configure_client(client_name)
    if "valkey" in client_name:
        site.settings["HIDDEN_MODULES"] = ["redis"]
    site.create_rate_limit("10/h")
    hosts = [site, site.create_replica(tmp_path / "replica")]
    servers = [start_app_server(host, Gunicorn()) for host in hosts]
    assert count_admitted(send_round_robin_requests(servers, 40)) == 10


@pytest.mark.parametrize("client_name", ["django", "sentinel", "valkey", "url"])
def test_slow_import_of_the_client_library_is_not_treated_as_an_outage(
    site, configure_client, start_app_server, client_name
):
    site.settings |= configure_client(client_name)
    site.create_rate_limit("3/h")
    site.create_rate_limit("1/h", name="SMS", key="code")
    consume_quota = "from ra_django import limits; print(limits.take('SMS', 'ann').allowed)"
    assert site.run_python(consume_quota) == "True"
    library = "valkey" if client_name == "valkey" else "redis"
    site.settings["SLOW_IMPORT"] = f"{library}.exceptions"
    assert site.run_python(consume_quota) == "False"

    for expected_admitted_count in (3, 0):
        server = start_app_server(site, Gunicorn(), server_class=ColdAppServer)
        responses = [server.get() for _ in range(5)]
        assert count_admitted(responses) == expected_admitted_count
        assert "ra_django" not in server.read_log()
        assert max(map(get_duration, responses)) < 1


@pytest.mark.parametrize("config", [Gunicorn(), Uvicorn()], ids=str)
def test_counters_survive_a_sentinel_failover_while_one_sentinel_is_hung(
    site, start_server, start_app_server, config
):
    master = start_server(Redis("--repl-diskless-sync-delay", 0))
    replica = start_server(Redis("--replicaof", "127.0.0.1", master.port))
    wait_until(lambda: replica.execute_command("INFO", "replication")["master_link_status"] == "up")
    hung_sentinel = start_server(Sentinel(start_server(Redis())))
    healthy_sentinel = start_server(Sentinel(master))
    hung_sentinel.suspend()
    cache = build_sentinel_cache_settings(hung_sentinel, healthy_sentinel)
    site.settings["CACHES"] = {"default": cache}
    site.create_rate_limit("10/h", key="header:X-Key")
    server = start_app_server(site, config)
    responses = []

    def is_counting_in_redis():
        responses.append(server.get(X_Key=str(time.time())))
        log = server.read_log()
        return log.count("store has recovered") == log.count("store is failing")

    wait_until(is_counting_in_redis, timeout=30)
    responses.extend(server.get(X_Key="steady") for _ in range(6))
    master.execute_command("WAIT", 1, 1000)
    master.kill()
    wait_until(is_counting_in_redis, timeout=30)
    assert count_admitted([server.get(X_Key="steady") for _ in range(9)]) == 4
    assert max(map(get_duration, responses)) <= MAX_ADDED_SECONDS


def test_high_latency_redis_is_used_within_the_deadline(
    site, redis, start_server, start_app_server
):
    proxy = start_server(LatencyProxy(redis, round_trip_seconds=0.12))
    site.create_rate_limit("99/h")
    site.settings["RA_DJANGO"] = {"STORE": f"redis://127.0.0.1:{proxy.port}/1"}
    server = start_app_server(site, Gunicorn())
    server.get()  # a new worker's first request waits until it has the rules
    durations = []
    for idle_seconds in [0.1] * 30 + [1, 1, 2.5]:
        time.sleep(idle_seconds)
        durations.append(get_duration(server.get()))
    assert max(durations) <= MAX_ADDED_SECONDS
    assert durations[-1] > 0.12  # a full round trip, so Redis counted the request


def test_redis_that_denies_scripts_logs_one_failure_and_no_recovery(site, redis, start_app_server):
    redis.execute_command("ACL", "SETUSER", "default", "-@scripting")
    site.create_rate_limit("3/h")
    site.settings["RA_DJANGO"] = {"STORE": redis.url}
    server = start_app_server(site, Gunicorn())
    responses = []
    for _ in range(12):
        time.sleep(0.3)
        responses.append(server.get())
    assert count_admitted(responses) == 3
    assert server.get_log_levels() == ["WARNING"]


def test_a_burst_of_new_connections_to_a_distant_redis_admits_no_spent_client(
    site, start_server, start_app_server
):
    redis = start_server(Redis("--requirepass", "secret"))
    proxy = start_server(LatencyProxy(redis, round_trip_seconds=0.03))
    site.create_rate_limit("1/h")
    site.settings["RA_DJANGO"] = {"STORE": f"redis://:secret@127.0.0.1:{proxy.port}/1"}
    server = start_app_server(site, Gunicorn(threads=24))
    time.sleep(1)
    assert server.get().status == 200
    assert server.get_statuses(24) == [429] * 24
    assert "ra_django" not in server.read_log()


def test_an_acl_with_only_the_documented_commands_suffices(site, redis, start_app_server):
    documentation = (ROOT / "docs/deployment.md").read_text()
    acl_rules = re.search(r"ACL SETUSER .*", documentation)[0].split()
    redis.execute_command(*acl_rules)
    site.create_rate_limit("1/month")
    site.settings["RA_DJANGO"] = {"STORE": f"redis://site:PASSWORD@127.0.0.1:{redis.port}/1"}
    server = start_app_server(site, Gunicorn())
    assert server.get_sequential_statuses(2) == [200, 429]
    site.run_command("limits", "unblock", "127.0.0.1")
    wait_until(lambda: server.get().status == 200)
    assert "ra_django" not in server.read_log()


class MigratingRedis(BaseRequestHandler):
    """Completes a handshake and our probe, then announces a migration and never replies."""

    def handle(self):
        is_resp3 = False
        while data := self.request.recv(2**20):
            if b"HELLO" in data:
                is_resp3 = True
                self.request.sendall(b"%1\r\n$5\r\nproto\r\n:3\r\n")
            elif b"MGET" not in data:
                self.request.sendall(b"+OK\r\n" * max(data.count(b"\r\nCLIENT\r\n"), 1))
            elif is_resp3:
                self.request.sendall(b">3\r\n$9\r\nMIGRATING\r\n:1\r\n:10\r\n")


def test_a_server_that_announces_a_migration_cannot_extend_the_timeout():
    with ThreadingTCPServer(("127.0.0.1", 0), MigratingRedis) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        pool = ConnectionPool.from_url(f"redis://127.0.0.1:{server.server_address[1]}")
        store = RedisStore(RedisDiscovery(lambda: [pool]), "site", Scheduler())
        started_at = time.monotonic()
        try:
            with pytest.raises(RedisTimeoutError):
                store.get_values("key")
        finally:
            server.shutdown()
        assert time.monotonic() - started_at < 2
