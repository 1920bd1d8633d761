"""Overload rules in a worker: the queue time estimate, and the renewal of concurrency leases."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.harness.in_process import create_overload_guard
from tests.site import views

VIEW_SECONDS = 0.01
SERVER_OVERHEAD_SECONDS = 0.0003


@pytest.fixture
def worker(host, scheduler, monkeypatch):
    """A worker that sheds requests that were queued for more than 250 ms."""
    monkeypatch.setattr(views, "time", SimpleNamespace(time=time.time, sleep=scheduler.sleep))
    worker = host.start_worker()
    create_overload_guard(max_queue_ms=250)
    scheduler.sleep(1)
    return worker


def send_timestamped_request(worker, *, header_age, decimals=3, path=None, **options):
    """Send a request whose X-Request-Start is `header_age` seconds in the past."""
    timestamp = time.time() - header_age
    header = f"t={timestamp:.{decimals}f}" if decimals else str(int(timestamp))
    return worker(path or f"/slow/{VIEW_SECONDS}/", headers={"X-Request-Start": header}, **options)


def send_load(worker, scheduler, *, load_factor, count, clock_skews=(0,), decimals=3):
    """Serve evenly spaced requests in order. Return each one's status and its true wait."""
    rng = random.Random(0)
    outcomes = []
    first_arrival = scheduler.clock()
    for index in range(count):
        arrived_at = first_arrival + index * VIEW_SECONDS / load_factor
        scheduler.sleep(max(arrived_at - scheduler.clock(), SERVER_OVERHEAD_SECONDS))
        wait = scheduler.clock() - arrived_at
        header_age = wait + rng.choice(clock_skews)
        response = send_timestamped_request(worker, header_age=header_age, decimals=decimals)
        outcomes.append((response.status_code, wait))
    return outcomes


def get_statuses(outcomes):
    return {status for status, _wait in outcomes}


def assert_shed_at_threshold(outcomes):
    assert min(wait for status, wait in outcomes if status == 503) > 0.25
    assert max(wait for status, wait in outcomes if status == 200) < 0.28


@pytest.mark.parametrize("clock_skews", [(0,), (2,), (-2,), (0, 2)], ids=str)
def test_proxy_clock_skew_alone_sheds_no_request(worker, scheduler, clock_skews):
    outcomes = send_load(worker, scheduler, load_factor=0.6, count=80, clock_skews=clock_skews)
    assert get_statuses(outcomes) == {200}


@pytest.mark.parametrize("clock_skew", [0, 2])
def test_a_header_in_whole_seconds_sheds_no_request(worker, scheduler, clock_skew):
    send_load(worker, scheduler, load_factor=0.1, count=2, clock_skews=[clock_skew], decimals=0)
    outcomes = send_load(
        worker, scheduler, load_factor=0.9, count=150, clock_skews=[clock_skew], decimals=0
    )
    assert get_statuses(outcomes) == {200}


def test_a_worker_that_is_never_idle_learns_the_skew_when_shedding_has_no_effect(worker, scheduler):
    statuses = []
    for _ in range(200):
        scheduler.sleep(0.0009)
        statuses.append(send_timestamped_request(worker, header_age=2).status_code)
    assert statuses[-50:] == [200] * 50


@pytest.mark.parametrize("clock_skew", [0, 5])
def test_queued_requests_are_shed_despite_clock_skew(worker, scheduler, clock_skew):
    send_load(worker, scheduler, load_factor=0.1, count=3, clock_skews=[clock_skew])
    outcomes = send_load(worker, scheduler, load_factor=2.5, count=200, clock_skews=[clock_skew])
    assert_shed_at_threshold(outcomes)


def test_a_slow_upload_to_an_idle_worker_is_neither_shed_nor_treated_as_skew(worker, scheduler):
    for _ in range(6):
        scheduler.sleep(0.1)
        response = send_timestamped_request(worker, header_age=30, method="POST", data="x")
        assert response.status_code == 200
    assert_shed_at_threshold(send_load(worker, scheduler, load_factor=2.5, count=100))


@pytest.mark.parametrize("interface", ["wsgi", "asgi"])
def test_a_slow_upload_to_a_busy_worker_is_not_shed(worker, host, scheduler, interface):
    worker = host.start_worker(interface)
    send_load(worker, scheduler, load_factor=0.9, count=40)
    response = send_timestamped_request(worker, header_age=30, method="POST", data="x")
    assert response.status_code == 200


def test_a_forged_timestamp_does_not_affect_other_requests(worker, scheduler):
    for forged_age in (-9999, 9999, -9999):
        scheduler.sleep(0.1)
        send_timestamped_request(worker, header_age=forged_age)
        assert get_statuses(send_load(worker, scheduler, load_factor=0.9, count=40)) == {200}


def test_a_new_thread_measures_clock_skew_while_a_long_request_is_in_flight(worker, scheduler):
    stream = send_timestamped_request(worker, header_age=5, path="/stream/")
    for _ in range(3):
        scheduler.sleep(0.5)
        with ThreadPoolExecutor(1) as new_thread:  # as under gevent
            response = new_thread.submit(send_timestamped_request, worker, header_age=5).result()
        assert response.status_code == 200
    list(stream)  # closes the response


def test_a_lease_is_renewed_during_a_long_request_and_expires_if_its_worker_is_killed(
    host, scheduler
):
    first_worker = host.start_worker()
    create_overload_guard(at_once=1)
    scheduler.sleep(1)
    stream = first_worker("/stream/")
    for _ in range(10):
        scheduler.sleep(3)
        assert first_worker().status_code == 503

    scheduler.stop_all_tasks()
    second_worker = host.start_worker()
    scheduler.sleep(6)
    assert second_worker().status_code == 200
    list(stream)  # closes the response
