"""The Retry-After header, in both of its forms."""

import time
from datetime import datetime, timedelta
from math import ceil, isfinite

from django.http import HttpResponseBase
from django.utils import timezone
from django.utils.http import http_date

from ra_django.conf import get_config
from ra_django.engine.decision import Refusal


def format_retry_after(refusal: Refusal) -> str:
    if refusal.uses_http_date:
        return http_date(ceil(refusal.retry_at))
    return str(refusal.retry_after)


def set_retry_after[R: HttpResponseBase](
    response: R, when: float | timedelta | datetime, *, form: str = ""
) -> R:
    """Tell the client when to retry, and return `response`.

    `when` is a number of seconds, a timedelta or a datetime; a naive datetime is in Django's
    current time zone. `form` is "seconds" or "date", by default the site's. The wait is rounded
    up and always in the future: some clients hang on a past date, or replay a POST on 0.
    """
    now = time.time()
    if isinstance(when, datetime):
        aware = timezone.make_aware(when) if timezone.is_naive(when) else when
        wait_seconds = aware.timestamp() - now
    elif isinstance(when, timedelta):
        wait_seconds = when.total_seconds()
    else:
        wait_seconds = float(when)
    if not isfinite(wait_seconds):
        raise ValueError(f"when must be a finite length of time, not {when!r}")
    form = form.strip().lower() or get_config().retry_after_form
    if form == "date":
        response["Retry-After"] = http_date(ceil(max(now + wait_seconds, int(now) + 1)))
    elif form == "seconds":
        response["Retry-After"] = str(max(ceil(wait_seconds), 1))
    else:
        raise ValueError(f'form must be "seconds" or "date", not {form!r}')
    return response
