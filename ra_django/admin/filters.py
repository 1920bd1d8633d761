"""The dashboard's filters, which are stored in its query string."""

import time
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from django.http import QueryDict
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ra_django.events.log_rows import HOUR, MINUTE
from ra_django.events.reports import OUTCOMES, LogQuery
from ra_django.presentation.client_lookup import ClientProfile
from ra_django.presentation.descriptions import format_local_time

if TYPE_CHECKING:
    from django_stubs_ext import StrOrPromise


@dataclass(frozen=True)
class TimeRange:
    seconds: int
    label: StrOrPromise


@dataclass(frozen=True)
class RangeOption:
    label: str
    link: str
    is_selected: bool


@dataclass(frozen=True)
class ActiveFilter:
    label: str
    value: str
    removal_link: str


TIME_RANGES = {
    "15m": TimeRange(15 * MINUTE, gettext_lazy("15 minutes")),
    "1h": TimeRange(HOUR, gettext_lazy("1 hour")),
    "24h": TimeRange(24 * HOUR, gettext_lazy("24 hours")),
    "7d": TimeRange(7 * 24 * HOUR, gettext_lazy("7 days")),
}
DEFAULT_RANGE = "1h"
OUTCOME_LABELS = {
    "429": gettext_lazy("429 Over a limit"),
    "503": gettext_lazy("503 Unavailable"),
    "403": gettext_lazy("403 Blocked"),
    "observed": gettext_lazy("Would have refused"),
}
MAX_PARAMETER_LENGTH = 600
MAX_INTERVAL_SECONDS = 31 * 24 * HOUR
MAX_TIMESTAMP = 2**33
_PARAMETER_NAMES = ("range", "from", "to", "outcome", "rule", "endpoint", "client", "paused")


def get_query_parameter(query_dict: QueryDict, name: str) -> str:
    """Return a parameter truncated and without NUL characters, which PostgreSQL rejects."""
    return query_dict.get(name, "").replace("\0", "")[:MAX_PARAMETER_LENGTH]


def _is_valid_interval(start_text: str, end_text: str) -> bool:
    try:
        start = int(start_text)
        end = int(end_text)
    except ValueError:
        return False
    return 0 < start < end <= min(start + MAX_INTERVAL_SECONDS, MAX_TIMESTAMP)


def _clean_parameters(query_dict: QueryDict) -> dict[str, str]:
    params = {name: get_query_parameter(query_dict, name) for name in _PARAMETER_NAMES}
    if params["outcome"] not in OUTCOMES:
        del params["outcome"]
    if not _is_valid_interval(params["from"], params["to"]):
        del params["from"]
        del params["to"]
    return {name: value for name, value in params.items() if value}


class DashboardFilters:
    """Parses the query string into a log query, and builds links that change one filter."""

    def __init__(self, query_dict: QueryDict) -> None:
        self.params = _clean_parameters(query_dict)
        range_name = self.params.get("range", "")
        self.range_name = range_name if range_name in TIME_RANGES else DEFAULT_RANGE
        self.has_custom_interval = "to" in self.params
        self.is_paused = "paused" in self.params
        self.profile = ClientProfile(self.params["client"]) if "client" in self.params else None

        if self.has_custom_interval:
            start = int(self.params["from"])
            end = int(self.params["to"])
            duration = end - start
        else:
            now = int(time.time())
            duration = TIME_RANGES[self.range_name].seconds
            start = now - duration
            end = now + 1
        resolution = MINUTE if duration <= 2 * HOUR else HOUR
        self.bar_seconds = resolution if duration <= 48 * HOUR else 6 * HOUR
        self.query = LogQuery(
            start=start - start % MINUTE,
            end=end + -end % resolution,  # rounded up
            outcome=self.params.get("outcome", ""),
            rule=self.params.get("rule", ""),
            endpoint=self.params.get("endpoint", ""),
            client=self.profile.log_filter if self.profile else None,
        )

    def build_link(self, **changes: str | int | None) -> str:
        """Return the query string with `changes` applied. An empty value removes a parameter."""
        params = {**self.params, **changes}
        return "?" + urlencode({name: value for name, value in params.items() if value})

    def build_interval_link(self, start: int | None, end: int | None, **changes: str) -> str:
        return self.build_link(**{"from": start, "to": end}, **changes)

    def get_range_options(self) -> list[RangeOption]:
        return [
            RangeOption(
                label=str(time_range.label),
                link=self.build_interval_link(None, None, range=name),
                is_selected=name == self.range_name and not self.has_custom_interval,
            )
            for name, time_range in TIME_RANGES.items()
        ]

    def get_active_filters(self) -> list[ActiveFilter]:
        query = self.query
        filters = []
        if query.outcome:
            label = str(OUTCOME_LABELS[query.outcome])
            filters.append(ActiveFilter(_("Status"), label, self.build_link(outcome=None)))
        if query.rule:
            filters.append(ActiveFilter(_("Rule"), query.rule, self.build_link(rule=None)))
        if query.endpoint:
            filters.append(
                ActiveFilter(_("Endpoint"), query.endpoint, self.build_link(endpoint=None))
            )
        if self.profile:
            filters.append(
                ActiveFilter(_("Client"), self.profile.label, self.build_link(client=None))
            )
        if self.has_custom_interval:
            start = format_local_time(query.start, "Y-m-d H:i")
            end = format_local_time(query.end, "H:i")
            removal_link = self.build_interval_link(None, None)
            filters.append(ActiveFilter(_("Time"), f"{start} – {end}", removal_link))
        return filters
