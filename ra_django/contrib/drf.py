"""Django REST framework: runs a view's authenticators early, and only once.

It wraps the private `Request._authenticate`. Without that, authenticators would run twice.
"""

import sys
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from typing import Any

from django.http import HttpRequest
from django.urls import ResolverMatch
lazy from rest_framework.authentication import SessionAuthentication
lazy from rest_framework.exceptions import APIException
lazy from rest_framework.request import Request

from ra_django.contrib.early_authentication import (
    authenticate_once,
    get_new_attributes,
    restore_authentication,
)


@dataclass(frozen=True)
class _RecordedCall:
    """One authenticator's result. It takes that authenticator's place when the view runs."""

    authenticator: object
    user_and_auth: tuple[object, object] | None = None
    error: Exception | None = None

    def authenticate(self, request: object) -> tuple[object, object] | None:
        if self.error:
            raise self.error
        return self.user_and_auth


@dataclass
class _Outcome:
    authenticator_types: list[type]
    user: object = None
    calls_by_index: dict[int, _RecordedCall] = field(default_factory=dict)
    new_attributes: dict[str, object] = field(default_factory=dict)  # of DRF's Request


def is_api_view(view: object) -> bool:
    return hasattr(getattr(view, "cls", None), "get_authenticators")


def authenticate_request(match: ResolverMatch, request: HttpRequest) -> object:
    """Return the user that the view of `match` authenticates, or None."""
    if request.resolver_match and "auth" in vars(request):  # the view has already done so
        return request.user
    _install_replay()
    view_class = match.func.cls  # type: ignore[attr-defined]
    outcome = authenticate_once(request, view_class, partial(_run_authenticators, match))
    return outcome.user if outcome else None


def authenticate_with_defaults(request: HttpRequest) -> object:
    """Return the user by DEFAULT_AUTHENTICATION_CLASSES, or None if the site does not use DRF."""
    views_module = sys.modules.get("rest_framework.views")
    if views_module is None:
        return None
    return authenticate_request(ResolverMatch(views_module.APIView.as_view(), (), {}), request)


def _run_authenticators(match: ResolverMatch, request: HttpRequest) -> _Outcome:
    """Call the view's authenticators in order, as DRF does, until one succeeds or raises."""
    drf_request = _create_drf_request(match, request)
    attributes_before = dict(vars(drf_request))
    outcome = _Outcome([type(authenticator) for authenticator in drf_request.authenticators])
    for index, authenticator in enumerate(drf_request.authenticators):
        if isinstance(authenticator, SessionAuthentication):
            # Left for the view to call, because a failed CSRF check would make the user anonymous.
            user = getattr(request, "user", None)
            if user and user.is_active:
                outcome.user = user
                break
            continue
        try:
            call = _RecordedCall(authenticator, authenticator.authenticate(drf_request))
        except APIException as error:
            call = _RecordedCall(authenticator, error=error)
        outcome.calls_by_index[index] = call
        if call.user_and_auth:
            outcome.user, _auth = call.user_and_auth
        if call.user_and_auth or call.error:
            break
    outcome.new_attributes = get_new_attributes(drf_request, attributes_before)
    return outcome


def _create_drf_request(match: ResolverMatch, request: HttpRequest) -> Any:
    """Set up the view as its `dispatch` would, and return its Request."""
    view_function: Any = match.func
    view = view_function.cls(**view_function.initkwargs)
    view.action_map = getattr(view_function, "actions", {})
    view.args = match.args
    view.kwargs = match.kwargs
    view.request = request
    request.resolver_match = match
    view.request = view.initialize_request(request, *match.args, **match.kwargs)
    return view.request


@cache
def _install_replay() -> None:
    """Make DRF use the recorded calls, on requests that have them."""
    original_authenticate = Request._authenticate

    @wraps(original_authenticate)
    def authenticate_with_replay(drf_request: Any) -> None:
        authenticators = drf_request.authenticators
        view_class = type(drf_request.parser_context.get("view"))
        outcome: _Outcome | None = restore_authentication(drf_request._request, view_class)
        if outcome is None or outcome.authenticator_types != list(map(type, authenticators)):
            original_authenticate(drf_request)
            return
        vars(drf_request).update(outcome.new_attributes)
        drf_request.authenticators = [
            outcome.calls_by_index.get(index, authenticator)
            for index, authenticator in enumerate(authenticators)
        ]
        try:
            original_authenticate(drf_request)
        finally:
            drf_request.authenticators = authenticators
        if isinstance(drf_request._authenticator, _RecordedCall):
            drf_request._authenticator = drf_request._authenticator.authenticator

    Request._authenticate = authenticate_with_replay
