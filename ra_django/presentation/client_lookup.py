"""Resolves what an operator types (address, network, username or API key) to a client."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Self

from django.conf import settings
from django.contrib.auth import get_user_model
from django.contrib.auth.base_user import AbstractBaseUser
from django.core.exceptions import FieldError, ValidationError
from django.db import router
from django.db.models import Q, QuerySet
from django.utils.translation import gettext as _

from ra_django.http.client_ip import get_ip_resolver
from ra_django.http.key_hashing import hash_account, hash_api_key, hash_posted_field
from ra_django.models import ClientOverride, ThrottledRequest
from ra_django.models.overrides import get_users_by_client_key
from ra_django.rules.addresses import Address, Network, NetworkIndex, parse_network
from ra_django.rules.client_keys import (
    ALL_CLIENTS,
    UNREADABLE_BODIES,
    ClientKey,
    ClientKind,
    describe_client,
)
from ra_django.rules.normalization import normalize_text, strip_quotes
from ra_django.rules.overrides import parse_client_key

# Bounds on the work for one client.
MAX_COMPOSITE_KEYS = 50
MAX_NETWORK_ADDRESSES = 500
MAX_RECENT_REFUSALS = 200
MAX_RECENT_ADDRESSES = 3
MAX_RELATED_KEYS = 8
# Text as it is copied from a message: "192.0.2.7.", "@ann" or "Ann <ann@example.com>".
_COPIED_TEXT_PATTERN = re.compile(r"^(\d+(?:\.\d+){3})[.,;]$|^@(\w+)$|^[^<]*<([^<>@]+@[^<>]+)>$")


def find_user(username: str) -> AbstractBaseUser:
    """Return the only user with this username or email address, or raise ValidationError."""
    user_model = get_user_model()
    username = username.strip()
    lookups = [user_model.USERNAME_FIELD, f"{user_model.USERNAME_FIELD}__iexact"]
    if "@" in username:
        lookups.append(f"{user_model.get_email_field_name()}__iexact")
    for lookup in lookups:
        # A custom user model may lack the field, or have one that is not text.
        with suppress(ValueError, ValidationError, FieldError):
            users = user_model._default_manager.filter(**{lookup: username})[:2]
            if len(users) == 1:
                return users[0]
    raise ValidationError(_("No single user is named “%(name)s”."), params={"name": username})


def strip_header_name(text: str) -> str:
    """Return the value of a pasted header line: "X-Api-Key: abc" gives "abc"."""
    return strip_quotes(re.sub(r"^[\w-]+:\s+", "", strip_quotes(text)))


def _get_refusal_log() -> QuerySet[ThrottledRequest]:
    return ThrottledRequest.objects.using(router.db_for_write(ThrottledRequest))


def _parse_network_key(client_key: str) -> Network | None:
    key = ClientKey(client_key)
    if key.kind == ClientKind.IP:
        with suppress(ValidationError):
            return parse_network(key.value)
    return None


def _overlaps_any_network(stored_client: str, networks: list[Network]) -> bool:
    """`stored_client` is an override's, which code may have saved without the `ip:` prefix."""
    try:
        other = _parse_network_key(stored_client) or parse_network(stored_client)
    except ValidationError:
        return False
    return any(network.version == other.version and network.overlaps(other) for network in networks)


class ClientProfile:
    """One client, with every client key under which it may be counted.

    `lookup_id` is a client key, or several joined by commas. It holds no secret, so it can be
    part of a URL. `is_ip_trusted` says whether the client's address can earn an exemption.
    """

    def __init__(self, lookup_id: str, *, is_ip_trusted: bool = True) -> None:
        self.lookup_id = lookup_id
        self.is_ip_trusted = is_ip_trusted
        self.client_keys = list(dict.fromkeys(lookup_id.split(",")))
        first_key = self.client_keys[0]
        self.user = get_users_by_client_key([first_key]).get(first_key)
        if self.user:
            for login in (str(self.user.get_username()), getattr(self.user, "email", "")):
                if login:
                    self.client_keys.extend(hash_account(login))
                    self.client_keys.extend(hash_posted_field(login))

    @classmethod
    def from_search_text(cls, text: str) -> Self:
        """Look up `text`. Unless it is an address, user or host, it may be secret and is hashed."""
        text = _COPIED_TEXT_PATTERN.sub(r"\1\2\3", strip_quotes(normalize_text(text)))
        if "/" not in text:
            address = get_ip_resolver().parse_address(text)
            if address.text:
                return cls(address.client_key)
        if (
            text in (ALL_CLIENTS, UNREADABLE_BODIES)
            or _get_refusal_log().filter(client=text).exists()
        ):
            return cls(text)
        with suppress(ValidationError):
            return cls(parse_client_key(text))
        with suppress(ValidationError):
            return cls(ClientKey.from_value(ClientKind.USER, find_user(text).pk))
        host = text.lower()
        host_key = ClientKey.from_value(ClientKind.HOST, host)
        if host in settings.ALLOWED_HOSTS or _get_refusal_log().filter(client=host_key).exists():
            return cls(host_key)
        hashed_keys = [
            *hash_api_key(strip_header_name(text)),
            *hash_account(text),
            *hash_posted_field(text),
        ]
        return cls(",".join(hashed_keys))

    @property
    def is_ambiguous(self) -> bool:
        """Whether the search text could be an API key, an account name or a field value."""
        return "," in self.lookup_id

    @cached_property
    def network(self) -> Network | None:
        """The client's address or network, if it is identified by one."""
        return _parse_network_key(self.lookup_id)

    @property
    def _is_single_address(self) -> bool:
        return self.network is not None and self.network.num_addresses == 1

    @cached_property
    def addresses(self) -> list[str]:
        """The client's one address, or those of its network that are in the refusal log."""
        if self.network is None:
            return []
        if self._is_single_address:
            return [str(self.network.network_address)]
        # Narrow the query by the complete octets or groups that the whole network shares.
        prefix = str(self.network[0])
        while not str(self.network[-1]).startswith(prefix):
            prefix = prefix[:-1]
        prefix = re.sub("[0-9a-f]*$", "", prefix)
        rows = _get_refusal_log().filter(address__startswith=prefix)
        candidates = rows.values_list("address", flat=True).distinct()
        network_index = NetworkIndex([(self.network, True)])
        addresses = [address for address in candidates if Address(address) in network_index]
        return addresses[:MAX_NETWORK_ADDRESSES]

    @cached_property
    def log_filter(self) -> Q:
        """The condition that selects this client's rows of ThrottledRequest."""
        if self._is_single_address:
            return Q(address=self.addresses[0])  # uses one index, already in display order
        condition = Q(client__in=self.client_keys) | Q(key__in=self.client_keys)
        if self.user:
            condition |= Q(username=str(self.user.get_username()))
        if self.addresses:
            condition |= Q(address__in=self.addresses)
        return condition

    @cached_property
    def recent_refusals(self) -> list[ThrottledRequest]:
        rows = _get_refusal_log().filter(self.log_filter).order_by("-start", "-at")
        return list(rows[:MAX_RECENT_REFUSALS])

    @cached_property
    def username(self) -> str:
        if self.user:
            return str(self.user.get_username())
        if self.network:
            return ""
        for row in self.recent_refusals:
            if row.username and (row.client in self.client_keys or row.key in self.client_keys):
                return row.username
        return ""

    @cached_property
    def primary_client_key(self) -> str:
        """The key to display. If ambiguous, the first that the log or an override contains."""
        if not self.is_ambiguous:
            return self.lookup_id
        known_keys = [
            key for row in self.recent_refusals for key in (*ClientKey(row.client).parts, row.key)
        ]
        overrides = ClientOverride.objects.filter(client__in=self.client_keys)
        known_keys.extend(overrides.values_list("client", flat=True))
        return next((key for key in known_keys if key in self.client_keys), self.client_keys[0])

    @property
    def label(self) -> str:
        return describe_client(self.primary_client_key, self.username)

    def describe_client_key(self, client_key: str) -> str:
        """Return the label of an own or shared client key, with the username if it is known."""
        if self._contains_own_key(client_key) and self.username:
            return describe_client(client_key, self.username)
        for row in self.recent_refusals:
            if row.username and client_key in (row.client, row.key):
                return describe_client(client_key, row.username)
        return describe_client(client_key)

    def _contains_own_key(self, client_key: str) -> bool:
        return any(part in self.client_keys for part in ClientKey(client_key).parts)

    @property
    def can_be_overridden(self) -> bool:
        if ClientKey(self.primary_client_key).is_composite:
            return False
        try:
            return bool(parse_client_key(self.primary_client_key))
        except ValidationError:
            return False

    def get_own_client_keys(self) -> list[str]:
        """Return `client_keys`, plus the device and composite keys that only the log records."""
        composite_keys = dict.fromkeys(
            row.client
            for row in self.recent_refusals
            if ClientKey(row.client).is_composite and self._contains_own_key(row.client)
        )
        return [*self.client_keys, *list(composite_keys)[:MAX_COMPOSITE_KEYS]]

    @cached_property
    def _recent_addresses(self) -> list[Address]:
        if self._is_single_address:
            addresses = self.addresses
        else:
            logged = dict.fromkeys(row.address for row in self.recent_refusals if row.address)
            addresses = list(logged)[:MAX_RECENT_ADDRESSES]
        return [get_ip_resolver().parse_address(address) for address in addresses]

    @property
    def network_keys(self) -> list[str]:
        """The client keys of the /24 or /48 networks from which it recently sent requests."""
        return [address.network_key for address in self._recent_addresses]

    def get_shared_client_keys(self) -> list[str]:
        """Return the other keys that its requests count under, such as its recent addresses."""
        logged = dict.fromkeys(key for row in self.recent_refusals for key in (row.client, row.key))
        candidates = [
            *(address.client_key for address in self._recent_addresses),
            *list(logged)[:MAX_RELATED_KEYS],
            *self.network_keys,
            ALL_CLIENTS,
        ]
        own_keys = set(self.get_own_client_keys())
        return [key for key in dict.fromkeys(candidates) if key and key not in own_keys]

    def find_overrides(self, extra_client_keys: Iterable[str] = ()) -> list[ClientOverride]:
        """Return the overrides of its keys, of `extra_client_keys` and of overlapping networks."""
        client_keys = [*self.client_keys, *extra_client_keys]
        networks = []
        for client_key in client_keys:
            network = _parse_network_key(client_key)
            # An override elsewhere in the client's /24 applies only to its neighbours.
            if network and (client_key == self.lookup_id or client_key not in self.network_keys):
                networks.append(network)
        overrides = ClientOverride.objects.using_primary()
        condition = Q(client__in=client_keys)
        if networks:
            address_overrides = overrides.filter(client__regex=r"^ip:|^[0-9a-fA-F.:/]+$")
            overlapping_ids = [
                pk
                for pk, client_key in address_overrides.values_list("pk", "client")
                if _overlaps_any_network(client_key, networks)
            ]
            condition |= Q(pk__in=overlapping_ids[:MAX_NETWORK_ADDRESSES])
        return list(overrides.filter(condition).select_related("limit"))
