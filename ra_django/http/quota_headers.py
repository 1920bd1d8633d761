"""The response headers that tell a client how much of its quota remains."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import ceil

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_cache_control

from ra_django import compat
from ra_django.conf import get_config
from ra_django.engine.decision import Decision
from ra_django.engine.limit_requests import LimitResult
from ra_django.http.negotiation import is_preflight

CORS_EXPOSE_HEADER = "Access-Control-Expose-Headers"
_EXPOSED_HEADER_NAMES = (
    "Retry-After, X-RateLimit-Limit, X-RateLimit-Remaining, X-RateLimit-Reset, "
    "RateLimit, RateLimit-Policy"
)
_PRIVATE_DIRECTIVE = re.compile(r"private|no-store", re.IGNORECASE)


def add_admission_headers(
    request: HttpRequest, response: HttpResponseBase, decision: Decision
) -> None:
    """Add cache and quota headers to the view's response."""
    if decision.exempting_windows:
        patch_cache_control(response, private=True)
    if decision.most_restrictive is None:
        return
    # A shared cache must not store one client's quota and serve it to another.
    headers = compat.get_header_entries(response)
    if "cache-control" in headers or "expires" in headers:
        is_shared = not _PRIVATE_DIRECTIVE.search(response.get("Cache-Control", ""))
    else:
        is_shared = compat.is_site_cacheable(request)
    if not (is_shared or is_preflight(request)):
        add_quota_headers(response, decision.most_restrictive, decision.results)
        if "HTTP_ORIGIN" in request.META and get_config().quota_headers:
            expose_headers_to_cors(response)


def add_quota_headers(
    response: HttpResponseBase, most_restrictive: LimitResult, results: Sequence[LimitResult]
) -> None:
    """Add the header styles that the QUOTA_HEADERS setting selects."""
    styles = get_config().quota_headers
    if "x-ratelimit" in styles:
        headers = compat.get_header_entries(response)
        resets_at = ceil(most_restrictive.timestamp + most_restrictive.wait_seconds)
        headers["x-ratelimit-limit"] = (
            "X-RateLimit-Limit",
            f"{most_restrictive.request.rate.requests}",
        )
        headers["x-ratelimit-remaining"] = (
            "X-RateLimit-Remaining",
            f"{most_restrictive.remaining}",
        )
        headers["x-ratelimit-reset"] = ("X-RateLimit-Reset", f"{resets_at}")
    if "ietf" in styles:
        _add_ietf_headers(response, results)


def expose_headers_to_cors(response: HttpResponseBase) -> None:
    """Let a script from another origin read Retry-After and the quota headers."""
    exposed = response.get(CORS_EXPOSE_HEADER, "")
    if _EXPOSED_HEADER_NAMES not in exposed:
        names = f"{exposed}, {_EXPOSED_HEADER_NAMES}" if exposed else _EXPOSED_HEADER_NAMES
        response.headers[CORS_EXPOSE_HEADER] = names


def select_result_per_rate(results: Sequence[LimitResult]) -> list[LimitResult]:
    """Return one enforced result for each rule and rate, sorted by rule and period.

    A client has several results for one rate while SECRET_KEY is being rotated. The one with the
    least remaining quota applies.
    """
    selected: dict[tuple[str, bool, int], LimitResult] = {}
    for result in sorted(results, key=lambda result: -result.remaining):
        request = result.request
        if not request.dry_run_group:
            selected[request.rule.name, request.is_address_rate, request.rate.period] = result
    return [selected[key] for key in sorted(selected)]


def _add_ietf_headers(response: HttpResponseBase, results: Sequence[LimitResult]) -> None:
    """Each rate is one policy. If a limit has only one rate, the policy has the limit's name."""
    selected = select_result_per_rate(results)
    rate_counts = Counter(result.request.rule for result in selected)
    policies = []
    usages = []
    for result in selected:
        request = result.request
        name = request.rule.name
        if rate_counts[request.rule] > 1:
            scope = "address per" if request.is_address_rate else "per"
            name += f" ({scope} {str(request.rate).partition('/')[2]})"
        quoted_name = _quote_structured_string(name)
        month = request.month
        window_seconds = round(month.end - month.start) if month else request.rate.period
        policies.append(f"{quoted_name};q={request.rate.requests};w={window_seconds}")
        usages.append(f"{quoted_name};a={result.remaining};w={ceil(result.wait_seconds)}")
    response["RateLimit-Policy"] = ", ".join(policies)
    response["RateLimit"] = ", ".join(usages)


@lru_cache(1024)
def _quote_structured_string(text: str) -> str:
    """Quote `text` for a structured header, with "_" for what would need an escape."""
    return '"' + re.sub(r"[^ !#-\[\]-~]", "_", text) + '"'
