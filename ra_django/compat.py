"""Every use of a private API of Django, asgiref or redis-py, and what happens without it."""

import asyncio
import copy
import logging
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO, RawIOBase
from types import FrameType
from typing import Any

from asgiref.sync import SyncToAsync
from django.core.cache import BaseCache
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.transaction import Atomic
from django.http import HttpRequest, HttpResponseBase
from django.http.response import ResponseHeaders
from django.utils.datastructures import MultiValueDict
from django.utils.functional import LazyObject


def suppress_request_log(request: HttpRequest, response: HttpResponseBase) -> None:
    """Stop Django from logging a refusal, and from emailing ADMINS about a 503.

    Without `_has_been_logged`, `filter_refusal_records` drops the record instead, at twice the cost
    of the refusal.
    """
    response._has_been_logged = True  # type: ignore[attr-defined]
    request.ra_django_refused = True  # type: ignore[attr-defined]


def filter_refusal_records(record: logging.LogRecord) -> bool:
    """Return False for a `django.request` log record about one of our refusals."""
    is_refused = getattr(getattr(record, "request", None), "ra_django_refused", False)
    return not (is_refused and getattr(record, "status_code", 0) in (403, 429, 503))


def get_loaded_user(request: HttpRequest) -> Any:
    """Return the site's user object if that needs no query, or else None.

    Without `_cached_user`, fewer log rows have a username.
    """
    user = getattr(request, "user", None)
    is_lazy = issubclass(type(user), LazyObject)  # isinstance() could evaluate it
    return getattr(request, "_cached_user", None) if is_lazy else user


def has_parsed_form(request: HttpRequest) -> bool:
    """Return whether `request.POST` has been evaluated.

    Without `_post`, a multipart form that an earlier middleware read is counted by IP address.
    """
    return hasattr(request, "_post")


def peek_body(request: HttpRequest, max_bytes: int) -> bytes:
    """Return the body without consuming it, truncated to `max_bytes` if its stream is seekable.

    Without `_stream`, this uses `request.body`, which under ASGI consumes an oversized body.
    """
    stream = getattr(request, "_stream", None)
    if stream is None or hasattr(request, "_body"):
        return request.body
    if not (hasattr(stream, "seekable") and stream.seekable()):
        return request.body
    position = stream.tell()
    try:
        stream.seek(0)
        return bytes(stream.read(max_bytes))
    finally:
        stream.seek(position)


def copy_request_with_stream(request: HttpRequest, stream: RawIOBase | BytesIO) -> HttpRequest:
    """Return a copy of `request` that reads its body from `stream`, and shares no uploaded file.

    Without these private attributes, reading the copy would consume the view's body.
    """
    request_copy = copy.copy(request)
    attributes = vars(request_copy)
    # Closing the copy must not close uploads that an earlier middleware has read.
    if "_files" in attributes:
        attributes["_files"] = MultiValueDict()
    attributes.pop("_body", None)
    attributes.update(META=dict(request.META), _stream=stream, _read_started=False)
    return request_copy


def copy_request_with_body(request: HttpRequest, body: bytes) -> HttpRequest:
    request_copy = copy_request_with_stream(request, BytesIO(body))
    request_copy.META["CONTENT_LENGTH"] = str(len(body))
    vars(request_copy)["_body"] = body
    return request_copy


def create_authenticated_user_getter() -> Callable[[], Any]:
    """Return a function that gives the user that the enclosing `authenticate()` call ends with.

    Call it directly from a backend's method. Django tells a backend nothing about later backends,
    and signals only failure. Without the local variable `user` in Django's frame, no browser
    becomes a known device, and an API's password is checked twice under the key `user`.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_globals.get("__name__") != "django.contrib.auth":
        frame = frame.f_back

    def get_user() -> Any:
        return frame.f_locals.get("user") if frame else None

    return get_user


def call_on_close(response: HttpResponseBase, callback: Callable[[], None]) -> None:
    """Run `callback` when the server closes `response`.

    Without `_resource_closers`, a streaming response holds its lease until garbage collection.
    """
    getattr(response, "_resource_closers", []).append(callback)


def get_header_entries(response: HttpResponseBase) -> dict[str, tuple[str, str]]:
    """Return the response's own mapping from a lowercase header name to its name and value.

    Django validates each header that is set, which for the quota headers is over a tenth of our
    cost. Write only ASCII values that no client chose. Without `_store`, this raises, and
    responses lose their quota headers and refusals their body.
    """
    if not isinstance(response.headers, ResponseHeaders):  # a view has replaced it with a dict
        response.headers = ResponseHeaders(response.headers)
    entries: dict[str, tuple[str, str]] = response.headers._store
    return entries


def is_site_cacheable(request: HttpRequest) -> bool:
    """Return whether UpdateCacheMiddleware may store the response to `request`.

    Without `_cache_update_cache`, it may store one client's quota headers.
    """
    return hasattr(request, "_cache_update_cache") and request.method in ("GET", "HEAD")


def get_redis_cache_client(cache: BaseCache) -> Any:
    """Return the client wrapper of django-redis or of Django's RedisCache, whose types differ.

    Without RedisCache's `_cache`, each host counts separately, and logs that.
    """
    return cache.client if hasattr(cache, "client") else cache._cache  # type: ignore[attr-defined]


def get_redis_socket(connection: object) -> socket.socket | None:
    """Return the socket of a redis-py or valkey-py connection.

    Without `_sock`, an event loop sends its commands through a thread, which costs more.
    """
    connection_socket = getattr(connection, "_sock", None)
    return connection_socket if isinstance(connection_socket, socket.socket) else None


def find_server_event_loop() -> asyncio.AbstractEventLoop | None:
    """Return the loop that runs the caller, or that has sent it to this thread.

    Without asgiref's `main_event_loop`, a blocked loop goes unnoticed if a synchronous middleware
    comes after ours.
    """
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return getattr(SyncToAsync.threadlocal, "main_event_loop", None)


def is_testing() -> bool:
    """Return whether Django's test environment is set up.

    `mail.outbox` would not do, since the locmem email backend creates it outside tests too. Without
    `_TestState`, tests use the production runtime, in the test database's own namespace.
    """
    test_state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(test_state, "saved_data")


def get_open_transactions(connection: BaseDatabaseWrapper) -> list[Atomic]:
    """Return the open atomic blocks, outermost first. Without them, a rollback is not noticed."""
    return list(getattr(connection, "atomic_blocks", ()))


def get_test_transactions(connection: BaseDatabaseWrapper) -> list[Atomic]:
    """Return the atomic blocks that TestCase has opened, outermost first.

    Without `_from_testcase`, counters last until the next database flush.
    """
    blocks = get_open_transactions(connection)
    return [block for block in blocks if getattr(block, "_from_testcase", False)]


@contextmanager
def suppress_query_capture(connection: BaseDatabaseWrapper) -> Iterator[None]:
    """Hide the enclosed queries from assertNumQueries.

    Without `force_debug_cursor`, it counts them.
    """
    was_capturing = getattr(connection, "force_debug_cursor", False)
    connection.force_debug_cursor = False
    try:
        yield
    finally:
        connection.force_debug_cursor = was_capturing
