"""The identity of a client that is passed to the Python API as text, a user or a request."""

from collections.abc import Sequence
from typing import Any, override
from uuid import UUID

from django.http import HttpHeaders, HttpRequest

from ra_django.contrib.users import VIEW_USER_FINDER, SessionUserFinder
from ra_django.http.client_ip import get_ip_resolver
from ra_django.http.identity import RequestIdentity
from ra_django.http.key_hashing import hash_key_value
from ra_django.http.user_identity import UserIdentity, create_user
from ra_django.models.overrides import get_users_by_client_key
from ra_django.rules.addresses import Address
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.identity import ClientIdentity, LogFields, User
from ra_django.rules.keys import Key, KeyKind

# Text, a number, a user, Django's request or DRF's. They are told apart by their attributes.
type NamedClient = Any

_USER_KEY_KINDS = (KeyKind.USER, KeyKind.USER_OR_IP)
_ADDRESS_KEY_KINDS = (KeyKind.IP, KeyKind.NETWORK, KeyKind.USER_OR_IP)
_KEY_KINDS_ACCEPTING_USERS = (*_USER_KEY_KINDS, KeyKind.CODE, KeyKind.ALL)
_KEY_KINDS_REJECTING_TEXT = (*_ADDRESS_KEY_KINDS, KeyKind.USER, KeyKind.COMPOSITE)


class _NamedIdentity(UserIdentity):
    """A user, or a `value` for the limit's `key`."""

    def __init__(
        self,
        key: Key,
        *,
        value: str = "",
        address: Address | None = None,
        user: User | None = None,
        can_query_database: bool,
    ) -> None:
        super().__init__(
            address=address or _NO_ADDRESS, user=user, can_query_database=can_query_database
        )
        self._key = key
        self._value = value

    @override
    def get_request(self) -> HttpRequest | None:
        """For a header's value, return a request with it, so that PLAN can look up the key."""
        if self._key.kind is not KeyKind.HEADER:
            return None
        request = HttpRequest()
        request.META[HttpHeaders.to_wsgi_name(self._key.name)] = self._value
        return request

    @override
    def get_hashed_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        return hash_key_value(key.kind, self._value) if self._value else ()

    @override
    def get_hosts(self) -> Sequence[str]:
        return [self._value.lower()] if self._value else ()

    @override
    def get_log_fields(self) -> LogFields:
        log_fields = super().get_log_fields()
        log_fields.endpoint = "(code)"
        return log_fields


class _AuthenticatedUserFinder(SessionUserFinder):
    """Returns the user that DRF has already authenticated."""

    def __init__(self, principal: object) -> None:
        self._principal = principal

    @override
    def find_user(self, request: HttpRequest) -> User | None:
        return self.describe_principal(request, self._principal)


_NO_ADDRESS = Address()


def may_load_user(limit: RateLimitRule, client: NamedClient) -> bool:
    """Return whether `create_identity` may query the database, as for a lazy `request.user`."""
    client_type = type(client)  # isinstance() would evaluate a lazy object
    if issubclass(client_type, str | int):
        return limit.key.kind in _USER_KEY_KINDS
    return not issubclass(client_type, HttpRequest)


def create_identity(
    limit: RateLimitRule, client: NamedClient, *, can_query_database: bool
) -> ClientIdentity:
    """Raise ValueError if `client` cannot be counted under the limit's key."""
    if hasattr(client, "META"):
        return _create_request_identity(client, can_query_database=can_query_database)
    key = limit.key
    if key.kind in _USER_KEY_KINDS and isinstance(client, str | int | UUID):
        user_key = ClientKey.from_value(ClientKind.USER, client)
        client = get_users_by_client_key([user_key]).get(user_key, client)
        if key.kind is KeyKind.USER and not hasattr(client, "is_authenticated"):
            # The value is left out, because it may be a secret that was passed by mistake.
            raise ValueError(
                f"The limit {limit.name!r} has the key user, and no user has the primary key that "
                "was passed as client. Pass a user, its primary key or a request."
            )
    if hasattr(client, "is_authenticated"):
        user = create_user(client)
        if user and key.kind in _KEY_KINDS_ACCEPTING_USERS:
            return _NamedIdentity(key, user=user, can_query_database=can_query_database)
    elif isinstance(client, str | int) and (value := str(client).strip()):
        address = get_ip_resolver().parse_address(value) if key.kind in _ADDRESS_KEY_KINDS else None
        if (address and address.text) or key.kind not in _KEY_KINDS_REJECTING_TEXT:
            return _NamedIdentity(
                key, value=value, address=address, can_query_database=can_query_database
            )
    raise ValueError(
        f"The limit {limit.name!r} has the key {key}, which cannot be read from this "
        f"{client.__class__.__name__}. Pass a value for that key, or a request, as client."
    )


def _create_request_identity(request: Any, *, can_query_database: bool) -> RequestIdentity:
    django_request = getattr(request, "_request", request)  # unwraps DRF's Request
    principal = None if request is django_request else request.user
    user_finder = VIEW_USER_FINDER if principal is None else _AuthenticatedUserFinder(principal)
    identity = RequestIdentity(django_request, user_finder, can_query_database)
    identity.can_reserve_retry = False  # the caller may never retry
    return identity
