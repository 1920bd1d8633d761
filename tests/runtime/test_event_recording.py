"""Refusals and usage reach the database, even after an outage or the death of a worker."""

from datetime import timedelta

import pytest
from django.db.models import Sum

from ra_django.models import Tally, ThrottledRequest
from ra_django.models.log import MATCHED
from tests.harness.in_process import create_rate_limit, create_window
from tests.runtime.helpers import simulate_database_outage


def count_saved_refusals():
    return ThrottledRequest.objects.aggregate(total=Sum("count", default=0))["total"]


@pytest.fixture
def start_warmed_up_worker(host, scheduler):
    """A function that returns a worker past its first request, which triggers an early flush."""

    def start_warmed_up_worker():
        worker = host.start_worker()
        worker("/admin/login/")
        scheduler.sleep(0)
        return worker

    return start_warmed_up_worker


def test_refusals_are_spooled_immediately_and_saved_within_two_seconds(
    host, scheduler, start_warmed_up_worker
):
    worker = start_warmed_up_worker()
    create_window()
    assert worker.repeat(3) == [503] * 3
    scheduler.sleep(0.1)
    assert count_saved_refusals() == 0
    assert len(host.list_spool_files()) == 1
    scheduler.sleep(1)
    assert count_saved_refusals() == 3
    assert host.list_spool_files() == []


def test_usage_without_refusals_is_saved_every_five_seconds(scheduler, start_warmed_up_worker):
    worker = start_warmed_up_worker()
    minute_tallies = Tally.objects.filter(status=MATCHED, span=60)
    create_rate_limit(rate="9/h")
    for expected_count in (2, 4):
        worker.repeat(2)
        scheduler.sleep(4)
        assert not minute_tallies.filter(count=expected_count).exists()
        scheduler.sleep(1.1)
        tally = minute_tallies.get()
        assert tally.count == expected_count
        assert tally.peak == expected_count


def test_refusals_from_a_database_outage_are_saved_without_another_request(host, scheduler, caplog):
    worker = host.start_worker()
    create_window()
    worker()
    with simulate_database_outage():
        for _ in range(5):
            worker()
            scheduler.sleep(20)
    scheduler.sleep(1)
    assert count_saved_refusals() == 6
    recorder_records = [record for record in caplog.records if record.trouble == "recorder"]
    assert len(recorder_records) == 1


def test_a_new_worker_saves_the_spool_file_of_a_killed_worker(
    host, scheduler, start_warmed_up_worker
):
    killed_worker = start_warmed_up_worker()
    create_window()
    killed_worker.repeat(3)
    scheduler.sleep(0.1)
    scheduler.stop_all_tasks()
    assert count_saved_refusals() == 0
    start_warmed_up_worker()
    assert count_saved_refusals() == 3
    assert host.list_spool_files() == []


def test_expired_rows_are_deleted_only_when_there_is_traffic(host, scheduler):
    worker = host.start_worker()
    create_window()
    worker()
    scheduler.sleep(timedelta(days=8).total_seconds())
    assert count_saved_refusals() == 1
    worker.repeat(2)
    scheduler.sleep(2)
    assert count_saved_refusals() == 2
