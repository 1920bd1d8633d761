"""The time that ra_django and its peers add to one request.

Arguments select benchmarks by their names in BENCHMARKS. The default is all of them.
"""

import sys
import tempfile
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from bench.comparison import Contender, compare_contenders, print_ratio
from bench.sites import (
    ASYNC_LIMITS_DRIVERS,
    PEER_LIMITERS,
    build_async_limits_settings,
    build_maintenance_mode_settings,
    build_peer_settings,
    build_ra_django_settings,
    pin_to_one_cpu,
)
from bench.workload import Workload
from tests.harness.services import MariaDB, Postgres, Redis

ONE_LIMIT = Workload(limits=[{"rate": "100/m"}])
SITE_WIDE_LIMIT = Workload(limits=[{"rate": "1000000/m", "key": "all"}])
FORM_CONTENT_TYPE = "application/x-www-form-urlencoded"
JSON_CONTENT_TYPE = "application/json"


def build_contender(workload, *, expected_status=200, **settings_options):
    """Return a Contender that runs ra_django."""
    settings = build_ra_django_settings(**settings_options)
    return Contender(settings=settings, workload=workload, expected_status=expected_status)


def build_contenders(workloads):
    """Return a Contender with the embedded store for each workload, under the same name."""
    return {name: build_contender(workload) for name, workload in workloads.items()}


def build_peer_contenders(workload, *, requests_per_minute, redis=None, expected_status=200):
    store_name = "Redis" if redis else "memory"
    return {
        f"{name}, {store_name}": Contender(
            settings=build_peer_settings(
                name, requests_per_minute=requests_per_minute, redis=redis
            ),
            workload=workload,
            expected_status=expected_status,
        )
        for name in PEER_LIMITERS
    }


def build_high_limit_workload(**limit_fields):
    """Return a workload with one limit that is never reached."""
    return Workload(limits=[{"rate": "1000000/m", **limit_fields}])


def get_redis_peer_timings(timings):
    """Peers count exactly across processes only on Redis, so these are the comparable ones."""
    return [timings[f"{name}, Redis"] for name in PEER_LIMITERS]


def print_admitted_ratios(timings):
    cheapest_peer_us = min(timing.added_us for timing in get_redis_peer_timings(timings))
    embedded_ratio = timings["ours, embedded"].added_us / cheapest_peer_us
    print_ratio("embedded / cheapest exact peer", embedded_ratio, maximum=0.25)
    redis_ratio = timings["ours, Redis"].added_us / timings["limits, Redis"].added_us
    print_ratio("Redis / limits", redis_ratio, maximum=1)


def print_ratios_to_first(timings, *, first_label, maximum):
    first_name, *other_names = timings
    for name in other_names:
        ratio = timings[name].added_us / timings[first_name].added_us
        print_ratio(f"{name} / {first_label}", ratio, maximum=maximum)


def measure_admitted_requests(redis):
    three_limits = Workload(limits=[{"rate": "100/m"}, {"rate": "1000/h"}, {"rate": "9000/d"}])
    contenders = {
        "ours, embedded": build_contender(ONE_LIMIT),
        "ours, Redis": build_contender(ONE_LIMIT, store_url=redis.url),
        "ours, embedded, no quota headers": build_contender(ONE_LIMIT, quota_headers=[]),
        "ours, three rules, Redis": build_contender(three_limits, store_url=redis.url),
        **build_peer_contenders(Workload(), requests_per_minute=100),
        **build_peer_contenders(Workload(), requests_per_minute=100, redis=redis),
    }
    timings = compare_contenders("Admitted", contenders)
    print_admitted_ratios(timings)
    drf_ratio = timings["ours, embedded"].added_us / timings["DRF throttle, memory"].added_us
    print_ratio("embedded / DRF throttle in memory", drf_ratio, maximum=1)
    ratelimit_ratio = timings["ours, Redis"].added_us / timings["django-ratelimit, Redis"].added_us
    print_ratio("Redis / django-ratelimit", ratelimit_ratio, maximum=0.5)


def measure_hot_counter(redis):
    """Every request increments the same counter, whose limit is never reached."""
    for is_asgi in (False, True):
        site_wide = replace(SITE_WIDE_LIMIT, is_asgi=is_asgi)
        one_client = Workload(is_asgi=is_asgi, client_count=1)
        one_customer = replace(one_client, limits=[{"rate": "1000000/month"}])
        our_contenders = {
            "ours, key all": build_contender(site_wide, store_url=redis.url),
            "ours, one customer": build_contender(one_customer, store_url=redis.url),
        }
        peer_settings = build_peer_settings("limits", requests_per_minute=10**6, redis=redis)
        timings = compare_contenders(
            f"A busy allowance on Redis, {'ASGI' if is_asgi else 'WSGI'}",
            our_contenders | {"limits": Contender(settings=peer_settings, workload=one_client)},
            batch_size=300 if is_asgi else 1000,
        )
        for name in our_contenders:
            ratio = timings[name].added_us / timings["limits"].added_us
            print_ratio(f"{name} / limits", ratio, maximum=0.5)


def measure_database_store(redis):
    """The database server and the worker's counting thread share the one pinned CPU."""
    for server_class in (Postgres, MariaDB):
        for name, workload in {"1,000 clients": ONE_LIMIT, "busy": SITE_WIDE_LIMIT}.items():
            with server_class() as server:
                settings = build_ra_django_settings(store_url="database://")
                settings["DATABASES"] = {"default": server.database_settings}
                contenders = {name: Contender(settings=settings, workload=workload)}
                compare_contenders(f"Admitted, {server_class.__name__}", contenders, batch_size=300)


def measure_429_responses(redis):
    flood = Workload(client_count=10, limits=[{"rate": "2/m"}])
    our_contenders = {
        "ours, embedded": build_contender(flood, expected_status=429),
        "ours, Redis": build_contender(flood, expected_status=429, store_url=redis.url),
        "ours, embedded, no quota headers": build_contender(
            flood, expected_status=429, quota_headers=[]
        ),
    }
    peer_contenders = build_peer_contenders(
        Workload(client_count=10), requests_per_minute=2, redis=redis, expected_status=429
    )
    timings = compare_contenders("Refused with 429", our_contenders | peer_contenders)
    fastest_peer_us = min(timing.total_us for timing in get_redis_peer_timings(timings))
    for name in our_contenders:
        print_ratio(f"{name} / fastest peer", timings[name].total_us / fastest_peer_us, maximum=0.5)


def measure_503_responses(redis):
    ends_at = datetime.now(UTC) + timedelta(minutes=30)
    workload = Workload(windows=[{"ends_at": ends_at.isoformat()}])
    contenders = {
        "JSON": build_contender(workload, expected_status=503),
        "HTML": build_contender(replace(workload, accept="text/html"), expected_status=503),
    }
    for name, timing in compare_contenders("Refused with 503", contenders).items():
        print_ratio(f"{name} / bare 200", timing.total_us / timing.baseline_us, maximum=1.2)


def measure_unmatched_requests(redis):
    peer_name = "django-maintenance-mode, off"
    with tempfile.TemporaryDirectory() as state_directory:
        peer_settings = build_maintenance_mode_settings(state_directory)
        contenders = {
            "ours": build_contender(Workload(limits=[{"rate": "100/m", "paths": "/elsewhere/*"}])),
            peer_name: Contender(settings=peer_settings, workload=Workload()),
        }
        timings = compare_contenders("No rule matches", contenders, batch_size=3000)
    ratio = timings["ours"].added_us / timings[peer_name].added_us
    print_ratio("ours / django-maintenance-mode", ratio, maximum=0.1)


def measure_asgi_requests(redis):
    our_workload = replace(ONE_LIMIT, is_asgi=True)
    peer_workload = Workload(is_asgi=True)
    contenders = {
        "ours, embedded": build_contender(our_workload),
        "ours, Redis": build_contender(our_workload, store_url=redis.url),
        **build_peer_contenders(peer_workload, requests_per_minute=100),
        **build_peer_contenders(peer_workload, requests_per_minute=100, redis=redis),
    }
    print_admitted_ratios(compare_contenders("Admitted under ASGI", contenders, batch_size=300))


def measure_concurrent_asgi_requests(redis):
    """Each request is from another client, so no quota is prefetched and no refusal is cached."""
    for concurrency, maximum_ratio in ((50, 0.25), (1, 1)):
        peer_workload = Workload(is_asgi=True, concurrency=concurrency)
        our_workload = replace(peer_workload, limits=ONE_LIMIT.limits)
        contenders = {
            "ours": build_contender(our_workload, store_url=redis.url),
            "ours, no quota headers": build_contender(
                our_workload, store_url=redis.url, quota_headers=[]
            ),
        }
        peers = {
            f"limits, {driver}": Contender(
                settings=build_async_limits_settings(driver, requests_per_minute=100, redis=redis),
                workload=peer_workload,
            )
            for driver in ASYNC_LIMITS_DRIVERS
        }
        timings = compare_contenders(
            f"Redis under ASGI, {concurrency} at a time", contenders | peers, batch_size=400
        )
        fastest_peer_us = min(timings[name].added_us for name in peers)
        for name in contenders:
            ratio = timings[name].added_us / fastest_peer_us
            print_ratio(f"{name} / fastest limits", ratio, maximum=maximum_ratio)


def measure_scaling(redis):
    unmatched_limits = [
        {"rate": "100/m", "paths": f"/section{index}/*\n/p/{index}/<id>/"} for index in range(999)
    ]
    workloads = {
        "1 rule, 1,000 clients, 100/m": ONE_LIMIT,
        "1,000 rules": Workload(limits=unmatched_limits + ONE_LIMIT.limits),
        "1,000,000 clients": Workload(
            limits=[{"rate": "100/h"}], client_count=10**6, warm_up_requests=10**6
        ),
        "1000000/d, one client": Workload(
            limits=[{"rate": "1000000/d"}], client_count=1, warm_up_requests=10**5
        ),
        "5,000 overrides": replace(ONE_LIMIT, override_count=5000),
    }
    timings = compare_contenders("Scaling", build_contenders(workloads))
    print_ratios_to_first(timings, first_label="base", maximum=1.5)


def measure_host_limits(redis):
    def build_workload(limit_count, **fields):
        hosts = ["localhost", *(f"shop{index}.example" for index in range(limit_count - 1))]
        limits = [{"rate": "1000000/m", "when": f"host: {host}", **fields} for host in hosts]
        return Workload(limits=limits)

    workloads = {
        "1 limit": build_workload(1),
        "5,000 limits": build_workload(5000),
        "5,000 limits on one path": build_workload(5000, paths="/a/*"),
    }
    timings = compare_contenders("A limit for each host", build_contenders(workloads))
    print_ratios_to_first(timings, first_label="one", maximum=2)


def measure_plans_and_costs(redis):
    pricing = {"when": "header:X-Key: key-*", "plans": "Pro: 2000000/m", "costs": "/a/ = 3"}
    workloads = {
        "plain, by address": build_high_limit_workload(),
        "conditions, plans and costs, by address": build_high_limit_workload(**pricing),
        "conditions, plans and costs, by header": build_high_limit_workload(
            key="header:X-Key", **pricing
        ),
    }
    timings = compare_contenders("A priced limit", build_contenders(workloads))
    print_ratios_to_first(timings, first_label="plain", maximum=1.5)


def measure_other_workloads(redis):
    """Features and traffic patterns that have no performance target."""
    unique_path = "/orders/{}/"
    networks = " ".join(
        f"198.{index // 256}.{index % 256}.0/{25 + index % 8}" for index in range(5000)
    )
    large_json_body = f'{{"k": #, "x": "{"x" * 50_000}"}}'
    by_ip = build_high_limit_workload()
    by_body_field = build_high_limit_workload(key="post:k")
    by_url_name = build_high_limit_workload(paths="name:order")
    workloads = {
        "plain": by_ip,
        **{
            f"key {key}": build_high_limit_workload(key=key)
            for key in ("all", "header:X-Key", "get:k", "tenant", "user")
        },
        "key post:k, form": replace(by_body_field, body="k=#", content_type=FORM_CONTENT_TYPE),
        "key post:k, JSON": replace(by_body_field, body='{"k": #}', content_type=JSON_CONTENT_TYPE),
        "key post:k, 50 kB of JSON": replace(
            by_body_field, body=large_json_body, content_type=JSON_CONTENT_TYPE
        ),
        "1000000/month": build_high_limit_workload(rate="1000000/month"),
        "observing": build_high_limit_workload(observe_only=True),
        "guard, queue time": Workload(overload_guards=[{"max_queue_ms": 500}]),
        "guard, at once": Workload(overload_guards=[{"at_once": 50}]),
        "key network": build_high_limit_workload(key="network"),
        "key host+ip": build_high_limit_workload(key="host+ip"),
        "counts failures": build_high_limit_workload(counts="failures"),
        "counts failures, with a penalty": build_high_limit_workload(
            counts="failures", penalty="15m, 1h, 1d"
        ),
        "when a header matches": build_high_limit_workload(when="header:X-Key: *bot*, *"),
        "unless one network": build_high_limit_workload(unless="address: 198.51.100.0/24"),
        "unless 5,000 networks": build_high_limit_workload(unless=f"address: {networks}"),
        "forwarded": replace(by_ip, is_forwarded=True),
        "forwarded, never repeating": replace(by_ip, is_forwarded=True, client_count=10**6),
        "IPv6, never repeating": replace(by_ip, is_ipv6=True, client_count=10**6),
        "URL name": replace(by_url_name, path="/orders/1/"),
        "URL name, paths never repeating": replace(by_url_name, path=unique_path),
        "pattern, paths never repeating": replace(
            build_high_limit_workload(paths="/orders/<id>/"), path=unique_path
        ),
        "no match, paths never repeating": replace(
            build_high_limit_workload(paths="/elsewhere/"), path=unique_path
        ),
    }
    contenders = build_contenders(workloads)
    contenders["key user"].settings["MIDDLEWARE"].insert(0, "bench.app.create_stub_user_middleware")
    contenders["503, paths never repeating"] = build_contender(
        Workload(windows=[{}], path=unique_path), expected_status=503
    )
    contenders["503, clients never repeating"] = build_contender(
        Workload(windows=[{}], client_count=10**6), expected_status=503
    )
    compare_contenders("Other workloads", contenders, batch_size=500)


# Each benchmark is called with a new Redis server.
BENCHMARKS = {
    "admitted": measure_admitted_requests,
    "busy": measure_hot_counter,
    "database": measure_database_store,
    "refused": measure_429_responses,
    "closed": measure_503_responses,
    "unmatched": measure_unmatched_requests,
    "asgi": measure_asgi_requests,
    "concurrent": measure_concurrent_asgi_requests,
    "scaling": measure_scaling,
    "hosts": measure_host_limits,
    "priced": measure_plans_and_costs,
    "untuned": measure_other_workloads,
}


def main():
    pin_to_one_cpu()
    for name in sys.argv[1:] or BENCHMARKS:
        with Redis() as redis:
            BENCHMARKS[name](redis)


if __name__ == "__main__":
    main()
