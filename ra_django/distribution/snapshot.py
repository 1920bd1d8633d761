"""The rules at one point in time, as workers share them.

The field names of these classes are the keys of the published JSON.
"""

import secrets
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ra_django.moments import microseconds_now
from ra_django.rules.schema import RuleRows, WindowRow


class HistoryEntry(NamedTuple):
    """One command in a rule's change history. It is published as a two-element array."""

    timestamp_microseconds: int
    message: str


@dataclass(frozen=True)
class PendingWrite:
    """Marks a maintenance window that has not been saved to the database yet."""

    stamp: int  # the write is complete once the database's revision has reached this
    history: list[HistoryEntry]  # the commands that led to it


@dataclass(frozen=True)
class RuleSnapshot(RuleRows):
    revision: int = 0
    pending: dict[str, PendingWrite] = field(default_factory=dict)  # by window name
    serial: int = field(default=0, compare=False)  # increases with each publication

    def get_window(self, name: str) -> WindowRow:
        return next(window for window in self.windows if window.name == name)

    def with_serial_after(self, serial: int) -> Self:
        """Return a copy whose serial is higher than `serial`."""
        # The random part keeps two hosts whose clocks are behind from choosing the same serial.
        return replace(self, serial=max(serial, microseconds_now()) + 1 + secrets.randbelow(1000))

    def with_pending_window(self, window: WindowRow, pending_write: PendingWrite) -> Self:
        """Return a copy in which `window` replaces any window of its name, and is pending."""
        other_windows = [other for other in self.windows if other.name != window.name]
        pending = self.pending | {window.name: pending_write}
        return replace(self, windows=[*other_windows, window], pending=pending)

    def with_pending_windows_from(self, other: RuleSnapshot) -> Self:
        """Return a copy with the newer pending windows of `other`, or `self` if it has none."""
        snapshot = self
        for name, pending_write in other.pending.items():
            own_stamp = self.pending[name].stamp if name in self.pending else 0
            if pending_write.stamp > max(self.revision, own_stamp):
                snapshot = snapshot.with_pending_window(other.get_window(name), pending_write)
        return snapshot
