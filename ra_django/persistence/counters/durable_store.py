"""The decorator that makes a store a cache of the database's records."""

import threading
from collections.abc import Sequence

from cachetools import TTLCache

from ra_django.engine.counters import CounterRequest, CounterResult, Persistence, Reservation
from ra_django.persistence.counters.index import RecordIndex
from ra_django.persistence.counters.ledger import CounterLedger
from ra_django.persistence.counters.reader import RecordReader
from ra_django.persistence.counters.records import CounterRecord, get_record_id
from ra_django.stores.base import Store
from ra_django.stores.decorator import StoreDecorator
from ra_django.stores.sliding_window import StaleLogError
from ra_django.tasks import Scheduler

# A refusal or a cost of 0 does not renew a log, so its record is read once in this many seconds.
CHECK_TTL = 2
MAX_CACHED_CHECKS = 4096


class DurableStore(StoreDecorator):
    """It is outermost, so it sees each request once, whichever store or batch counts it."""

    def __init__(
        self, inner: Store, *, reader: RecordReader, index: RecordIndex, scheduler: Scheduler
    ) -> None:
        super().__init__(inner)
        self.ledger = CounterLedger(inner, scheduler)
        self._reader = reader
        self._index = index
        self._recent_checks: TTLCache[str, bool] = TTLCache(
            MAX_CACHED_CHECKS, CHECK_TTL, timer=scheduler.clock
        )
        self._lock = threading.Lock()  # for `_recent_checks`

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        recorded = self._select_recorded(requests)
        if recorded is None:
            return self.inner.consume_quota(requests, peek=peek)
        try:
            results = self.inner.consume_quota(requests, peek=peek, require_current=recorded)
        except StaleLogError:
            self._restore_logs(recorded)
            results = self.inner.consume_quota(requests, peek=peek)
        if peek:
            return results
        self._record_results(results)
        if check_name := self._find_refusal_to_verify(results):
            self._mark_checked(check_name)
            self.ledger.save_and_wait()
            return self._record_results(self.inner.consume_quota(requests))
        return results

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        recorded = [
            reservation for reservation in reservations if self._has_record(reservation.request)
        ]
        if others := [reservation for reservation in reservations if reservation not in recorded]:
            self.inner.refund_quota(others)
        if recorded:
            self.ledger.refund_quota(recorded)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        if persistent := [request for request in requests if request.persistence]:
            # The index may lag, so a counter that has any usage is assumed to have a record.
            results = self.inner.consume_quota(persistent, peek=True)
            self.ledger.record_resets(
                [
                    result.request
                    for result in results
                    if result.used or self._has_record(result.request)
                ]
            )
        self.inner.reset_counters(requests)

    def run_housekeeping(self) -> None:
        self._reader.schedule_probe()
        self.inner.run_housekeeping()

    def _has_record(self, request: CounterRequest) -> bool:
        """Return False only if the counter has no record and no unsaved change."""
        return request.persistence is Persistence.QUOTA or (
            bool(request.persistence)
            and (
                self.ledger.has_unsaved_change(request) or self._index.may_have_record(request.name)
            )
        )

    def _select_recorded[R: CounterRequest](self, requests: Sequence[R]) -> list[R] | None:
        """Return the requests that need a current log, or None if none is persistent."""
        recorded: list[R] | None = None
        for request in requests:
            if persistence := request.persistence:
                recorded = recorded or []
                if persistence is Persistence.QUOTA or (
                    self._index.may_have_record(request.name)
                    and (request.cost or not self._was_checked(request.name))
                ):
                    recorded.append(request)
        return recorded

    def _find_refusal_to_verify[R: CounterRequest](self, results: list[CounterResult[R]]) -> str:
        """Return the name of a check if a log that refuses may be from before a reset."""
        for result in results:
            request = result.request
            if result.has_capacity or request.dry_run_group or not request.persistence:
                continue
            check_name = f"reset of {request.name}"
            if self._index.may_have_reset(request.name) and not self._was_checked(check_name):
                return check_name
        return ""

    def _was_checked(self, check_name: str) -> bool:
        with self._lock:
            return check_name in self._recent_checks

    def _mark_checked(self, check_name: str) -> None:
        with self._lock:
            self._recent_checks[check_name] = True

    def _record_results[R: CounterRequest](
        self, results: list[CounterResult[R]]
    ) -> list[CounterResult[R]]:
        is_store_incomplete = not (self._reader.is_available and self.inner.is_healthy)
        self.ledger.record_results(results, is_store_incomplete=is_store_incomplete)
        return results

    def _restore_logs(self, requests: Sequence[CounterRequest]) -> None:
        requests_by_id = {get_record_id(request): request for request in requests}
        # The request has just waited for this very database.
        is_database_failing = self.kind == "database" and not self.is_healthy
        records = {} if is_database_failing else self._reader.read_records(requests_by_id)
        logs = {}
        for record_id, request in requests_by_id.items():
            record = self.ledger.add_unsaved_change(
                request, records.get(record_id, CounterRecord())
            )
            if record.log[0]:
                logs[request.name] = bytes(record.log)
            elif not request.cost:
                self._mark_checked(request.name)
        if logs:
            self._write_logs(logs)

    def _write_logs(self, logs: dict[str, bytes]) -> None:
        try:
            self.log_store.restore_logs(logs)
        except Exception:
            self.check_health()  # `log_store` bypasses the failover, which this triggers
            self.log_store.restore_logs(logs)
