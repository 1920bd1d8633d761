"""A request that is slightly early for its reserved retry slot is delayed instead of refused."""

import pytest
from asgiref.sync import sync_to_async

from ra_django.runtime.delay_budget import BURST_SECONDS, DelayBudget
from tests.harness.in_process import BROWSER_HEADERS, create_rate_limit


@pytest.fixture
def worker(host, scheduler):
    """Under 1/s, slots are reserved at 1, 2, 3 and 4 s. The first retry was admitted at 1.05 s.

    So a retry that arrives at 2 s, as instructed, is 0.05 s early.
    """
    worker = host.start_worker()
    create_rate_limit(rate="1/s")
    retry_after_values = [worker().get("Retry-After") for _ in range(5)]
    assert retry_after_values == [None, "1", "2", "3", "4"]
    scheduler.sleep(1.05)
    assert worker().status_code == 200
    return worker


@pytest.mark.parametrize("interface", ["wsgi", "asgi"])
@pytest.mark.usefixtures("worker")
def test_a_slightly_early_retry_is_delayed_and_admitted(host, scheduler, monkeypatch, interface):
    monkeypatch.setattr("asyncio.sleep", sync_to_async(scheduler.sleep))
    scheduler.sleep(0.95)
    second_worker = host.start_worker(interface=interface)
    assert second_worker().status_code == 200
    assert scheduler.clock() == pytest.approx(2.05, abs=0.01)


@pytest.mark.parametrize(
    ("elapsed_seconds", "headers", "expected_retry_after"),
    [
        pytest.param(0.8, {}, "4", id="too early"),
        pytest.param(0.95, BROWSER_HEADERS, "1", id="browser"),
    ],
)
def test_a_much_earlier_retry_or_a_browser_is_refused_without_delay(
    worker, scheduler, elapsed_seconds, headers, expected_retry_after
):
    scheduler.sleep(elapsed_seconds)
    sent_at = scheduler.clock()
    assert worker(headers=headers)["Retry-After"] == expected_retry_after
    assert scheduler.clock() == sent_at


def test_an_early_retry_gets_a_later_slot_when_the_delay_budget_is_exhausted(worker, scheduler):
    scheduler.sleep(0.95)
    sent_at = scheduler.clock()
    while worker.runtime.delay_budget.reserve_delay(delay_seconds=0.01, request_started_at=sent_at):
        pass
    assert worker()["Retry-After"] == "3"
    assert scheduler.clock() == sent_at


def test_delays_total_at_most_a_twentieth_of_the_elapsed_time(scheduler):
    budget = DelayBudget(scheduler.clock)
    total_delay = 0
    for _ in range(2000):
        delay = budget.reserve_delay(delay_seconds=0.05, request_started_at=scheduler.clock())
        assert delay is None or delay > 0
        total_delay += delay or 0
        scheduler.sleep(0.05)
    assert total_delay == pytest.approx((100 + BURST_SECONDS) / 20, abs=0.1)
