"""A maintenance window's status, as the `maintenance` command prints it."""

import time
from dataclasses import dataclass
from math import inf, isinf

from ra_django.engine.maintenance import find_occurrence
from ra_django.models import MaintenanceWindow
from ra_django.moments import to_datetime
from ra_django.rules.compiled import RuleState


@dataclass(frozen=True, kw_only=True)
class WindowReport:
    """One window. The field names are the public keys of `maintenance status --json`."""

    name: str
    state: RuleState
    starts_at: str | None
    ends_at: str | None
    hold: bool
    read_only: bool
    paths: list[str]
    when: list[str]
    message: str
    fault: str


def _format_iso_time(timestamp: float) -> str | None:
    if isinf(timestamp):
        return None
    return to_datetime(timestamp).astimezone().isoformat(timespec="seconds")


def build_window_report(window: MaintenanceWindow) -> WindowReport:
    status = window.get_status()
    start = inf
    end = inf
    if status.state.is_active_or_scheduled and (
        occurrence := find_occurrence(window.compile_rule(), time.time())
    ):
        start = occurrence.start
        end = occurrence.expected_end
    return WindowReport(
        name=window.name,
        state=status.state,
        starts_at=_format_iso_time(start),
        ends_at=_format_iso_time(end),
        hold=window.hold,
        read_only=window.read_only,
        paths=window.paths.splitlines(),
        when=window.when.splitlines(),
        message=window.message,
        fault=status.error_message,
    )


def format_window_status(window: MaintenanceWindow) -> str:
    report = build_window_report(window)
    if not report.state.is_active_or_scheduled:
        return f'"{window}" is {report.state}. {report.fault}'.strip()
    scope = ", ".join(report.paths) or "the whole site"
    if report.when:
        scope += f" (when {'; '.join(report.when)})"
    mode = "read-only" if report.read_only else "closed"
    start = f" from {report.starts_at}" if report.state is RuleState.SCHEDULED else ""
    if report.hold and report.ends_at:
        end = f"held until it is switched off (estimate {report.ends_at})"
    else:
        end = f"until {report.ends_at or 'it is switched off'}"
    return f'"{window}" is {report.state}: {scope} {mode}{start}, {end}.'
