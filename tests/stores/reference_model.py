"""A naive sliding window to compare the stores with. Unlike them, it never merges entries."""

from dataclasses import dataclass

# Entries are kept for this many seconds after they expire, which exceeds any tolerance.
RETENTION_SECONDS = 60


@dataclass(kw_only=True)
class LogEntry:
    counter_name: str
    expires_at: float
    cost: int


class ReferenceModel:
    def __init__(self):
        self._entries = []

    def get_used_quota(self, request, now, *, tolerance=0.0):
        """`tolerance` is the fraction of the period by which each entry's expiry is postponed."""
        extra_seconds = tolerance * request.rate.period
        return sum(
            entry.cost
            for entry in self._entries
            if entry.counter_name == request.name and entry.expires_at + extra_seconds > now
        )

    def has_capacity(self, request, now, *, tolerance=0.0):
        used_quota = self.get_used_quota(request, now, tolerance=tolerance)
        return used_quota + request.cost <= request.rate.requests

    def consume_quota(self, request, now):
        """Return the new entry. To refund quota, reduce its `cost`."""
        cutoff = now - RETENTION_SECONDS
        self._entries = [entry for entry in self._entries if entry.expires_at > cutoff]
        new_entry = LogEntry(
            counter_name=request.name, expires_at=now + request.rate.period, cost=request.cost
        )
        self._entries.append(new_entry)
        return new_entry
