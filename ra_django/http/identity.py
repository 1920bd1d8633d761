"""The identity of a request. Each part is computed only when a rule needs it."""

from collections.abc import Sequence
from typing import override

from django.core.exceptions import SuspiciousOperation
from django.http import HttpHeaders, HttpRequest
from django.http.request import split_domain_port
from django.utils.functional import cached_property

from ra_django import compat
from ra_django.conf import get_config
from ra_django.http.body_fields import has_linear_codec
from ra_django.http.client_ip import get_ip_resolver
from ra_django.http.key_hashing import MAX_KEY_LENGTH, hash_key_value, hash_posted_field
from ra_django.http.negotiation import is_preflight, prefers_html
from ra_django.http.request_body import get_posted_values
from ra_django.http.urlconf import get_request_routes
from ra_django.http.user_identity import UserIdentity, create_user
from ra_django.log import log_failure
from ra_django.rules.client_keys import UNREADABLE_BODIES, ClientKey
from ra_django.rules.identity import LogFields, OversizedValueError, User
from ra_django.rules.keys import Key, KeyKind
from ra_django.rules.username_folding import MAX_FOLDED_LENGTH

# Servers accept less. Parsing this much takes under 10 ms.
MAX_QUERY_LENGTH = 65_536
_HOST_ATTRIBUTE = "ra_django_host"


def find_host(request: HttpRequest) -> str | None:
    """Return the host without its port, or None if Django responds to it with 400."""
    attributes = vars(request)
    if _HOST_ATTRIBUTE not in attributes:
        try:
            attributes[_HOST_ATTRIBUTE] = split_domain_port(request.get_host())[0]
        except SuspiciousOperation:
            attributes[_HOST_ATTRIBUTE] = None
    host: str | None = attributes[_HOST_ATTRIBUTE]
    return host


class UserFinder:
    """Finds a request's user. `contrib.users` has subclasses that know other packages."""

    def find_user(self, request: HttpRequest) -> User | None:
        """This may query the database."""
        return self.describe_principal(request, getattr(request, "user", None))

    def describe_principal(self, request: HttpRequest, principal: object) -> User | None:
        """Return the User for an object that is already loaded."""
        return create_user(principal)


class RequestIdentity(UserIdentity):
    is_remote = True
    can_delay = True

    def __init__(
        self, request: HttpRequest, user_finder: UserFinder, can_query_database: bool = True
    ) -> None:
        self.request = request
        self.can_query_database = can_query_database
        self._user_finder = user_finder
        self._client_ip = get_ip_resolver().resolve_ip(request)
        self.address = self._client_ip.address
        self.prefers_html = prefers_html(request)
        # Retry slots are for programs. A person who reloads must not queue behind themselves.
        self.can_reserve_retry = not self.prefers_html
        self.is_preflight = request.method == "OPTIONS" and is_preflight(request)

    @cached_property
    def cookies(self) -> dict[str, str]:  # type: ignore[override]
        return self.request.COOKIES

    @cached_property
    def is_ip_trusted(self) -> bool:  # type: ignore[override]
        return get_ip_resolver().is_ip_trusted(self.request, self._client_ip)

    @cached_property
    def user(self) -> User | None:  # type: ignore[override]
        try:
            return self._user_finder.find_user(self.request)
        except Exception as error:
            log_failure("user", "Could not look up a user; counting by address", error)
            self.is_user_unknown = True
            return None

    def get_loaded_user(self) -> User | None:
        """Return the user, but only if that needs no query."""
        if "user" in vars(self):
            return self.user
        principal = compat.get_loaded_user(self.request)
        if principal is None:
            return None
        return self._user_finder.describe_principal(self.request, principal)

    @override
    def get_request(self) -> HttpRequest:
        return self.request

    @override
    def get_log_fields(self) -> LogFields:
        request = self.request
        user = self.get_loaded_user()
        endpoint = get_request_routes(request).get_endpoint(request.path_info).route
        return LogFields(
            endpoint, self.address.text, user.name if user else "", request.method or ""
        )

    @override
    def get_hosts(self) -> Sequence[str] | None:
        host = find_host(self.request)
        return None if host is None else [host]

    @override
    def get_header_values(self, name: str) -> Sequence[str]:
        return [self.request.META.get(HttpHeaders.to_wsgi_name(name), "")]

    @override
    def get_query_values(self, name: str) -> Sequence[str] | None:
        query_length = len(self.request.META.get("QUERY_STRING", ""))
        if query_length > MAX_QUERY_LENGTH or not has_linear_codec(self.request.encoding):
            raise OversizedValueError
        try:
            return self.request.GET.getlist(name)
        except SuspiciousOperation:  # too many fields, to which Django responds with 400
            return None

    @override
    def get_hashed_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        try:
            if key.kind is KeyKind.POST:
                return self._hash_posted_values(key.name)
            value = self._read_key_value(key, rule_name)
        except OversizedValueError:
            return []
        except Exception as error:
            log_failure("key", f"Could not read the key {key}; counting by address", error)
            return []
        text = "" if value is None else str(value).strip()
        return hash_key_value(key.kind, text) if 0 < len(text) <= MAX_KEY_LENGTH else []

    def _hash_posted_values(self, field_name: str) -> list[ClientKey]:
        values = get_posted_values(self.request, field_name)
        if values is None or any(len(value) > MAX_FOLDED_LENGTH for value in values):
            return [UNREADABLE_BODIES]
        self.has_ambiguous_key |= len(set(values)) > 1
        return [key for value in values if value.strip() for key in hash_posted_field(value)]

    def _read_key_value(self, key: Key, rule_name: str) -> object:
        match key.kind:
            case KeyKind.HEADER:
                return self.get_header_values(key.name)[0]
            case KeyKind.GET:
                values = self.get_query_values(key.name)
                return values[-1] if values else None  # the one that a view reads
            case KeyKind.URL:
                match = get_request_routes(self.request).resolve_path(self.request.path_info)
                return match.kwargs.get(key.name) if match else None
            case KeyKind.CUSTOM:
                return get_config().keys[key.name](rule_name, self.request)
        return None


class CachedIdentity(RequestIdentity):
    """A request's identity as seen from another thread, which must run none of the site's code."""

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request, UserFinder())
        principal = compat.get_loaded_user(request)
        self.user = create_user(principal)
        self.is_user_unknown = principal is None

    @override
    def get_group_names(self) -> None:
        return None

    @override
    def evaluate_custom_condition(self, name: str) -> None:
        return None
