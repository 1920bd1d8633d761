"""The metrics. Workers sum their decisions in the host's store, so any one can report totals."""

import time
from collections.abc import Iterator, Mapping
from math import inf

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from ra_django.events.metrics import MetricKey, Outcome
from ra_django.http.view_responses import ViewRuleName
from ra_django.rules.ruleset import RuleSet
from ra_django.stores.base import Store
lazy from ra_django.engine.metric_counters import MetricCounters
lazy from ra_django.runtime.factory import get_runtime


def add_decision_counts(counts: Mapping[MetricKey, int], **kwargs: object) -> None:
    """Receives `decisions_counted`."""
    counts_by_name = {_get_counter_name(key): count for key, count in counts.items()}
    MetricCounters(get_runtime().stores.local).add_counts(counts_by_name)


class _MetricsCollector(Collector):
    def describe(self) -> list[Metric]:
        """Without this, registering would collect, and so start threads while Django loads."""
        return []

    def collect(self) -> Iterator[Metric]:
        runtime = get_runtime()
        rule_set = runtime.get_fresh_rule_set()
        yield _collect_decisions(rule_set, runtime.stores.local)
        yield from _collect_windows(rule_set, time.time())
        yield _collect_store_health(runtime.store)


COLLECTOR = _MetricsCollector()


def extend_multiprocess_collector() -> None:
    """Add our metrics in multiprocess mode, where each scrape builds a registry of its own."""
    collect_from_files = MultiProcessCollector.collect

    def collect_with_ours(collector: MultiProcessCollector) -> list[Metric]:
        return [*collect_from_files(collector), *COLLECTOR.collect()]  # type: ignore[no-untyped-call]

    MultiProcessCollector.collect = collect_with_ours  # type: ignore[method-assign]


def _get_counter_name(key: MetricKey) -> str:
    return f"{key.kind} {key.rule} {key.outcome}"


def _list_series(rule_set: RuleSet) -> dict[MetricKey, str]:
    """Return every possible series with its rule's current name. No client can add a series."""
    series = {}
    for limit in rule_set.limits:
        for outcome in Outcome:
            series[MetricKey("limit", limit.id, outcome)] = limit.name
        series[MetricKey("block", limit.id, Outcome.REFUSED)] = limit.name
    for guard in rule_set.guards:
        for outcome in Outcome:
            series[MetricKey("guard", guard.id, outcome)] = guard.name
    for window in rule_set.windows:
        series[MetricKey("window", window.id or window.name, Outcome.REFUSED)] = window.name
    series[MetricKey("block", "", Outcome.REFUSED)] = ""
    for rule_name in ViewRuleName:
        series[MetricKey("code", rule_name.value, Outcome.REFUSED)] = rule_name.value
    return series


def _collect_decisions(rule_set: RuleSet, host_store: Store) -> Metric:
    metric = CounterMetricFamily(
        "ra_django_decisions", "Decisions on this host.", labels=["kind", "rule", "outcome"]
    )
    series = _list_series(rule_set)
    totals = MetricCounters(host_store).read_totals([_get_counter_name(key) for key in series])
    for (key, rule_name), total in zip(series.items(), totals, strict=True):
        metric.add_metric([key.kind, rule_name, key.outcome.value], total)
    return metric


def _collect_windows(rule_set: RuleSet, now: float) -> Iterator[Metric]:
    active_windows = [window for window in rule_set.windows if window.is_active(now)]
    yield GaugeMetricFamily(
        "ra_django_maintenance",
        "1 while a window is active over the whole site.",
        any(window.is_site_wide for window in active_windows),
    )
    overdue = GaugeMetricFamily(
        "ra_django_window_overdue_seconds",
        "For each active window, how far it is past its estimate.",
        labels=["rule"],
    )
    for window in active_windows:
        is_held = window.schedule.end == inf
        overdue_seconds = max(now - window.schedule.estimated_end, 0) if is_held else 0
        overdue.add_metric([window.name], overdue_seconds)
    yield overdue


def _collect_store_health(store: Store) -> Metric:
    metric = GaugeMetricFamily(
        "ra_django_store_healthy", "0 while a fallback store counts instead.", labels=["store"]
    )
    metric.add_metric([store.kind], store.is_healthy)
    return metric
