"""A stream that breaks before its first byte is not a success, although its status was 200."""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponseBase, StreamingHttpResponse

from ra_django.engine.decision import Decision
from ra_django.engine.rate_limits import refund_success, select_presumed_successes
from ra_django.runtime.runtime import Runtime


def refund_if_stream_breaks(
    request: HttpRequest, response: HttpResponseBase, decision: Decision, runtime: Runtime
) -> None:
    successes = select_presumed_successes(decision.results)
    # Wrapping a file would stop the server from using sendfile.
    is_file = getattr(response, "file_to_stream", None) is not None
    if not successes or is_file or not isinstance(response, StreamingHttpResponse):
        return
    refund = partial(refund_success, successes, runtime.store)
    # Django reads an iterator of the other kind to its end before it sends any of it.
    is_buffered = response.is_async != isinstance(request, ASGIRequest)
    chunks = response.streaming_content
    if isinstance(chunks, AsyncIterator):
        response.streaming_content = _awatch_chunks(
            chunks, refund, runtime, is_buffered=is_buffered
        )
    else:
        response.streaming_content = _watch_chunks(chunks, refund, is_buffered=is_buffered)


def _watch_chunks(
    chunks: Iterator[bytes], refund: Callable[[], object], *, is_buffered: bool
) -> Iterator[bytes]:
    has_content = False
    try:
        for chunk in chunks:
            has_content |= bool(chunk)
            yield chunk
    except BaseException:
        if is_buffered or not has_content:
            refund()
        raise


async def _awatch_chunks(
    chunks: AsyncIterator[bytes],
    refund: Callable[[], object],
    runtime: Runtime,
    *,
    is_buffered: bool,
) -> AsyncIterator[bytes]:
    has_content = False
    try:
        async for chunk in chunks:
            has_content |= bool(chunk)
            yield chunk
    except BaseException:
        if is_buffered or not has_content:
            await runtime.run_store_operation(refund)
        raise
