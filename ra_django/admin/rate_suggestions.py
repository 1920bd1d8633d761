"""Suggests rates from the per-client peaks that an observe-only limit recorded."""

from dataclasses import dataclass
from itertools import pairwise

from ra_django.events.reports import get_peak_report
from ra_django.events.usage_sketch import PeakDistribution
from ra_django.presentation.descriptions import format_local_time
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.durations import describe_duration
from ra_django.rules.rates import Rate

SUGGESTED_QUANTILES_PER_MILLE = (990, 999)
MIN_BAR_PERCENT = 0.5
_BIN_EDGES = frozenset(factor * 10**exponent for exponent in range(10) for factor in (1, 2, 5))


@dataclass(frozen=True)
class HistogramBin:
    label: str
    client_count: int
    width: str
    exceeds_limit: bool


@dataclass(frozen=True)
class RateSuggestion:
    rate: str
    percentile: str
    exceeding_count: int  # clients whose peak was above this rate


@dataclass(frozen=True)
class PeriodAnalysis:
    """The peaks under one of a limit's rates."""

    rate: str
    period: str
    distribution: PeakDistribution
    exceeding_count: int
    histogram: list[HistogramBin]
    suggestions: list[RateSuggestion]


def _build_histogram(distribution: PeakDistribution, allowed_count: int) -> list[HistogramBin]:
    """Return bins that end at 1, 2, 5, 10, 20 and so on, and at `allowed_count`."""
    inner_edges = sorted(
        edge for edge in _BIN_EDGES | {allowed_count} if edge < distribution.max_peak
    )
    client_counts = {
        (lower, upper): distribution.count_clients_above(lower)
        - distribution.count_clients_above(upper)
        for lower, upper in pairwise([0, *inner_edges, distribution.max_peak])
    }
    highest_count = max(client_counts.values()) or 1
    bins = []
    for (lower, upper), client_count in client_counts.items():
        percent = max(100 * client_count / highest_count, MIN_BAR_PERCENT) if client_count else 0
        histogram_bin = HistogramBin(
            label=f"{lower + 1}–{upper}" if upper > lower + 1 else str(upper),
            client_count=client_count,
            width=f"{percent:.1f}%",
            exceeds_limit=lower >= allowed_count,
        )
        bins.append(histogram_bin)
    return bins


def _suggest_rates(distribution: PeakDistribution, period: int) -> list[RateSuggestion]:
    # Keyed by count, so that two quantiles with the same count give one suggestion.
    quantiles_by_count = {
        distribution.get_quantile(per_mille): per_mille
        for per_mille in SUGGESTED_QUANTILES_PER_MILLE
    }
    return [
        RateSuggestion(
            rate=str(Rate(count, period)),
            percentile=f"{per_mille / 10:g}",
            exceeding_count=distribution.count_clients_above(count),
        )
        for count, per_mille in quantiles_by_count.items()
    ]


def _analyze_period(rate: Rate, distribution: PeakDistribution) -> PeriodAnalysis:
    return PeriodAnalysis(
        rate=str(rate),
        period=describe_duration(rate.period),
        distribution=distribution,
        exceeding_count=distribution.count_clients_above(rate.requests),
        histogram=_build_histogram(distribution, rate.requests),
        suggestions=_suggest_rates(distribution, rate.period),
    )


def build_suggestions_context(limit: RateLimitRule) -> dict[str, object]:
    report = get_peak_report(limit.peak_counter)
    return {
        "analyses": [
            _analyze_period(rate, report.distributions[rate.period])
            for rate in limit.rates
            if rate.period in report.distributions
        ],
        "since": format_local_time(report.since, "D Y-m-d H:i") if report.since else "",
    }
