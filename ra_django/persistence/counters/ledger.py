"""Buffers a worker's changes to persistent counters, and saves them in the background."""

import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from math import inf

from django.db import connections

from ra_django.engine.counters import CounterRequest, CounterResult, Persistence, Reservation
from ra_django.log import log_failure, log_recovery
from ra_django.persistence.counters.changes import CounterChange
from ra_django.persistence.counters.records import CounterRecord
from ra_django.persistence.counters.saving import QUIESCENT_SECONDS, ChangeBatch, save_batch
from ra_django.persistence.database import get_database_alias
from ra_django.stores.base import Store
from ra_django.stores.connection_pool import STORE_TIMEOUT
from ra_django.stores.sliding_window import add_entry, remove_reserved_cost
from ra_django.tasks import Scheduler

# Intervals are in seconds.
SAVE_INTERVAL = 1.0
# The interval grows up to this, so that saving takes at most the given share of the CPU's time.
MAX_SAVE_INTERVAL = 4.0
MAX_SAVE_TIME_FRACTION = 0.01
# A charge is urgent once the worker's unsaved ones are this share of what the client has left.
URGENT_FRACTION = 1 / 32
URGENT_SAVE_DELAY = 0.04
# A daily count gets a record from this share of its rate on, but not for a single request.
NEAR_LIMIT_FRACTION = 1 / 10
RESET_TIMEOUT = 1
BATCH_SIZE = 500
MAX_UNSAVED_COUNTERS = 200_000


class CounterLedger:
    def __init__(self, store: Store, scheduler: Scheduler) -> None:
        self._store = store
        self._scheduler = scheduler
        self._task = scheduler.create_task("ledger", self._run_save_task)
        self._worker_row_id = secrets.token_hex(12)
        self._lock = threading.Lock()  # for the two collections below
        self._changes: dict[str, CounterChange] = {}  # by counter name
        self._deferred_refunds: list[Reservation] = []
        self._unconfirmed_batch: ChangeBatch | None = None
        self._save_interval = SAVE_INTERVAL
        self._scheduled_delay = inf  # of the next save; it spares most requests the task's lock
        self._failed_at = -inf

    def record_results[R: CounterRequest](
        self, results: Iterable[CounterResult[R]], *, is_store_incomplete: bool
    ) -> None:
        """`is_store_incomplete` is true in a fallback, or if records cannot be read."""
        for result in results:
            request = result.request
            persistence = request.persistence
            if not persistence or (result.has_capacity and not result.expires_at):
                continue
            limit, period = request.rate
            if persistence is Persistence.NEAR_LIMIT and result.remaining:
                used = limit - result.remaining
                if (used < limit * NEAR_LIMIT_FRACTION or used < 2) and not is_store_incomplete:
                    continue
            delay = self._save_interval
            with self._lock:
                change = self._changes.get(request.name) or self._add_change(request)
                change.is_store_incomplete |= is_store_incomplete
                if result.expires_at:
                    change.last_charged_at = result.timestamp
                    add_entry(change.charges, request.cost, result.expires_at, limit, period)
                    if change.charges[0] >= result.remaining * URGENT_FRACTION:
                        delay = URGENT_SAVE_DELAY
            if delay < self._scheduled_delay:
                self._schedule_save(delay)

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        """Refund persistent counters in the store too.

        If a quota's charge may have been saved, the record is refunded first. Otherwise another
        worker could find the record fuller than the store, and restore the charge.
        """
        can_defer = not self._is_failing()
        immediate = []
        with self._lock:
            for reservation in reservations:
                request = reservation.request
                change = self._changes.get(request.name) or self._add_change(request)
                unsaved_cost = remove_reserved_cost(change.charges, reservation, time.time())
                if saved_cost := reservation.cost - unsaved_cost:
                    change.refunds.append(replace(reservation, cost=saved_cost))
                if saved_cost and can_defer and request.persistence is Persistence.QUOTA:
                    self._deferred_refunds.append(reservation)
                else:
                    immediate.append(reservation)
        self._schedule_save(self._save_interval)
        if immediate:
            self._store.refund_quota(immediate)
        if len(immediate) < len(reservations):
            self.save_and_wait()

    def save_and_wait(self) -> None:
        """Save the changes and correct the store, waiting for that as long as a request may."""
        if not self._is_failing():
            self._task.schedule_run()
            self._task.wait_until_idle(STORE_TIMEOUT)

    def record_resets(self, requests: Sequence[CounterRequest]) -> None:
        if not requests:
            return
        with self._lock:
            for request in requests:
                self._changes[request.name] = CounterChange(request=request, reset_at=time.time())
        # Until the reset is saved, a miss would restore the old log. On SQLite, the save has to
        # wait for the caller's transaction.
        connection = connections[get_database_alias()]
        self._task.schedule_run()
        if not (
            self._is_failing() or (connection.vendor == "sqlite" and connection.in_atomic_block)
        ):
            self._task.wait_until_idle(RESET_TIMEOUT)

    def has_unsaved_change(self, request: CounterRequest) -> bool:
        return request.name in self._changes

    def add_unsaved_change(self, request: CounterRequest, record: CounterRecord) -> CounterRecord:
        """Return `record` with this worker's change. Call it only after reading the record."""
        with self._lock:
            change = self._changes.get(request.name)
            return change.apply_to_record(record, time.time()) if change else record

    def flush_at_exit(self, timeout: float) -> None:
        """Save the changes at process exit, waiting at most `timeout` seconds."""
        if self._changes or self._unconfirmed_batch:
            self._task.schedule_run()
            self._task.wait_until_idle(timeout)

    def _add_change(self, request: CounterRequest) -> CounterChange:
        change = CounterChange(request=request)
        if len(self._changes) < MAX_UNSAVED_COUNTERS:
            self._changes[request.name] = change
        else:
            log_failure("keeper", "Too many counts are unsaved; new ones are only in the store")
        return change

    def _schedule_save(self, delay: float) -> None:
        self._scheduled_delay = min(self._scheduled_delay, delay)
        self._task.schedule_run(SAVE_INTERVAL if self._is_failing() else delay)

    def _is_failing(self) -> bool:
        has_just_failed = self._scheduler.clock() - self._failed_at < SAVE_INTERVAL
        return has_just_failed or self._task.get_running_seconds() > MAX_SAVE_INTERVAL

    def _run_save_task(self) -> None:
        self._scheduled_delay = inf
        started_at = time.thread_time()
        with self._lock:
            deferred_refunds = self._deferred_refunds
            self._deferred_refunds = []
        try:
            self._scheduler.run_in_native_thread(self._save_changes)
        except Exception as error:
            self._failed_at = self._scheduler.clock()
            log_failure("keeper", "Cannot save long-period counts; retrying", error)
            self._schedule_save(SAVE_INTERVAL)
        else:
            log_recovery("keeper", "Long-period counts are being saved again")
        if deferred_refunds:
            self._store.refund_quota(deferred_refunds)
        interval = (time.thread_time() - started_at) / MAX_SAVE_TIME_FRACTION
        self._save_interval = min(max(interval, SAVE_INTERVAL), MAX_SAVE_INTERVAL)

    def _save_changes(self) -> None:
        """Retry a failed batch as it was, and then save the changes that exist now."""
        has_recent_failure = self._scheduler.clock() - self._failed_at < QUIESCENT_SECONDS
        unsaved_count = len(self._changes)
        while self._unconfirmed_batch or (unsaved_count > 0 and self._changes):
            if not self._unconfirmed_batch:
                self._unconfirmed_batch = self._take_batch()
                unsaved_count -= BATCH_SIZE
            save_batch(self._unconfirmed_batch, self._store, has_recent_failure=has_recent_failure)
            self._unconfirmed_batch = None

    def _take_batch(self) -> ChangeBatch:
        with self._lock:
            names = list(islice(self._changes, BATCH_SIZE))
            changes = [self._changes.pop(name) for name in names]
        return ChangeBatch(changes=changes, worker_row_id=self._worker_row_id)
