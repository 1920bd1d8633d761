"""Retry-After for a view's own refusals: django-ratelimit's, DRF's, or a plain 429 or 503."""

import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import StrEnum
from math import ceil
from typing import NamedTuple

from django.http import HttpResponseBase
from django.utils.http import http_date

from ra_django.client.parsing import parse_lenient_seconds, parse_retry_after
from ra_django.conf import get_config
from ra_django.engine.decision import Decision, Refusal, RefusalKind
from ra_django.engine.limit_requests import MIN_WAIT_SECONDS
from ra_django.engine.retry_after import RetryAfter, compute_retry_after
from ra_django.http.headers import format_retry_after
from ra_django.http.identity import RequestIdentity
from ra_django.http.quota_headers import expose_headers_to_cors
from ra_django.http.responses import build_refusal
from ra_django.rules.ruleset import MatchedRules

_MAX_STORED_SECONDS = 2**62


class ViewRuleName(StrEnum):
    """The rule names under which a view's own refusals are logged."""

    DECORATOR = "@ratelimit"
    DRF_THROTTLE = "DRF throttle"
    VIEW = "view"


@dataclass(frozen=True, order=True, kw_only=True)
class RatelimitHit:
    """A `@ratelimit` decorator that refused a request."""

    wait_seconds: float
    rate: str = ""
    is_keyed_by_user: bool = False
    is_unhandled: bool = False  # it became Django's default 403, not the project's own response


class ViewRefusal(NamedTuple):
    response: HttpResponseBase
    refusal_to_record: Refusal | None


def ensure_retry_after(
    response: HttpResponseBase,
    rules: MatchedRules,
    identity: RequestIdentity,
    decision: Decision | None,
    hit: RatelimitHit | None,
) -> ViewRefusal:
    """Give a 429 or 503 a valid Retry-After, and replace `@ratelimit`'s default 403 with a 429."""
    should_replace = bool(hit and hit.is_unhandled)
    if response.status_code == 403 and not should_replace:
        return ViewRefusal(response, refusal_to_record=None)

    header = "" if should_replace else response.get("Retry-After", "").strip()
    uses_http_date = get_config().retry_after_form == "date"
    retry = _parse_valid_header(header)
    is_header_valid = retry is not None
    if retry is None:
        min_seconds = _get_min_wait(header, decision, hit)
        retry = compute_retry_after(
            rules, identity, time.time(), min_seconds=min_seconds, uses_http_date=uses_http_date
        )

    user = identity.get_loaded_user() if hit and hit.is_keyed_by_user else None
    refusal = Refusal(
        status=429 if should_replace else response.status_code,
        kind=RefusalKind.CODE,
        rule=_get_rule_name(response, hit).value,
        client=user.client_key if user else identity.address.client_key,
        retry_after=retry.seconds,
        retry_at=retry.timestamp,
        uses_http_date=uses_http_date,
        rate=hit.rate if hit else "",
    )
    if should_replace:
        response = build_refusal(identity.request, refusal, as_html=identity.prefers_html)
    elif not is_header_valid:
        response["Retry-After"] = format_retry_after(refusal)
    response.setdefault("Cache-Control", "no-store")
    expose_headers_to_cors(response)
    # A view's own 503 is an error, not throttling, so it is left for Django to log.
    is_throttling = refusal.status == 429 or hit is not None
    return ViewRefusal(response, refusal_to_record=refusal if is_throttling else None)


def _parse_valid_header(header: str) -> RetryAfter | None:
    """Return the wait in `header`, if it is in the future and in one of the standard forms."""
    wait_seconds = parse_retry_after(header)
    if not wait_seconds:
        return None
    is_standard = header.isdigit()
    with suppress(ValueError):
        is_standard = header == http_date(parsedate_to_datetime(header).timestamp())
    if not is_standard:
        return None
    seconds = ceil(min(wait_seconds, _MAX_STORED_SECONDS))
    return RetryAfter(seconds=seconds, timestamp=time.time() + seconds)


def _get_min_wait(header: str, decision: Decision | None, hit: RatelimitHit | None) -> float:
    """Return the wait that a missing or invalid `header` stands for."""
    wait_seconds = parse_retry_after(header)
    if wait_seconds is None:
        wait_seconds = parse_lenient_seconds(header)
    if wait_seconds is None:
        wait_seconds = hit.wait_seconds if hit else get_config().default_retry_after
    # This request may also have consumed the last of one of our own quotas.
    most_restrictive = decision.most_restrictive if decision else None
    if most_restrictive and not most_restrictive.remaining:
        wait_seconds = max(wait_seconds, most_restrictive.wait_seconds)
    return max(wait_seconds, MIN_WAIT_SECONDS)


def _get_rule_name(response: HttpResponseBase, hit: RatelimitHit | None) -> ViewRuleName:
    if hit:
        return ViewRuleName.DECORATOR
    # DRF marks the responses that it creates from exceptions, such as its throttles'.
    is_from_drf_exception = getattr(response, "exception", False) is True
    return ViewRuleName.DRF_THROTTLE if is_from_drf_exception else ViewRuleName.VIEW
