"""Client keys: the identifiers under which requests are counted, logged and overridden."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Self

from django.utils.translation import gettext as _

_PART_SEPARATOR = " + "
_DISPLAYED_HASH_LENGTH = 8


class ClientKind(StrEnum):
    """The prefix of a client key."""

    IP = "ip"  # an address or a network
    USER = "user"  # a primary key
    HOST = "host"
    API_KEY = "key"  # the hash of a header, of a key function's result, or of a value from code
    FIELD = "field"  # the hash of a query, body or URL argument
    ACCOUNT = "account"  # the hash of the username in a password check
    DEVICE = "device"  # "USER_PK.NONCE" of a browser that has logged in to an account
    ALL = "all"  # has no value
    UNREADABLE = "unreadable"  # has no value


HASHED_CLIENT_KINDS = (ClientKind.API_KEY, ClientKind.FIELD, ClientKind.ACCOUNT)


class ClientKey(str):
    """A client's identifier, such as `ip:192.0.2.7` or the composite `host:a.example + user:7`.

    It subclasses `str` because that text is its stored form, in counter names, overrides and the
    log. Only this class knows the syntax.
    """

    __slots__ = ()

    @classmethod
    def from_value(cls, kind: ClientKind, value: object) -> Self:
        return cls(f"{kind}:{value}")

    @classmethod
    def from_parts(cls, parts: Iterable[str]) -> Self:
        return cls(_PART_SEPARATOR.join(parts))

    @property
    def kind(self) -> str:
        """The ClientKind value of the first part. A stored key may have an unknown one."""
        return self.partition(":")[0]

    @property
    def value(self) -> str:
        return self.partition(":")[2]

    @property
    def is_composite(self) -> bool:
        return _PART_SEPARATOR in self

    @property
    def parts(self) -> list[ClientKey]:
        return [ClientKey(part) for part in self.split(_PART_SEPARATOR)]

    @property
    def is_hashed(self) -> bool:
        return self.kind in HASHED_CLIENT_KINDS

    def find_part(self, *kinds: ClientKind) -> ClientKey | None:
        """Return the last part that has one of `kinds`."""
        return next((part for part in reversed(self.parts) if part.kind in kinds), None)

    def with_device(self, user_pk: str, nonce: str) -> ClientKey:
        """Return this account key, narrowed to one known device."""
        device = ClientKey.from_value(ClientKind.DEVICE, f"{user_pk}.{nonce}")
        return ClientKey.from_parts([self, device])

    def get_all_devices_key(self) -> ClientKey | None:
        """Return the key that all devices of the account share, or None if this has no device."""
        if not (self.is_composite and self.find_part(ClientKind.DEVICE)):
            return None
        return ClientKey(self.rpartition(".")[0])


# The one client of a rule with the key `all`.
ALL_CLIENTS = ClientKey(ClientKind.ALL)
# Requests with an unreadable body share one quota, since their field could have any value.
UNREADABLE_BODIES = ClientKey(ClientKind.UNREADABLE)


def describe_client(client_key: str, username: str = "") -> str:
    """Return the label that operators see. `username` replaces a user's or an account's id."""
    labels = (_describe_part(part, username) for part in ClientKey(client_key).parts)
    return _PART_SEPARATOR.join(labels)


def _describe_part(part: ClientKey, username: str) -> str:
    short_hash = f"{part.value[:_DISPLAYED_HASH_LENGTH]}…"
    match part.kind:
        case ClientKind.USER:
            return username or _("user %s") % part.value
        case ClientKind.ACCOUNT:
            return _("account %s") % (username or short_hash)
        case ClientKind.API_KEY:
            return _("key %s") % short_hash
        case ClientKind.FIELD:
            return _("field %s") % short_hash
        case ClientKind.DEVICE:
            return _("known device")
        case ClientKind.ALL:
            return _("everybody")
        case ClientKind.UNREADABLE:
            return _("bodies that cannot be read")
    return part.value or str(part) or _("Others (folded)")
