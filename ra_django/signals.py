"""The signals that the app sends."""

import logging
from contextvars import ContextVar

from django.dispatch import Signal
from django.http import HttpRequest

from ra_django.engine.decision import Refusal
from ra_django.log import log_failure

# Sent with `request` and `refusal`.
request_refused = Signal()
# For contrib.prometheus. Sent off the request's thread, with the `counts` since it was last sent.
decisions_counted = Signal()

_is_sending_request_refused = ContextVar("ra_django.is_sending_request_refused", default=False)


def send_request_refused(request: HttpRequest, refusal: Refusal) -> None:
    token = _is_sending_request_refused.set(True)
    try:
        request_refused.send_robust(None, request=request, refusal=refusal)
    finally:
        _is_sending_request_refused.reset(token)


def filter_receiver_errors(record: logging.LogRecord) -> bool:
    """Replace Django's ERROR about a failed `request_refused` receiver with a deduplicated warning.

    During a flood, Django's record would email ADMINS for each refusal.
    """
    if not (_is_sending_request_refused.get() and record.exc_info):
        return True
    if not isinstance(record.args, tuple):
        return True
    receiver_name = record.args[0]
    _, error, _ = record.exc_info
    log_failure("receiver", f"The request_refused receiver {receiver_name} failed", error)
    return False
