"""On which thread and in which store a request is decided, and what a store failure changes."""

import asyncio

import pytest
from asgiref.sync import async_to_sync
from django.utils.functional import SimpleLazyObject

from ra_django import limits
from tests.harness.in_process import advance_past_retry_after, create_rate_limit
from tests.runtime.helpers import FakeRedisStore


def is_on_event_loop():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


@pytest.fixture
def spy_on_event_loop(monkeypatch):
    """A function that wraps `target.name`, and returns a list of each call's is_on_event_loop()."""

    def install_spy(target, name):
        original_function = getattr(target, name)
        calls_on_loop = []

        def record_call(*args, **kwargs):
            calls_on_loop.append(is_on_event_loop())
            return original_function(*args, **kwargs)

        monkeypatch.setattr(target, name, record_call)
        return calls_on_loop

    return install_spy


@pytest.mark.parametrize(
    ("uses_redis", "key", "expected_on_loop"),
    [
        pytest.param(False, "ip", True, id="embedded store"),
        pytest.param(True, "ip", True, id="remote store"),
        pytest.param(False, "user", False, id="user query"),
    ],
)
def test_an_asgi_decision_leaves_the_event_loop_only_if_it_may_query(
    host, spy_on_event_loop, uses_redis, key, expected_on_loop
):
    if uses_redis:
        host.shared_store = FakeRedisStore()
    worker = host.start_worker(interface="asgi")
    create_rate_limit(rate="2/h", key=key)
    worker()
    calls_on_loop = spy_on_event_loop(worker.runtime.store, "consume_quota")
    assert worker.repeat(2) == [200, 429]
    assert calls_on_loop == [expected_on_loop] * 2


def test_a_store_that_would_block_the_event_loop_is_called_on_a_thread(
    host, redis, spy_on_event_loop
):
    redis.supports_event_loop = False
    worker = host.start_worker(interface="asgi")
    create_rate_limit(rate="2/h")
    worker()
    calls_on_loop = spy_on_event_loop(worker.runtime.store, "consume_quota")
    assert worker.repeat(2) == [200, 429]
    assert calls_on_loop == [False, False]


def test_the_embedded_store_counts_until_the_shared_store_passes_a_health_check(
    host, redis, scheduler
):
    worker = host.start_worker()
    create_rate_limit(rate="3/h")
    assert worker().status_code == 200

    redis.is_read_only = True
    assert worker.repeat(4) == [200, 200, 200, 429]

    redis.is_read_only = False
    scheduler.sleep(0.7)
    assert worker().status_code == 429
    scheduler.sleep(1.1)
    assert worker.repeat(3) == [200, 200, 429]


def test_a_cached_refusal_counts_down_and_expires_on_time(host, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="1/20s")
    worker()
    scheduler.sleep(18.9)
    assert worker()["Retry-After"] == "2"
    scheduler.sleep(0.2)
    assert worker()["Retry-After"] == "1"
    scheduler.sleep(0.8)
    assert worker().status_code == 429
    scheduler.sleep(0.11)
    assert worker().status_code == 200


def test_a_cached_refusal_of_a_site_wide_limit_applies_to_every_address(host, redis):
    worker = host.start_worker()
    create_rate_limit(rate="1/h", key="all")
    assert worker.repeat(2) == [200, 503]
    # A call to Redis would now fail over to the empty embedded store, which would admit it.
    redis.is_read_only = True
    statuses = {worker(remote_addr=f"198.51.100.{index}").status_code for index in range(20)}
    assert statuses == {503}


def test_retry_after_does_not_exceed_the_period_after_the_clock_moves_back(host, scheduler, clock):
    worker = host.start_worker()
    create_rate_limit(rate="5/s", paths="/a/")
    create_rate_limit(rate="1/m", name="exhausted", paths="/b/")
    worker("/b/")
    for clock_shift in (0, -3600):
        clock.shift(clock_shift)
        for _ in range(8):
            assert worker("/a/").status_code == 200
            scheduler.sleep(0.4)
    response = worker("/b/")
    assert response["Retry-After"] == "60"
    advance_past_retry_after(clock, response)
    scheduler.sleep(0.25)  # the cached refusal expires by the monotonic clock
    assert worker("/b/").status_code == 200


@pytest.mark.parametrize("key", ["code", "user"])
def test_atake_counts_the_user_of_a_request_as_take_does(host, redis, rf, django_user_model, key):
    def create_request():
        request = rf.get("/")
        request.user = SimpleLazyObject(django_user_model.objects.get)
        return request

    host.start_worker(interface="asgi")
    user = django_user_model.objects.create_user("ann")
    create_rate_limit("9/h", key=key)
    assert limits.take("limit", create_request()).remaining == 8
    assert async_to_sync(limits.atake)("limit", create_request()).remaining == 7
    assert async_to_sync(limits.atake)("limit", user).remaining == 6

    async def take_for_lazy_user():
        return await limits.atake("limit", create_request().user)

    assert async_to_sync(take_for_lazy_user)().remaining == 5
