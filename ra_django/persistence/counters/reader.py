"""Reads records for waiting requests, on a thread that runs all queued reads as one query."""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import batched
from math import inf

from django.db import connections

from ra_django.log import log_failure
from ra_django.persistence.counters.records import CounterRecord, read_records
from ra_django.tasks import Scheduler

# The thread's connection is closed after this many idle seconds.
IDLE_TIMEOUT = 10
# How many seconds pass between attempts to use a failing database.
PROBE_INTERVAL = 1
_MAX_IDS_PER_QUERY = 500

type _Records = dict[str, CounterRecord]


@dataclass(frozen=True, slots=True)
class _Read:
    record_ids: Collection[str]
    future: Future[_Records] = field(default_factory=Future)


class RecordReader:
    """After a failure or a timeout, requests do not wait until a query has succeeded again."""

    def __init__(self, scheduler: Scheduler, get_timeout: Callable[[], float]) -> None:
        self.is_available = True
        self._scheduler = scheduler
        self._get_timeout = get_timeout
        self._queue: deque[_Read] = deque()
        self._task = scheduler.create_connected_task("record-reader", self._process_queue)
        self._last_used_at = -inf

    def read_records(self, record_ids: Collection[str]) -> _Records:
        """Return the records that exist, or none if the database does not answer in time."""
        if not self.is_available:
            self.schedule_probe()
            return {}
        read = _Read(record_ids)
        self._queue.append(read)
        self._task.schedule_run()
        try:
            return self._scheduler.wait_for_result(read.future, self._get_timeout())
        except TimeoutError:
            self.is_available = False
            self._task.schedule_run()
            return {}

    def schedule_probe(self) -> None:
        if not self.is_available:
            self._task.schedule_run(PROBE_INTERVAL)

    def _process_queue(self) -> None:
        reads = [self._queue.popleft() for _ in range(len(self._queue))]
        if reads or not self.is_available:
            self._run_reads(reads)
            self._last_used_at = self._scheduler.clock()
        if self._scheduler.clock() - self._last_used_at >= IDLE_TIMEOUT:
            connections.close_all()
        else:
            self._task.schedule_run(IDLE_TIMEOUT)

    def _run_reads(self, reads: Collection[_Read]) -> None:
        record_ids = {record_id for read in reads for record_id in read.record_ids} or {"probe"}
        records = {}
        try:
            records = self._scheduler.run_in_native_thread(_query_with_reconnect, record_ids)
        except Exception as error:
            connections.close_all()
            self.is_available = False
            log_failure("keeper", "Cannot read saved counts; counting from the store's", error)
        else:
            self.is_available = True
        for read in reads:
            read.future.set_result(records)


def _query_with_reconnect(record_ids: Collection[str]) -> _Records:
    try:
        return _query_records(record_ids)
    except Exception:  # the server may have closed the idle connection
        connections.close_all()
        return _query_records(record_ids)


def _query_records(record_ids: Collection[str]) -> _Records:
    records: _Records = {}
    for batch in batched(record_ids, _MAX_IDS_PER_QUERY, strict=False):
        records |= read_records(batch, time.time())
    return records
