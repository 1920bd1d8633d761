"""After an internal error, rate limits fail open and maintenance windows fail closed."""

import time

from django.http import HttpRequest, HttpResponseBase

from ra_django.conf import get_config
from ra_django.engine.decision import Decision
from ra_django.http.responses import build_plain_refusal
from ra_django.log import log_failure
from ra_django.rules.ruleset import MatchedRules, RuleSet


def log_internal_error(error: Exception) -> None:
    log_failure("internal", f"The middleware failed with {type(error).__name__}", error)


def log_error_and_enforce_windows(
    error: Exception, request: HttpRequest, rule_set: RuleSet, rules: MatchedRules | None
) -> HttpResponseBase | None:
    """Admit the request, unless a window is active. No condition can exempt it from that.

    If matching failed, `rules` is None, and only site-wide windows are known to cover the path.
    """
    log_internal_error(error)
    windows = rules.windows if rules else rule_set.site_wide_windows
    now = time.time()
    for window in windows:
        if window.covers_method(request.method or "") and window.is_active(now):
            retry_after = get_config().default_retry_after
            return build_plain_refusal(request, status=503, retry_after=retry_after)
    return None


def log_error_and_enforce_decision(
    error: Exception, request: HttpRequest, decision: Decision
) -> HttpResponseBase | None:
    """Apply `decision`, with a plain-text body if it is a refusal."""
    log_internal_error(error)
    if refusal := decision.refusal:
        return build_plain_refusal(request, status=refusal.status, retry_after=refusal.retry_after)
    return None


def log_error_and_ensure_retry_after(error: Exception, response: HttpResponseBase) -> None:
    """Keep the view's response, with the default Retry-After if it is a refusal without one."""
    log_internal_error(error)
    if response.status_code in (429, 503):
        response.setdefault("Retry-After", str(get_config().default_retry_after))
