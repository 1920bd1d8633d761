"""Moves buffered events to the spool and the database, off the request's thread."""

import threading
from collections.abc import Sequence
from math import inf
from typing import Protocol

from ra_django.engine.decision import Decision
from ra_django.events.buffer import EventBuffer
from ra_django.events.log_rows import LogRow
from ra_django.events.retention import prune_expired_rows
from ra_django.events.spool import Spool
from ra_django.events.writer import write_log_rows
from ra_django.log import log_failure, log_recovery
from ra_django.rules.identity import ClientIdentity
from ra_django.stores.base import Store
from ra_django.tasks import Scheduler

# Intervals are in seconds.
# uvicorn exits by signal, without running atexit, 0.1 s after its last response.
SPOOL_INTERVAL = 0.07
WRITE_INTERVAL = 1
# Statistics of admitted requests do not justify a write every second.
USAGE_WRITE_INTERVAL = 5
PRUNE_INTERVAL = 60
# The spool interval grows with the backlog, so that spooling takes at most this share of the time.
MAX_SPOOL_TIME_FRACTION = 0.05


class Recorder(Protocol):
    @property
    def is_blocking(self) -> bool:
        """Whether `record_decision` waits for the database."""

    def record_decision(self, decision: Decision, identity: ClientIdentity) -> None: ...

    def flush_events(self, timeout: float) -> None:
        """Write the buffered events to the log, waiting at most `timeout` seconds."""


class BackgroundRecorder(Recorder):
    is_blocking = False

    def __init__(self, store: Store, spool: Spool, scheduler: Scheduler) -> None:
        self._store = store
        self._spool = spool
        self._scheduler = scheduler
        self._buffer = EventBuffer()
        self._spool_lock = threading.Lock()
        self._spool_task = scheduler.create_task("recorder", self._run_spool_task)
        self._write_task = scheduler.create_task("writer", self._run_write_task)
        self._spool_interval = SPOOL_INTERVAL
        self._next_housekeeping_at = -inf
        self._next_prune_at = -inf
        self._is_spool_scheduled = False
        self._is_prune_due = False

    def record_decision(self, decision: Decision, identity: ClientIdentity) -> None:
        self._buffer.collector.record_decision(decision, identity)
        if not self._is_spool_scheduled:
            self._is_spool_scheduled = True
            self._spool_task.schedule_run(self._spool_interval)
            # This starts the writer's thread, which could not be started at interpreter exit.
            self._write_task.schedule_run(USAGE_WRITE_INTERVAL)

    def schedule_housekeeping(self) -> None:
        """Run the write task if the log is due for pruning or a stopped worker left a spool."""
        now = self._scheduler.clock()
        if now < self._next_housekeeping_at:
            return
        self._next_housekeeping_at = now + WRITE_INTERVAL
        if now >= self._next_prune_at:
            self._next_prune_at = now + PRUNE_INTERVAL
            self._is_prune_due = self._store.try_acquire_lock("pruning", PRUNE_INTERVAL - 5)
        if self._is_prune_due or self._spool.find_orphaned_files():
            self._write_task.schedule_run()

    def flush_events(self, timeout: float) -> None:
        self._aggregate_and_spool(include_usage=True)
        self._write_task.schedule_run()
        self._write_task.wait_until_idle(timeout)

    def flush_at_exit(self, timeout: float) -> None:
        """Flush at process exit, if anything is buffered."""
        if self._buffer.collector.has_events or self._buffer.has_unsaved_rows:
            self.flush_events(timeout)

    def _aggregate_and_spool(self, *, include_usage: bool) -> None:
        with self._spool_lock:
            had_refusals = self._buffer.aggregate_events(include_usage=include_usage)
            if had_refusals:
                self._spool.replace_rows(self._buffer.copy_unsaved_rows())

    def _run_spool_task(self) -> None:
        # Cleared before aggregating, so that an event that arrives meanwhile schedules a new run.
        self._is_spool_scheduled = False
        started_at = self._scheduler.clock()
        self._aggregate_and_spool(include_usage=False)
        duration = self._scheduler.clock() - started_at
        interval = max(SPOOL_INTERVAL, duration / MAX_SPOOL_TIME_FRACTION)
        self._spool_interval = min(interval, WRITE_INTERVAL)
        if self._buffer.has_unsaved_rows:
            self._write_task.schedule_run(WRITE_INTERVAL)
        elif self._buffer.collector.has_events:
            self._write_task.schedule_run(USAGE_WRITE_INTERVAL)

    def _run_write_task(self) -> None:
        should_prune = self._is_prune_due
        self._is_prune_due = False
        try:
            self._write_buffered_rows()
            self._spool.recover_orphaned_rows(self._write_rows)
            if should_prune:
                self._scheduler.run_in_native_thread(prune_expired_rows)
        except Exception as error:
            log_failure("recorder", "Cannot write the refusal log; rows stay buffered", error)
        else:
            log_recovery("recorder", "The refusal log is writable again")
        if self._buffer.has_unsaved_rows:
            self._write_task.schedule_run(WRITE_INTERVAL)

    def _write_buffered_rows(self) -> None:
        self._aggregate_and_spool(include_usage=True)
        if rows := self._buffer.copy_unsaved_rows():
            self._write_rows(rows)
            with self._spool_lock:
                self._buffer.mark_saved(rows)
                self._spool.replace_rows(self._buffer.copy_unsaved_rows())

    def _write_rows(self, rows: Sequence[LogRow]) -> None:
        self._scheduler.run_in_native_thread(write_log_rows, rows)
