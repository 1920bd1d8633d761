"""What one worker has done to a counter since its last save, and how that changes the record."""

import time
from array import array
from dataclasses import dataclass, field, replace

from ra_django.engine.counters import CounterRequest, Persistence, Reservation
from ra_django.persistence.counters.records import CounterRecord
from ra_django.stores.sliding_window import EMPTY_LOG, Log, merge_logs, remove_reserved_cost


@dataclass(slots=True, kw_only=True)
class CounterChange:
    """It is empty after a refusal, which only compares the store's log with the record."""

    request: CounterRequest
    charges: Log = field(default_factory=lambda: array("d", EMPTY_LOG))
    refunds: list[Reservation] = field(default_factory=list)  # of charges that may be saved
    reset_at: float = 0
    created_at: float = field(default_factory=lambda: time.time())
    last_charged_at: float = 0
    # Whether the store's log may lack the record's usage, and so must not replace it.
    is_store_incomplete: bool = False

    @property
    def is_empty(self) -> bool:
        return not (self.charges[0] or self.refunds or self.reset_at)

    @property
    def is_additive(self) -> bool:
        """Whether the record gains the charges, instead of becoming a copy of the store's log."""
        return self.request.persistence is Persistence.QUOTA or self.is_store_incomplete

    def apply_to_record(self, record: CounterRecord, now: float) -> CounterRecord:
        """Return `record` with this change added to it."""
        logs = [] if self.reset_at else [record.log]
        is_superseded = self.created_at < record.copied_at or self.last_charged_at < record.reset_at
        if self.reset_at or not is_superseded:
            logs.append(self.charges)
        log = merge_logs(logs, self.request.rate)
        for reservation in self.refunds:
            remove_reserved_cost(log, reservation, now)
        return replace(record, log=log, reset_at=max(record.reset_at, self.reset_at))
