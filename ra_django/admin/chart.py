"""The geometry of the dashboard's stacked bar chart.

Coordinates are strings, because a template would localize a number and so break the SVG.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil, floor, log10

from ra_django.admin.filters import OUTCOME_LABELS, DashboardFilters
from ra_django.events.log_rows import HOUR
from ra_django.events.reports import OUTCOMES, RefusalSummary
from ra_django.presentation.descriptions import format_local_time

# In pixels, from the top of the SVG.
TOP_Y = 18
BASELINE_Y = 178
PLOT_HEIGHT = BASELINE_Y - TOP_Y
MIN_SEGMENT_HEIGHT = 1.5
# The margin on each side of a bar, as a fraction of its column.
BAR_MARGIN = 0.12
MAX_TICKS = 7


@dataclass(frozen=True)
class BarSegment:
    outcome: str
    y: str
    height: str


@dataclass(frozen=True)
class Bar:
    start: str  # epoch seconds
    x: str
    width: str
    segments: list[BarSegment]
    label: str
    link: str


@dataclass(frozen=True)
class Tick:
    x: str
    label: str


@dataclass(frozen=True)
class GridLine:
    y: str
    value: int


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    ticks: list[Tick]
    grid_lines: list[GridLine]
    baseline_y: str = str(BASELINE_Y)


def _get_axis_maximum(highest_count: int) -> int:
    """Return a round number of at least `highest_count`, even so that its half is whole."""
    magnitude: int = 10 ** floor(log10(max(highest_count, 1)))
    factors = (2, 4, 6, 8, 10) if magnitude == 1 else (1, 1.5, 2, 3, 4, 6, 8, 10)
    candidates = (int(factor * magnitude) for factor in factors)
    return next(value for value in candidates if value >= highest_count and value % 2 == 0)


def _build_segments(counts: Counter[str], axis_maximum: int) -> list[BarSegment]:
    segments = []
    y = float(BASELINE_Y)
    for outcome in OUTCOMES:
        if counts[outcome]:
            height = max(MIN_SEGMENT_HEIGHT, counts[outcome] / axis_maximum * PLOT_HEIGHT)
            y -= height
            segments.append(BarSegment(outcome, y=f"{y:.1f}", height=f"{height:.1f}"))
    return segments


def _describe_counts(counts: Counter[str]) -> str:
    return "; ".join(
        f"{OUTCOME_LABELS[outcome]}: {counts[outcome]}" for outcome in OUTCOMES if counts[outcome]
    )


def build_chart(summary: RefusalSummary, filters: DashboardFilters) -> Chart:
    query = filters.query
    bar_seconds = filters.bar_seconds
    bar_starts = range(query.start - query.start % min(bar_seconds, HOUR), query.end, bar_seconds)
    highest_count = max((counts.total() for counts in summary.bars.values()), default=0)
    axis_maximum = _get_axis_maximum(highest_count)
    column_percent = 100 / len(bar_starts)
    time_format = "D H:i" if bar_seconds > HOUR else "H:i"
    bars_per_tick = ceil(len(bar_starts) / MAX_TICKS)
    bars = []
    ticks = []
    for index, start in enumerate(bar_starts):
        if index % bars_per_tick == bars_per_tick // 2:
            centre = (index + 0.5) * column_percent
            ticks.append(Tick(x=f"{centre:.2f}%", label=format_local_time(start, time_format)))
        if counts := summary.bars.get(start):
            end = min(start + bar_seconds, query.end)
            bar = Bar(
                start=str(start),
                x=f"{(index + BAR_MARGIN) * column_percent:.2f}%",
                width=f"{(1 - 2 * BAR_MARGIN) * column_percent:.2f}%",
                segments=_build_segments(counts, axis_maximum),
                label=f"{format_local_time(start, time_format)} – {_describe_counts(counts)}",
                link=filters.build_interval_link(max(start, query.start), end),
            )
            bars.append(bar)
    grid_lines = [
        GridLine(y=str(TOP_Y), value=axis_maximum),
        GridLine(y=str(BASELINE_Y - PLOT_HEIGHT // 2), value=axis_maximum // 2),
    ]
    return Chart(bars=bars, ticks=ticks, grid_lines=grid_lines)
