import os
import time
from importlib import import_module

from asgiref.sync import iscoroutinefunction
from django.conf import settings
from django.http import HttpResponse
from django.utils.decorators import sync_and_async_middleware


@sync_and_async_middleware
def add_timing_headers(get_response):
    """Report the worker's process ID, and the seconds spent in our middleware and the view."""
    # Otherwise Django would import the URLconf during the first request, and we would time that.
    import_module(settings.ROOT_URLCONF)

    def add_headers(response, started_at):
        response["X-Worker"] = os.getpid()
        response["X-Duration"] = f"{time.monotonic() - started_at:.4f}"
        return response

    async def handle_async_request(request):
        started_at = time.monotonic()
        return add_headers(await get_response(request), started_at)

    def handle_request(request):
        started_at = time.monotonic()
        return add_headers(get_response(request), started_at)

    return handle_async_request if iscoroutinefunction(get_response) else handle_request


def add_strict_csp(get_response):
    def handle_request(request):
        response = get_response(request)
        response.setdefault("Content-Security-Policy", "default-src 'self'")
        return response

    return handle_request


def load_user_eagerly(get_response):
    def handle_request(request):
        request.user_id = request.user.pk
        return get_response(request)

    return handle_request


def replace_response(get_response):
    return lambda request: HttpResponse(status=get_response(request).status_code)
