"""Finds a request's user, with what is known of django-tenants, DRF and django-ninja."""

from dataclasses import replace
from typing import override

from django.http import HttpRequest

from ra_django.contrib import drf, ninja, tenants
from ra_django.http.identity import UserFinder
from ra_django.http.urlconf import get_request_routes
from ra_django.rules.client_keys import ClientKey
from ra_django.rules.identity import User


class SessionUserFinder(UserFinder):
    """Finds `request.user`, qualified by the tenant if each tenant has its own users."""

    @override
    def describe_principal(self, request: HttpRequest, principal: object) -> User | None:
        user = super().describe_principal(request, principal)
        if user and (schema := tenants.get_user_schema(request)):
            client_key = ClientKey(f"{user.client_key}@{schema}")
            return replace(user, client_key=client_key, name=f"{user.name}@{schema}")
        return user


class ViewUserFinder(SessionUserFinder):
    """Finds the user that the view will see. An API view has authenticators of its own."""

    @override
    def find_user(self, request: HttpRequest) -> User | None:
        principal = _authenticate_for_api_view(request)
        if principal is None:
            return super().find_user(request)
        user = self.describe_principal(request, principal)
        is_basic = request.META.get("HTTP_AUTHORIZATION", "").lstrip()[:5].lower() == "basic"
        if user and is_basic:
            # A wrong password also reads the session, so both responses have the same Vary header.
            user.is_password_authenticated = user != super().find_user(request)
        return user


class DefaultApiUserFinder(SessionUserFinder):
    """Finds the user by DRF's default authenticators, when there is no API view to ask."""

    @override
    def find_user(self, request: HttpRequest) -> User | None:
        if principal := drf.authenticate_with_defaults(request):
            return self.describe_principal(request, principal)
        return super().find_user(request)


SESSION_USER_FINDER = SessionUserFinder()
VIEW_USER_FINDER = ViewUserFinder()
DEFAULT_API_USER_FINDER = DefaultApiUserFinder()


def _authenticate_for_api_view(request: HttpRequest) -> object:
    """Return None if the view is not an API view, or if it will not authenticate the request."""
    routes = get_request_routes(request)
    view = routes.get_endpoint(request.path_info).view
    for framework in (drf, ninja):
        if framework.is_api_view(view) and (match := routes.resolve_path(request.path_info)):
            return framework.authenticate_request(match, request)
    return None
