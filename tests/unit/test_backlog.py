"""The wait that an ASGI worker predicts from its requests in flight, under simulated load."""

from statistics import median

import pytest

from ra_django.engine.backlog import CONNECTION_CAP_TTL, Backlog, Outcome
from tests.harness.load_simulation import (
    Pool,
    Traffic,
    count_shed,
    get_useful_fraction,
    simulate_worker,
)

POOL_SIZE = 4
CAPACITY = POOL_SIZE / 0.05  # requests per second
MANY_ROUTES = tuple(f"/route{index}/" for index in range(100))


def get_query_duration(rng, now):
    """About 50 ms."""
    return 0.05 * rng.lognormvariate(-0.125, 0.5)


def create_pool_traffic(pool, load_factor, **fields):
    return Traffic(
        rate=load_factor * CAPACITY, get_duration=get_query_duration, pool=pool, **fields
    )


def select_requests(requests, *, route, start=0):
    return [
        request for request in requests if request.route == route and request.arrived_at > start
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("load_factor", [1.2, 2.5, 10])
def test_an_overloaded_pool_stays_busy_with_a_short_queue(load_factor, seed):
    traffic = create_pool_traffic(Pool(POOL_SIZE), load_factor, end=20)
    requests = simulate_worker(traffic, seed=seed)
    assert get_useful_fraction(requests, pool_size=POOL_SIZE, start=10, end=20) > 0.9
    latencies = [request.latency for request in requests[len(requests) // 2 :] if request.latency]
    assert 0.2 < median(latencies) < 0.6


def test_a_queue_that_many_routes_share_is_found_and_other_routes_are_spared():
    pool = Pool(POOL_SIZE)
    requests = simulate_worker(
        create_pool_traffic(pool, 0.5, routes=MANY_ROUTES, end=10),
        create_pool_traffic(pool, 2.5, routes=MANY_ROUTES, start=10, end=30),
        Traffic(
            rate=30,
            get_duration=lambda rng, now: rng.choice([0.002] * 9 + [0.04]),
            routes=("/cached/",),
            end=30,
        ),
        Traffic(
            rate=20, get_duration=lambda rng, now: rng.choice([0, 6]), routes=("/poll/",), end=30
        ),
    )
    assert get_useful_fraction(requests, pool_size=POOL_SIZE, start=18, end=30) > 0.9
    assert count_shed(select_requests(requests, route="/cached/")) == 0
    assert count_shed(select_requests(requests, route="/poll/")) == 0


def test_a_guard_that_is_added_during_an_overload_sheds_at_once():
    traffic = create_pool_traffic(Pool(POOL_SIZE), 2.5, end=11)
    requests = select_requests(simulate_worker(traffic, guard_start=10), route="/a/", start=10)
    assert count_shed(requests) > 0.9 * len(requests)


def test_a_pool_whose_queries_slow_down_during_an_overload_stays_busy():
    def get_duration(rng, now):
        return get_query_duration(rng, now) * (1 if now < 8 else 8)

    traffic = Traffic(rate=200, get_duration=get_duration, pool=Pool(POOL_SIZE), end=40)
    requests = simulate_worker(traffic)
    assert get_useful_fraction(requests, pool_size=POOL_SIZE, start=20, end=40) > 0.9


def test_shedding_ends_with_the_overload():
    pool = Pool(POOL_SIZE)
    requests = simulate_worker(
        create_pool_traffic(pool, 2.5, end=10), create_pool_traffic(pool, 0.5, start=10, end=30)
    )
    assert count_shed(requests) > 0
    assert count_shed(select_requests(requests, route="/a/", start=11)) == 0


def test_a_queue_is_forgotten_when_requests_become_slow_without_queueing():
    requests = simulate_worker(
        create_pool_traffic(Pool(POOL_SIZE), 2.5, end=10),
        Traffic(rate=50, get_duration=lambda rng, now: 1, start=10, end=60),
    )
    assert count_shed(select_requests(requests, route="/a/", start=30)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_service_that_has_slowed_down_gradually_is_not_shed_for_long(seed):
    traffic = Traffic(rate=30, get_duration=lambda rng, now: min(0.1 + 0.2 * now, 1.5), end=50)
    requests = simulate_worker(traffic, seed=seed)
    assert count_shed(select_requests(requests, route="/a/", start=25)) == 0


@pytest.mark.parametrize("seed", range(3))
def test_a_queue_is_found_although_its_async_views_are_cancelled(seed):
    traffic = Traffic(
        rate=60, get_duration=lambda rng, now: 0.2, pool=Pool(POOL_SIZE), cancel_after=1, end=20
    )
    requests = simulate_worker(traffic, seed=seed)
    assert get_useful_fraction(requests, pool_size=POOL_SIZE, start=5, end=20) > 0.9


DURATIONS_WITHOUT_A_QUEUE = {
    "long polls that time out": lambda rng, now: 30,
    "long polls with random events": lambda rng, now: rng.uniform(0, 30),
    "long polls, half of them answered at once": lambda rng, now: rng.choice([0.001, 30]),
    "long polls after a period of events": lambda rng, now: 0.001 if now % 70 < 10 else 30,
    "long polls that a broadcast ends": lambda rng, now: 10 - now % 10,
    "a slow service": lambda rng, now: rng.lognormvariate(1, 0.5),
    "a service that slows down": lambda rng, now: rng.gauss(1, 0.1) * (0.05 if now < 10 else 2),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DURATIONS_WITHOUT_A_QUEUE)
def test_slow_requests_without_a_queue_are_never_shed(name, seed):
    get_duration = DURATIONS_WITHOUT_A_QUEUE[name]
    requests = simulate_worker(
        Traffic(rate=20, get_duration=get_duration, end=100),
        Traffic(rate=300, get_duration=get_duration, start=50, end=53),
        create_pool_traffic(Pool(POOL_SIZE), 0.5, routes=("/b/",), end=60),
        seed=seed,
    )
    assert count_shed(requests) == 0


def test_a_refused_database_connection_caps_only_a_busy_route_for_a_while():
    backlog = Backlog()
    busy_entries = [backlog.add_request("/busy/", now=0) for _ in range(100)]
    backlog.record_refused_connection(busy_entries[0], now=0)
    backlog.record_refused_connection(backlog.add_request("/quiet/", now=0), now=0)
    assert not backlog.lacks_database_connection("/quiet/", now=1)
    assert not backlog.lacks_database_connection("/busy/", now=CONNECTION_CAP_TTL)
    for entry in busy_entries[:25]:
        backlog.remove_request(entry, now=1, outcome=Outcome.COMPLETED)
    assert backlog.lacks_database_connection("/busy/", now=1)
    backlog.remove_request(busy_entries[25], now=1, outcome=Outcome.COMPLETED)
    assert not backlog.lacks_database_connection("/busy/", now=1)
