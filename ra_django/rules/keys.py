"""A rule's `key` field, which says how clients are told apart."""

import re
from collections.abc import Container
from dataclasses import dataclass, field
from enum import StrEnum

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.client_keys import ClientKind
from ra_django.rules.normalization import normalize_text, strip_quotes

MAX_KEY_PARTS = 4


class KeyKind(StrEnum):
    IP = "ip"
    NETWORK = "network"
    USER = "user"
    USER_OR_IP = "user_or_ip"
    HOST = "host"
    ALL = "all"
    ACCOUNT = "account"
    CODE = "code"
    HEADER = "header"
    GET = "get"
    POST = "post"
    URL = "url"
    CUSTOM = "custom"  # a function from the KEYS setting
    COMPOSITE = "joined"  # several keys joined with "+"


@dataclass(frozen=True, kw_only=True)
class KeyDefinition:
    # The kinds of client that the key produces. Any key falls back to the address if it is absent.
    client_kinds: tuple[ClientKind, ...] = ()
    is_keyword: bool = False  # written as one word, such as `ip`
    name_pattern: str = ""  # written as `kind:name`, where the name must match this
    is_client_controlled: bool = False
    can_be_combined: bool = True


_ARGUMENT_NAME = r"[\w.\[\]-]+"

KEY_DEFINITIONS = {
    KeyKind.IP: KeyDefinition(is_keyword=True, client_kinds=(ClientKind.IP,)),
    KeyKind.NETWORK: KeyDefinition(is_keyword=True),
    KeyKind.USER: KeyDefinition(is_keyword=True, client_kinds=(ClientKind.USER,)),
    KeyKind.USER_OR_IP: KeyDefinition(is_keyword=True, client_kinds=(ClientKind.USER,)),
    KeyKind.HOST: KeyDefinition(is_keyword=True, client_kinds=(ClientKind.HOST,)),
    KeyKind.ALL: KeyDefinition(
        is_keyword=True, client_kinds=(ClientKind.ALL,), can_be_combined=False
    ),
    KeyKind.ACCOUNT: KeyDefinition(
        is_keyword=True, client_kinds=(ClientKind.ACCOUNT,), is_client_controlled=True
    ),
    KeyKind.CODE: KeyDefinition(
        is_keyword=True, client_kinds=(ClientKind.USER, ClientKind.API_KEY), can_be_combined=False
    ),
    KeyKind.HEADER: KeyDefinition(
        name_pattern=r"(?a)[\w-]+", client_kinds=(ClientKind.API_KEY,), is_client_controlled=True
    ),
    KeyKind.GET: KeyDefinition(
        name_pattern=_ARGUMENT_NAME, client_kinds=(ClientKind.FIELD,), is_client_controlled=True
    ),
    KeyKind.POST: KeyDefinition(
        name_pattern=_ARGUMENT_NAME,
        client_kinds=(ClientKind.FIELD, ClientKind.UNREADABLE),
        is_client_controlled=True,
    ),
    KeyKind.URL: KeyDefinition(
        name_pattern=_ARGUMENT_NAME, client_kinds=(ClientKind.FIELD,), is_client_controlled=True
    ),
    KeyKind.CUSTOM: KeyDefinition(client_kinds=(ClientKind.API_KEY,)),
    KeyKind.COMPOSITE: KeyDefinition(),
}


@dataclass(frozen=True, slots=True)
class Key:
    kind: KeyKind
    name: str = ""  # of the header, argument or custom function
    parts: tuple[Key, ...] = ()  # of a composite key
    kinds: frozenset[KeyKind] = field(init=False)  # of its parts, or its own

    def __post_init__(self) -> None:
        object.__setattr__(self, "kinds", frozenset(part.kind for part in self.parts or [self]))

    def __str__(self) -> str:
        if self.parts:
            return "+".join(map(str, self.parts))
        if self.kind is KeyKind.CUSTOM:
            return self.name
        return f"{self.kind}:{self.name}" if self.name else self.kind.value

    @property
    def is_client_controlled(self) -> bool:
        return any(KEY_DEFINITIONS[kind].is_client_controlled for kind in self.kinds)

    @property
    def needs_user(self) -> bool:
        return self.includes_kind(KeyKind.USER, KeyKind.USER_OR_IP)

    def includes_kind(self, *kinds: KeyKind) -> bool:
        """Return whether the key, or any of its parts, has one of `kinds`."""
        return not self.kinds.isdisjoint(kinds)

    def produces_client_kind(self, client_kind: str) -> bool:
        return client_kind in KEY_DEFINITIONS[self.kind].client_kinds


def normalize_source_name(kind: KeyKind, name: str) -> str:
    """Return the canonical name of a header or an argument, or "" if `name` is invalid."""
    name_pattern = KEY_DEFINITIONS[kind].name_pattern
    if not (name_pattern and re.fullmatch(name_pattern, name)):
        return ""
    if kind is KeyKind.HEADER:
        return name.lower().removeprefix("http_").replace("_", "-")
    return name


def _parse_key_part(text: str, custom_names: Container[str]) -> Key:
    prefix, colon, name = text.partition(":")
    prefix = prefix.strip().lower()
    if not colon and prefix in custom_names:
        return Key(KeyKind.CUSTOM, prefix)
    kind_name = re.sub(r"[\s-]+", "_", prefix)
    if kind_name in KeyKind:
        kind = KeyKind(kind_name)
        if not colon and KEY_DEFINITIONS[kind].is_keyword:
            return Key(kind)
        if source_name := normalize_source_name(kind, name.strip()):
            return Key(kind, source_name)
    raise ValidationError(
        _(
            "“%(text)s” is not a key. Use ip, network, user, account, host, code, all, "
            "header:X-Api-Key, get:token, post:email, url:slug, or a name from the KEYS setting. "
            "Join keys with +."
        ),
        params={"text": text.strip()},
    )


def parse_key(text: str, custom_names: Container[str]) -> Key:
    """Parse a `key` field. `custom_names` are the names in the KEYS setting."""
    part_texts = strip_quotes(normalize_text(text)).split("+")
    parts = list(dict.fromkeys(_parse_key_part(part, custom_names) for part in part_texts))
    if len(parts) == 1:
        return parts[0]
    can_combine = all(KEY_DEFINITIONS[part.kind].can_be_combined for part in parts)
    if len(parts) > MAX_KEY_PARTS or not can_combine:
        raise ValidationError(
            _("Join up to %(most)d keys, and leave out “all” and “code”."),
            params={"most": MAX_KEY_PARTS},
        )
    # A canonical order keeps the counts when the parts are reordered. The account comes last,
    # because a known device is appended to it.
    parts.sort(
        key=lambda key: (key.kind is KeyKind.ACCOUNT, key.kind is not KeyKind.HOST, str(key))
    )
    return Key(KeyKind.COMPOSITE, parts=tuple(parts))
