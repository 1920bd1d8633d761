"""Maintenance windows, for code outside a request. No function queries on the calling thread."""

import time

from asgiref.sync import sync_to_async

from ra_django.engine.maintenance import find_current_occurrence, find_upcoming_occurrence
from ra_django.presentation.maintenance_info import Maintenance, describe_maintenance
from ra_django.runtime.factory import get_runtime

__all__ = ["Maintenance", "acurrent", "aupcoming", "current", "upcoming"]


def current() -> Maintenance | None:
    """Return the active site-wide window. Of several, one that is not read-only comes first."""
    windows = get_runtime().get_fresh_rule_set().site_wide_windows
    return describe_maintenance(find_current_occurrence(windows, time.time()))


def upcoming() -> Maintenance | None:
    """Return the site-wide window that starts next."""
    windows = get_runtime().get_fresh_rule_set().site_wide_windows
    return describe_maintenance(find_upcoming_occurrence(windows, time.time()))


acurrent = sync_to_async(current)
aupcoming = sync_to_async(upcoming)
