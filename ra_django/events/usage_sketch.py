"""The distribution of clients' peak usage, in bounded memory.

A sketch keeps the highest peaks, and the peaks of the clients with the lowest hashes. The former
give the tail exactly. The latter are a uniform sample, whose highest hash yields an estimate of the
client count (k minimum values). Sketches of different workers and days merge without counting a
client twice.
"""

import json
from bisect import bisect_right
from heapq import nlargest, nsmallest
from typing import Self
from zlib import crc32

SAMPLE_SIZE = 500
MAX_ENTRIES = 3 * SAMPLE_SIZE
_HASH_RANGE = 2**32
_HASH_MULTIPLIER = 2654435761  # Knuth's multiplicative hash, to spread the CRCs of similar keys


class PeakSketch:
    def __init__(self, peaks: dict[int, int] | None = None, *, is_complete: bool = True) -> None:
        self.peaks = peaks or {}  # by the hash of the client key
        self.is_complete = is_complete  # whether no client has been dropped
        self._max_sampled_hash = _HASH_RANGE
        self._min_top_peak = 0

    @classmethod
    def from_json(cls, text: str) -> Self:
        is_complete, peaks = json.loads(text)
        return cls(dict(peaks), is_complete=is_complete)

    def to_json(self) -> str:
        return json.dumps([self.is_complete, list(self.peaks.items())], separators=(",", ":"))

    def record_usage(self, client_key: str, usage: int) -> None:
        client_hash = crc32(client_key.encode(errors="replace")) * _HASH_MULTIPLIER % _HASH_RANGE
        if client_hash <= self._max_sampled_hash or usage > self._min_top_peak:
            self.peaks[client_hash] = max(usage, self.peaks.get(client_hash, 0))
            if len(self.peaks) > MAX_ENTRIES:
                self._trim_entries()

    def merge_sketch(self, other: PeakSketch) -> None:
        self.is_complete &= other.is_complete
        for client_hash, peak in other.peaks.items():
            self.peaks[client_hash] = max(peak, self.peaks.get(client_hash, 0))

    def _trim_entries(self) -> None:
        sampled_hashes = nsmallest(SAMPLE_SIZE, self.peaks)
        top_hashes = nlargest(SAMPLE_SIZE, self.peaks, key=self.peaks.__getitem__)
        self._max_sampled_hash = sampled_hashes[-1]
        self._min_top_peak = self.peaks[top_hashes[-1]]
        self.peaks = {
            client_hash: self.peaks[client_hash] for client_hash in (*sampled_hashes, *top_hashes)
        }
        self.is_complete = False


class PeakDistribution:
    """Counts and quantiles of a non-empty sketch. They are estimates unless `is_exact`."""

    def __init__(self, sketch: PeakSketch) -> None:
        sampled_hashes = nsmallest(SAMPLE_SIZE, sketch.peaks)
        self._sampled_peaks = sorted(sketch.peaks[client_hash] for client_hash in sampled_hashes)
        self._known_peaks = sorted(sketch.peaks.values())
        self.is_exact = sketch.is_complete
        self.max_peak = self._known_peaks[-1]
        self.client_count = len(self._known_peaks)
        if not self.is_exact:
            estimated_count = round((SAMPLE_SIZE - 1) * _HASH_RANGE / sampled_hashes[-1])
            self.client_count = max(self.client_count, estimated_count)

    def count_clients_above(self, usage: int) -> int:
        known_count = len(self._known_peaks) - bisect_right(self._known_peaks, usage)
        if self.is_exact or known_count < SAMPLE_SIZE:
            return known_count
        sampled_fraction = 1 - bisect_right(self._sampled_peaks, usage) / SAMPLE_SIZE
        return max(known_count, round(sampled_fraction * self.client_count))

    def get_quantile(self, per_mille: int) -> int:
        """Return the lowest usage that `per_mille` of every 1,000 clients did not exceed."""
        max_clients_above = self.client_count * (1000 - per_mille) // 1000
        return next(
            peak
            for peak in dict.fromkeys(self._known_peaks)
            if self.count_clients_above(peak) <= max_clients_above
        )
