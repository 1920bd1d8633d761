"""Aggregates collected events into a bounded number of log rows.

A row holds its running total and an id that this worker chose, so writing it is idempotent. That
keeps totals exact when a write times out and may or may not have been committed.
"""

import re
from collections.abc import Iterable

from ra_django.events.collector import MAX_DETAIL_ROWS, MAX_KEYED_ROWS
from ra_django.events.log_rows import HOUR, MINUTE, LogRow, RowIdGenerator
from ra_django.events.statistics import (
    CollectedEvents,
    LimitStats,
    OverloadStats,
    RefusalKey,
    RefusalStats,
)
from ra_django.models.log import MATCHED, TIMED, WAITED

# With this many rows waiting for the database, new rows omit the client, endpoint and minute.
MAX_UNSAVED_ROWS = 20_000
_MAX_RETRY_AFTER = 2**62  # fits a BigIntegerField

# Control characters and lone surrogates, which some databases reject.
_UNSTORABLE_CHARACTERS = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")

type _GroupKey = tuple[object, ...]


class RowAggregator:
    """Not thread-safe: EventBuffer serializes access to it."""

    def __init__(self, id_generator: RowIdGenerator) -> None:
        self.unsaved_rows: dict[int, LogRow] = {}  # by row id
        self._id_generator = id_generator
        self._open_rows: dict[_GroupKey, LogRow] = {}  # rows whose totals may still grow
        self._current_minute = 0
        self._detail_row_count = 0  # in the current minute

    @property
    def _is_full(self) -> bool:
        return len(self.unsaved_rows) >= MAX_UNSAVED_ROWS

    def add_rows(self, rows: Iterable[LogRow]) -> None:
        self.unsaved_rows.update((row["id"], row) for row in rows)

    def add_events(self, events: CollectedEvents, now: int) -> None:
        if now // MINUTE != self._current_minute:
            self._start_minute(now)
        for key, refusal_stats in events.refusals.items():
            self._add_refusals(key, refusal_stats)
        for rule_id, limit_stats in events.limit_stats.items():
            self._add_limit_stats(rule_id, limit_stats, now)
        for rule_id, overload_stats in events.overload_stats.items():
            self._add_overload_stats(rule_id, overload_stats, now)

    def mark_saved(self, rows: Iterable[LogRow]) -> None:
        """Drop `rows` from `unsaved_rows`, except any that changed while they were written."""
        for row in rows:
            if self.unsaved_rows.get(row["id"]) == row:
                del self.unsaved_rows[row["id"]]

    def _start_minute(self, now: int) -> None:
        self._current_minute = now // MINUTE
        self._detail_row_count = 0
        self._open_rows = {key: row for key, row in self._open_rows.items() if _is_open(row, now)}

    def _add_limit_stats(self, rule_id: int, stats: LimitStats, now: int) -> None:
        columns = _build_usage_columns("limit", rule_id, stats.rule_name)
        self._add_to_tallies(columns, now, count=stats.matched_count, peak=stats.peak_usage)

    def _add_overload_stats(self, rule_id: int, stats: OverloadStats, now: int) -> None:
        columns = _build_usage_columns("guard", rule_id, stats.rule_name)
        self._add_to_tallies(columns, now, count=stats.matched_count, peak=stats.peak_concurrency)
        if stats.timed_count:
            max_queue_ms = round(stats.max_queue_seconds * 1000)
            total_queue_ms = round(stats.total_queue_seconds * 1000)
            columns = _build_usage_columns(TIMED, rule_id, stats.rule_name)
            self._add_to_tallies(columns, now, count=stats.timed_count, peak=max_queue_ms)
            columns = _build_usage_columns(WAITED, rule_id, stats.rule_name)
            self._add_to_tallies(columns, now, count=total_queue_ms)

    def _add_refusals(self, key: RefusalKey, stats: RefusalStats) -> None:
        is_full = self._is_full
        start = key.minute * MINUTE
        columns = LogRow(
            status=key.status,
            observed=key.dry_run,
            kind=key.log_kind,
            rule=_sanitize_text(key.rule_name, max_length=100),
            rule_id=key.rule_id,
            endpoint="" if is_full else _sanitize_text(key.endpoint, max_length=191),
        )
        self._add_to_tallies(columns, start, count=stats.count)

        columns["start"] = start - start % HOUR if is_full else start
        columns["rate"] = key.rate
        detail_columns = self._select_detail_columns(columns, key, is_full=is_full)
        row = self._add_to_row(detail_columns, stats.count)
        row["at"] = stats.last_refused_at
        row["retry_after"] = min(stats.last_retry_after, _MAX_RETRY_AFTER)

    def _select_detail_columns(self, columns: LogRow, key: RefusalKey, *, is_full: bool) -> LogRow:
        """Return `columns` with as much client detail as this minute's row limits allow."""
        detail_columns = columns | _build_client_columns(key)
        if self._detail_row_count >= MAX_KEYED_ROWS and not self._has_open_row(detail_columns):
            detail_columns["key"] = ""
        if not self._has_open_row(detail_columns):
            self._detail_row_count += 1
            if is_full or self._detail_row_count > MAX_DETAIL_ROWS:
                return columns | _build_client_columns(key.strip_client())
        return detail_columns

    def _has_open_row(self, columns: LogRow) -> bool:
        return tuple(columns.values()) in self._open_rows

    def _add_to_tallies(
        self, columns: LogRow, timestamp: int, *, count: int, peak: int = 0
    ) -> None:
        is_full = self._is_full
        for span in (MINUTE, HOUR):
            start = timestamp - timestamp % (HOUR if is_full else span)
            row = self._add_to_row(columns | LogRow(span=span, start=start), count)
            row["peak"] = max(peak, row.get("peak", 0))

    def _add_to_row(self, columns: LogRow, count: int) -> LogRow:
        """Add `count` to the open row that has these `columns`, creating it if necessary."""
        group_key = tuple(columns.values())
        row = self._open_rows.get(group_key)
        if row is None:
            row = columns | LogRow(id=self._id_generator.generate_id(columns["start"]), count=0)
            self._open_rows[group_key] = row
        row["count"] += count
        self.unsaved_rows[row["id"]] = row
        return row


def _is_open(row: LogRow, now: int) -> bool:
    """Return whether `row` can still receive counts. Only rows without a client span an hour."""
    may_span_hour = row["start"] % HOUR == 0 and not row.get("client")
    return now < row["start"] + (HOUR if may_span_hour else MINUTE)


def _build_usage_columns(kind: str, rule_id: int, rule_name: str) -> LogRow:
    rule_name = _sanitize_text(rule_name, max_length=100)
    return LogRow(status=MATCHED, kind=kind, rule=rule_name, rule_id=rule_id)


def _build_client_columns(key: RefusalKey) -> LogRow:
    return LogRow(
        client=_sanitize_text(key.client_key, max_length=191),
        address=key.ip_address,
        username=_sanitize_text(key.username, max_length=150),
        method=_sanitize_text(key.method, max_length=20),
        key=_sanitize_text(key.secondary_key, max_length=191),
    )


def _sanitize_text(text: str, *, max_length: int) -> str:
    return _UNSTORABLE_CHARACTERS.sub("\ufffd", text[:max_length])
