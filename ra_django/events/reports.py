"""Reports on the refusal log, each in a fixed number of queries however large the log is."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from django.db.models import F, Max, Model, Q, QuerySet, Sum

from ra_django.events.log_rows import HOUR, MINUTE
from ra_django.events.usage_sketch import PeakDistribution, PeakSketch
from ra_django.models import (
    MaintenanceWindow,
    OverloadGuard,
    Peaks,
    RateLimit,
    Tally,
    ThrottledRequest,
)
from ra_django.models.log import MATCHED, TIMED, WAITED
from ra_django.persistence.database import get_primary_queryset
from ra_django.rules.client_keys import ClientKey, ClientKind

# An outcome is a refusal's status code, or OBSERVED for what a dry-run rule would have refused.
OBSERVED = "observed"
OUTCOMES = ("429", "503", "403", OBSERVED)
# Reports about clients read at most this many of the newest matching rows.
MAX_SAMPLE_ROWS = 10_000
MAX_SKETCHES = 500
TOP_CLIENT_COUNT = 10


class RuleReference(NamedTuple):
    """A rule as the log's `kind` and `rule_id` columns identify it."""

    kind: str
    rule_id: int


type RuleNames = Mapping[RuleReference, str]


def get_rule_names() -> RuleNames:
    """Return each rule's current name. A log row has the name at the time of the refusal."""
    limits = list(RateLimit.objects.using_primary().values_list("pk", "name"))
    windows = MaintenanceWindow.objects.using_primary().values_list("pk", "name")
    guards = OverloadGuard.objects.using_primary().values_list("pk", "name")
    rules_by_kind = {"limit": limits, "block": limits, "window": windows, "guard": guards}
    return {
        RuleReference(kind, rule_id): name
        for kind, rules in rules_by_kind.items()
        for rule_id, name in rules
    }


@dataclass(frozen=True, kw_only=True)
class LogQuery:
    """A time range of the log, in epoch seconds, with optional filters."""

    start: int  # a multiple of 60
    end: int  # exclusive
    outcome: str = ""
    rule: str = ""
    endpoint: str = ""
    client: Q | None = None  # matches one client's rows

    def get_detail_rows(self) -> QuerySet[ThrottledRequest]:
        rows = get_primary_queryset(ThrottledRequest)
        rows = rows.filter(start__gte=self.start, start__lt=self.end)
        return self._apply_filters(rows.filter(self.client) if self.client else rows)

    def get_newest_rows(self) -> QuerySet[ThrottledRequest]:
        return self.get_detail_rows().order_by("-start", "-at")

    def get_tallies(self, *, by_hour: bool) -> QuerySet[Tally]:
        """Return tallies that cover the range once: by minute, or for whole hours `by_hour`."""
        hours_start = self.start + -self.start % HOUR
        hours_end = self.end - self.end % HOUR
        if by_hour and hours_start < hours_end:
            condition = Q(span=HOUR, start__gte=hours_start, start__lt=hours_end)
            minute_ranges = [(self.start, hours_start), (hours_end, self.end)]
        else:
            condition = Q()
            minute_ranges = [(self.start, self.end)]
        for start, end in minute_ranges:
            if start < end:
                condition |= Q(span=MINUTE, start__gte=start, start__lt=end)
        return self._apply_filters(get_primary_queryset(Tally).filter(condition))

    @cached_property
    def _rule_condition(self) -> Q:
        """Matches `rule` under each name that it has had, since the log is indexed by name."""
        references = [key for key, name in get_rule_names().items() if name == self.rule]
        has_same_id = Q(pk=0)  # matches nothing
        for reference in references:
            has_same_id |= Q(kind=reference.kind, rule_id=reference.rule_id)
        hourly_tallies = get_primary_queryset(Tally).filter(
            has_same_id, span=HOUR, start__gt=self.start - HOUR
        )
        former_names = hourly_tallies.values_list("rule", flat=True).distinct()
        has_same_name = Q(rule=self.rule, rule_id=0) if references else Q(rule=self.rule)
        return Q(rule__in={self.rule, *former_names}) & (has_same_id | has_same_name)

    def _apply_filters[M: Model](self, rows: QuerySet[M]) -> QuerySet[M]:
        if self.rule:
            rows = rows.filter(self._rule_condition)
        if self.endpoint:
            rows = rows.filter(endpoint=self.endpoint)
        # SQLite uses the index on (status, observed) only with `IN` on the boolean column.
        if self.outcome == OBSERVED:
            rows = rows.filter(status__in=(429, 503), observed__in=[True])
        elif self.outcome:
            rows = rows.filter(status=self.outcome, observed__in=[False])
        return rows


@dataclass
class RefusalSummary:
    """Request counts. Only the `refused_*` ones exclude dry-run refusals."""

    totals: Counter[str] = field(default_factory=Counter)  # by outcome
    # The chart's data: counts by outcome, for the start time of each bar.
    bars: dict[int, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    by_rule: Counter[str] = field(default_factory=Counter)
    by_endpoint: Counter[str] = field(default_factory=Counter)
    refused_by_rule: Counter[str] = field(default_factory=Counter)
    refused_by_endpoint: Counter[str] = field(default_factory=Counter)

    @property
    def refused_count(self) -> int:
        return self.totals.total() - self.totals[OBSERVED]


def summarize_refusals(query: LogQuery, bar_seconds: int, rule_names: RuleNames) -> RefusalSummary:
    first_bar_start = query.start - query.start % min(bar_seconds, HOUR)
    rows: QuerySet[Model]
    if query.client:  # tallies have no client column
        rows = query.get_detail_rows()
    else:
        rows = query.get_tallies(by_hour=bar_seconds >= HOUR).exclude(status=MATCHED)
    groups = (
        rows.annotate(bar=F("start") - (F("start") - first_bar_start) % bar_seconds)
        .values_list("bar", "status", "observed", "kind", "rule_id", "rule", "endpoint")
        .annotate(total=Sum("count"))
    )
    summary = RefusalSummary()
    for bar_start, status, dry_run, kind, rule_id, logged_name, endpoint, total in groups:
        rule_name = rule_names.get(RuleReference(kind, rule_id), logged_name)
        outcome = OBSERVED if dry_run else str(status)
        summary.totals[outcome] += total
        summary.bars[bar_start][outcome] += total
        summary.by_rule[rule_name] += total
        summary.by_endpoint[endpoint] += total
        if not dry_run:
            summary.refused_by_rule[rule_name] += total
            summary.refused_by_endpoint[endpoint] += total
    return summary


@dataclass(frozen=True, kw_only=True)
class TopClient:
    client_key: str  # empty for "others"
    username: str
    request_count: int


@dataclass(frozen=True, kw_only=True)
class TopClients:
    clients: list[TopClient]
    sampled_since: int | None  # the oldest minute that was read, if older rows were omitted


def get_top_clients(query: LogQuery, *, refused_only: bool = False) -> TopClients:
    """Return the clients with the most refusals. `refused_only` excludes dry-run refusals."""
    rows = query.get_detail_rows().order_by("-start")
    if refused_only:
        rows = rows.filter(observed=False)
    sample = list(
        rows.values_list("client", "username", "count", "start", named=True)[:MAX_SAMPLE_ROWS]
    )
    request_counts: Counter[str] = Counter()
    for client_key, _username, count, _start in sample:
        request_counts[client_key] += count
    usernames = {
        row.client: row.username for row in sample if ClientKey(row.client).kind == ClientKind.USER
    }
    clients = [
        TopClient(client_key=key, username=usernames.get(key, ""), request_count=count)
        for key, count in request_counts.most_common(TOP_CLIENT_COUNT)
    ]
    is_truncated = len(sample) == MAX_SAMPLE_ROWS
    return TopClients(clients=clients, sampled_since=sample[-1].start if is_truncated else None)


@dataclass
class LimitUsage:
    matched_count: int = 0
    peak_usage: int = 0  # the highest usage of any one client
    refused_count: int = 0
    observed_count: int = 0
    observed_client_count: int = 0
    has_more_clients: bool = False  # whether `observed_client_count` is only a lower bound

    def get_refused_percent(self, *, include_observed: bool) -> float:
        refused_count = self.refused_count + (self.observed_count if include_observed else 0)
        return min(100, 100 * refused_count / (self.matched_count or 1))


def get_limit_usage(start: int, end: int, rule_names: RuleNames) -> dict[str, LimitUsage]:
    """Return a defaultdict of each rate limit's usage, by the limit's current name."""

    def get_current_name(rule_id: int, logged_name: str) -> str:
        return rule_names.get(RuleReference("limit", rule_id), "") if rule_id else logged_name

    usage_by_name: dict[str, LimitUsage] = defaultdict(LimitUsage)
    tallies = LogQuery(start=start, end=end).get_tallies(by_hour=True).filter(kind="limit")
    groups = tallies.values_list("rule_id", "rule", "status", "observed").annotate(
        Sum("count"), Max("peak")
    )
    for rule_id, logged_name, status, dry_run, total, peak in groups:
        usage = usage_by_name[get_current_name(rule_id, logged_name)]
        if status == MATCHED:
            usage.matched_count += total
            usage.peak_usage = max(usage.peak_usage, peak)
        elif dry_run:
            usage.observed_count += total
        else:
            usage.refused_count += total

    rows = LogQuery(start=start, end=end, outcome=OBSERVED).get_detail_rows().exclude(client="")
    sample = rows.values_list("rule_id", "rule", "client", "count")[:MAX_SAMPLE_ROWS]
    client_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for rule_id, logged_name, client_key, count in sample:
        client_counts[get_current_name(rule_id, logged_name)][client_key] += count
    for name, usage in usage_by_name.items():
        usage.observed_client_count = len(client_counts[name])
        usage.has_more_clients = client_counts[name].total() < usage.observed_count
    return usage_by_name


@dataclass
class GuardLoad:
    matched_count: int = 0
    peak_concurrency: int = 0
    timed_count: int = 0  # requests whose queue time was known
    total_queue_ms: int = 0
    peak_queue_ms: int = 0
    shed_count: int = 0
    observed_count: int = 0

    @property
    def mean_queue_ms(self) -> float:
        return self.total_queue_ms / (self.timed_count or 1)


def get_guard_loads(start: int, end: int) -> dict[int, GuardLoad]:
    """Return a defaultdict of the load that each overload guard measured, by the guard's id."""
    loads: dict[int, GuardLoad] = defaultdict(GuardLoad)
    tallies = LogQuery(start=start, end=end).get_tallies(by_hour=True)
    groups = (
        tallies.filter(kind__in=("guard", TIMED, WAITED))
        .values_list("rule_id", "kind", "status", "observed")
        .annotate(Sum("count"), Max("peak"))
    )
    for rule_id, kind, status, dry_run, total, peak in groups:
        load = loads[rule_id]
        if kind == TIMED:
            load.timed_count = total
            load.peak_queue_ms = peak
        elif kind == WAITED:
            load.total_queue_ms = total
        elif status == MATCHED:
            load.matched_count = total
            load.peak_concurrency = peak
        elif dry_run:
            load.observed_count += total
        else:
            load.shed_count += total
    return loads


@dataclass(frozen=True, kw_only=True)
class PeakReport:
    distributions: dict[int, PeakDistribution]  # by the rate's period
    since: int  # the start time of the oldest sketch, or 0 if there is none


def get_peak_report(counter: str) -> PeakReport:
    """Merge the newest sketches of a dry-run limit's `counter`."""
    rows = get_primary_queryset(Peaks).filter(counter=counter).order_by("-id")
    sketches: dict[int, PeakSketch] = defaultdict(PeakSketch)
    oldest_start = 0
    for start, period, sketch_json in rows.values_list("start", "period", "sketch")[:MAX_SKETCHES]:
        sketches[period].merge_sketch(PeakSketch.from_json(sketch_json))
        oldest_start = start
    distributions = {period: PeakDistribution(sketch) for period, sketch in sketches.items()}
    return PeakReport(distributions=distributions, since=oldest_start)
