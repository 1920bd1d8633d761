"""The cost of the Python API and views, a worker's startup and memory, and database queries."""

import asyncio
import itertools
import json
import os
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

from bench.sites import build_ra_django_settings, call_in_site, create_temporary_site
from bench.workload import RequestStream, Workload, create_rules, time_wsgi_batch
from tests.harness.services import MariaDB, Postgres, Redis


def create_mixed_rules(rule_count):
    """Create 80% limits, 10% windows and 10% overload guards, and five overrides per rule.

    Half of the limits have plans and a condition. The limit named r0 has the key "code".
    """
    limits = [{"rate": "900/m", "key": "code"}, {"rate": "900/m"}]
    for index in range(len(limits), rule_count * 8 // 10):
        fields = {"rate": "90/m, 9000/d", "paths": f"/section{index}/*\n/p/{index}/<id>/"}
        if index % 2:
            fields |= {"when": "header:X-Key: k*", "plans": "Pro: 900/m", "key": "header:X-Key"}
        limits.append(fields)
    patterns = [f"/part{index}/*" for index in range(rule_count // 10)]
    nightly = {"repeat_from": "03:00", "repeat_until": "03:01"}
    workload = Workload(
        limits=limits,
        windows=[{"paths": pattern, **nightly} for pattern in patterns],
        overload_guards=[{"paths": pattern, "at_once": 9} for pattern in patterns],
        override_count=5 * rule_count,
    )
    create_rules(workload)


def get_rss_megabytes():
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGESIZE") / 2**20


def print_startup_sample():
    """Print, as JSON, the first request's duration and the RSS after 20,000 more requests."""
    from django.core.handlers.wsgi import WSGIHandler
    from django.urls import resolve

    handler = WSGIHandler()
    requests = RequestStream(Workload())
    resolve("/a/")  # Import the URLconf now, so that the import is not timed.
    first_request_ms = time_wsgi_batch(handler, requests.build_batch(1)).seconds * 1000
    for _ in range(200):
        time_wsgi_batch(handler, requests.build_batch(100))
    print(json.dumps({"first_request_ms": first_request_ms, "rss_mb": get_rss_megabytes()}))


def measure_median_us(function):
    """Call `function` repeatedly for one second, and return its median duration."""
    durations = []
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        started_at = time.perf_counter()
        function()
        durations.append(time.perf_counter() - started_at)
    return median(durations) * 1e6


async def measure_atake_us(concurrency):
    """Return the elapsed time for each call, with `concurrency` calls in progress."""
    from ra_django import limits

    call_count = 5000
    call_indexes = iter(range(call_count))

    async def take_repeatedly():
        for index in call_indexes:
            await limits.atake("r0", index % 1000)

    started_at = time.perf_counter()
    await asyncio.gather(*(take_repeatedly() for _ in range(concurrency)))
    return (time.perf_counter() - started_at) / call_count * 1e6


def print_atake_durations():
    for concurrency in (1, 50):
        duration = median(asyncio.run(measure_atake_us(concurrency)) for _ in range(3))
        print(f"  {f'limits.atake, {concurrency} at a time':40}{duration:9.1f} µs")


def print_call_durations():
    from django.test import RequestFactory

    from ra_django import limits, maintenance, views
    from ra_django.contrib.prometheus.views import metrics

    request = RequestFactory().get("/", HTTP_X_KEY="key")
    one_path_request = RequestFactory().get("/", {"path": "/section5/"}, HTTP_X_KEY="key")
    call_indexes = itertools.count()
    functions = {
        "limits.take": lambda: limits.take("r0", next(call_indexes) % 1000),
        "limits.peek": lambda: limits.peek("r0", 7),
        "limits.reset": lambda: limits.reset("r0", 7),
        "maintenance.current": maintenance.current,
        "views.status": lambda: views.status(request),
        "views.quota, one path": lambda: views.quota(one_path_request),
        "views.quota, every limit": lambda: views.quota(request),
        "the metrics": lambda: metrics(request),
    }
    for label, function in functions.items():
        print(f"  {label:40}{measure_median_us(function):9.1f} µs")
    print_atake_durations()


def print_queries_per_request(requests_per_second):
    """Send requests at the given rate for ten seconds, and count the store's round trips."""
    from django.core.handlers.wsgi import WSGIHandler

    from ra_django.stores.database_session import DatabaseSession

    queries = []
    original_execute = DatabaseSession._execute_statements

    def record_and_execute(session, statements):
        # Some dialects send all the statements as one query.
        queries.extend(statements[:1] if session._dialect.can_combine_statements else statements)
        return original_execute(session, statements)

    handler = WSGIHandler()
    requests = RequestStream(Workload())
    request_count = 10 * requests_per_second
    time_wsgi_batch(handler, requests.build_batch(1))
    with patch.object(DatabaseSession, "_execute_statements", record_and_execute):
        for _ in range(request_count):
            elapsed_seconds = time_wsgi_batch(handler, requests.build_batch(1)).seconds
            time.sleep(max(1 / requests_per_second - elapsed_seconds, 0))
    print(f"{len(queries) / request_count:.3f}")


def measure_startup(site):
    return json.loads(call_in_site(site, print_startup_sample))


def report_calls_and_startup(title, *, rule_count, store_url=""):
    with create_temporary_site(build_ra_django_settings(store_url=store_url)) as site:
        call_in_site(site, create_mixed_rules, rule_count=rule_count)
        print(f"\n{title}, {rule_count:,} rules\n  " + call_in_site(site, print_call_durations))

        samples = [measure_startup(site) for _ in range(3)]
        first_request_ms = median(sample["first_request_ms"] for sample in samples)
        rss_mb = median(sample["rss_mb"] for sample in samples)
        site.settings["MIDDLEWARE"] = []
        added_mb = rss_mb - measure_startup(site)["rss_mb"]
        print(f"  {'the first request':40}{first_request_ms:9.1f} ms")
        print(f"  {'memory added by 20,000 requests':40}{added_mb:9.1f} MB", flush=True)


def report_database_queries(server_class):
    settings = build_ra_django_settings(store_url="database://")
    with (
        server_class() as server,
        create_temporary_site(settings, database=server.database_settings) as site,
    ):
        site.migrate().create_rate_limit("1000000/h", key="all")
        for rate in (100, 300, 2000):
            query_count = call_in_site(site, print_queries_per_request, requests_per_second=rate)
            label = f"{server_class.__name__}, {rate} requests a second in a worker"
            print(f"{label}: {query_count} queries each")


def main():
    for rule_count in (10, 100, 1000):
        report_calls_and_startup("Embedded", rule_count=rule_count)
    for rule_count in (10, 1000):
        with Redis() as redis:
            report_calls_and_startup("Redis", rule_count=rule_count, store_url=redis.url)
    for server_class in (Postgres, MariaDB):
        report_database_queries(server_class)


if __name__ == "__main__":
    main()
