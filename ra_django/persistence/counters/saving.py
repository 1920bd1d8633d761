"""Saves a batch of changes in one transaction, and corrects the store's logs from the records."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from ra_django.engine.counters import CounterRequest, Persistence
from ra_django.persistence.counters.changes import CounterChange
from ra_django.persistence.counters.records import (
    CounterRecord,
    get_record_id,
    lock_records,
    write_records,
)
from ra_django.persistence.counters.store_state import get_store_id, record_save_time
from ra_django.persistence.database import get_database_alias
from ra_django.persistence.sqlite_locking import write_transaction
from ra_django.stores.base import Store
from ra_django.stores.sliding_window import Log, decode_unexpired

# No worker has an unsaved charge of a counter that has not changed for this many seconds.
QUIESCENT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class ChangeBatch:
    changes: Sequence[CounterChange]
    # The worker's own row names its last batch, so that retrying after a COMMIT whose reply was
    # lost adds nothing twice.
    worker_row_id: str
    batch_id: str = field(default_factory=lambda: secrets.token_hex(8))


def save_batch(batch: ChangeBatch, store: Store, *, has_recent_failure: bool) -> None:
    """Raise if the database fails. A failing store does not prevent the save."""
    now = time.time()
    changes = {get_record_id(change.request): change for change in batch.changes}
    ids_to_create = [record_id for record_id, change in changes.items() if not change.is_empty]
    if ids_to_create:
        ids_to_create.append(batch.worker_row_id)
    with write_transaction(get_database_alias()):
        records = lock_records({*changes, *ids_to_create}, now, ids_to_create=ids_to_create)
        if records.get(batch.worker_row_id, CounterRecord()).writer == batch.batch_id:
            return
        store_id = get_store_id(store)
        store_logs = _read_store_logs(store, batch.changes, now)
        updated_records = {}
        corrections = _StoreCorrections()
        for (record_id, change), store_log in zip(changes.items(), store_logs, strict=True):
            stored = records.get(record_id) or CounterRecord()
            record = change.apply_to_record(stored, now)
            if _has_usage_from_before_reset(change, record, store_log):
                corrections.requests_to_reset.append(change.request)
                corrections.logs[change.request.name] = bytes(record.log)
            elif _should_copy_store_log(change, record, store_log, store, has_recent_failure, now):
                record.log = store_log
            elif record.log[0] > store_log[0]:
                corrections.logs[change.request.name] = bytes(record.log)
            if record.log != stored.log or change.reset_at:
                record.changed_at = now
                record.writer = store_id
                record.is_indexed = change.request.persistence is not Persistence.QUOTA
                updated_records[record_id] = record
        if ids_to_create:
            updated_records[batch.worker_row_id] = CounterRecord(writer=batch.batch_id)
        if updated_records:
            write_records(updated_records, now)
            record_save_time(store, now)
        # While the rows are locked, so that a refund cannot be saved between the read and this.
        corrections.apply_to_store(store)


@dataclass
class _StoreCorrections:
    requests_to_reset: list[CounterRequest] = field(default_factory=list)
    logs: dict[str, bytes] = field(default_factory=dict)  # by counter name

    def apply_to_store(self, store: Store) -> None:
        if self.requests_to_reset:
            store.reset_counters(self.requests_to_reset)
        try:
            if self.logs:
                store.log_store.restore_logs(self.logs)
        except Exception:
            store.check_health()  # `log_store` bypasses the failover, which this triggers


def _read_store_logs(store: Store, changes: Sequence[CounterChange], now: float) -> list[Log]:
    try:
        encoded_logs = store.log_store.read_logs([change.request.name for change in changes])
    except Exception:
        store.check_health()
        encoded_logs = [b""] * len(changes)
    return [decode_unexpired(encoded_log, now) for encoded_log in encoded_logs]


def _get_last_write_time(change: CounterChange, log: Log) -> float:
    return log[-2] - change.request.rate.period


def _has_usage_from_before_reset(
    change: CounterChange, record: CounterRecord, store_log: Log
) -> bool:
    """The store may have been down at the reset, or been restored before the reset was saved."""
    if store_log[0] <= record.log[0]:
        return False
    return bool(change.reset_at) or _get_last_write_time(change, store_log) < record.reset_at


def _should_copy_store_log(
    change: CounterChange,
    record: CounterRecord,
    store_log: Log,
    store: Store,
    has_recent_failure: bool,
    now: float,
) -> bool:
    if not (store_log[0] and store.is_healthy):
        return False
    if not change.is_additive:
        return True
    # A quota's record lacks what a killed worker had not saved, and whatever followed the backup
    # from which the database was restored. Copying is safe only while no charge is unsaved.
    last_changed_at = max(record.changed_at, _get_last_write_time(change, store_log))
    is_quiescent = change.is_empty and last_changed_at < now - QUIESCENT_SECONDS
    return store_log[0] > record.log[0] and is_quiescent and not has_recent_failure
