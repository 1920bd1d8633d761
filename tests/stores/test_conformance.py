"""The behaviour that all back ends share, tested against real servers."""

import random
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import redis
from django.db.utils import ConnectionHandler

from ra_django.engine.counters import Reservation, RetryMode, is_refused
from ra_django.rules.durations import DAY
from ra_django.stores.database import DatabaseStore
from ra_django.stores.database_session import TABLE
from ra_django.stores.django_cache import CacheStore
from ra_django.stores.lmdb import EmbeddedStore
from ra_django.stores.memory import MemoryStore
from ra_django.stores.redis import RedisStore
from ra_django.stores.redis_discovery import RedisDiscovery
from ra_django.stores.sliding_window import StaleLogError
from ra_django.tasks import Scheduler
from tests.harness.processes import wait_until
from tests.harness.services import MariaDB, Memcached, Postgres, Redis
from tests.harness.sites import Site
from tests.stores.helpers import (
    REFUSED,
    consume_all,
    consume_one,
    consume_repeatedly,
    create_request,
    peek_remaining,
)
from tests.stores.reference_model import LogEntry, ReferenceModel

LOCAL_BACKENDS = ("memory", "embedded")
REMOTE_SLIDING_WINDOW_BACKENDS = ("redis", "postgresql", "mariadb")
START_TIME = 1.8e9
EPSILON = 1e-5  # seconds; more than the rounding error of a timestamp


def parametrize_store(*backends):
    """Run a test once for each of `backends`, which the `store` fixture creates."""
    parameters = [
        pytest.param(backend, marks=() if backend in LOCAL_BACKENDS else pytest.mark.servers)
        for backend in backends
    ]
    return pytest.mark.parametrize("store", parameters, indirect=True)


sliding_window_stores = parametrize_store(*LOCAL_BACKENDS, *REMOTE_SLIDING_WINDOW_BACKENDS)
all_stores = parametrize_store(*LOCAL_BACKENDS, *REMOTE_SLIDING_WINDOW_BACKENDS, "memcached")


@pytest.fixture(scope="module")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture(scope="module")
def memcached_server():
    with Memcached() as server:
        yield server


@pytest.fixture(scope="module")
def postgresql_server(tmp_path_factory):
    with Postgres() as server:
        Site(tmp_path_factory.mktemp("site"), server.database_settings).migrate()
        yield server


@pytest.fixture(scope="module")
def mariadb_server(tmp_path_factory):
    with MariaDB() as server:
        Site(tmp_path_factory.mktemp("site"), server.database_settings).migrate()
        yield server


def get_test_time():
    """Replaces a server's clock. It looks up `time.time` on each call, since tests patch it."""
    return time.time()


def create_redis_store(server, *, namespace, clock=None):
    pool = redis.ConnectionPool.from_url(server.url)
    return RedisStore(RedisDiscovery(lambda: [pool]), namespace, Scheduler(), clock=clock)


def create_empty_database_store(server, monkeypatch):
    connections = ConnectionHandler({"default": server.database_settings})
    monkeypatch.setattr("ra_django.stores.database_session.connections", connections)
    with connections["default"].cursor() as cursor:
        cursor.execute(f"DELETE FROM {TABLE}")
    connections.close_all()
    store = DatabaseStore(
        "default", value_store=MemoryStore(), scheduler=Scheduler(), clock=get_test_time
    )
    store.check_health()  # connects
    return store


@pytest.fixture
def store(request, tmp_path, settings, monkeypatch, start_server, django_db_blocker):
    namespace = secrets.token_hex(4)
    # A pause of this large process must not cause a timeout. The outage tests cover timeouts.
    for module in ("database", "connection_pool"):
        monkeypatch.setattr(f"ra_django.stores.{module}.get_store_timeout", lambda _since: 10)
    match request.param:
        case "memory":
            backend = MemoryStore()
        case "embedded":
            backend = EmbeddedStore(namespace, parent_directory=str(tmp_path), megabytes=1)
        case "redis":
            server = request.getfixturevalue("redis_server")
            backend = create_redis_store(server, namespace=namespace, clock=get_test_time)
        case "memcached":
            server = request.getfixturevalue("memcached_server")
            settings.CACHES = {**settings.CACHES, "counts": server.cache_settings}
            backend = CacheStore("counts", namespace, sliding_window_store=MemoryStore())
        case database_name:
            server = request.getfixturevalue(f"{database_name}_server")
            start_server(django_db_blocker.unblock())
            backend = create_empty_database_store(server, monkeypatch)
    yield backend
    backend.close()


def create_sliding_request(**fields):
    """Create a request that even the cache store counts in a sliding window."""
    return create_request(supports_fixed_window=False, **fields)


def get_result(store, request):
    """Consume `request`, and return its CounterResult."""
    return store.consume_quota([request])[0]


def reserve_quota(store, request):
    return get_result(store, request).get_reservation()


@all_stores
def test_each_client_has_its_own_quota_and_a_peek_consumes_none(store, clock):
    ann_request = create_request(limit=2, period=60, client="ann")
    bob_request = create_request(limit=2, period=60, client="bob")
    assert peek_remaining(store, ann_request) == 2
    assert consume_repeatedly(store, ann_request, times=3) == [1, 0, REFUSED]
    assert consume_all(store, [ann_request, bob_request], peek=True) == [REFUSED, 2]
    store.reset_counters([ann_request])
    assert consume_one(store, ann_request) == 1


@all_stores
def test_client_keys_with_special_characters_do_not_collide(store, clock):
    clients = ["ann", "ann\ud800", "ann\udfff", "ann?", "ann;", "a b\r\n\0", "é" * 9000]
    requests = [create_request(limit=2, period=60, client=client) for client in clients]
    assert [consume_one(store, request) for request in requests] == [1] * 7
    assert [consume_one(store, request) for request in requests] == [0] * 7


@all_stores
@pytest.mark.parametrize("periods", [(1,), (60,), (10, 3600)])
def test_a_retry_after_the_reported_wait_is_admitted(store, clock, periods):
    requests = [
        create_request(limit=limit, period=period) for limit, period in enumerate(periods, start=2)
    ]
    for _ in range(8):
        clock.shift(0.3)
        results = store.consume_quota(requests)
        while not is_refused(results):
            results = store.consume_quota(requests)
        wait_seconds = max(result.wait_seconds for result in results if not result.has_capacity)
        clock.shift(wait_seconds + EPSILON)
        assert REFUSED not in consume_all(store, requests)


@all_stores
def test_concurrent_threads_admit_exactly_the_limit(store, clock):
    requests = [create_request(limit=100, period=3600) for _ in range(400)]
    with ThreadPoolExecutor(max_workers=8) as executor:
        outcomes = list(executor.map(lambda request: consume_one(store, request), requests))
    remaining_quotas = [outcome for outcome in outcomes if outcome != REFUSED]
    assert sorted(remaining_quotas) == list(range(100))


@all_stores
def test_a_request_waits_until_there_is_capacity_for_its_whole_cost(store, clock):
    request = create_sliding_request(limit=10, period=60)
    for _ in range(3):
        consume_one(store, replace(request, cost=3))
        clock.shift(10)
    result = get_result(store, replace(request, cost=5))
    assert not result.has_capacity
    assert result.remaining == 1
    assert result.wait_seconds == 40
    assert result.expires_at == 0
    assert consume_one(store, request) == 0


@all_stores
def test_a_refund_removes_only_its_own_entry(store, clock):
    request = create_sliding_request(limit=2, period=60)
    first_reservation = reserve_quota(store, request)
    clock.shift(30)
    second_reservation = reserve_quota(store, request)
    refused_reservation = reserve_quota(store, request)
    store.refund_quota([first_reservation, refused_reservation])
    assert peek_remaining(store, request) == 1
    consume_one(store, request)
    assert get_result(store, request).wait_seconds == 60

    clock.shift(60)  # `second_reservation` expires
    consume_one(store, request)
    store.refund_quota([second_reservation])
    assert peek_remaining(store, request) == 1


@all_stores
def test_a_cost_can_be_refunded_in_parts(store, clock):
    request = create_sliding_request(limit=100, period=60, cost=10)
    reservation = reserve_quota(store, request)
    store.refund_quota([replace(reservation, cost=4)])
    assert peek_remaining(store, request) == 94
    store.refund_quota([replace(reservation, cost=6)])
    assert peek_remaining(store, request) == 100


@all_stores
def test_concurrent_refunds_leave_exactly_the_unrefunded_cost(store, clock):
    request = create_sliding_request(limit=1000, period=3600, cost=2)

    def consume_and_refund_three_in_four(index):
        reservation = reserve_quota(store, request)
        store.refund_quota([reservation] if index % 4 else [])

    with ThreadPoolExecutor(max_workers=8) as executor:
        list(executor.map(consume_and_refund_three_in_four, range(400)))
    assert peek_remaining(store, request) == 800


@all_stores
def test_a_fixed_window_refusal_consumes_no_sliding_window_quota(store, clock):
    fixed_request = create_request(limit=1, period=60)
    sliding_request = create_sliding_request(limit=9, period=60, counter="other", cost=3)
    requests = [fixed_request, sliding_request]
    assert REFUSED not in consume_all(store, requests)
    assert REFUSED in consume_all(store, requests)
    assert REFUSED in consume_all(store, requests)
    assert peek_remaining(store, sliding_request) == 6


@all_stores
@pytest.mark.parametrize("supports_fixed_window", [True, False])
def test_a_zero_cost_requires_capacity_but_consumes_none(store, clock, supports_fixed_window):
    zero_cost_request = create_request(
        limit=1, period=60, cost=0, supports_fixed_window=supports_fixed_window
    )
    other_request = create_sliding_request(limit=9, period=60, counter="other")
    requests = [zero_cost_request, other_request]
    assert consume_all(store, requests) == [1, 8]
    assert consume_all(store, requests) == [1, 7]
    consume_one(store, replace(zero_cost_request, cost=1))
    assert consume_all(store, requests)[0] == REFUSED
    assert peek_remaining(store, other_request) == 7


@all_stores
def test_a_ttl_expires_an_entry_before_the_period_ends(store, clock):
    request = create_sliding_request(limit=1, period=3600, ttl=10)
    admitted_result = get_result(store, request)
    refused_result = get_result(store, request)
    assert admitted_result.wait_seconds == 10
    assert refused_result.wait_seconds == 10
    clock.shift(10)
    assert consume_one(store, request) == 0


@all_stores
def test_a_log_is_restored_only_over_one_with_a_lower_total(store, clock):
    ann_request = create_sliding_request(limit=5, period=DAY, client="ann")
    bob_request = create_sliding_request(limit=5, period=DAY, client="bob")
    consume_one(store, replace(ann_request, cost=3))
    consume_one(store, bob_request)
    ann_log, bob_log = store.log_store.read_logs([ann_request.name, bob_request.name])
    store.log_store.restore_logs({ann_request.name: bob_log, bob_request.name: ann_log})
    assert consume_all(store, [ann_request, bob_request], peek=True) == [2, 2]


@sliding_window_stores
def test_a_missing_log_is_stale_and_nothing_is_consumed(store, clock):
    other_request = create_sliding_request(limit=5, period=60)
    request = create_sliding_request(limit=5, period=DAY)
    with pytest.raises(StaleLogError):
        store.consume_quota([other_request, request], require_current=[request])
    assert consume_all(store, [other_request, request]) == [4, 4]
    assert store.consume_quota([request], require_current=[request])[0].remaining == 3


@parametrize_store(*LOCAL_BACKENDS, "redis")
def test_an_invalidated_log_is_stale_until_it_is_consumed_from_or_exhausted(store, clock):
    request = create_sliding_request(limit=3, period=DAY)
    consume_one(store, request)
    clock.shift(1)
    store.invalidate_logs()
    clock.shift(1)
    with pytest.raises(StaleLogError):
        store.consume_quota([request], require_current=[request])

    consume_one(store, request)
    assert store.consume_quota([request], require_current=[request])[0].remaining == 0

    store.invalidate_logs()
    assert not store.consume_quota([request], require_current=[request])[0].has_capacity


@all_stores
def test_a_cost_uses_the_same_allowance_as_a_single_request(store, clock):
    request = create_request(limit=6, period=DAY)
    assert consume_one(store, request) == 5
    assert consume_one(store, replace(request, cost=3)) == 2
    assert consume_one(store, replace(request, cost=3)) == REFUSED
    assert consume_one(store, request) == 1


@all_stores
def test_binary_values_are_returned_unchanged(store):
    small_value = b"\0\xff"
    large_value = b"\0" * 500_000
    store.set_values({"small": small_value, "large.gz": large_value})
    assert store.get_values("small", "large.gz", "missing") == [small_value, large_value, None]


@all_stores
def test_a_lock_is_acquired_only_once(store):
    assert not store.is_locked("job", ttl=9)
    assert store.try_acquire_lock("job", ttl=9)
    assert store.is_locked("job", ttl=9)
    assert not store.try_acquire_lock("job", ttl=9)


@sliding_window_stores
@pytest.mark.parametrize("clock_step", [0, -3600])
def test_a_lock_expires_after_its_ttl_even_if_the_clock_steps_back(store, clock, clock_step):
    store.try_acquire_lock("job", ttl=1)
    clock.shift(clock_step)
    assert not store.try_acquire_lock("job", ttl=1)
    clock.shift(1)
    assert store.try_acquire_lock("job", ttl=1)


@parametrize_store("memcached")
def test_a_lock_expires_by_the_servers_clock(store):
    store.try_acquire_lock("job", ttl=1)
    assert wait_until(lambda: store.try_acquire_lock("job", ttl=1), timeout=3)


@sliding_window_stores
def test_requests_are_consumed_all_or_none_and_a_dry_run_refuses_only_its_group(store, clock):
    requests = [
        create_request(limit=2, period=60),
        create_request(limit=9, period=3600),
        create_request(limit=1, period=1, counter="other", dry_run_group="trial"),
        create_request(limit=5, period=5, counter="other", dry_run_group="trial"),
    ]
    assert consume_all(store, requests) == [1, 8, 0, 4]
    assert consume_all(store, requests) == [0, 7, REFUSED, 4]
    assert consume_all(store, requests) == [REFUSED, 7, REFUSED, 4]


@sliding_window_stores
def test_a_request_that_can_be_delayed_reserves_no_slot_when_capacity_is_near(store, clock):
    delayable_request = create_request(limit=1, period=1, retry_mode=RetryMode.DELAY_OR_RESERVE)
    consume_one(store, delayable_request)
    for expected_wait in (1, 2):
        result = get_result(store, delayable_request)
        assert round(result.wait_seconds, 2) == expected_wait
        assert result.is_retry_reserved
        assert not result.should_delay

    clock.shift(0.95)
    result = get_result(store, delayable_request)
    assert round(result.wait_seconds, 2) == 0.05
    assert not result.is_retry_reserved
    assert result.should_delay

    result = get_result(store, replace(delayable_request, retry_mode=RetryMode.RESERVE))
    assert round(result.wait_seconds, 2) == 3
    assert result.is_retry_reserved
    assert not result.should_delay


@dataclass(frozen=True, kw_only=True)
class Admission:
    """One admitted request, as the store and the model each recorded it."""

    reservation: Reservation
    model_entry: LogEntry


@sliding_window_stores
@pytest.mark.parametrize("limit", [3, 64, 200])
def test_random_costs_and_refunds_agree_with_the_reference_model(store, monkeypatch, limit):
    rng = random.Random(limit)
    now = START_TIME
    monkeypatch.setattr(time, "time", lambda: now)
    model = ReferenceModel()
    # Above a limit of 64, a store merges the entries within each 64th of the period.
    tolerance = 1 / 64 if limit > 64 else 0
    admissions = []
    seen_capacities = set()
    for _ in range(1500):
        now += rng.choice([0, 0.001, rng.random() / 8])
        if admissions and rng.random() < 0.25:  # refund part of one of the last 30
            admission = admissions.pop(rng.randrange(-min(len(admissions), 30), 0))
            refunded_cost = rng.randint(1, admission.reservation.cost)
            store.refund_quota([replace(admission.reservation, cost=refunded_cost)])
            admission.model_entry.cost -= refunded_cost
            continue

        request = create_request(limit=limit, period=7, cost=rng.randint(1, min(limit, 9)))
        result = get_result(store, request)
        seen_capacities.add(result.has_capacity)
        if result.has_capacity:
            assert model.has_capacity(request, now)
            entry = model.consume_quota(request, now)
            admissions.append(Admission(reservation=result.get_reservation(), model_entry=entry))
        else:
            retry_at = now + result.wait_seconds
            assert not model.has_capacity(request, retry_at - EPSILON, tolerance=tolerance)
            assert model.has_capacity(request, retry_at + EPSILON)
        assert result.used >= model.get_used_quota(request, now)
        assert result.used <= model.get_used_quota(request, now, tolerance=tolerance)
    assert seen_capacities == {True, False}


@dataclass(kw_only=True)
class CounterSpec:
    name: str
    period: int
    limit: int
    is_dry_run: bool


def create_random_request(rng, spec):
    can_reserve_retry = rng.random() < 0.7
    ttl = rng.choice([0, 0, 0, spec.period / 3, spec.period + 0.05])
    cost = rng.randint(1, 2)
    retry_mode = RetryMode.DELAY_OR_RESERVE if rng.random() < 0.5 else RetryMode.RESERVE
    if rng.random() < 0.1:
        cost = 0
    return create_request(
        limit=spec.limit,
        period=spec.period,
        counter=spec.name,
        cost=cost,
        ttl=ttl,
        dry_run_group=spec.name if spec.is_dry_run else "",
        retry_mode=retry_mode if can_reserve_retry and cost else RetryMode.NONE,
    )


def classify_result(result):
    if result.is_retry_reserved:
        assert not result.has_capacity
        return "retry reserved"
    return "admitted" if result.has_capacity else "refused"


@parametrize_store("embedded", *REMOTE_SLIDING_WINDOW_BACKENDS)
@pytest.mark.parametrize("seed", range(6))
def test_random_operations_give_the_same_results_as_the_memory_store(store, monkeypatch, seed):
    rng = random.Random(seed)
    now = START_TIME
    monkeypatch.setattr(time, "time", lambda: now)
    memory_store = MemoryStore()
    specs = [
        CounterSpec(name=name, period=period, limit=rng.choice([2, 5, 70]), is_dry_run=name != "a")
        for period in (1, 7, 60)
        for name in ("a", "b", "c")
    ]
    reservations = []
    seen_outcomes = set()
    for _ in range(500 if store.kind == "database" else 2000):
        now += rng.choice([0, 0, 0.001, rng.random() / 20, rng.random() ** 9 * 3, -0.0005])
        if rng.random() < 0.01:
            rng.choice(specs).limit = rng.choice([2, 64, 65, 200])
        if rng.random() < 0.1:
            refunds = rng.sample(reservations, min(len(reservations), 3))
            reservations.clear()
            store.refund_quota(refunds)
            memory_store.refund_quota(refunds)

        selected_specs = rng.sample(specs, rng.randint(1, 4))
        requests = [create_random_request(rng, spec) for spec in selected_specs]
        peek = rng.random() < 0.25
        expected_results = memory_store.consume_quota(requests, peek=peek)
        assert store.consume_quota(requests, peek=peek) == expected_results
        reservations += [result.get_reservation() for result in expected_results]
        seen_outcomes.update(map(classify_result, expected_results))
    assert seen_outcomes == {"admitted", "refused", "retry reserved"}


@pytest.mark.servers
def test_redis_ignores_clock_skew_between_hosts(redis_server, clock):
    store = create_redis_store(redis_server, namespace="skew")
    request = create_request(limit=1, period=60)
    assert consume_one(store, request) == 0
    clock.shift(3600)
    result = get_result(store, request)
    assert not result.has_capacity
    assert result.wait_seconds == pytest.approx(60, abs=5)
    store.close()
