"""Monotonic totals that a host's workers share, kept as counters that neither fill nor expire."""

from collections.abc import Mapping, Sequence

from ra_django.engine.counters import CounterRequest, CounterStore
from ra_django.rules.durations import MAX_DURATION
from ra_django.rules.rates import Rate

# 2**53 is the largest count that a double holds exactly.
_UNBOUNDED_RATE = Rate(requests=2**53, period=100 * MAX_DURATION)


class MetricCounters:
    def __init__(self, store: CounterStore) -> None:
        self._store = store

    def add_counts(self, counts_by_name: Mapping[str, int]) -> None:
        requests = [_create_request(name, count) for name, count in counts_by_name.items()]
        self._store.consume_quota(requests)

    def read_totals(self, names: Sequence[str]) -> list[int]:
        requests = [_create_request(name, count=1) for name in names]
        return [result.used for result in self._store.consume_quota(requests, peek=True)]


def _create_request(name: str, count: int) -> CounterRequest:
    return CounterRequest(counter="metric", client=name, rate=_UNBOUNDED_RATE, cost=count)
