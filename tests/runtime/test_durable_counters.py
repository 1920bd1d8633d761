"""Counters with a period of a day or longer are saved, and survive the loss of their store."""

import shutil
from contextlib import contextmanager
from unittest.mock import patch

import pytest
from django.db import OperationalError, connection, transaction
from django.test.utils import CaptureQueriesContext

from ra_django.events.retention import prune_expired_rows
from ra_django.models import KeptCount, RateLimit
from tests.harness.in_process import CLIENT_IP, create_rate_limit, run_command
from tests.runtime.helpers import FakeRedisStore, simulate_database_outage

# Longer than the longest interval between two saves.
SAVE_WAIT_SECONDS = 5


def get_remaining_quota(response):
    return int(response["X-RateLimit-Remaining"])


@pytest.mark.parametrize("failure", ["redis flushed", "directory deleted", "host replaced"])
def test_a_monthly_quota_and_a_penalty_are_restored_but_an_hourly_counter_is_not(
    host, create_host, scheduler, failure
):
    if failure == "redis flushed":
        host.shared_store = FakeRedisStore()
    worker = host.start_worker()
    create_rate_limit(rate="10/month", name="monthly", paths="/a/")
    create_rate_limit(rate="1/m", name="with penalty", paths="/b/", penalty="1d")
    create_rate_limit(rate="1/h", name="hourly", paths="/login/")
    assert worker.repeat(6, path="/a/") == [200] * 6
    assert worker.repeat(2, path="/b/") == [200, 429]
    assert worker("/login/").status_code == 200
    scheduler.sleep(SAVE_WAIT_SECONDS)

    if failure == "redis flushed":
        host.shared_store.delete_all_keys()
    elif failure == "directory deleted":
        shutil.rmtree(host.state_directory.path)
    else:
        scheduler.stop_all_tasks()
        worker = create_host().start_worker()

    assert get_remaining_quota(worker("/a/")) == 3
    assert worker("/b/")["Retry-After"] == "86395"
    assert worker("/login/").status_code == 200


def test_saving_makes_no_query_on_the_request_thread(host):
    worker = host.start_worker()
    create_rate_limit(rate="10/d")
    worker()
    with CaptureQueriesContext(connection) as queries:
        worker.repeat(5)
    assert len(queries) == 0
    assert KeptCount.objects.count() == 0


def test_a_store_that_is_rolled_back_to_a_snapshot_gets_the_newer_counts(host, redis, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="10/d")
    worker()
    scheduler.sleep(SAVE_WAIT_SECONDS)
    snapshot = redis.create_snapshot()
    worker.repeat(5)
    scheduler.sleep(60)
    redis.restore_snapshot(snapshot)
    assert get_remaining_quota(worker()) == 3


def test_usage_carries_over_to_the_fallback_store_and_back(host, redis, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="10/d", paths="/a/")
    worker.repeat(4)
    scheduler.sleep(SAVE_WAIT_SECONDS)

    redis.is_down = True
    assert get_remaining_quota(worker()) == 5
    scheduler.sleep(SAVE_WAIT_SECONDS)

    redis.is_down = False
    for _ in range(3):
        worker("/b/")  # triggers a poll without consuming quota
        scheduler.sleep(1)
    assert get_remaining_quota(worker()) == 4
    assert worker.runtime.store.is_healthy


def test_a_restore_does_not_undo_a_refund_or_an_unblock(host, redis, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="3/d", counts="successes")
    for _ in range(4):
        assert get_remaining_quota(worker("/status/500/")) == 3
        scheduler.sleep(3)
    worker.repeat(4)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    run_command("limits", "unblock", CLIENT_IP)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    redis.delete_all_keys()
    assert get_remaining_quota(worker()) == 2


def test_counters_from_a_database_outage_are_saved_and_restored_in_batches(
    host, redis, scheduler, monkeypatch
):
    monkeypatch.setattr("ra_django.persistence.counters.ledger.BATCH_SIZE", 4)
    addresses = [f"198.51.100.{index}" for index in range(10)]
    worker = host.start_worker()
    create_rate_limit(rate="1/d")
    worker()
    with simulate_database_outage():
        for address in addresses:
            worker(remote_addr=address)
        scheduler.sleep(20)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    redis.delete_all_keys()
    statuses = {worker(remote_addr=address).status_code for address in addresses}
    assert statuses == {429}


@pytest.fixture
def start_two_hosts(create_host):
    """A function that returns a Redis, and a worker on each of two hosts that share it."""

    def start_two_hosts():
        redis = FakeRedisStore()
        hosts = [create_host(), create_host()]
        for host in hosts:
            host.shared_store = redis
        return redis, *(host.start_worker() for host in hosts)

    return start_two_hosts


def send_unlimited_requests(workers, scheduler, *, seconds):
    """Make the workers poll, without consuming quota."""
    for _ in range(seconds * 2):
        scheduler.sleep(0.5)
        for worker in workers:
            worker("/b/")


def test_an_evicted_quota_is_read_before_the_next_request_is_admitted(host, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="3/month")
    assert worker.repeat(3) == [200] * 3
    scheduler.sleep(0.05)
    shutil.rmtree(host.state_directory.path)
    host.embedded_store.close()
    assert worker().status_code == 429


def test_unsaved_usage_of_two_hosts_is_not_lost_in_a_flush(start_two_hosts, scheduler):
    redis, first_worker, second_worker = start_two_hosts()
    create_rate_limit(rate="1000/month")
    first_worker.repeat(5)
    second_worker.repeat(7)
    redis.delete_all_keys()
    first_worker()
    scheduler.sleep(SAVE_WAIT_SECONDS)
    assert get_remaining_quota(second_worker()) == 1000 - 14


@pytest.mark.parametrize("rate", ["100/month", "100/d"])
def test_usage_on_two_hosts_during_an_outage_is_summed(start_two_hosts, scheduler, rate):
    redis, *workers = start_two_hosts()
    create_rate_limit(rate=rate, paths="/a/")
    workers[0].repeat(12)
    send_unlimited_requests(workers, scheduler, seconds=2)
    redis.is_down = True
    workers[0].repeat(5)
    workers[1].repeat(7)
    send_unlimited_requests(workers, scheduler, seconds=2)
    redis.is_down = False
    send_unlimited_requests(workers, scheduler, seconds=3)
    assert workers[1].runtime.store.is_healthy
    assert get_remaining_quota(workers[1]()) == 100 - 25


def test_a_flush_while_the_database_is_down_is_corrected_when_it_returns(host, redis, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="10/month")
    worker.repeat(4)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    with simulate_database_outage():
        redis.delete_all_keys()
        assert worker.repeat(2) == [200] * 2
        scheduler.sleep(3)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    assert get_remaining_quota(worker()) == 3


def test_a_refund_of_a_saved_charge_is_not_undone_by_another_host(start_two_hosts, scheduler):
    redis, first_worker, second_worker = start_two_hosts()
    create_rate_limit(rate="10/month", counts="successes")

    def fail_slowly(seconds):
        scheduler.sleep(SAVE_WAIT_SECONDS)
        second_worker()

    with patch("tests.site.views.time", sleep=fail_slowly):
        assert first_worker("/slow/1/?status=500").status_code == 500
    scheduler.sleep(SAVE_WAIT_SECONDS)
    assert get_remaining_quota(second_worker()) == 8
    scheduler.sleep(SAVE_WAIT_SECONDS)
    redis.delete_all_keys()
    assert get_remaining_quota(first_worker()) == 7


@pytest.mark.parametrize("fields", [{"rate": "2/month"}, {"rate": "2/m", "penalty": "1d"}])
def test_an_unblock_while_redis_is_down_holds_when_it_returns(host, redis, scheduler, fields):
    worker = host.start_worker()
    create_rate_limit(paths="/a/", **fields)
    worker.repeat(3)
    scheduler.sleep(60)
    redis.is_down = True
    run_command("limits", "unblock", CLIENT_IP)
    send_unlimited_requests([worker], scheduler, seconds=2)
    redis.is_down = False
    send_unlimited_requests([worker], scheduler, seconds=3)
    assert worker().status_code == 200


def test_a_save_whose_commit_is_not_acknowledged_counts_once(host, redis, scheduler):
    @contextmanager
    def commit_then_fail(using):
        with transaction.atomic(using):
            yield
        raise OperationalError("the connection was lost")

    worker = host.start_worker()
    create_rate_limit(rate="10/month")
    worker.repeat(4)
    with patch("ra_django.persistence.counters.saving.write_transaction", commit_then_fail):
        scheduler.sleep(3)
    scheduler.sleep(SAVE_WAIT_SECONDS)
    redis.delete_all_keys()
    assert get_remaining_quota(worker()) == 5


def test_a_refusal_restores_a_record_that_was_lost_from_the_store(host, redis, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="2/month")
    worker.repeat(2)
    scheduler.sleep(100)
    KeptCount.objects.all().delete()
    assert worker().status_code == 429
    scheduler.sleep(SAVE_WAIT_SECONDS)
    redis.delete_all_keys()
    assert worker().status_code == 429


def test_clients_far_from_a_daily_limit_cause_no_row_and_no_query(host, scheduler):
    worker = host.start_worker()
    create_rate_limit(rate="1000/d", penalty="1d", paths="/a/")
    send_unlimited_requests([worker], scheduler, seconds=2)
    with CaptureQueriesContext(connection) as queries:
        for index in range(20):
            worker(remote_addr=f"198.51.100.{index}")
    scheduler.sleep(SAVE_WAIT_SECONDS)
    assert len(queries) == 0
    assert KeptCount.objects.count() == 0


def test_daily_records_are_bounded_and_no_record_names_its_client(host, scheduler, monkeypatch):
    monkeypatch.setattr("ra_django.events.retention.MAX_DAILY_RECORDS", 3)
    worker = host.start_worker()
    create_rate_limit(rate="1/d, 9/month")
    for index in range(5):
        worker(remote_addr=f"198.51.100.{index}")
    scheduler.sleep(SAVE_WAIT_SECONDS)
    prune_expired_rows()
    records = KeptCount.objects.exclude(changed=0)
    assert records.count() == 3 + 5
    assert "198.51" not in str(list(records.values()))


@pytest.mark.parametrize("is_bulk", [False, True])
def test_a_limit_that_reuses_the_id_of_a_vanished_one_starts_from_zero(host, scheduler, is_bulk):
    worker = host.start_worker()
    vanished_id = create_rate_limit(rate="1/h").pk
    assert worker.repeat(2) == [200, 429]
    scheduler.sleep(1)
    RateLimit.objects.all().delete()
    with connection.cursor() as cursor:  # as in a database that was restored
        cursor.execute(
            "UPDATE sqlite_sequence SET seq = %s WHERE name = %s",
            [vanished_id - 1, RateLimit._meta.db_table],
        )
    new_limit = RateLimit(name="new", rate="1/h")
    if is_bulk:
        RateLimit.objects.bulk_create([new_limit])
    else:
        new_limit.save()
    assert new_limit.pk == vanished_id
    assert worker().status_code == 200
