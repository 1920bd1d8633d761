"""Holds a worker's events from the request until they are saved as log rows."""

import threading
import time
from collections.abc import Iterable

from ra_django.events.aggregator import RowAggregator
from ra_django.events.collector import EventCollector
from ra_django.events.log_rows import LogRow, RowIdGenerator
from ra_django.events.metrics import send_decision_counts
from ra_django.events.peak_sampler import PeakSampler


class EventBuffer:
    """Requests add to `collector`, whose lock is separate, so they never wait for aggregation."""

    def __init__(self) -> None:
        id_generator = RowIdGenerator()
        self._peak_sampler = PeakSampler(id_generator)
        self.collector = EventCollector(self._peak_sampler)
        self._aggregator = RowAggregator(id_generator)
        self._aggregation_lock = threading.Lock()

    @property
    def has_unsaved_rows(self) -> bool:
        return bool(self._aggregator.unsaved_rows)

    def aggregate_events(self, *, include_usage: bool = True) -> bool:
        """Turn the collected events into unsaved rows. Return whether any was a refusal."""
        with self._aggregation_lock:
            events = self.collector.drain_events(include_usage=include_usage)
            now = int(time.time())
            if include_usage:
                self._aggregator.add_rows(self._peak_sampler.drain_changed_rows(now))
            self._aggregator.add_events(events, now)
            send_decision_counts(events)
            return bool(events.refusals)

    def copy_unsaved_rows(self) -> list[LogRow]:
        with self._aggregation_lock:
            return [row.copy() for row in self._aggregator.unsaved_rows.values()]

    def mark_saved(self, rows: Iterable[LogRow]) -> None:
        with self._aggregation_lock:
            self._aggregator.mark_saved(rows)
