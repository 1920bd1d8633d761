"""A request or a call that is cancelled, or whose stream breaks, keeps no lease and no charge."""

import asyncio

import pytest
from asgiref.sync import async_to_sync
from django.test import AsyncClient

from ra_django import limits
from tests.harness.in_process import create_overload_guard, create_rate_limit
from tests.site import views

CLIENT_IP = "127.0.0.1"


@pytest.fixture
def worker(host, redis):
    return host.start_worker("asgi")


def get_remaining(client=CLIENT_IP):
    return limits.peek("limit", client).remaining


@async_to_sync
async def cancel_during_store_call(redis, coroutine):
    task = asyncio.create_task(coroutine)
    redis.on_suspend = task.cancel
    with pytest.raises(asyncio.CancelledError):
        await task
    redis.on_suspend = None


def test_a_request_that_is_cancelled_during_its_decision_is_refunded(worker, redis):
    create_rate_limit("5/h")
    create_overload_guard(at_once=1)
    assert get_remaining() == 5
    cancel_during_store_call(redis, AsyncClient().get("/a/"))
    assert get_remaining() == 5
    assert worker().status_code == 200


def test_a_cancelled_atake_consumes_nothing(worker, redis):
    create_rate_limit("5/h", key="code")
    assert async_to_sync(limits.atake)("limit", "ann").remaining == 4
    cancel_during_store_call(redis, limits.atake("limit", "ann", cost=2))
    assert get_remaining("ann") == 4


@pytest.mark.parametrize(("counts", "expected_remaining"), [("successes", 5), ("", 4)])
def test_a_request_that_is_cancelled_in_its_view_is_not_a_success(
    worker, monkeypatch, counts, expected_remaining
):
    async def cancel_in_view():
        service_slots = asyncio.Semaphore(1)
        monkeypatch.setattr(views, "service_slots", service_slots)
        task = asyncio.create_task(AsyncClient().get("/service/9/"))
        while not (service_slots.locked() or task.done()):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    create_rate_limit("5/h", counts=counts)
    async_to_sync(cancel_in_view)()
    assert get_remaining() == expected_remaining


@pytest.mark.parametrize("interface", ["wsgi", "asgi"])
@pytest.mark.parametrize(("chunk_count", "expected_remaining"), [(0, 5), (1, 4)])
def test_a_stream_is_a_success_only_from_its_first_byte(
    host, interface, chunk_count, expected_remaining
):
    async def read_async_stream(response):
        return [chunk async for chunk in response]

    worker = host.start_worker(interface)
    create_rate_limit("5/h", counts="successes")
    response = worker(f"/broken-stream/{chunk_count}/", remote_addr=CLIENT_IP)
    read_stream = async_to_sync(read_async_stream) if response.is_async else list
    with pytest.raises(RuntimeError, match="a real fault"):
        read_stream(response)
    assert get_remaining() == expected_remaining
