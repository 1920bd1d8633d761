"""Sends the counts behind the Prometheus metrics."""

from collections import Counter
from enum import StrEnum
from typing import NamedTuple

from ra_django.events.statistics import CollectedEvents
from ra_django.signals import decisions_counted


class Outcome(StrEnum):
    ADMITTED = "admitted"
    REFUSED = "refused"
    OBSERVED = "observed"


class MetricKey(NamedTuple):
    kind: str  # as in the log
    rule: int | str  # the rule's id, or its name if it has no id
    outcome: Outcome


def send_decision_counts(events: CollectedEvents) -> None:
    """Send `decisions_counted` with the non-zero counts in `events`."""
    if not decisions_counted.receivers:
        return
    counts: Counter[MetricKey] = Counter()
    for rule_id, limit_stats in events.limit_stats.items():
        counts[MetricKey("limit", rule_id, Outcome.ADMITTED)] = limit_stats.admitted_count
    for rule_id, overload_stats in events.overload_stats.items():
        counts[MetricKey("guard", rule_id, Outcome.ADMITTED)] = overload_stats.admitted_count
    for key, refusal_stats in events.refusals.items():
        outcome = Outcome.OBSERVED if key.dry_run else Outcome.REFUSED
        counts[MetricKey(key.log_kind, key.rule_id or key.rule_name, outcome)] += (
            refusal_stats.count
        )
    if nonzero_counts := {key: count for key, count in counts.items() if count}:
        decisions_counted.send_robust(None, counts=nonzero_counts)
