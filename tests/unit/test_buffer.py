"""Refusal totals stay exact while the row count and memory stay bounded."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from ra_django.engine.decision import Decision, Refusal, RefusalKind
from ra_django.events import aggregator, retention
from ra_django.events.buffer import EventBuffer
from ra_django.events.collector import MAX_DETAIL_ROWS
from ra_django.events.log_rows import DAY, HOUR, MINUTE
from ra_django.events.reports import LogQuery, summarize_refusals
from ra_django.events.writer import write_log_rows
from ra_django.models import ClientOverride, Tally, ThrottledRequest
from ra_django.rules.identity import ClientIdentity
from tests.harness.in_process import get_refusal_count

pytestmark = pytest.mark.usefixtures("db", "clock")


@pytest.fixture
def buffer():
    return EventBuffer()


def record_refusals(buffer, *, client_count, first_index=0):
    """Record and aggregate one refusal for each of `client_count` distinct clients."""
    for index in range(first_index, first_index + client_count):
        refusal = Refusal(status=429, kind=RefusalKind.LIMIT, rule="rule", client=f"key:{index}")
        buffer.collector.record_decision(Decision(refusal=refusal), ClientIdentity())
    buffer.aggregate_events()


def test_clients_beyond_the_detail_limit_share_one_row(buffer):
    record_refusals(buffer, client_count=1500)
    record_refusals(buffer, client_count=1500, first_index=1500)
    write_log_rows(buffer.copy_unsaved_rows())
    assert ThrottledRequest.objects.count() == MAX_DETAIL_ROWS + 1
    assert ThrottledRequest.objects.get(client="").count == 3000 - MAX_DETAIL_ROWS
    assert get_refusal_count() == 3000


def test_writing_rows_is_idempotent(buffer):
    record_refusals(buffer, client_count=3)
    write_log_rows(buffer.copy_unsaved_rows())
    write_log_rows(buffer.copy_unsaved_rows())
    assert ThrottledRequest.objects.count() == 3
    assert get_refusal_count() == 3


def test_a_refusal_recorded_during_a_write_stays_unsaved(buffer):
    record_refusals(buffer, client_count=1)
    written_rows = buffer.copy_unsaved_rows()
    record_refusals(buffer, client_count=1)
    buffer.mark_saved(written_rows)
    write_log_rows(buffer.copy_unsaved_rows())
    assert get_refusal_count() == 2


def test_a_long_outage_uses_bounded_memory_and_loses_no_count(buffer, clock, monkeypatch):
    monkeypatch.setattr(aggregator, "MAX_UNSAVED_ROWS", 50)
    started_at = int(time.time())
    for minute in range(600):
        record_refusals(buffer, client_count=10, first_index=minute * 10)
        clock.shift(MINUTE)
    unsaved_rows = buffer.copy_unsaved_rows()
    write_log_rows(unsaved_rows)
    query = LogQuery(start=started_at, end=started_at + DAY)
    summary = summarize_refusals(query, bar_seconds=HOUR, rule_names={})
    assert len(unsaved_rows) < 100
    assert summary.refused_count == 6000


def test_pruning_enforces_the_retention_period_and_the_row_limit(buffer, clock, monkeypatch):
    monkeypatch.setattr(retention, "MAX_LOG_ROWS", 25)
    monkeypatch.setattr(retention, "LOG_BATCH_SIZE", 4)
    ClientOverride.objects.create(client="user:1", expires_at=timezone.now())
    record_refusals(buffer, client_count=5)
    clock.shift(timedelta(days=7, minutes=2))
    record_refusals(buffer, client_count=40)
    write_log_rows(buffer.copy_unsaved_rows())
    retention.prune_expired_rows()
    assert ThrottledRequest.objects.count() == 25
    assert Tally.objects.count() == 2
    assert get_refusal_count() == 40
    assert not ClientOverride.objects.exists()
