"""The sender of a request, as conditions, keys, plans and the policy see it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

from ra_django.rules.addresses import Address
from ra_django.rules.client_keys import ALL_CLIENTS, ClientKey, ClientKind
from ra_django.rules.keys import Key, KeyKind


class OversizedValueError(Exception):
    """Reading or matching a part of the request would take too long."""


@dataclass(slots=True, kw_only=True)
class User:
    client_key: ClientKey
    name: str = ""
    is_staff: bool = False
    principal: object = None  # the site's own user object, or what an API's authentication gave
    is_password_authenticated: bool = False  # by a password in this request, as with Basic


@dataclass(slots=True)
class LogFields:
    """What the refusal log stores about a request."""

    endpoint: str
    ip_address: str
    username: str
    method: str


@dataclass(kw_only=True)
class ClientIdentity:
    """An identity made of plain values. Subclasses derive them lazily, as from a request.

    A method that returns None could not find its answer, for example with the database down.
    """

    address: Address = field(default_factory=Address)
    user: User | None = None
    hashed_keys: Mapping[KeyKind, Sequence[ClientKey]] = field(default_factory=dict)
    cookies: Mapping[str, str] = field(default_factory=dict)
    is_remote: bool = False  # it connected from an address, even if that address is unknown
    is_ip_trusted: bool = True  # the address is reliable enough to grant an exemption
    is_preflight: bool = False
    can_reserve_retry: bool = False  # if refused, it may be assigned a retry slot
    can_delay: bool = False  # it may be delayed briefly if it arrives just before its slot
    can_query_database: bool = True  # False while a query would wait on a failing database
    is_user_unknown: bool = False  # looking up the user failed
    has_ambiguous_key: bool = False  # it sent several values for a key, so none is trusted
    queue_seconds: float | None = None  # how long it waited for a worker, if that is known
    backlog_seconds: float = 0  # how long it would then wait behind the worker's other requests
    lacks_database_connection: bool = False  # the database would refuse its view a connection

    def get_total_queue_time(self) -> float | None:
        return None if self.queue_seconds is None else self.queue_seconds + self.backlog_seconds

    def get_client_keys(self, key: Key, rule_name: str) -> tuple[ClientKey, ...]:
        """Return what it is counted as under `key`, which is its address if it lacks the key.

        There are several while SECRET_KEY is being rotated, or if it sent several values.
        """
        if key.parts:
            alternatives = [self.get_client_keys(part, rule_name) for part in key.parts]
            return tuple(map(ClientKey.from_parts, product(*alternatives)))
        return tuple(self._find_client_keys(key, rule_name)) or (self.address.client_key,)

    def _find_client_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        match key.kind:
            case KeyKind.USER | KeyKind.USER_OR_IP:
                return [self.user.client_key] if self.user else []
            case KeyKind.CODE if self.user:
                return [self.user.client_key]
            case KeyKind.ALL:
                return [ALL_CLIENTS]
            case KeyKind.IP:
                return [self.address.client_key]
            case KeyKind.NETWORK:
                return [self.address.network_key]
            case KeyKind.HOST:
                hosts = self.get_hosts() or ()
                return [ClientKey.from_value(ClientKind.HOST, host) for host in hosts]
        return self.get_hashed_keys(key, rule_name)

    def get_hashed_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        """Return the hashes of its value for `key`, or nothing if it has no such value."""
        return self.hashed_keys.get(key.kind, ())

    def get_hosts(self) -> Sequence[str] | None:
        """Return the requested host as a sequence of one, or nothing outside a request."""
        return ()

    def get_header_values(self, name: str) -> Sequence[str] | None:
        return ()

    def get_query_values(self, name: str) -> Sequence[str] | None:
        return ()

    def get_group_names(self) -> Sequence[str] | None:
        return ()

    def get_plan_names(self) -> Sequence[str] | None:
        return ()

    def evaluate_custom_condition(self, name: str) -> bool | None:
        """Call the function that the CONDITIONS setting has under `name`."""
        return None

    def get_log_fields(self) -> LogFields:
        username = self.user.name if self.user else ""
        return LogFields(endpoint="", ip_address=self.address.text, username=username, method="")
