"""How evenly clients that follow Retry-After return, after a window and under a rate limit.

The argument `jobs` selects the rate limit benchmark only.
"""

import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import median

from bench.sites import call_in_site, create_temporary_site
from bench.workload import format_ipv4_address
from tests.harness.app_servers import AppServer, Gunicorn
from tests.harness.services import Redis

CLIENT_COUNT = 10_000
WINDOW_END = datetime(2030, 1, 1, tzinfo=UTC)
ARRIVAL_PERIOD_SECONDS = 600
JOB_COUNT = 100
MAX_ATTEMPTS = 30


@dataclass(frozen=True, kw_only=True)
class JobsResult:
    duration_seconds: float
    refusals_per_job: float


def print_retry_timestamps(spread):
    """Simulate clients that arrive evenly before WINDOW_END, and print when each would retry."""
    import time_machine
    from django.core.management import call_command
    from django.test import Client
    from django.test.utils import setup_test_environment

    from ra_django.models import MaintenanceWindow

    call_command("migrate", verbosity=0)
    setup_test_environment()
    MaintenanceWindow.objects.create(name="w", ends_at=WINDOW_END, spread=spread)
    client = Client()
    first_arrival = WINDOW_END.timestamp() - ARRIVAL_PERIOD_SECONDS
    with time_machine.travel(0.0, tick=False) as clock:
        for index in range(CLIENT_COUNT):
            arrival = first_arrival + ARRIVAL_PERIOD_SECONDS * index / CLIENT_COUNT
            clock.move_to(arrival)
            response = client.get("/a/", REMOTE_ADDR=format_ipv4_address(index))
            print(arrival + int(response["Retry-After"]))


def measure_peak_retries_per_second(spread):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    with create_temporary_site(settings={}, database=database) as site:
        output = call_in_site(site, print_retry_timestamps, spread=spread)
    retry_timestamps = [float(line) for line in output.split()]
    assert min(retry_timestamps) >= WINDOW_END.timestamp()
    return max(Counter(int(timestamp) for timestamp in retry_timestamps).values())


def retry_until_admitted(server):
    """Repeat one request as Retry-After directs, and return the number of refusals."""
    for refusal_count in range(MAX_ATTEMPTS):
        response = server.get()
        if response.status == 200:
            return refusal_count
        time.sleep(int(response.headers["Retry-After"]))
    raise AssertionError(f"A job was refused {MAX_ATTEMPTS} times.")


def run_concurrent_jobs(server):
    started_at = time.monotonic()
    with ThreadPoolExecutor(max_workers=JOB_COUNT) as executor:
        refusal_count = sum(executor.map(retry_until_admitted, [server] * JOB_COUNT))
    return JobsResult(
        duration_seconds=time.monotonic() - started_at, refusals_per_job=refusal_count / JOB_COUNT
    )


def report_jobs(store_name, *, store_url):
    results = []
    with create_temporary_site({"RA_DJANGO": {"STORE": store_url}}) as site:
        site.migrate().create_rate_limit("10/s")
        with AppServer(site, Gunicorn(workers=4)) as server:
            for _ in range(10):
                time.sleep(1.5)  # Let the previous run's requests leave the one-second period.
                results.append(run_concurrent_jobs(server))
    durations = [result.duration_seconds for result in results]
    refusals = [result.refusals_per_job for result in results]
    print(
        f"{JOB_COUNT} jobs, {store_name}: {median(durations):.1f} s (worst {max(durations):.1f}),"
        f" {median(refusals):.2f} refusals a job (worst {max(refusals):.2f})"
    )


def main():
    if sys.argv[1:] != ["jobs"]:
        for spread in (60, 0):
            peak = measure_peak_retries_per_second(spread)
            print(f"Spread {spread:2} s: {peak} of {CLIENT_COUNT} in the busiest second")
    with Redis() as redis:
        report_jobs("embedded", store_url="")
        report_jobs("Redis", store_url=redis.url)


if __name__ == "__main__":
    main()
