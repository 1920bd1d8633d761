"""Workers prefetch a busy counter's quota in batches, without changing who is admitted."""

import random
from bisect import bisect_right

import pytest

from ra_django.engine.counters import get_reservations, is_refused
from ra_django.log import active_failures
from ra_django.rules.durations import DAY
from ra_django.stores.factory import StoreBuilder
from ra_django.stores.memory import MemoryStore
from tests.harness.fake_scheduler import FakeScheduler
from tests.stores.helpers import create_request, peek_remaining

HIGH_LIMIT = 10**6


class FakeRemoteStore(MemoryStore):
    """Counts its calls, and fails them while `is_failing` is set."""

    def __init__(self, *, supports_prefetch):
        super().__init__()
        self.supports_prefetch = supports_prefetch
        self.call_count = 0
        self.is_failing = False

    def consume_quota(self, requests, **options):
        self._record_call()
        return super().consume_quota(requests, **options)

    def refund_quota(self, reservations):
        self._record_call()
        super().refund_quota(reservations)

    def consume_directly(self, request):
        """Consume as a worker outside the test would, without adding to `call_count`."""
        super().consume_quota([request])

    def get_used_quota(self, request):
        """Return the consumed quota, which includes the unused part of every batch."""
        (result,) = super().consume_quota([request], peek=True)
        return result.used

    def _record_call(self):
        self.call_count += 1
        if self.is_failing:
            raise ConnectionError


class WorkerPool:
    """Simulated workers, each with its own decorators around one remote store."""

    def __init__(self, clock, *, worker_count, supports_prefetch=True):
        self.scheduler = FakeScheduler(clock)
        self.remote = FakeRemoteStore(supports_prefetch=supports_prefetch)
        self.workers = [
            StoreBuilder(embedded=MemoryStore(), scheduler=self.scheduler).build_stores(
                shared=self.remote
            )
            for _ in range(worker_count)
        ]
        self._rng = random.Random(worker_count)

    def consume_quota(self, *requests, interval=0.001, worker=None):
        """After `interval` seconds, consume `requests` in `worker`, or in a random one."""
        self.scheduler.sleep(interval)
        worker = worker or self._rng.choice(self.workers)
        return worker.main.consume_quota(requests)

    def send_requests(self, *requests, times, interval=0.001):
        """Call `consume_quota` repeatedly, and return how many calls were admitted."""
        return sum(
            not is_refused(self.consume_quota(*requests, interval=interval)) for _ in range(times)
        )


@pytest.fixture
def pool(clock):
    return WorkerPool(clock, worker_count=1)


def create_daily_request(*, limit, **fields):
    return create_request(limit=limit, period=DAY, **fields)


def test_a_busy_counter_rarely_calls_the_store_and_refunds_unused_quota(clock):
    pool = WorkerPool(clock, worker_count=4)
    request = create_daily_request(limit=HIGH_LIMIT)
    assert pool.send_requests(request, times=4000) == 4000
    assert pool.remote.call_count < 4000 / 20
    assert pool.remote.get_used_quota(request) > 4000
    pool.scheduler.sleep(0.08)
    assert pool.remote.get_used_quota(request) == 4000


@pytest.mark.parametrize(
    ("fields", "interval"),
    [
        pytest.param({"limit": 999}, 0.001, id="low-limit"),
        pytest.param({"limit": HIGH_LIMIT}, 0.04, id="infrequent-requests"),
        pytest.param({"limit": HIGH_LIMIT, "dry_run_group": "rule"}, 0.001, id="dry-run"),
        pytest.param({"limit": HIGH_LIMIT, "is_cacheable": False}, 0.001, id="lease"),
    ],
)
def test_every_request_for_an_ineligible_counter_reaches_the_store(pool, fields, interval):
    request = create_daily_request(**fields)
    for request_count in range(1, 101):
        pool.consume_quota(request, interval=interval)
        assert pool.remote.call_count == request_count
        assert pool.remote.get_used_quota(request) == request_count


def test_every_request_reaches_a_store_that_does_not_support_prefetch(clock):
    pool = WorkerPool(clock, worker_count=1, supports_prefetch=False)
    assert pool.send_requests(create_daily_request(limit=HIGH_LIMIT), times=100) == 100
    assert pool.remote.call_count == 100


@pytest.mark.parametrize("worker_count", [1, 4, 40])
@pytest.mark.parametrize("limit", [1000, 5000])
@pytest.mark.parametrize("interval", [0.00005, 0.002])
def test_a_burst_gets_the_whole_quota_before_the_first_refusal(
    clock, worker_count, limit, interval
):
    pool = WorkerPool(clock, worker_count=worker_count)
    request = create_daily_request(limit=limit)
    assert pool.send_requests(request, times=limit, interval=interval) == limit
    assert pool.send_requests(request, times=50, interval=interval) == 0


@pytest.mark.parametrize(
    ("seed", "has_refunds"), [(0, True), (1, False), (2, True), (3, False)], ids=str
)
def test_no_window_exceeds_the_limit_with_or_without_refunds(clock, seed, has_refunds):
    pool = WorkerPool(clock, worker_count=4)
    rng = random.Random(seed)
    period = 2
    requests = [create_request(limit=2000, period=period, cost=cost) for cost in (1, 1, 1, 3)]
    timestamps = []  # one for each unit of admitted cost
    for _ in range(60):
        interval = rng.choice([0.0001, 0.0005, 0.003])
        active_workers = rng.sample(pool.workers, rng.randint(1, 4))
        for _ in range(200):
            request = rng.choice(requests)
            worker = rng.choice(active_workers)
            if not is_refused(pool.consume_quota(request, interval=interval, worker=worker)):
                timestamps += [pool.scheduler.clock()] * request.cost
        if not has_refunds:
            pool.scheduler.stop_all_tasks()

    peak_window_cost = max(
        bisect_right(timestamps, window_start + period - 1e-5) - index
        for index, window_start in enumerate(timestamps)
    )
    assert 1900 < peak_window_cost <= 2000


def test_prefetched_quota_counts_for_a_whole_period_after_it_is_used(pool):
    request = create_request(limit=10_000, period=10)
    pool.send_requests(request, times=45)
    initial_call_count = pool.remote.call_count
    assert pool.send_requests(request, times=3, interval=0.02) == 3
    assert pool.remote.call_count == initial_call_count
    # The batch expires more than a period from now, which must not look like a clock step.
    pool.remote.consume_directly(request)
    pool.scheduler.sleep(9.999)
    assert pool.remote.get_used_quota(request) >= 4


@pytest.mark.parametrize(
    ("worker_count", "limit", "period"), [(1, 1000, 1), (4, 4000, 1), (16, 6000, 5)]
)
def test_a_steady_client_at_90_percent_of_the_rate_is_never_refused(
    clock, worker_count, limit, period
):
    pool = WorkerPool(clock, worker_count=worker_count)
    request = create_request(limit=limit, period=period)
    request_count = limit * 3
    interval = period / limit / 0.9
    assert pool.send_requests(request, times=request_count, interval=interval) == request_count
    assert pool.remote.call_count < request_count


def test_a_single_worker_reports_the_exact_remaining_quota(pool):
    request = create_daily_request(limit=5000)
    remaining_quotas = [pool.consume_quota(request)[0].remaining for _ in range(300)]
    assert remaining_quotas == list(range(4999, 4699, -1))
    assert peek_remaining(pool.workers[0].main, request) == 4700


def test_a_request_that_another_limit_refuses_consumes_nothing_from_the_batch(pool):
    site_request = create_daily_request(limit=HIGH_LIMIT)
    for client_index in range(210):
        client_request = create_daily_request(limit=1, client=f"ip:{client_index}")
        assert not is_refused(pool.consume_quota(site_request, client_request))
        assert is_refused(pool.consume_quota(site_request, client_request))
    assert pool.remote.get_used_quota(site_request) > 210
    pool.scheduler.sleep(1)
    assert pool.remote.get_used_quota(site_request) == 210


def test_a_worker_refunds_its_batch_to_admit_a_large_cost(pool):
    request = create_daily_request(limit=2000)
    pool.send_requests(request, times=100)
    assert pool.remote.get_used_quota(request) > 100
    assert pool.send_requests(create_daily_request(limit=2000, cost=1900), times=1) == 1


def test_a_request_is_admitted_when_a_batch_would_exceed_the_remaining_quota(pool):
    request = create_daily_request(limit=2000)
    pool.send_requests(request, times=9)
    pool.remote.consume_directly(create_daily_request(limit=2000, cost=1988))
    assert pool.send_requests(request, times=9) == 3


def test_a_refund_a_lowered_limit_and_a_reset_take_effect_immediately(pool):
    store = pool.workers[0].main
    request = create_daily_request(limit=HIGH_LIMIT)
    pool.send_requests(request, times=1100)
    store.refund_quota(get_reservations(pool.consume_quota(request)))
    assert peek_remaining(store, request) == HIGH_LIMIT - 1100

    pool.send_requests(request, times=50)
    assert pool.send_requests(create_daily_request(limit=1000), times=1) == 0

    pool.send_requests(request, times=50)
    store.reset_counters([request])
    pool.send_requests(request, times=5)
    pool.scheduler.sleep(1)
    assert pool.remote.get_used_quota(request) == 5


def test_flush_refunds_unused_quota(pool):
    (worker,) = pool.workers
    request = create_daily_request(limit=HIGH_LIMIT)
    pool.send_requests(request, times=100)
    worker.main.flush_refunds(timeout=1)
    assert pool.remote.get_used_quota(request) == 100


def test_a_store_failure_while_a_batch_is_held_refuses_no_request(pool):
    request = create_daily_request(limit=HIGH_LIMIT)
    pool.send_requests(request, times=100)
    pool.remote.is_failing = True
    pool.scheduler.sleep(1)
    assert pool.send_requests(request, times=100) == 100
    assert active_failures.keys() == {"batch", "memory-store"}
