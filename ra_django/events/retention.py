"""Deletes log rows, overrides and counters that have expired."""

import time
from datetime import timedelta
from itertools import batched

from django.db.models import Model, QuerySet
from django.utils import timezone

from ra_django.conf import get_config
from ra_django.events.log_rows import DAY, MINUTE
from ra_django.models import ClientOverride, KeptCount, Peaks, SharedCount, Tally, ThrottledRequest
from ra_django.models.log import ID_BITS
from ra_django.persistence.counters.records import INDEXED_ROW_NAME
from ra_django.persistence.database import get_primary_queryset
from ra_django.persistence.sqlite_locking import write_transaction

MAX_LOG_ROWS = 1_000_000
MAX_DAILY_RECORDS = 100_000
# Small enough that no DELETE holds SQLite's single write lock for long.
LOG_BATCH_SIZE = 5000
COUNTER_BATCH_SIZE = 500
# A counter's expiry time may come from the database server's clock, which may differ from ours.
_CLOCK_SKEW_SECONDS = 60
_MAX_RETENTION_DAYS = 36500  # keeps the cutoff within the range of a datetime


def prune_expired_rows() -> None:
    retention_days = get_config().retention_days
    _prune_log_table(ThrottledRequest, retention_days, max_rows=MAX_LOG_ROWS)
    _prune_log_table(Tally, retention_days)
    _prune_log_table(Peaks, retention_days)
    cutoff = timezone.now() - timedelta(days=min(retention_days, _MAX_RETENTION_DAYS))
    _delete_rows(ClientOverride.objects.using_primary().filter(expires_at__lt=cutoff))
    _prune_counter_table(SharedCount)
    _prune_counter_table(KeptCount)
    _prune_excess_daily_records()


def _prune_log_table(
    model: type[Model], retention_days: int, *, max_rows: int | None = None
) -> None:
    rows = get_primary_queryset(model)
    # An id's high bits are its minute, so ids order the rows by age.
    first_retained_minute = max(0, int(time.time()) - retention_days * DAY) // MINUTE
    first_retained_id = first_retained_minute << ID_BITS
    if max_rows is not None and (last_excess_id := _get_id_at(rows.order_by("-id"), max_rows)):
        first_retained_id = max(first_retained_id, last_excess_id + 1)
    expired_rows = rows.filter(id__lt=first_retained_id).order_by("id")
    while batch_end_id := _get_id_at(expired_rows, LOG_BATCH_SIZE):
        _delete_rows(expired_rows.filter(id__lt=batch_end_id))
    _delete_rows(expired_rows)


def _prune_counter_table(model: type[Model]) -> None:
    expired_rows = get_primary_queryset(model).filter(expires__lt=time.time() - _CLOCK_SKEW_SECONDS)
    while primary_keys := list(expired_rows.values_list("pk", flat=True)[:COUNTER_BATCH_SIZE]):
        _delete_rows(expired_rows.filter(pk__in=primary_keys))


def _prune_excess_daily_records() -> None:
    """Bound the records of daily counts and penalties. A quota's is never deleted early."""
    rows = get_primary_queryset(KeptCount).filter(name__startswith=INDEXED_ROW_NAME)
    excess_rows = rows.order_by("-expires").values_list("pk", flat=True)[MAX_DAILY_RECORDS:]
    for primary_keys in batched(list(excess_rows), COUNTER_BATCH_SIZE, strict=False):
        _delete_rows(rows.filter(pk__in=primary_keys))


def _get_id_at(rows: QuerySet[Model], index: int) -> int | None:
    return next(iter(rows.values_list("id", flat=True)[index : index + 1]), None)


def _delete_rows(rows: QuerySet[Model]) -> None:
    if rows.exists():  # otherwise the write lock is not needed
        with write_transaction(rows.db):
            rows.delete()
