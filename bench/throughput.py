"""Throughput and p99 latency of real servers under wrk."""

import re
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from statistics import median

from bench.sites import (
    BASELINE_SETTINGS,
    build_peer_settings,
    build_ra_django_settings,
    create_temporary_site,
)
from tests.harness.app_servers import AppServer, Gunicorn, Uvicorn
from tests.harness.processes import find_program
from tests.harness.services import Redis

UNREACHABLE_LIMIT = 10**9
MILLISECONDS_PER_UNIT = {"us": 0.001, "ms": 1, "s": 1000}
ROUND_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class SiteConfig:
    settings: dict
    # The rate of the RateLimit to create. Peers have theirs in `settings`.
    rate: str = ""
    expects_refusals: bool = False


@dataclass(frozen=True, kw_only=True)
class WrkResult:
    requests_per_second: float
    p99_ms: float
    has_refusals: bool


def run_wrk(url, *, connection_count, keep_alive):
    command = [find_program("wrk"), "-t1", f"-c{connection_count}", "-d2s", "--latency", url]
    if not keep_alive:
        command += ["-H", "Connection: close"]
    output = subprocess.check_output(command, text=True)
    p99 = re.search(r"99%\s+(?P<value>[\d.]+)(?P<unit>\w+)", output)
    return WrkResult(
        requests_per_second=float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1]),
        p99_ms=float(p99["value"]) * MILLISECONDS_PER_UNIT[p99["unit"]],
        has_refusals="Non-2xx" in output,
    )


def compare_throughput(
    title, site_configs, *, server_config, path, connection_count=8, keep_alive=True
):
    results_by_name = {name: [] for name in site_configs}
    with ExitStack() as stack:
        urls = {}
        for name, config in site_configs.items():
            site = stack.enter_context(create_temporary_site(config.settings))
            if config.rate:
                site.migrate().create_rate_limit(config.rate)
            urls[name] = stack.enter_context(AppServer(site, server_config)).url + path
        for _ in range(ROUND_COUNT):
            for name, url in urls.items():
                result = run_wrk(url, connection_count=connection_count, keep_alive=keep_alive)
                results_by_name[name].append(result)

    print(f"\n{title:52} requests/s  p99 (ms)")
    for name, results in results_by_name.items():
        for result in results:
            assert result.has_refusals == site_configs[name].expects_refusals, f"{name}: {result}"
        requests_per_second = median(result.requests_per_second for result in results)
        p99_ms = median(result.p99_ms for result in results)
        print(f"  {name:50}{requests_per_second:11.0f}{p99_ms:10.1f}", flush=True)


def build_admitting_configs(redis):
    rate = f"{UNREACHABLE_LIMIT}/m"
    configs = {
        "bare": SiteConfig(settings=BASELINE_SETTINGS),
        "ours, embedded": SiteConfig(settings=build_ra_django_settings(), rate=rate),
        "ours, Redis": SiteConfig(
            settings=build_ra_django_settings(store_url=redis.url), rate=rate
        ),
    }
    for name in ("django-ratelimit", "limits"):
        settings = build_peer_settings(name, requests_per_minute=UNREACHABLE_LIMIT, redis=redis)
        configs[f"{name}, Redis"] = SiteConfig(settings=settings)
    return configs


def build_refusing_configs(redis):
    peer_settings = build_peer_settings("limits", requests_per_minute=1, redis=redis)
    return {
        "ours, refused and recorded": SiteConfig(
            settings=build_ra_django_settings(), rate="1/h", expects_refusals=True
        ),
        "limits, Redis, refused": SiteConfig(settings=peer_settings, expects_refusals=True),
    }


def main():
    with Redis() as redis:
        admitting_configs = build_admitting_configs(redis)
        all_configs = admitting_configs | build_refusing_configs(redis)
        compare_throughput(
            "gunicorn, 1 worker",
            all_configs,
            server_config=Gunicorn(workers=1, threads=1, options=("-k", "gthread")),
            path="/a/",
        )
        compare_throughput(
            "uvicorn, 1 worker", all_configs, server_config=Uvicorn(workers=1), path="/async/"
        )
        # With keep-alive, one worker could accept most of the connections.
        compare_throughput(
            "gunicorn, 2 workers of 8 threads, CPU-heavy view",
            admitting_configs,
            server_config=Gunicorn(workers=2, threads=8),
            path="/heavy/",
            connection_count=16,
            keep_alive=False,
        )


if __name__ == "__main__":
    main()
