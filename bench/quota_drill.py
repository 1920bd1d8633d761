"""The quota drill: two hosts under load, while Redis evicts, is flushed and is partitioned."""

import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from tests.harness.app_servers import AppServer, Gunicorn, Uvicorn
from tests.harness.http_client import get_remaining
from tests.harness.services import LatencyProxy, Postgres, Redis
from tests.harness.sites import Site

SERVER_CONFIGS = {"a": Gunicorn(workers=2), "b": Uvicorn(workers=2)}
LARGE_QUOTA = 1_000_000
# The load spends this one in its first seconds, and goes on requesting it.
SMALL_QUOTA = 50
SENDER_THREAD_COUNT = 4
MAX_LOAD_SECONDS = 120
FAULT_SECONDS = 5


@dataclass(frozen=True, kw_only=True)
class QuotaResult:
    served_count: int
    counted_in_store: int
    counted_in_database: int
    small_quota_served_count: int
    error_count: int


@contextmanager
def generate_load(servers):
    """Yield a list that collects the path and the status of each response."""
    responses = []
    stop_event = threading.Event()
    deadline = time.monotonic() + MAX_LOAD_SECONDS

    def send_until_stopped():
        for server, path in cycle((server, path) for path in ("/a/", "/b/") for server in servers):
            if stop_event.wait(0.01) or time.monotonic() > deadline:
                return
            responses.append((path, server.get(path).status))

    threads = [threading.Thread(target=send_until_stopped) for _ in range(SENDER_THREAD_COUNT)]
    for thread in threads:
        thread.start()
    try:
        yield responses
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def force_eviction(redis, policy):
    redis.execute_command("CONFIG", "SET", "maxmemory-policy", policy, "maxmemory", 1)
    redis.execute_command("CONFIG", "SET", "maxmemory", 0)


def inject_faults(redis, proxies):
    for policy in ("volatile-lru", "allkeys-random"):
        time.sleep(FAULT_SECONDS)
        force_eviction(redis, policy)
    time.sleep(FAULT_SECONDS)
    redis.execute_command("FLUSHALL")
    for partitioned_proxies in (proxies[:1], proxies):
        time.sleep(FAULT_SECONDS)
        for proxy in partitioned_proxies:
            proxy.is_partitioned = True
        time.sleep(FAULT_SECONDS)
        for proxy in partitioned_proxies:
            proxy.is_partitioned = False
    time.sleep(FAULT_SECONDS)


def run_quota_drill():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis())
        database = stack.enter_context(Postgres()).database_settings
        proxies = [stack.enter_context(LatencyProxy(redis)) for _ in SERVER_CONFIGS]
        sites = [
            Site(
                directory / host_name,
                database,
                SECRET_KEY=str(directory),
                RA_DJANGO={"STORE": f"redis://127.0.0.1:{proxy.port}/0"},
            )
            for host_name, proxy in zip(SERVER_CONFIGS, proxies, strict=True)
        ]
        sites[0].migrate()
        sites[0].create_rate_limit(f"{LARGE_QUOTA}/month", name="large", paths="/a/")
        sites[0].create_rate_limit(f"{SMALL_QUOTA}/month", name="small", paths="/b/")
        servers = [
            stack.enter_context(AppServer(site, config))
            for site, config in zip(sites, SERVER_CONFIGS.values(), strict=True)
        ]
        with generate_load(servers) as responses:
            inject_faults(redis, proxies)
        evicted_key_count = redis.execute_command("INFO", "stats")["evicted_keys"]
        assert evicted_key_count, "Redis evicted nothing"

        # Each probe is counted too. After a flush, the count can only come from the database.
        time.sleep(FAULT_SECONDS)
        counted_in_store = LARGE_QUOTA - get_remaining(servers[0].get()) - 1
        time.sleep(FAULT_SECONDS)
        redis.execute_command("FLUSHALL")
        counted_in_database = LARGE_QUOTA - get_remaining(servers[0].get()) - 2

    counts = Counter(responses)
    return QuotaResult(
        served_count=counts["/a/", 200],
        counted_in_store=counted_in_store,
        counted_in_database=counted_in_database,
        small_quota_served_count=counts["/b/", 200],
        error_count=sum(status not in (200, 429) for _path, status in responses),
    )
