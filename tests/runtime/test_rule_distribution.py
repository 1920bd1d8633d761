"""Rule changes reach every worker, and the rules keep applying during a database outage."""

import gzip
import json
import logging

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from ra_django import limits, maintenance
from ra_django.distribution.serialization import CURRENT_FORMAT
from ra_django.models import Checkpoint, ClientOverride, MaintenanceWindow, RateLimit
from ra_django.stores.memory import MemoryStore
from tests.harness.in_process import create_rate_limit, create_window, run_command
from tests.runtime.helpers import FakeRedisStore, drop_column_temporarily, simulate_database_outage


@pytest.fixture
def send_traffic(scheduler):
    """A function that sends each worker a request every 100 ms, and returns the last statuses."""

    def send_traffic(workers, *, duration):
        for _ in range(round(duration / 0.1)):
            scheduler.sleep(0.1)
            statuses = [worker().status_code for worker in workers]
        return statuses

    return send_traffic


def delete_windows_without_signals():
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM ra_django_maintenancewindow")


@pytest.mark.parametrize("clock_shift", [0, -3600, 3600])
def test_a_change_reaches_every_worker_on_time_despite_a_clock_shift(
    create_host, send_traffic, clock, clock_shift
):
    local_host = create_host()
    remote_worker = create_host().start_worker()
    local_workers = [local_host.start_worker(), local_host.start_worker()]
    all_workers = [remote_worker, *local_workers]
    assert send_traffic(all_workers, duration=0.5) == [200] * 3

    clock.shift(clock_shift)
    create_window()  # saved by the last worker that got a request, which is local
    assert send_traffic(local_workers, duration=0.5) == [503] * 2
    assert send_traffic(all_workers, duration=1.5) == [503] * 3

    clock.shift(clock_shift)
    delete_windows_without_signals()
    # After a backward shift, each of two locks with a TTL of 1 s is held for one more TTL.
    duration = 2.5 if clock_shift < 0 else 2
    assert send_traffic(all_workers, duration=duration) == [200] * 3


def test_a_request_to_an_idle_worker_waits_for_fresh_rules_but_a_health_check_does_not(
    host, scheduler
):
    idle_worker = host.start_worker()
    saving_worker = host.start_worker()
    assert idle_worker().status_code == 200
    assert saving_worker().status_code == 200
    create_window()
    scheduler.sleep(60)
    with CaptureQueriesContext(connection) as queries:
        assert idle_worker("/healthz").status_code == 200
    assert len(queries) == 0
    assert idle_worker().status_code == 503


def test_workers_that_share_a_store_load_the_rules_once_a_second_in_total(host, send_traffic):
    workers = [host.start_worker() for _ in range(4)]
    send_traffic(workers, duration=1)
    with CaptureQueriesContext(connection) as queries:
        send_traffic(workers, duration=10)
    load_count = sum("ra_django_checkpoint" in query["sql"] for query in queries)
    assert 7 <= load_count <= 10


@pytest.mark.parametrize(("key", "expected_query_count"), [("ip", 0), ("user", 2)])
def test_a_request_queries_the_database_only_if_a_matching_rule_needs_the_user(
    host, admin_user, django_assert_num_queries, key, expected_query_count
):
    worker = host.start_worker()
    worker.client.force_login(admin_user)
    create_rate_limit(rate="1/h", key=key, paths="/a/")
    assert worker("/a/").status_code == 200
    with django_assert_num_queries(0):
        assert worker("/b/").status_code == 200
        assert worker("/healthz").status_code == 200
    with django_assert_num_queries(expected_query_count):
        assert worker("/a/").status_code == 429


def test_a_command_during_a_database_outage_takes_effect_and_is_saved_afterwards(
    host, send_traffic, caplog
):
    caplog.set_level(logging.INFO)
    worker = host.start_worker()
    assert worker().status_code == 200
    with simulate_database_outage():
        host.start_worker()  # the command's own process
        output = run_command("maintenance", "on", "--hold")
        assert "only the workers on this store" in output
        assert send_traffic([worker], duration=3) == [503]
        new_worker = host.start_worker()
        assert new_worker().status_code == 503
    assert send_traffic([worker], duration=2) == [503]
    assert MaintenanceWindow.objects.get().hold
    database_records = [record for record in caplog.records if record.trouble == "database"]
    assert [record.recovered for record in database_records] == [False, True]


def test_a_published_window_applies_before_the_worker_waits_for_the_database(host, scheduler):
    worker = host.start_worker()
    assert worker().status_code == 200
    with simulate_database_outage():
        host.start_worker()  # the command's own process
        run_command("maintenance", "on")
    scheduler.sleep(2)
    window_counts_during_queries = []

    def record_window_count(execute, *args):
        window_counts_during_queries.append(len(worker.runtime.rule_source.rule_set.windows))
        return execute(*args)

    with connection.execute_wrapper(record_window_count):
        assert worker().status_code == 503
    assert window_counts_during_queries[0] == 1


def test_the_python_api_works_in_a_process_that_starts_during_a_database_outage(host, scheduler):
    host.start_worker()
    create_rate_limit(rate="1/h", name="SMS", key="code")
    create_window(name="window")
    scheduler.sleep(1)
    with simulate_database_outage():
        host.start_worker()
        assert limits.take("SMS", "1")
        assert not limits.take("SMS", "1")
        assert maintenance.current().name == "window"
        with pytest.raises(limits.UnknownLimitError):
            limits.take("unknown", "1")


def test_only_a_window_with_hold_survives_a_database_restore(host, send_traffic):
    worker = host.start_worker()
    create_window(name="held", hold=True, paths="/a/")
    create_window(name="not held", paths="/b/")
    assert worker("/b/").status_code == 503

    # A restored database has an older revision, and neither window.
    delete_windows_without_signals()
    Checkpoint.objects.update(revision=1)

    assert send_traffic([worker], duration=4) == [503]
    assert worker("/b/").status_code == 200
    assert MaintenanceWindow.objects.get().name == "held"


@pytest.mark.parametrize(
    "corrupt_values",
    [
        pytest.param({CURRENT_FORMAT.head_key: b""}, id="empty head"),
        pytest.param({CURRENT_FORMAT.body_key: b"\x1f\x8bcut"}, id="truncated body"),
    ],
)
def test_a_worker_republishes_rules_that_the_shared_store_has_lost(
    create_host, send_traffic, corrupt_values
):
    shared_store = MemoryStore()
    first_host = create_host()
    first_host.shared_store = shared_store
    second_host = create_host()
    second_host.shared_store = shared_store
    worker = first_host.start_worker()
    create_window()
    assert worker().status_code == 503
    with simulate_database_outage():
        shared_store.set_values(corrupt_values)
        new_worker = second_host.start_worker()
        assert send_traffic([new_worker, worker], duration=1) == [503, 503]


def test_a_snapshot_from_another_release_may_have_missing_and_unknown_fields(host):
    snapshot = {
        "format": 2,
        "serial": 7,
        "database_id": 1,
        "revision": 1,
        "pending": {},
        "windows": [{"name": "window", "unknown_field": True}],
        "unknown_rule_kind": [{"name": "rule"}],
    }
    body = gzip.compress(json.dumps(snapshot).encode())
    host.embedded_store.set_values({CURRENT_FORMAT.body_key: body, CURRENT_FORMAT.head_key: b"7"})
    with simulate_database_outage():
        worker = host.start_worker()
        assert worker().status_code == 503


def test_a_field_whose_column_is_not_migrated_yet_has_its_default(host):
    worker = host.start_worker()
    with drop_column_temporarily(MaintenanceWindow, field_name="read_only"):
        output = run_command("maintenance", "on", "--hold")
        assert "database is not available" not in output
        assert worker().status_code == 503
        status = json.loads(run_command("maintenance", "status", "--json"))
        assert status["active"]


@pytest.mark.parametrize("model", [MaintenanceWindow, RateLimit, ClientOverride])
def test_a_published_row_has_the_fields_and_defaults_of_its_model(model):
    default_row = model.row_class()
    expected_fields = {field.attname for field in model._meta.concrete_fields} - {"note"}
    assert model().to_row() == default_row
    assert set(vars(default_row)) == expected_fields


def test_each_invalid_rule_is_logged_once(host, send_traffic, caplog):
    worker = host.start_worker()
    rule_names = ["first", "second", "third"]
    for name in rule_names:
        RateLimit.objects.create(name=name, rate="invalid")
        send_traffic([worker], duration=1)
    logged_names = [record.message.split("'")[1] for record in caplog.records]
    assert logged_names == rule_names


def test_many_hosts_on_one_shared_store_do_not_each_load_the_rules(create_host, scheduler):
    shared_store = FakeRedisStore()
    workers = []
    for _ in range(12):
        host = create_host()
        host.shared_store = shared_store
        workers.append(host.start_worker())

    def send_requests(seconds):
        for index in range(seconds * 50):
            scheduler.sleep(0.02)
            workers[index % len(workers)]()

    send_requests(seconds=4)
    with CaptureQueriesContext(connection) as queries:
        send_requests(seconds=5)
    # Each host alone would load about every 1.4 s, which is 42 loads.
    assert sum("ra_django_checkpoint" in query["sql"] for query in queries) < 30
