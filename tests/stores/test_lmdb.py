"""The embedded store: eviction, locking, and recovery from lost or corrupt files."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager

import pytest

from ra_django.conf import Config
from ra_django.stores import lmdb_environment, sliding_window, state_directory
from ra_django.stores.factory import create_stores
from ra_django.stores.lmdb import EmbeddedStore
from ra_django.stores.memory import MemoryStore
from ra_django.tasks import Scheduler
from tests.stores.helpers import (
    REFUSED,
    consume_one,
    consume_repeatedly,
    create_request,
    peek_remaining,
)

# The size of the two metadata pages at the start of data.mdb.
METADATA_BYTES = 8192


def create_hourly_request(*, client="ann", limit=3, cost=1):
    return create_request(limit=limit, period=3600, client=client, cost=cost)


REQUEST = create_hourly_request()


def create_store(parent_directory):
    return EmbeddedStore("site", parent_directory=str(parent_directory), megabytes=1)


@pytest.fixture
def store(tmp_path):
    embedded_store = create_store(tmp_path)
    yield embedded_store
    embedded_store.close()


def count_entries(store):
    return store.environment.run_transaction(lambda transaction: len(list(transaction.cursor())))


def start_worker(function, parent_directory, **options):
    """Call `function`, which is defined in this module, with a store in a new process."""
    script = f"""
import {__name__} as test_module
test_module.lmdb_environment.USE_LMDB_LOCK = {lmdb_environment.USE_LMDB_LOCK}
test_module.{function.__name__}(test_module.create_store({str(parent_directory)!r}))
"""
    return subprocess.Popen([sys.executable, "-c", script], **options)


def test_housekeeping_deletes_expired_entries(store, clock):
    for index in range(1000):
        consume_one(store, create_hourly_request(client=str(index)))
    clock.shift(3600)
    for _ in range(300):
        store.run_housekeeping()
    assert count_entries(store) < 100


@pytest.mark.parametrize("kind", ["embedded", "memory"])
@pytest.mark.parametrize("flood_cost", [1, 6])
def test_a_flood_of_clients_does_not_evict_exhausted_counters(store, clock, kind, flood_cost):
    if kind == "memory":
        store = MemoryStore()
    exhausted_requests = [
        create_request(limit=1 + index % 5, period=900, client=f"user {index}")
        for index in range(200)
    ]
    for request in exhausted_requests:
        while consume_one(store, request) != REFUSED:
            pass
    for index in range(60_000):
        request = create_hourly_request(client=str(index), limit=100, cost=flood_cost)
        assert consume_one(store, request) != REFUSED

    new_client_request = create_hourly_request(client="new")
    assert consume_repeatedly(store, new_client_request, times=4) == [2, 1, 0, REFUSED]
    assert {consume_one(store, request) for request in exhausted_requests} == {REFUSED}


def test_a_full_store_accepts_a_file_value_and_deletes_a_value_that_does_not_fit(store):
    store.set_values({"rules": b"old"})
    assert consume_repeatedly(store, REQUEST, times=3) == [2, 1, 0]
    for index in range(30_000):
        consume_one(store, create_hourly_request(client=str(index), limit=100))
    large_value = random.Random(1).randbytes(2_000_000)
    store.set_values({"rules.gz": large_value})  # the suffix makes it a separate file
    store.set_values({"rules": large_value})
    assert store.get_values("rules.gz", "rules") == [large_value, None]


def test_an_exception_in_a_transaction_preserves_the_counters(store, monkeypatch):
    def raise_error(*args):
        raise ValueError("injected error")

    consume_one(store, REQUEST)
    with monkeypatch.context() as patch:
        patch.setattr(sliding_window, "add_entry", raise_error)
        with pytest.raises(ValueError, match="injected error"):
            consume_one(store, REQUEST)
    assert consume_one(store, REQUEST) == 1


def test_the_switch_interval_is_lowered_only_while_another_thread_runs(store, monkeypatch):
    # Hide the threads that earlier tests left running.
    enumerate_threads = threading.enumerate
    leftover_threads = set(enumerate_threads()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda: set(enumerate_threads()) - leftover_threads)

    def get_interval_in_transaction():
        store.run_housekeeping()  # counts the threads
        return store.environment.run_transaction(lambda _transaction: sys.getswitchinterval())

    default_interval = sys.getswitchinterval()
    assert get_interval_in_transaction() == default_interval

    stop_event = threading.Event()
    other_thread = threading.Thread(target=stop_event.wait)
    other_thread.start()
    multithreaded_interval = get_interval_in_transaction()
    stop_event.set()
    other_thread.join()
    assert multithreaded_interval < default_interval
    assert sys.getswitchinterval() == default_interval


@pytest.mark.parametrize("target", ["data.mdb", "lock.mdb", "directory"])
def test_housekeeping_recreates_deleted_files(store, target):
    consume_one(store, REQUEST)
    directory = store.environment.directory.path
    if target == "directory":
        shutil.rmtree(directory)
    else:
        (directory / target).unlink()
    store.run_housekeeping()
    assert consume_one(store, REQUEST) == 2
    assert sorted(path.name for path in directory.iterdir()) == ["data.mdb", "lock.mdb"]


def corrupt_file(path, corruption):
    rng = random.Random(1)
    content = bytearray(path.read_bytes())
    match corruption:
        case "all":
            content = rng.randbytes(len(content))
        case "header":
            content[:200] = rng.randbytes(200)
        case "body":
            content[METADATA_BYTES:] = rng.randbytes(len(content) - METADATA_BYTES)
        case "scattered":
            for _ in range(20_000):
                content[rng.randrange(METADATA_BYTES, len(content))] = rng.randrange(256)
        case "truncated":
            del content[10_000:]
    path.write_bytes(content)


def assert_store_still_counts(store):
    for index in range(3000):
        consume_one(store, create_hourly_request(client=str(index)))
        store.run_housekeeping()
    new_client_request = create_hourly_request(client="new")
    assert consume_repeatedly(store, new_client_request, times=4) == [2, 1, 0, REFUSED]


@pytest.mark.parametrize(
    ("file_name", "corruption"),
    [
        ("data.mdb", "all"),
        ("data.mdb", "header"),
        ("data.mdb", "body"),
        ("data.mdb", "scattered"),
        ("data.mdb", "truncated"),
        ("lock.mdb", "all"),
    ],
)
@pytest.mark.servers
def test_counting_continues_after_a_file_is_corrupted(store, tmp_path, file_name, corruption):
    for index in range(3000):
        consume_one(store, create_hourly_request(client=str(index)))
    store.close()
    corrupt_file(store.environment.directory.path / file_name, corruption)
    # In a subprocess, so that a crash in LMDB fails only this test.
    assert start_worker(assert_store_still_counts, tmp_path).wait(timeout=60) == 0


def consume_then_block_in_transaction(store):
    consume_one(store, REQUEST)
    store.environment.run_transaction(lambda _transaction: input("locked\n"))


@pytest.fixture(params=[True, False], ids=["linux", "macos"])
def each_platform(request, monkeypatch):
    monkeypatch.setattr(lmdb_environment, "USE_LMDB_LOCK", request.param)


@contextmanager
def hold_lock_in_another_process(parent_directory):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with start_worker(consume_then_block_in_transaction, parent_directory, **pipes) as worker:
        assert worker.stdout.readline() == b"locked\n"
        try:
            yield
        finally:
            worker.kill()


@pytest.mark.servers
@pytest.mark.usefixtures("each_platform")
def test_the_lock_of_a_frozen_worker_times_out_and_is_released_when_it_is_killed(store, tmp_path):
    consume_one(store, REQUEST)
    with hold_lock_in_another_process(tmp_path):
        with pytest.raises(TimeoutError):
            consume_one(store, REQUEST)
        store.close()
        with pytest.raises(TimeoutError):  # as in a new worker, which must open the files
            consume_one(store, REQUEST)
    assert consume_one(store, REQUEST) == 0


def consume_3000_requests(store):
    consume_repeatedly(store, create_hourly_request(limit=10**6), times=3000)


@pytest.mark.servers
@pytest.mark.usefixtures("each_platform")
def test_concurrent_processes_count_exactly(store, tmp_path):
    workers = [start_worker(consume_3000_requests, tmp_path) for _ in range(2)]
    assert [worker.wait(timeout=60) for worker in workers] == [0, 0]
    assert peek_remaining(store, create_hourly_request(limit=10**6)) == 10**6 - 6000


def test_without_a_writable_directory_counting_fails_over_to_memory(monkeypatch, caplog):
    monkeypatch.setattr(state_directory, "FALLBACK_PARENTS", ())
    monkeypatch.setattr(tempfile, "tempdir", "/proc")
    store = create_stores(Config(store="file:///proc/ra"), Scheduler()).main
    assert consume_repeatedly(store, REQUEST, times=4) == [2, 1, 0, REFUSED]
    assert not store.is_healthy
    assert store.active_backend.scope == "process"
    assert [record.trouble for record in caplog.records] == ["folder", "folder", "embedded-store"]


def test_windows_counts_in_memory_without_reporting_a_failure(monkeypatch, caplog):
    monkeypatch.delattr(os, "geteuid")
    store = create_stores(Config(), Scheduler()).main
    store.run_housekeeping()
    assert consume_repeatedly(store, REQUEST, times=4) == [2, 1, 0, REFUSED]
    assert store.is_healthy
    assert store.active_backend.scope == "process"
    assert caplog.records == []
