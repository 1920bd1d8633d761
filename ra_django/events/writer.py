"""Writes log rows to their tables."""

from collections.abc import Sequence

from django.db import router

from ra_django.events.log_rows import LogRow
from ra_django.models import Peaks, Tally, ThrottledRequest
from ra_django.moments import to_datetime
from ra_django.persistence.database import upsert_rows
from ra_django.persistence.sqlite_locking import write_transaction


def write_log_rows(rows: Sequence[LogRow]) -> None:
    """Insert or update `rows` in one transaction.

    This raises while a migration of the tables is pending, and the caller retries after it.
    """
    detail_rows = [{**row, "at": to_datetime(row["at"])} for row in rows if "at" in row]
    tally_rows = [row for row in rows if "span" in row]
    sketch_rows = [row for row in rows if "sketch" in row]
    with write_transaction(router.db_for_write(ThrottledRequest)):
        upsert_rows(ThrottledRequest, detail_rows, update_fields=["count", "at", "retry_after"])
        upsert_rows(Tally, tally_rows, update_fields=["count", "peak"])
        upsert_rows(Peaks, sketch_rows, update_fields=["sketch"])
