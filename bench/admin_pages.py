"""The duration of admin pages and management commands, with small and large data sets."""

import compileall
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import batched
from statistics import median

from bench.sites import call_in_site, create_temporary_site
from bench.workload import format_ipv4_address
from tests.harness.services import Postgres
from tests.harness.sites import ROOT

DASHBOARD_URL = "/admin/ra_django/throttledrequest/"
WEEK_URL = DASHBOARD_URL + "?range=7d"
CLIENT_URL = DASHBOARD_URL + "client/?id="
PAGE_URLS = {
    "dashboard, 15m": DASHBOARD_URL + "?range=15m",
    "dashboard, 1h": DASHBOARD_URL + "?range=1h",
    "dashboard, 24h": DASHBOARD_URL + "?range=24h",
    "dashboard, 7d": WEEK_URL,
    "dashboard, 7d, one rule": WEEK_URL + "&rule=rule 1",
    "dashboard, 7d, status and endpoint": WEEK_URL + "&outcome=503&endpoint=/e/0/",
    "dashboard, 7d, filters that match nothing": WEEK_URL + "&rule=rule 1&outcome=503",
    "dashboard, 7d, the busiest client": WEEK_URL + "&client=ip:45.0.0.0",
    "client, the busiest": CLIENT_URL + "ip:45.0.0.0",
    "client, a /16": CLIENT_URL + "ip:45.1.0.0/16",
    "client, unknown": CLIENT_URL + f"key:{'0' * 24},account:{'0' * 24}",
    "CSV export, 7d": DASHBOARD_URL + "export/?range=7d",
    "list of limits": "/admin/ra_django/ratelimit/",
    "list of overrides": "/admin/ra_django/clientoverride/",
}
WEEK_SECONDS = 7 * 86400
WORKER_COUNT = 4
OVERRIDES_PER_RULE = 5

IMPORT_TIME_SCRIPT = """
import time
import django
import django.contrib.admin
from django.conf import settings

settings.configure(INSTALLED_APPS=["ra_django"])
started_at = time.perf_counter()
django.setup()
import ra_django.middleware
print((time.perf_counter() - started_at) * 1000)
"""


@dataclass(frozen=True, kw_only=True)
class TallyKey:
    """Each worker writes one Tally row per rule and time bucket."""

    worker_index: int
    rule_index: int
    bucket_seconds: int
    bucket_start: int


def measure_median_ms(function, *, repetitions=5):
    durations = []
    for _ in range(repetitions):
        started_at = time.perf_counter()
        function()
        durations.append(time.perf_counter() - started_at)
    return median(durations) * 1000


def build_row_id(timestamp, index):
    """Put the minute in the high bits, as the app does, so that IDs are ordered by time."""
    return timestamp // 60 << 37 | index


def build_rule_fields(rule_index):
    """Return the fields that events and tallies share. Rule 0 gives 503; rule 9 only observes."""
    return {
        "status": 503 if rule_index == 0 else 429,
        "observed": rule_index == 9,
        "rule": f"rule {rule_index}",
        "rule_id": rule_index + 1,
        "endpoint": f"/e/{rule_index}/",
    }


def populate_database(row_count, rule_count):
    """Create the rules, and a week of refusals under ten of them, 5% from a single client."""
    from django.db import connection, transaction

    from ra_django.models import ClientOverride, RateLimit, Tally, ThrottledRequest
    from ra_django.moments import to_datetime

    RateLimit.objects.bulk_create(
        RateLimit(name=f"rule {index}", rate="9/m", paths=f"/e/{index}/*")
        for index in range(rule_count)
    )
    ClientOverride.objects.bulk_create(
        ClientOverride(client=f"user:{index}") for index in range(OVERRIDES_PER_RULE * rule_count)
    )
    now = int(time.time())
    tally_counts = Counter()

    def build_and_tally_event(index):
        timestamp = now - WEEK_SECONDS * (row_count - index) // row_count
        rule_index = index // WORKER_COUNT % 10
        for bucket_seconds in (60, 3600):
            key = TallyKey(
                worker_index=index % WORKER_COUNT,
                rule_index=rule_index,
                bucket_seconds=bucket_seconds,
                bucket_start=timestamp - timestamp % bucket_seconds,
            )
            tally_counts[key] += 1
        # Multiplying by a prime scatters the clients deterministically.
        scattered_index = index * 7919
        client_index = 0 if scattered_index % 101 < 5 else scattered_index % 200_000
        address = format_ipv4_address(client_index)
        return ThrottledRequest(
            id=build_row_id(timestamp, index),
            at=to_datetime(timestamp),
            start=timestamp - timestamp % 60,
            client=f"ip:{address}",
            address=address,
            method="GET",
            **build_rule_fields(rule_index),
        )

    with transaction.atomic():
        for indexes in batched(range(row_count), 10_000, strict=False):
            ThrottledRequest.objects.bulk_create(build_and_tally_event(index) for index in indexes)
        tallies = (
            Tally(
                id=build_row_id(key.bucket_start, index),
                span=key.bucket_seconds,
                start=key.bucket_start,
                count=count,
                **build_rule_fields(key.rule_index),
            )
            for index, (key, count) in enumerate(tally_counts.items())
        )
        Tally.objects.bulk_create(tallies, batch_size=5000)
    if connection.vendor == "postgresql":
        # In production, autovacuum would have updated the planner's statistics.
        connection.cursor().execute("ANALYZE")


def print_page_durations():
    from django.contrib.auth import get_user_model
    from django.db import connection
    from django.test import Client

    from ra_django.distribution.poller import compile_rule_set
    from ra_django.models import RateLimit
    from ra_django.runtime.factory import get_runtime

    client = Client()
    client.force_login(get_user_model().objects.get())
    queries = []

    def record_query(execute, sql, *args):
        queries.append(sql)
        return execute(sql, *args)

    def load_page(url):
        queries.clear()
        with connection.execute_wrapper(record_query):
            assert client.get(url).status_code == 200

    def save_and_compile_rule():
        limit = RateLimit.objects.first()
        limit.message = str(time.time())
        limit.save()
        compile_rule_set(get_runtime().publish_rules())

    for label, url in PAGE_URLS.items():
        duration_ms = measure_median_ms(partial(load_page, url))
        print(f"  {label:46}{duration_ms:7.0f} ms {len(queries):3} queries")
    duration_ms = measure_median_ms(save_and_compile_rule)
    print(f"  {'save a rule, publish and compile':46}{duration_ms:7.0f} ms")


def print_command_durations(site):
    def print_duration(label, arguments, *, repetitions=3):
        run_command = partial(site.run_command, *arguments)
        duration_ms = measure_median_ms(run_command, repetitions=repetitions)
        print(f"  {'manage.py ' + label:46}{duration_ms:7.0f} ms", flush=True)

    rules_file = site.directory / "rules.toml"
    rules_file.write_text(site.run_command("rules", "export").stdout)
    commands = [
        "check",
        "maintenance status",
        "limits list",
        "throttled --since 7d",
        "rules export",
    ]
    for command in commands:
        print_duration(command, command.split())
    print_duration("rules diff", ["rules", "diff", rules_file])
    rules_file.write_text(rules_file.read_text().replace("9/m", "8/m"))
    print_duration("rules apply, every rule changed", ["rules", "apply", rules_file], repetitions=1)


def report_durations(title, *, row_count, rule_count, database=None):
    with create_temporary_site(settings={}, database=database) as site:
        site.migrate()
        site.create_operator()
        call_in_site(site, populate_database, row_count=row_count, rule_count=rule_count)
        override_count = OVERRIDES_PER_RULE * rule_count
        print(f"\n{title}, {row_count:,} rows, {rule_count:,} rules, {override_count:,} overrides")
        print("  " + call_in_site(site, print_page_durations))
        print_command_durations(site)


def report_import_time():
    # pip compiles bytecode at install time, so compilation is not part of the import.
    compileall.compile_dir(ROOT / "ra_django", quiet=1)
    command = [sys.executable, "-c", IMPORT_TIME_SCRIPT]
    duration_ms = median(float(subprocess.check_output(command)) for _ in range(7))
    print(f"\nImporting the app and its middleware: {duration_ms:.0f} ms")


def main():
    report_durations("SQLite", row_count=1000, rule_count=10)
    report_durations("SQLite", row_count=10**6, rule_count=1000)
    with Postgres() as postgres:
        report_durations(
            "PostgreSQL", row_count=10**6, rule_count=1000, database=postgres.database_settings
        )
    report_import_time()


if __name__ == "__main__":
    main()
