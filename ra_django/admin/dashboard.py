"""The dashboard's template context."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _

from ra_django.admin.chart import build_chart
from ra_django.admin.dashboard_status import build_status_context
from ra_django.admin.filters import OUTCOME_LABELS, DashboardFilters
from ra_django.admin.refusal_table import build_client_query_string, build_refusal_entry
from ra_django.engine.leases import ConcurrencyLimiter
from ra_django.events import reports
from ra_django.http.queueing.header import NGINX_DIRECTIVE
from ra_django.models import OverloadGuard, RateLimit
from ra_django.presentation.descriptions import describe_endpoint, format_local_time
from ra_django.presentation.queue_measures import describe_queue_measures
from ra_django.rules.client_keys import ALL_CLIENTS, describe_client
from ra_django.rules.keys import KeyKind
from ra_django.runtime.runtime import Runtime

MAX_LISTED_REFUSALS = 50
MAX_LISTED_RULES = 50
RANKING_SIZE = 8


@dataclass(frozen=True)
class OutcomeTotal:
    outcome: str
    label: str
    count: int
    is_selected: bool
    link: str  # toggles the filter on this outcome


@dataclass(frozen=True)
class RankingRow:
    label: str
    link: str
    count: int
    highest_count: int  # in the same ranking

    @property
    def width(self) -> str:
        return f"{100 * self.count / (self.highest_count or 1):.1f}%"


@dataclass(frozen=True)
class Ranking:
    title: str
    rows: Sequence[RankingRow]
    note: str = ""


@dataclass(frozen=True)
class LimitEntry:
    limit: RateLimit
    usage: reports.LimitUsage

    @property
    def first_rate(self) -> str:
        return self.limit.rate.partition(",")[0]

    @property
    def refused_percent(self) -> float:
        return self.usage.get_refused_percent(include_observed=self.limit.observe_only)


@dataclass(frozen=True)
class GuardEntry:
    guard: OverloadGuard
    load: reports.GuardLoad
    inflight_count: int | None  # None unless the guard has one concurrency limit for all clients


def _build_totals(summary: reports.RefusalSummary, filters: DashboardFilters) -> list[OutcomeTotal]:
    selected = filters.query.outcome
    return [
        OutcomeTotal(
            outcome=outcome,
            label=str(label),
            count=summary.totals[outcome],
            is_selected=outcome == selected,
            link=filters.build_link(outcome=None if outcome == selected else outcome),
        )
        for outcome, label in OUTCOME_LABELS.items()
    ]


def _rank_rules(summary: reports.RefusalSummary, filters: DashboardFilters) -> Ranking:
    highest_count = max(summary.by_rule.values(), default=0)
    rows = [
        RankingRow(
            label=name or _("Blocks"),
            link=filters.build_link(rule=name) if name else "",
            count=count,
            highest_count=highest_count,
        )
        for name, count in summary.by_rule.most_common(RANKING_SIZE)
    ]
    return Ranking(_("Top rules"), rows)


def _rank_endpoints(summary: reports.RefusalSummary, filters: DashboardFilters) -> Ranking:
    highest_count = max(summary.by_endpoint.values(), default=0)
    rows = [
        RankingRow(
            label=describe_endpoint(endpoint) or _("Others (folded)"),
            link=filters.build_link(endpoint=endpoint) if endpoint else "",
            count=count,
            highest_count=highest_count,
        )
        for endpoint, count in summary.by_endpoint.most_common(RANKING_SIZE)
    ]
    return Ranking(_("Top endpoints"), rows)


def _rank_clients(filters: DashboardFilters) -> Ranking:
    top_clients = reports.get_top_clients(filters.query)
    highest_count = max((entry.request_count for entry in top_clients.clients), default=0)
    rows = [
        RankingRow(
            label=describe_client(entry.client_key, entry.username),
            link=f"client/{build_client_query_string(entry.client_key)}"
            if entry.client_key
            else "",
            count=entry.request_count,
            highest_count=highest_count,
        )
        for entry in top_clients.clients[:RANKING_SIZE]
    ]
    note = ""
    if sampled_since := top_clients.sampled_since:
        note = _("From the newest rows only, back to %s.") % format_local_time(
            sampled_since, "D H:i"
        )
    return Ranking(_("Top clients"), rows, note)


def _build_limits_context(
    filters: DashboardFilters, rule_names: reports.RuleNames
) -> dict[str, object]:
    usage_by_name = reports.get_limit_usage(filters.query.start, filters.query.end, rule_names)
    enabled_limits = list(RateLimit.objects.using_primary().filter(enabled=True))
    filtered_limits = [limit for limit in enabled_limits if limit.name == filters.query.rule]
    entries = [
        LimitEntry(limit, usage_by_name[limit.name]) for limit in filtered_limits or enabled_limits
    ]
    entries.sort(key=lambda entry: (not entry.limit.observe_only, -entry.usage.refused_count))
    return {
        "limits": entries[:MAX_LISTED_RULES],
        "omitted_limit_count": max(0, len(entries) - MAX_LISTED_RULES),
    }


def _count_inflight_requests(runtime: Runtime) -> dict[int, int]:
    """Return the requests in flight, by the ID of each guard with a site-wide `at_once`."""
    guards = [
        guard
        for guard in runtime.rule_source.rule_set.guards
        if guard.max_concurrent and guard.key.kind is KeyKind.ALL
    ]
    guard_ids_by_lease = {}
    for guard in guards[:MAX_LISTED_RULES]:
        limiter = ConcurrencyLimiter(counter=guard.peak_counter if guard.dry_run else guard.counter)
        guard_ids_by_lease[limiter.create_lease_request(ALL_CLIENTS)] = guard.id
    if not guard_ids_by_lease:
        return {}
    results = runtime.store.consume_quota(list(guard_ids_by_lease), peek=True)
    return {guard_ids_by_lease[result.request]: result.used for result in results}


def _build_guards_context(
    runtime: Runtime, request: HttpRequest, filters: DashboardFilters
) -> dict[str, object]:
    guards = list(OverloadGuard.objects.using_primary().filter(enabled=True)[:MAX_LISTED_RULES])
    if not guards:
        return {}
    loads = reports.get_guard_loads(filters.query.start, filters.query.end)
    inflight_counts = _count_inflight_requests(runtime)
    uses_queue_time = any(guard.max_queue_ms for guard in guards)
    queue_measures = describe_queue_measures(request) if uses_queue_time else ""
    return {
        "guards": [
            GuardEntry(guard, loads[guard.pk], inflight_counts.get(guard.pk)) for guard in guards
        ],
        "queue_measures": queue_measures,
        "nginx_directive": NGINX_DIRECTIVE if uses_queue_time and not queue_measures else "",
    }


def build_dashboard_context(
    runtime: Runtime, request: HttpRequest, filters: DashboardFilters
) -> dict[str, object]:
    rule_names = reports.get_rule_names()
    summary = reports.summarize_refusals(filters.query, filters.bar_seconds, rule_names)
    recent_rows = filters.query.get_newest_rows()[:MAX_LISTED_REFUSALS]
    return {
        **build_status_context(runtime),
        **_build_limits_context(filters, rule_names),
        **_build_guards_context(runtime, request, filters),
        "filters": filters,
        "pause_link": filters.build_link(paused=None if filters.is_paused else 1),
        "time_zone_name": timezone.get_current_timezone_name(),
        "refused_count": summary.refused_count,
        "first_bar_time": format_local_time(min(summary.bars), "D H:i") if summary.bars else "",
        "totals": _build_totals(summary, filters),
        "chart": build_chart(summary, filters),
        "rankings": [
            _rank_rules(summary, filters),
            _rank_endpoints(summary, filters),
            _rank_clients(filters),
        ],
        "recent_refusals": [build_refusal_entry(row, rule_names, filters) for row in recent_rows],
    }
