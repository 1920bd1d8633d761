"""django-ninja: runs an operation's authentication early, and only once.

It uses the private `_find_operation` and `_run_authentication`. Without either, the failure is
logged, and the request is counted by its address.
"""

import inspect
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import Any

from asgiref.sync import async_to_sync
from django.http import HttpRequest, HttpResponse
from django.urls import ResolverMatch
lazy from ninja.errors import AuthenticationError, HttpError
lazy from ninja.operation import AsyncOperation, Operation

from ra_django.contrib.early_authentication import authenticate_once, restore_authentication


@dataclass(frozen=True)
class _Outcome:
    auth: object = None
    error: Exception | None = None


def is_api_view(view: object) -> bool:
    return getattr(view, "__module__", "").startswith("ninja.")


def authenticate_request(match: ResolverMatch, request: HttpRequest) -> object:
    """Return what the operation of `match` sets as `request.auth`, or None."""
    if request.resolver_match and "auth" in vars(request):  # the operation has already run it
        return vars(request)["auth"]
    path_view = inspect.getclosurevars(inspect.unwrap(match.func)).nonlocals.get("self")
    operation = path_view._find_operation(request) if path_view else None
    if not (operation and operation.auth_callbacks):
        return None
    _install_replay()
    outcome = authenticate_once(request, operation, partial(_run_callbacks, match, operation))
    return outcome.auth if outcome else None


def _run_callbacks(match: ResolverMatch, operation: Any, request: HttpRequest) -> _Outcome:
    request.resolver_match = match
    if getattr(operation, "csrf_exempt", False):
        vars(request)["_ninja_csrf_exempt"] = True
    try:
        for callback in operation.auth_callbacks:
            auth = callback(request)
            if inspect.isawaitable(auth):
                auth = async_to_sync(_await_result)(auth)
            if auth:
                return _Outcome(auth=auth)
    except (AuthenticationError, HttpError) as error:
        return _Outcome(error=error)
    return _Outcome(error=AuthenticationError())


async def _await_result(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _apply_outcome(operation: Any, request: HttpRequest, outcome: _Outcome) -> HttpResponse | None:
    """Have the effect of `_run_authentication`, which returns a response only on failure."""
    if outcome.error:
        response: HttpResponse = operation.api.on_exception(request, outcome.error)
        return response
    vars(request)["auth"] = outcome.auth
    return None


@cache
def _install_replay() -> None:
    """Make django-ninja use the stored outcome, on requests that have one."""
    original_sync = Operation._run_authentication
    original_async = AsyncOperation._run_authentication

    @wraps(original_sync)
    def run_with_replay(operation: Any, request: HttpRequest) -> HttpResponse | None:
        if outcome := restore_authentication(request, operation):
            return _apply_outcome(operation, request, outcome)
        return original_sync(operation, request)

    @wraps(original_async)
    async def arun_with_replay(operation: Any, request: HttpRequest) -> HttpResponse | None:
        if outcome := restore_authentication(request, operation):
            return _apply_outcome(operation, request, outcome)
        return await original_async(operation, request)

    Operation._run_authentication = run_with_replay  # type: ignore[assignment, method-assign]
    AsyncOperation._run_authentication = arun_with_replay  # type: ignore[assignment, method-assign]
