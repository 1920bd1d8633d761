"""The fault drill: three hosts behind nginx, under load, while stores and workers fail."""

import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from bench.comparison import Contender, start_worker
from bench.quota_drill import SMALL_QUOTA, run_quota_drill
from bench.sites import build_ra_django_settings
from bench.workload import Workload
from tests.harness.app_servers import AppServer, Gunicorn, Uvicorn
from tests.harness.http_client import send_http_request
from tests.harness.services import Nginx, Postgres, Redis
from tests.harness.sites import Site

SERVER_CONFIGS = {"a": Gunicorn(workers=2), "b": Gunicorn(workers=2), "c": Uvicorn(workers=2)}
WORKER_COUNT = sum(config.workers for config in SERVER_CONFIGS.values())
SENDER_THREAD_COUNT = 6
# The senders switch to a new API key at this interval, and far exceed each key's quota.
KEY_INTERVAL_SECONDS = 1
QUOTA_PER_KEY = 50
# After the store recovers, each worker keeps using its fallback until its next probe.
RECOVERY_SECONDS = 2.5
MAX_LOAD_SECONDS = 180
MAX_MIDDLEWARE_SECONDS = 0.25
# The documented maximum of per-client event rows, for each worker and minute.
MAX_CLIENT_ROWS_PER_MINUTE = 1000
FLOOD_CLIENT_COUNT = 10**6

failed_checks = []


@dataclass(frozen=True, kw_only=True)
class RequestResult:
    # Like every time in this module, in seconds since the load started.
    sent_at: float
    key_index: int
    # 0 (a connection error) or 502 if the worker was killed during the request.
    status: int
    middleware_seconds: float


@dataclass(frozen=True, kw_only=True)
class Outage:
    start: float
    end: float


class FaultLog:
    """Injects faults, and records when the shared store was down and when workers were killed."""

    def __init__(self, started_at):
        self._started_at = started_at
        self.outages = []
        self.kill_times = []

    def _get_elapsed_seconds(self):
        return time.monotonic() - self._started_at

    def kill_one_worker(self, server):
        worker_pid = int(server.get("/healthz").headers["X-Worker"])
        os.kill(worker_pid, signal.SIGKILL)
        self.kill_times.append(self._get_elapsed_seconds())
        time.sleep(3)

    def interrupt_store(self, *, stop, restore, kill_worker_of=None):
        """Make the store unavailable for 4 seconds, or while one worker of a server is killed."""
        start = self._get_elapsed_seconds()
        stop()
        if kill_worker_of:
            self.kill_one_worker(kill_worker_of)
        else:
            time.sleep(4)
        restore()
        self.outages.append(Outage(start=start, end=self._get_elapsed_seconds() + RECOVERY_SECONDS))
        time.sleep(6)


def inject_redis_store_faults(faults, *, redis, postgres, servers):
    faults.interrupt_store(stop=redis.kill, restore=redis.start)
    faults.interrupt_store(stop=redis.suspend, restore=redis.resume)
    faults.kill_one_worker(servers[0])

    postgres.stop()
    time.sleep(3)
    faults.kill_one_worker(servers[1])
    faults.interrupt_store(stop=redis.suspend, restore=redis.resume)
    postgres.start()

    faults.kill_one_worker(servers[2])
    postgres.suspend_with_children()
    time.sleep(4)
    postgres.resume_with_children()


def inject_database_store_faults(faults, *, postgres, servers):
    shutdown = {"stop": postgres.stop, "restore": postgres.start}
    suspension = {"stop": postgres.suspend_with_children, "restore": postgres.resume_with_children}
    faults.interrupt_store(**shutdown)
    faults.kill_one_worker(servers[0])
    faults.interrupt_store(**suspension)
    faults.interrupt_store(**shutdown, kill_worker_of=servers[1])
    faults.interrupt_store(**suspension, kill_worker_of=servers[2])


def send_keyed_request(port, *, sent_at):
    key_index = int(sent_at / KEY_INTERVAL_SECONDS)
    status = 0
    middleware_seconds = 0.0
    with suppress(OSError, HTTPException):
        response = send_http_request(port, headers={"X-Key": str(key_index)})
        status = response.status
        middleware_seconds = float(response.headers.get("X-Duration", 0))
    return RequestResult(
        sent_at=sent_at, key_index=key_index, status=status, middleware_seconds=middleware_seconds
    )


@contextmanager
def generate_load(port, *, started_at):
    """Send requests from several threads, and yield the list that collects their results."""
    results = []
    stop_event = threading.Event()

    def send_until_stopped():
        while not stop_event.is_set():
            elapsed_seconds = time.monotonic() - started_at
            if elapsed_seconds >= MAX_LOAD_SECONDS:
                return
            results.append(send_keyed_request(port, sent_at=elapsed_seconds))
            time.sleep(0.01)

    threads = [threading.Thread(target=send_until_stopped) for _ in range(SENDER_THREAD_COUNT)]
    for thread in threads:
        thread.start()
    try:
        yield results
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def report_check(description, *, passed):
    print(f"{'ok    ' if passed else 'FAILED'} {description}", flush=True)
    if not passed:
        failed_checks.append(description)


def get_failed_requests(results):
    return [result for result in results if result.status not in (200, 429)]


def check_errors(results, faults):
    """Only requests that were in progress in a killed worker may fail."""

    def is_explained_by_kill(result):
        is_near_kill = any(abs(result.sent_at - kill_time) < 1 for kill_time in faults.kill_times)
        return result.status in (0, 502) and is_near_kill

    failed_requests = get_failed_requests(results)
    kill_count = len(faults.kill_times)
    report_check(
        f"no 500; {len(failed_requests)} requests died with the {kill_count} killed workers",
        passed=all(is_explained_by_kill(result) for result in failed_requests),
    )


def check_latency(results):
    slowest = max(results, key=lambda result: result.middleware_seconds)
    report_check(
        f"the longest hold: {slowest.middleware_seconds:.3f} s, at {slowest.sent_at:.1f} s",
        passed=slowest.middleware_seconds <= MAX_MIDDLEWARE_SECONDS,
    )


def check_quota_accuracy(results, faults):
    """Each key that no fault affected must be admitted exactly QUOTA_PER_KEY times."""
    keys_with_errors = {result.key_index for result in get_failed_requests(results)}

    def is_affected_by_fault(key_index):
        start = key_index * KEY_INTERVAL_SECONDS
        # A key's last requests may still be in progress after its interval.
        end = start + KEY_INTERVAL_SECONDS + 0.3
        overlaps_outage = any(
            start < outage.end and outage.start < end for outage in faults.outages
        )
        return overlaps_outage or key_index in keys_with_errors

    response_counts = Counter(result.key_index for result in results if result.status in (200, 429))
    admitted_counts = Counter(result.key_index for result in results if result.status == 200)
    checked_keys = [
        key_index
        for key_index, response_count in response_counts.items()
        if response_count > QUOTA_PER_KEY and not is_affected_by_fault(key_index)
    ]
    incorrect_counts = {
        key_index: admitted_counts[key_index]
        for key_index in checked_keys
        if admitted_counts[key_index] != QUOTA_PER_KEY
    }
    report_check(
        f"exactly {QUOTA_PER_KEY} admitted in {len(checked_keys)} spans {incorrect_counts or ''}",
        passed=len(checked_keys) > 15 and not incorrect_counts,
    )


def check_recorded_refusals(results, faults, *, recorded_count):
    """A killed worker may lose its share of the last two seconds of refusals."""
    refusal_times = [result.sent_at for result in results if result.status == 429]
    refusals_before_kills = sum(
        kill_time - 2 <= sent_at <= kill_time
        for kill_time in faults.kill_times
        for sent_at in refusal_times
    )
    max_lost_count = refusals_before_kills // WORKER_COUNT
    # A failed request may have been recorded as a refusal before its worker was killed.
    max_extra_count = len(get_failed_requests(results))
    lost_count = len(refusal_times) - recorded_count
    report_check(
        f"the dashboard has {recorded_count} of {len(refusal_times)} refusals"
        f" (up to {max_lost_count} may be lost)",
        passed=-max_extra_count <= lost_count <= max_lost_count,
    )


def run_drill(*, use_redis):
    print("\nwith redis" if use_redis else "\nwithout redis")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        redis = stack.enter_context(Redis())
        postgres = stack.enter_context(Postgres())
        settings = {
            "RA_DJANGO": {"STORE": redis.url} if use_redis else {},
            "SECRET_KEY": str(directory),
        }
        sites = [
            Site(directory / host_name, database=postgres.database_settings, **settings)
            for host_name in SERVER_CONFIGS
        ]
        sites[0].migrate().create_rate_limit(f"{QUOTA_PER_KEY}/h", key="header:X-Key")
        servers = [
            stack.enter_context(AppServer(site, config))
            for site, config in zip(sites, SERVER_CONFIGS.values(), strict=True)
        ]
        nginx = stack.enter_context(Nginx(*servers))

        started_at = time.monotonic()
        faults = FaultLog(started_at)
        with generate_load(nginx.port, started_at=started_at) as results:
            time.sleep(4)
            if use_redis:
                inject_redis_store_faults(faults, redis=redis, postgres=postgres, servers=servers)
            else:
                inject_database_store_faults(faults, postgres=postgres, servers=servers)
            time.sleep(4)
        time.sleep(3)  # Let the workers flush their event buffers.
        recorded_count = sites[0].get_refusal_count()

    status_counts = Counter(result.status for result in results)
    print(f"{len(results)} requests in {results[-1].sent_at:.0f} s: {dict(status_counts)}")
    check_errors(results, faults)
    check_latency(results)
    check_quota_accuracy(results, faults)
    check_recorded_refusals(results, faults, recorded_count=recorded_count)


@contextmanager
def flood_worker(label, *, expected_status, **rules):
    """Send a million distinct clients through one worker, check its memory, and yield its Site."""
    workload = Workload(
        client_count=2 * FLOOD_CLIENT_COUNT, warm_up_requests=FLOOD_CLIENT_COUNT, **rules
    )
    with start_worker(Contender(settings=build_ra_django_settings(), workload=workload)) as worker:
        result = worker.warm_up_result
        has_expected_statuses = result.status_counts == {str(expected_status): FLOOD_CLIENT_COUNT}
        report_check(
            f"a million clients {label}: {result.memory_growth_mb:.0f} MB more",
            passed=result.memory_growth_mb < 50 and has_expected_statuses,
        )
        yield worker.site


def run_floods():
    with flood_worker("admitted", expected_status=200, limits=[{"rate": "1/h"}]):
        pass

    started_at = time.monotonic()
    with flood_worker("refused", expected_status=503, windows=[{}]) as site:
        time.sleep(2)  # Let the worker flush its event buffer.
        row_count = int(site.run_python("print(ThrottledRequest.objects.count())"))
        minute_count = int(time.monotonic() - started_at) // 60 + 2
        max_row_count = (MAX_CLIENT_ROWS_PER_MINUTE + 2) * minute_count
        refusal_count = site.get_refusal_count()
        # The worker sends one batch of 1000 before the measured requests.
        report_check(
            f"{refusal_count} refusals in {row_count} rows",
            passed=row_count <= max_row_count and refusal_count == FLOOD_CLIENT_COUNT + 1000,
        )


def check_quotas():
    print("\nquotas")
    result = run_quota_drill()
    report_check(
        f"{result.served_count} requests served; {result.counted_in_database} counted in the"
        f" database and {result.counted_in_store} in Redis",
        passed=result.served_count == result.counted_in_database <= result.counted_in_store,
    )
    report_check(
        f"{result.small_quota_served_count} served under a quota of {SMALL_QUOTA}",
        passed=result.small_quota_served_count == SMALL_QUOTA,
    )
    report_check(f"{result.error_count} errors", passed=not result.error_count)


def main():
    run_drill(use_redis=True)
    run_drill(use_redis=False)
    check_quotas()
    run_floods()
    sys.exit(1 if failed_checks else 0)


if __name__ == "__main__":
    main()
