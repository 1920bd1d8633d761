"""The middleware. `runtime/handler.py` has the steps, and `engine/policy.py` the decision."""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from asgiref.sync import iscoroutinefunction, markcoroutinefunction
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from ra_django.conf import get_config
from ra_django.contrib.ratelimit import get_ratelimit_hit
from ra_django.runtime import uwsgi
lazy from ra_django.contrib.users import VIEW_USER_FINDER
lazy from ra_django.login.attempts import find_refused_login
lazy from ra_django.runtime.factory import get_runtime
lazy from ra_django.runtime.handler import Integrations, RequestHandler
lazy from ra_django.runtime.runtime import Runtime
lazy from ra_django.stores.factory import preload_client_library


class RetryAfterMiddleware:
    sync_capable = True
    async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        self.get_response = get_response
        self._integrations = Integrations(
            user_finder=VIEW_USER_FINDER, get_ratelimit_hit=get_ratelimit_hit
        )
        self._is_async = iscoroutinefunction(get_response)
        if self._is_async:
            markcoroutinefunction(self)
        if get_config().has_sign_in_guard:  # otherwise the hook would be a wasted call
            self.process_template_response = (
                self._askip_refused_login_page if self._is_async else self._skip_refused_login_page
            )
        # Every command imports this module for the system checks, so its imports are lazy. A
        # server resolves them here, before it forks or serves a request.
        import_module("ra_django.runtime.factory")
        preload_client_library(get_config())
        uwsgi.warn_if_threads_disabled()

    def __call__(self, request: HttpRequest) -> HttpResponseBase | Awaitable[HttpResponseBase]:
        runtime = get_runtime()
        if request in runtime.inflight.start_times:  # MIDDLEWARE lists this class twice
            return self.get_response(request)  # type: ignore[no-any-return]
        if self._is_async:
            return self._ahandle_request(runtime, request)
        handler = RequestHandler(runtime, self._integrations, request)
        try:
            response = handler.admit_request()
            if response is None:
                response = handler.process_response(self.get_response(request))
        except BaseException:
            handler.abort_request()
            raise
        return handler.finish_request(response)

    async def _ahandle_request(self, runtime: Runtime, request: HttpRequest) -> HttpResponseBase:
        handler = RequestHandler(runtime, self._integrations, request)
        try:
            response = await handler.aadmit_request()
            if response is None:
                response = await handler.aprocess_response(await self.get_response(request))
        except BaseException:
            await handler.aabort_request()
            raise
        return await handler.afinish_request(response)

    def _skip_refused_login_page(
        self, request: HttpRequest, response: HttpResponse
    ) -> HttpResponse:
        """Prevent rendering a form that our refusal replaces, which is two thirds of the cost."""
        if find_refused_login(request):
            response.content = b""  # this marks a TemplateResponse as rendered
        return response

    async def _askip_refused_login_page(
        self, request: HttpRequest, response: HttpResponse
    ) -> HttpResponse:
        return self._skip_refused_login_page(request, response)
