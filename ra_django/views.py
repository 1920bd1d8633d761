"""JSON views for a site to add to its URLconf."""

import copy
import re
import time
from dataclasses import asdict
from itertools import groupby
from math import ceil

from django.http import HttpRequest, JsonResponse

from ra_django.engine.limit_requests import LimitResult
from ra_django.engine.maintenance import (
    Occurrence,
    filter_possibly_applicable,
    find_current_occurrence,
    find_upcoming_occurrence,
)
from ra_django.http.exempt_paths import ExemptPathKind, exempt_view
from ra_django.http.identity import RequestIdentity
from ra_django.http.quota_headers import select_result_per_rate
from ra_django.http.urlconf import get_request_routes
from ra_django.rules.client_keys import ClientKind
from ra_django.rules.compiled import MaintenanceRule
from ra_django.rules.keys import KeyKind
from ra_django.rules.ruleset import MatchedRules
lazy from ra_django.contrib.users import (
    DEFAULT_API_USER_FINDER,
    SESSION_USER_FINDER,
    VIEW_USER_FINDER,
)
lazy from ra_django.presentation.maintenance_info import describe_maintenance
lazy from ra_django.runtime.factory import get_runtime

__all__ = ["quota", "status"]

_MAX_PATH_LENGTH = 2000
_MAX_METHOD_LENGTH = 20


@exempt_view(ExemptPathKind.STATUS)
def status(request: HttpRequest) -> JsonResponse:
    """Report current and upcoming maintenance. No window closes it, and it makes no query."""
    now = time.time()
    identity = RequestIdentity(request, SESSION_USER_FINDER)
    windows = filter_possibly_applicable(get_runtime().rule_source.rule_set.windows, identity)
    full_windows = [window for window in windows if _covers_every_request(window)]
    current = find_current_occurrence(full_windows, now)
    data = {
        "active": current is not None,
        "partly": any(window.is_active(now) for window in windows if window not in full_windows),
        "current": _serialize_occurrence(current),
        "upcoming": _serialize_occurrence(find_upcoming_occurrence(full_windows, now)),
    }
    return JsonResponse(data, headers={"Access-Control-Allow-Origin": "*"})


@exempt_view(ExemptPathKind.QUOTA)
def quota(request: HttpRequest) -> JsonResponse:
    """Report the caller's limits and remaining quota. `?path=` selects those of one path."""
    runtime = get_runtime()
    rule_set = runtime.rule_source.rule_set
    if path := request.GET.get("path", "")[:_MAX_PATH_LENGTH]:
        target_request = _copy_request_to_path(request, path)
        identity = RequestIdentity(target_request, VIEW_USER_FINDER)
        matched_rules = runtime.matcher.match_request(target_request)
        limits = matched_rules.limits if matched_rules else []
    else:
        identity = RequestIdentity(request, DEFAULT_API_USER_FINDER)
        limits = [
            limit
            for limit in rule_set.request_limits
            if not limit.key.includes_kind(KeyKind.POST, KeyKind.URL)
        ]
    limits = [limit for limit in limits if not limit.dry_run and limit.key.kind is not KeyKind.ALL]

    decision = runtime.make_decision(MatchedRules(rule_set, limits), identity, peek=True)
    if identity.is_user_unknown:  # the results would be those of the address
        return JsonResponse({"detail": "Cannot tell who is asking."}, status=503)
    if decision.refusal and decision.refusal.status == 403:
        return JsonResponse({"blocked": True, "limits": []})
    results = select_result_per_rate(decision.results)
    results_by_limit = {
        limit: list(group) for limit, group in groupby(results, lambda result: result.request.rule)
    }
    serialized_limits = [
        _serialize_limit(results_by_limit[limit]) for limit in limits if limit in results_by_limit
    ]
    return JsonResponse({"blocked": False, "limits": serialized_limits})


def _covers_every_request(window: MaintenanceRule) -> bool:
    """Return whether it is known, without a query, to cover all of this caller's requests."""
    when_conditions = window.conditions.when
    return window.covers_all_paths and not any(
        condition.may_query_database for condition in when_conditions
    )


def _serialize_occurrence(occurrence: Occurrence | None) -> dict[str, object] | None:
    maintenance = describe_maintenance(occurrence)
    return asdict(maintenance) if maintenance else None


def _copy_request_to_path(request: HttpRequest, url: str) -> HttpRequest:
    """Return the request as if it were for `url`, with the method in its `method` argument."""
    path = "/" + re.sub(r"^\w+://[^/]*|[?#].*", "", url.strip()).lstrip("/")
    if get_request_routes(request).is_redirected(path):
        path += "/"
    target_request = copy.copy(request)
    target_request.path = path
    target_request.path_info = path
    target_request.method = request.GET.get("method", "GET")[:_MAX_METHOD_LENGTH].upper()
    return target_request


def _serialize_limit(results: list[LimitResult]) -> dict[str, object]:
    request = results[0].request
    return {
        "name": request.rule.name,
        "plan": request.plan_name or None,
        "rates": [_serialize_rate(result) for result in results],
    }


def _serialize_rate(result: LimitResult) -> dict[str, object]:
    request = result.request
    wait_seconds = ceil(result.wait_seconds)
    return {
        "rate": str(request.rate),
        "per": "address" if request.client_key.kind == ClientKind.IP else "client",
        "limit": request.rate.requests,
        "remaining": result.remaining,
        "reset_after": wait_seconds,
        "retry_after": 0 if result.has_capacity else wait_seconds,
    }
