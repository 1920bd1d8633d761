"""The rows of KeptCount: reading, locking and writing them."""

from array import array
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from django.db import connections
from django.db.models import QuerySet

from ra_django.engine.counters import CounterRequest
from ra_django.models import KeptCount
from ra_django.persistence.database import get_primary_queryset, upsert_rows
from ra_django.stores.sliding_window import EMPTY_LOG, Log, decode_unexpired, hash_log_key

# The `name` of a row that is not a quota's. No row that this version writes names its client.
INDEXED_ROW_NAME = "indexed"
# Appended to `name` once the counter has been reset.
RESET_SUFFIX = "+reset"
_MIN_ROW_TTL = 86400
# So that a suspended worker loses its row locks, and no other waits for them for long.
_TIMEOUT_STATEMENTS = {
    "postgresql": "SELECT set_config('lock_timeout', '2s', true),"
    " set_config('idle_in_transaction_session_timeout', '5s', true)",
    "mysql": "SET SESSION innodb_lock_wait_timeout = 2, wait_timeout = 5",
}


@dataclass(slots=True, kw_only=True)
class CounterRecord:
    log: Log = field(default_factory=lambda: array("d", EMPTY_LOG))
    reset_at: float = 0
    # When a worker of version 0.2.0 last overwrote it with the store's log.
    copied_at: float = 0
    changed_at: float = 0
    writer: str = ""  # the ID of the store whose usage was last saved
    is_indexed: bool = False

    @property
    def row_name(self) -> str:
        name = INDEXED_ROW_NAME if self.is_indexed else ""
        return name + RESET_SUFFIX if self.reset_at else name

    @classmethod
    def from_columns(cls, log_hex: str, changed_at: float, writer: str, now: float) -> Self:
        encoded_log = bytes.fromhex(log_hex)
        record = cls(log=decode_unexpired(encoded_log, now), changed_at=changed_at, writer=writer)
        match array("d", encoded_log[8:40]).tolist():
            case [reset_at, 0, copied_at, 0]:
                record.reset_at = reset_at
                record.copied_at = copied_at
            case _:
                record.copied_at = changed_at
        return record

    def encode_log(self) -> bytes:
        """The two times are stored as expired entries of cost 0, which any reader skips."""
        times = (self.reset_at, 0, self.copied_at, 0)
        return bytes(self.log[:1] + array("d", times) + self.log[1:])


def get_record_id(request: CounterRequest) -> str:
    return hash_log_key(request.name).hex()


def read_records(record_ids: Collection[str], now: float) -> dict[str, CounterRecord]:
    return _load_records(get_primary_queryset(KeptCount).filter(pk__in=record_ids), now)


def lock_records(
    record_ids: Collection[str], now: float, *, ids_to_create: Collection[str]
) -> dict[str, CounterRecord]:
    """Lock and return the records that exist or are in `ids_to_create`. Needs a transaction."""
    rows = get_primary_queryset(KeptCount)
    connection = connections[rows.db]
    if statement := _TIMEOUT_STATEMENTS.get(connection.vendor):
        with connection.cursor() as cursor:
            cursor.execute(statement)
    locked_rows = rows.select_for_update().order_by("pk")  # one lock order for all workers
    records = _load_records(locked_rows.filter(pk__in=record_ids), now)
    missing_ids = sorted(set(ids_to_create) - records.keys())
    if missing_ids and connection.features.has_select_for_update:
        empty_rows = (KeptCount(id=record_id, expires=0, changed=0) for record_id in missing_ids)
        rows.bulk_create(empty_rows, ignore_conflicts=True)
        records |= _load_records(locked_rows.filter(pk__in=missing_ids), now)
    return records


def write_records(records: Mapping[str, CounterRecord], now: float) -> None:
    rows = [
        {
            "id": record_id,
            "name": record.row_name,
            "log": record.encode_log().hex(),
            "expires": record.log[-2] if record.log[0] else now + _MIN_ROW_TTL,
            "changed": record.changed_at,
            "writer": record.writer,
        }
        for record_id, record in records.items()
    ]
    upsert_rows(KeptCount, rows, update_fields=["name", "log", "expires", "changed", "writer"])


def _load_records(rows: QuerySet[KeptCount], now: float) -> dict[str, CounterRecord]:
    columns = rows.values_list("id", "log", "changed", "writer")
    return {
        record_id: CounterRecord.from_columns(log_hex, changed_at, writer, now)
        for record_id, log_hex, changed_at, writer in columns
    }
