"""Keyed hashes that replace key values, which are never stored.

Each function returns the client key under SECRET_KEY, then those under SECRET_KEY_FALLBACKS.
"""

import hashlib
import re
import unicodedata
from functools import cache

from ra_django.conf import clear_on_setting_change, compute_signatures
from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.keys import KeyKind
from ra_django.rules.username_folding import fold_field_value, fold_username

MAX_KEY_LENGTH = 8192
_AUTHORIZATION_SCHEME = re.compile(r"(?:bearer|token|basic|api-?key|jwt)\s+", re.IGNORECASE)


def hash_key_value(kind: KeyKind, value: str) -> list[ClientKey]:
    """Hash `value` as a key of that `kind` does."""
    match kind:
        case KeyKind.GET | KeyKind.URL:
            return hash_field(value)
        case KeyKind.POST:
            return hash_posted_field(value)
        case KeyKind.ACCOUNT:
            return hash_account(value)
    return hash_api_key(value)


def hash_api_key(value: str) -> list[ClientKey]:
    """Hash a header or a key function's result. Case matters, but a scheme such as Bearer not."""
    value = value.strip()
    scheme = _AUTHORIZATION_SCHEME.match(value)
    return _hash_text(ClientKind.API_KEY, value[scheme.end() :] if scheme else value)


def hash_account(username: str, tenant_schema: str = "") -> list[ClientKey]:
    return _hash_text(ClientKind.ACCOUNT, f"{tenant_schema}\n{fold_username(username)}")


def hash_field(value: str) -> list[ClientKey]:
    """Hash a query or URL argument, normalized as Django's login form normalizes a username."""
    return _hash_text(ClientKind.FIELD, unicodedata.normalize("NFKC", value).strip().casefold())


def hash_posted_field(value: str) -> list[ClientKey]:
    """Hash a body field. A database may ignore its accents, so its folded form is counted too."""
    literal_keys = hash_field(value) if len(value.strip()) <= MAX_KEY_LENGTH else []
    folded = fold_field_value(value)
    if literal_keys and folded == value.lower():
        return literal_keys
    return list(dict.fromkeys([*literal_keys, *_hash_text(ClientKind.FIELD, folded)]))


@clear_on_setting_change
@cache
def _get_keyed_hashers() -> list[hashlib.blake2b]:
    keys = compute_signatures("ra_django.fingerprints")
    return [hashlib.blake2b(key=key, digest_size=12) for key in keys]


def _hash_text(kind: ClientKind, text: str) -> list[ClientKey]:
    client_keys = []
    for keyed_hasher in _get_keyed_hashers():
        hasher = keyed_hasher.copy()
        hasher.update(text.encode(errors="replace"))
        client_keys.append(ClientKey.from_value(kind, hasher.hexdigest()))
    return client_keys
