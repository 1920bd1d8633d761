"""Runs an API view's authenticators before the view, and keeps their outcome for it.

A rule may need the user before DRF or django-ninja has authenticated the request. The view then
reuses our outcome, since a second run would reject a one-time token.
"""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.http import HttpRequest

from ra_django import compat
from ra_django.http.request_body import read_body
from ra_django.login.attempts import release_login_leases_on_exit

_REQUEST_ATTRIBUTE = "ra_django_early_authentication"
# Request attributes that a later middleware may set, and on which an authenticator may depend.
_CONTEXT_ATTRIBUTES = ("user", "tenant", "site", "urlconf")


class _OmittedBody(io.RawIOBase):
    """Replaces a body that is too large to copy, and records whether anything read it."""

    was_read = False

    def readinto(self, buffer: Any) -> int:
        self.was_read = True
        return 0


@dataclass(frozen=True)
class _AuthenticationInputs:
    """What authenticators depend on. If it changes before the view, they run again."""

    view: object
    method: str | None
    path: str
    headers: dict[str, object]
    context_ids: list[int]

    @classmethod
    def from_request(cls, request: HttpRequest, view: object) -> _AuthenticationInputs:
        return cls(
            view=view,
            method=request.method,
            path=request.path_info,
            headers={
                name: value
                for name, value in request.META.items()
                if name.startswith(("HTTP_", "REMOTE_", "QUERY_STRING"))
            },
            context_ids=[id(getattr(request, name, None)) for name in _CONTEXT_ATTRIBUTES],
        )


@dataclass(frozen=True)
class _EarlyAuthentication[T]:
    inputs: _AuthenticationInputs
    outcome: T
    new_attributes: dict[str, object] = field(default_factory=dict)
    new_meta: dict[str, object] = field(default_factory=dict)


def authenticate_once[T](
    request: HttpRequest, view: object, run_authenticators: Callable[[HttpRequest], T]
) -> T | None:
    """Return `run_authenticators(copy_of_request)`, or the outcome of an earlier call.

    `view` identifies the view or operation. Return None if the body is too large for Django.
    """
    inputs = _AuthenticationInputs.from_request(request, view)
    stored: _EarlyAuthentication[T] | None = getattr(request, _REQUEST_ATTRIBUTE, None)
    if stored and stored.inputs == inputs:
        return stored.outcome

    omitted_body = _OmittedBody()
    body = read_body(request)
    if body is None:
        request_copy = compat.copy_request_with_stream(request, omitted_body)
    else:
        request_copy = compat.copy_request_with_body(request, body)
    attributes_before = dict(vars(request_copy))
    meta_before = dict(request_copy.META)
    try:
        with release_login_leases_on_exit():
            outcome = run_authenticators(request_copy)
    except SuspiciousOperation:
        return None
    # An outcome that depends on the omitted body, such as a signature check, is not the view's.
    if not omitted_body.was_read:
        stored = _EarlyAuthentication(
            inputs=inputs,
            outcome=outcome,
            new_attributes=get_new_attributes(request_copy, attributes_before),
            new_meta=_get_changed_items(request_copy.META, meta_before),
        )
        setattr(request, _REQUEST_ATTRIBUTE, stored)
    return outcome


def restore_authentication(request: HttpRequest, view: object) -> Any:
    """Return the stored outcome, and apply the authenticators' changes to `request`.

    Return None if there is no outcome for this view, or if its inputs have changed since.
    """
    stored = getattr(request, _REQUEST_ATTRIBUTE, None)
    if stored is None or stored.inputs != _AuthenticationInputs.from_request(request, view):
        return None
    vars(request).update(stored.new_attributes)
    request.META.update(stored.new_meta)
    return stored.outcome


def get_new_attributes(instance: object, before: Mapping[str, object]) -> dict[str, object]:
    """Return the public attributes that were set since `before`, except cached properties."""
    return {
        name: value
        for name, value in _get_changed_items(vars(instance), before).items()
        if not (name.startswith("_") or name == "resolver_match" or hasattr(type(instance), name))
    }


def _get_changed_items(
    after: Mapping[str, object], before: Mapping[str, object]
) -> dict[str, object]:
    return {
        key: value for key, value in after.items() if key not in before or before[key] is not value
    }
