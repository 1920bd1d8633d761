"""An identity that asks the site's own models and functions about its user."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, override

from django.db.models import Model
from django.http import HttpRequest
from django.utils.functional import cached_property

# Importing it loads models, and the site may not have django.contrib.auth installed.
lazy from django.contrib.auth.models import AnonymousUser

from ra_django.conf import get_config
from ra_django.http.key_hashing import hash_api_key
from ra_django.log import log_failure
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.identity import ClientIdentity, User
from ra_django.rules.normalization import normalize_text


def create_user(principal: Any) -> User | None:
    """Describe a Django user, or whatever an API's authentication returned. None is anonymous."""
    if not hasattr(principal, "is_authenticated"):
        principal = getattr(principal, "user", None) or principal  # such as a token's owner
    if hasattr(principal, "is_authenticated"):
        return _create_django_user(principal) if principal.is_authenticated else None
    # django-ninja lets authentication return anything, often the secret token itself.
    if isinstance(principal, Model):
        identifier = f"{principal._meta.label}:{principal.pk}"
    elif isinstance(principal, str | int | dict) and not isinstance(principal, bool):
        identifier = str(principal)
    else:
        return None
    return User(client_key=hash_api_key(identifier)[0], principal=principal)


def _create_django_user(principal: Any) -> User:
    username = principal.get_username() if hasattr(principal, "get_username") else ""
    is_staff = getattr(principal, "is_staff", False) or getattr(principal, "is_superuser", False)
    identifier = getattr(principal, "pk", None) or username or principal
    return User(
        client_key=ClientKey.from_value(ClientKind.USER, identifier),
        name=str(username),
        is_staff=bool(is_staff and getattr(principal, "is_active", True)),
        principal=principal,
    )


@dataclass(frozen=True, slots=True)
class _FunctionResult:
    value: object


class UserIdentity(ClientIdentity):
    def get_request(self) -> HttpRequest | None:
        """Return the request to pass to the site's functions."""
        return None

    @override
    def get_group_names(self) -> Sequence[str] | None:
        try:
            return self._group_names
        except Exception as error:
            log_failure("condition", "Could not load the user's groups", error)
            return None

    @override
    def evaluate_custom_condition(self, name: str) -> bool | None:
        result = self._call_site_function(get_config().conditions[name], f"The condition {name}")
        return None if result is None else bool(result.value)

    @override
    def get_plan_names(self) -> Sequence[str] | None:
        plan_function = get_config().plan
        if plan_function is None:
            return self.get_group_names()
        result = self._call_site_function(plan_function, "The PLAN function")
        if result is None:
            return None
        return [] if result.value is None else [str(result.value)]

    @cached_property
    def _group_names(self) -> list[str] | None:
        groups = getattr(self.user.principal, "groups", None) if self.user else None
        if groups is None:
            return None if self.is_user_unknown else []
        return [normalize_text(name) for name in groups.values_list("name", flat=True)]

    def _call_site_function(
        self, function: Callable[[Any, Any], object], description: str
    ) -> _FunctionResult | None:
        """Call `function(request, user)`. Return None if it raises, or the user is unknown."""
        try:
            principal = self.user.principal if self.user else AnonymousUser()
            if self.is_user_unknown:
                return None
            return _FunctionResult(function(self.get_request(), principal))
        except Exception as error:
            log_failure("condition", f"{description} failed", error)
            return None
