"""Counts decisions in memory, on the request's thread.

This is the only module of the package that reads the contents of a Decision.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence

from ra_django.engine.decision import Decision, Refusal
from ra_django.engine.limit_requests import PeakRequest
from ra_django.events.log_rows import MINUTE
from ra_django.events.peak_sampler import PeakSampler
from ra_django.events.statistics import (
    CollectedEvents,
    LimitStats,
    OverloadStats,
    RefusalKey,
    RefusalStats,
)
from ra_django.rules.identity import ClientIdentity, LogFields

# Distinct refusals with a client, for each worker and minute. The rest count under "others".
MAX_DETAIL_ROWS = 1000
# Above this many, the secondary key is dropped, so that invented keys cannot displace clients.
MAX_KEYED_ROWS = 200


class EventCollector:
    def __init__(self, peak_sampler: PeakSampler) -> None:
        self._peak_sampler = peak_sampler
        self._lock = threading.Lock()
        self._refusals: dict[RefusalKey, RefusalStats] = {}
        self._limit_stats: dict[int, LimitStats] = defaultdict(LimitStats)
        self._overload_stats: dict[int, OverloadStats] = defaultdict(OverloadStats)

    @property
    def has_events(self) -> bool:
        return bool(self._refusals or self._limit_stats or self._overload_stats)

    def record_decision(self, decision: Decision, identity: ClientIdentity) -> None:
        refusals = (decision.refusal,) if decision.refusal else decision.dry_run_refusals
        # Outside the lock, because it resolves the URL.
        log_fields = identity.get_log_fields() if refusals else None
        with self._lock:
            self._count_limit_results(decision, has_refusals=bool(refusals))
            if decision.load_samples:
                self._count_load_samples(decision)
            if log_fields:
                self._count_refusals(refusals, log_fields, dry_run=not decision.refusal)

    def drain_events(self, *, include_usage: bool) -> CollectedEvents:
        """Return and reset the refusal counts, and with `include_usage` the rules' statistics."""
        with self._lock:
            events = CollectedEvents(
                refusals=self._refusals,
                limit_stats=self._limit_stats if include_usage else {},
                overload_stats=self._overload_stats if include_usage else {},
            )
            self._refusals = {}
            if include_usage:
                self._limit_stats = defaultdict(LimitStats)
                self._overload_stats = defaultdict(OverloadStats)
        return events

    def _count_limit_results(self, decision: Decision, *, has_refusals: bool) -> None:
        previous_rule = None
        for result in decision.results:
            request = result.request
            rate = request.rate
            usage = rate.requests - result.remaining
            rule = request.rule
            if isinstance(request, PeakRequest):
                self._peak_sampler.record_usage(
                    counter=request.counter,
                    period=rate.period,
                    client_key=request.client,
                    # A check of cost 0 consumes nothing, but needs capacity for one request.
                    usage=usage if request.cost else usage + 1,
                )
                stats = self._limit_stats[rule.id]
                if stats.period == rate.period:
                    stats.peak_usage = max(stats.peak_usage, usage)
            elif rule is not previous_rule:  # only a limit's first counter enters its statistics
                previous_rule = rule
                stats = self._limit_stats[rule.id]
                stats.rule_name = rule.name
                stats.period = rate.period
                stats.matched_count += 1
                if not has_refusals or _is_admitted(decision, rule.name):
                    stats.admitted_count += 1
                if usage > stats.peak_usage:
                    stats.peak_usage = usage

    def _count_load_samples(self, decision: Decision) -> None:
        for sample in decision.load_samples:
            rule = sample.rule
            stats = self._overload_stats[rule.id]
            stats.rule_name = rule.name
            stats.add_request(
                is_admitted=_is_admitted(decision, rule.name),
                concurrency=sample.concurrency,
                queue_seconds=sample.queue_seconds,
            )

    def _count_refusals(
        self, refusals: Sequence[Refusal], log_fields: LogFields, *, dry_run: bool
    ) -> None:
        now = time.time()
        for refusal in refusals:
            key_count = len(self._refusals)
            # Positional, because this runs for each request of a flood.
            key = RefusalKey(
                int(now // MINUTE),
                refusal.status,
                dry_run,
                refusal.kind,
                refusal.rule,
                refusal.rule_id,
                refusal.rate,
                log_fields.endpoint,
                refusal.client,
                refusal.secondary_key if key_count < MAX_KEYED_ROWS else "",
                log_fields.ip_address,
                log_fields.username,
                log_fields.method,
            )
            stats = self._refusals.get(key)
            if stats is None:
                if key_count >= MAX_DETAIL_ROWS:
                    key = key.strip_client()
                stats = self._refusals.setdefault(key, RefusalStats())
            stats.count += 1
            stats.last_refused_at = now
            stats.last_retry_after = refusal.retry_after


def _is_admitted(decision: Decision, rule_name: str) -> bool:
    """Return whether the request was admitted, and would be if `rule_name` were enforced."""
    return not decision.refusal and all(
        refusal.rule != rule_name for refusal in decision.dry_run_refusals
    )
