"""Samples the clients' peak usage under dry-run limits, into one row a day for each counter."""

import threading
from collections import defaultdict
from typing import NamedTuple

from ra_django.events.log_rows import DAY, LogRow, RowIdGenerator
from ra_django.events.usage_sketch import PeakSketch


class _SketchKey(NamedTuple):
    counter: str
    period: int


class PeakSampler:
    def __init__(self, id_generator: RowIdGenerator) -> None:
        self._id_generator = id_generator
        self._lock = threading.Lock()
        self._sketches: dict[_SketchKey, PeakSketch] = defaultdict(PeakSketch)
        self._rows: dict[_SketchKey, LogRow] = {}
        self._changed_keys: set[_SketchKey] = set()

    def record_usage(self, *, counter: str, period: int, client_key: str, usage: int) -> None:
        key = _SketchKey(counter, period)
        with self._lock:
            self._sketches[key].record_usage(client_key, usage)
            self._changed_keys.add(key)

    def drain_changed_rows(self, now: int) -> list[LogRow]:
        """Return the rows of the sketches that changed. After a day, all restart in new rows."""
        with self._lock:
            changed_rows = [self._update_row(key, now) for key in self._changed_keys]
            self._changed_keys.clear()
            if any(now - row["start"] >= DAY for row in self._rows.values()):
                self._sketches.clear()
                self._rows.clear()
        return changed_rows

    def _update_row(self, key: _SketchKey, now: int) -> LogRow:
        if key not in self._rows:
            row_id = self._id_generator.generate_id(now)
            self._rows[key] = LogRow(id=row_id, start=now, counter=key.counter, period=key.period)
        row = self._rows[key]
        row["sketch"] = self._sketches[key].to_json()
        return row
