"""The context of the dashboard's status strip: maintenance, the store and broken rules."""

import time
from dataclasses import dataclass

from django.utils.translation import gettext as _

from ra_django.admin.actions import get_manual_window_version
from ra_django.conf import get_config
from ra_django.http.proxy_detection import read_proxy_report
from ra_django.models import MaintenanceWindow
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.presentation.descriptions import describe_occurrence
from ra_django.rules.compiled import RuleState
from ra_django.runtime.runtime import Runtime
from ra_django.stores.base import Store

MAX_LISTED_WINDOWS = 10
MAX_LISTED_BROKEN_RULES = 10

_MODEL_NAMES_BY_KIND = {
    "window": "maintenancewindow",
    "limit": "ratelimit",
    "override": "clientoverride",
    "guard": "overloadguard",
}


@dataclass(frozen=True)
class WindowEntry:
    window: MaintenanceWindow
    schedule: str


@dataclass(frozen=True)
class StoreStatus:
    kind: str  # of the store in use, which is the fallback during a failure
    failing_kind: str  # of the configured store if it is failing, else empty
    location: str
    scope: str
    selection_reason: str


@dataclass(frozen=True)
class BrokenRule:
    pk: int | None
    kind: str
    name: str
    error_message: str

    @property
    def change_url_name(self) -> str:
        return f"admin:ra_django_{_MODEL_NAMES_BY_KIND[self.kind]}_change"


def _build_window_entry(window: MaintenanceWindow, now: float) -> WindowEntry:
    return WindowEntry(window, describe_occurrence(window.compile_rule(), now))


def _build_windows_context() -> dict[str, object]:
    # Read the database, as this worker's snapshot may lack a change that another just saved.
    windows = list(MaintenanceWindow.objects.using_primary().filter(enabled=True))
    now = time.time()
    active = []
    scheduled = []
    for window in windows:
        state = window.get_state()
        if state is RuleState.ACTIVE:
            active.append(window)
        elif state is RuleState.SCHEDULED:
            scheduled.append(window)
    active.sort(key=lambda window: not window.closes_site)
    next_window = min(
        scheduled,
        key=lambda window: window.compile_rule().schedule.get_next_interval(now),
        default=None,
    )
    manual_window = next((window for window in windows if window.name == MANUAL_WINDOW_NAME), None)
    return {
        "active_windows": [
            _build_window_entry(window, now) for window in active[:MAX_LISTED_WINDOWS]
        ],
        "omitted_window_count": max(0, len(active) - MAX_LISTED_WINDOWS),
        "next_window": _build_window_entry(next_window, now) if next_window else None,
        "site_closed": bool(active) and active[0].closes_site,
        "site_read_only": any(window.compile_rule().is_site_wide for window in active),
        "manual_window_version": get_manual_window_version(manual_window),
    }


def _describe_store_kind(store: Store) -> str:
    labels = {
        "embedded": _("Embedded"),
        "cache": _("Cache"),
        "memory": _("Memory"),
        "database": _("Database"),
    }
    return labels.get(store.kind, store.kind.title())


def _build_store_status(store: Store) -> StoreStatus:
    scope_descriptions = {
        "process": _("Counts in each worker separately."),
        "host": _("Counts per host, across all of its workers."),
        "site": _("Counts site-wide, across all hosts."),
    }
    selection_reason = ""
    if store.kind == "database" and not get_config().store:
        selection_reason = _(
            "More than one host has served this site, or this one has just started."
        )
    return StoreStatus(
        kind=_describe_store_kind(store.active_backend),
        failing_kind="" if store.is_healthy else _describe_store_kind(store),
        location=store.active_backend.location,
        scope=scope_descriptions[store.active_backend.scope],
        selection_reason=selection_reason,
    )


def build_status_context(runtime: Runtime) -> dict[str, object]:
    return {
        **_build_windows_context(),
        "store": _build_store_status(runtime.store),
        "forwarding": read_proxy_report(runtime.publisher.store),
        "limits_disabled": not get_config().limits_enabled,
        "broken_rules": [
            BrokenRule(
                pk=invalid.row.id,
                kind=invalid.row.kind,
                name=str(invalid.row),
                error_message=invalid.error_message,
            )
            for invalid in runtime.rule_source.rule_set.invalid_rows[:MAX_LISTED_BROKEN_RULES]
        ],
    }
