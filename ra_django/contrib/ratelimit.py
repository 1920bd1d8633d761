"""Computes Retry-After for views that django-ratelimit's `@ratelimit` refuses.

Its exception carries no data, and DRF handles it before any middleware sees it. So we install an
exception class that reads the decorator's arguments from the raising frame, computes the wait, and
stores that on the request. If a change to the decorator breaks this, the wait is
DEFAULT_RETRY_AFTER.
"""

import inspect
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial, wraps
from types import FrameType
from typing import Any, ClassVar

from django.conf import settings
from django.http import HttpRequest, HttpResponseBase
from django.utils.decorators import method_decorator
from django.utils.module_loading import import_string
from django_ratelimit.core import get_usage
from django_ratelimit.decorators import ratelimit
from django_ratelimit.exceptions import Ratelimited

from ra_django.conf import get_config
from ra_django.log import log_failure
lazy from ra_django.engine.limit_requests import MIN_WAIT_SECONDS
lazy from ra_django.http.view_responses import RatelimitHit

# The variables of one `@ratelimit` wrapper, from its frame or its closure.
type _DecoratorArguments = Mapping[str, Any]

_EXCEPTION_CLASS_PATH = "ra_django.contrib.ratelimit.RecordingRatelimited"
# The code objects that identify the wrapper functions of the two decorators.
_RATELIMIT_WRAPPER_CODE = ratelimit()(print).__code__
_METHOD_DECORATOR_WRAPPER_CODE = method_decorator(lambda view: view)(lambda: None).__code__
_MAX_RATE_LENGTH = 30  # of the log's `rate` column


class RecordingRatelimited(Ratelimited):  # type: ignore[misc]
    """Records a RatelimitHit on the request when `@ratelimit` instantiates it."""

    # The project's own RATELIMIT_EXCEPTION_CLASS, which is raised instead of this class.
    project_exception_class: ClassVar[type[Exception] | str | None] = None

    def __new__(cls, *args: object) -> Any:
        try:
            _record_hit(sys._getframe(1))
        except Exception as error:
            log_failure("decorator", "Cannot compute Retry-After for @ratelimit", error)
        exception_class = cls.project_exception_class
        if not exception_class:
            return super().__new__(cls, *args)
        if isinstance(exception_class, str):
            return import_string(exception_class)()
        return exception_class()


def install_exception_class() -> None:
    logging.getLogger("django.request").addFilter(_filter_forbidden_records)
    configured_class = getattr(settings, "RATELIMIT_EXCEPTION_CLASS", None)
    if configured_class != _EXCEPTION_CLASS_PATH:
        is_default = configured_class in (Ratelimited, "django_ratelimit.exceptions.Ratelimited")
        RecordingRatelimited.project_exception_class = None if is_default else configured_class
        settings.RATELIMIT_EXCEPTION_CLASS = _EXCEPTION_CLASS_PATH


def get_ratelimit_hit(request: HttpRequest, response: HttpResponseBase) -> RatelimitHit | None:
    """Return the details of the `@ratelimit` that refused `request`, if one did."""
    hit: RatelimitHit | None = getattr(request, "ra_django_ratelimit_hit", None)
    if hit is None:
        return None
    has_custom_view = getattr(settings, "RATELIMIT_VIEW", None) and any(
        path.endswith(".RatelimitMiddleware") for path in settings.MIDDLEWARE
    )
    is_from_drf_handler = getattr(response, "exception", False)
    is_default_403 = response.status_code == 403 and (is_from_drf_handler or not has_custom_view)
    is_unhandled = is_default_403 and not RecordingRatelimited.project_exception_class
    return replace(hit, is_unhandled=bool(is_unhandled))


def has_ratelimit_decorator(view: Callable[..., object] | None, method: str) -> bool:
    """Return whether `@ratelimit` wraps `view`, as far as that shows without calling it."""
    view_class = getattr(view, "view_class", None) or getattr(view, "cls", None)
    has_dispatch = view_class and hasattr(view_class, "dispatch")
    dispatch = partial(view_class().dispatch) if view_class and has_dispatch else None
    return any(
        next(_iter_inner_decorators(function, method.lower()), None)
        for function in (view, dispatch)
    )


def _filter_forbidden_records(record: logging.LogRecord) -> bool:
    """Drop the traceback that Django logs for "Forbidden" before we can turn it into a 429."""
    return not (record.exc_info and isinstance(record.exc_info[1], RecordingRatelimited))


def _record_hit(frame: FrameType) -> None:
    """Store on the request the longest wait among all the decorators of the view in `frame`."""
    if frame.f_code is not _RATELIMIT_WRAPPER_CODE:
        return
    request = frame.f_locals["request"]
    django_request = getattr(request, "_request", request)  # unwraps DRF's Request
    # The fallback, in case the rest of this function raises.
    default_wait = get_config().default_retry_after
    django_request.ra_django_ratelimit_hit = RatelimitHit(wait_seconds=default_wait)

    hits = [
        RatelimitHit(wait_seconds=MIN_WAIT_SECONDS)
    ]  # applies if the window has just been reset
    inner_decorators = _iter_inner_decorators(frame.f_locals["fn"], request.method.lower())
    hits.extend(
        hit
        for arguments in (*_iter_outer_decorators(frame), *inner_decorators)
        if arguments["block"] and (hit := _check_decorator(arguments, request))
    )
    django_request.ra_django_ratelimit_hit = max(hits)


def _check_decorator(arguments: _DecoratorArguments, request: HttpRequest) -> RatelimitHit | None:
    """Return a hit if this decorator would refuse a retry now."""
    usage = get_usage(
        arguments.get("request", request),
        group=arguments["group"],
        fn=arguments["fn"],
        key=arguments["key"],
        rate=arguments["rate"],
        method=arguments["method"],
    )
    if not usage or usage["count"] < usage["limit"]:
        return None
    # The window includes its last second. A `time_left` of -1 means that the cache failed.
    wait_seconds = usage["time_left"] + 1 - time.time() % 1
    if wait_seconds <= 0:
        wait_seconds = get_config().default_retry_after
    rate = arguments["rate"] if isinstance(arguments["rate"], str) else ""
    is_by_user = arguments["key"] in ("user", "user_or_ip")
    return RatelimitHit(
        wait_seconds=wait_seconds, rate=rate[:_MAX_RATE_LENGTH], is_keyed_by_user=is_by_user
    )


def _iter_outer_decorators(frame: FrameType | None) -> Iterator[_DecoratorArguments]:
    """Yield the decorators on the call stack: the one that refused, and those outside it."""
    while frame:
        if frame.f_code is _RATELIMIT_WRAPPER_CODE:
            yield frame.f_locals
        frame = frame.f_back


def _iter_inner_decorators(view: Any, handler_name: str) -> Iterator[_DecoratorArguments]:
    """Unwrap `view`, and yield the decorators that the request did not reach but a retry will.

    From a class-based view's `dispatch`, this continues with its method `handler_name`.
    """
    view_instance = None
    is_in_dispatch = False
    while view is not None:
        code = getattr(view, "__code__", None)
        if isinstance(view, partial):
            view_instance = getattr(view.func, "__self__", view_instance)
            is_in_dispatch = getattr(view.func, "__name__", "") == "dispatch"
            view = view.func
        elif code is _RATELIMIT_WRAPPER_CODE:
            closure = inspect.getclosurevars(view).nonlocals
            yield closure
            view = closure["fn"]
        elif code is _METHOD_DECORATOR_WRAPPER_CODE and view_instance is not None:
            # method_decorator applies its decorators again on each call, so do the same.
            closure = inspect.getclosurevars(view).nonlocals
            method = closure["method"]
            view = wraps(method)(partial(method.__get__(view_instance)))
            for decorator in closure["decorators"]:
                view = decorator(view)
        else:
            view = getattr(view, "__wrapped__", None)
            if view is None and is_in_dispatch:
                view = getattr(view_instance, handler_name, None)
                is_in_dispatch = False
