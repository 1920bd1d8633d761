import time
from math import inf

from django import template

from ra_django.contrib.users import SESSION_USER_FINDER
from ra_django.engine.maintenance import filter_possibly_applicable, find_occurrence_to_announce
from ra_django.http.identity import RequestIdentity
from ra_django.moments import to_datetime
from ra_django.rules.durations import parse_duration
from ra_django.rules.identity import ClientIdentity
from ra_django.runtime.factory import get_runtime

register = template.Library()


@register.inclusion_tag("ra_django/notice.html", takes_context=True)
def maintenance_notice(context: template.Context, within: str = "24h") -> dict[str, object]:
    """Announce an active read-only window, or a window that starts within the duration `within`."""
    now = time.time()
    until = now + parse_duration(str(within))
    request = getattr(context, "request", None) or context.get("request")
    identity = RequestIdentity(request, SESSION_USER_FINDER) if request else ClientIdentity()
    windows = filter_possibly_applicable(get_runtime().rule_source.rule_set.windows, identity)
    occurrence = find_occurrence_to_announce(windows, now, until=until)
    if occurrence is None:
        return {}
    has_known_end = occurrence.expected_end != inf
    return {
        "announced": True,
        "active": occurrence.start <= now,
        "read_only": occurrence.window.read_only,
        "whole_site": occurrence.window.covers_all_paths,
        "message": occurrence.window.message,
        "starts_at": to_datetime(max(occurrence.start, now)),
        "ends_at": to_datetime(occurrence.expected_end) if has_known_end else None,
    }
