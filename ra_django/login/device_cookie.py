"""Known devices: a signed cookie that lists the accounts that a browser has logged in to.

An entry is bound to a username exactly as it was typed. If it were bound to the folded username,
the owner of “álice” could obtain extra attempts at “alice”.
"""

import secrets
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import signing
from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import patch_cache_control
lazy from django.contrib.auth.base_user import AbstractBaseUser

from ra_django.conf import compute_signatures

COOKIE_NAME = "ra_device"
MAX_AGE_SECONDS = 365 * 86400
MAX_ENTRIES = 8
_SALT = "ra_django.device"


@dataclass(frozen=True)
class DeviceEntry:
    """The cookie stores the fields as a list, in this order."""

    username_digest: str
    user_pk: str
    password_digest: str  # of the stored password hash
    nonce: str  # distinguishes this device from the account's others


def find_known_device(
    request: HttpRequest, usernames: Sequence[str], tenant_schema: str
) -> DeviceEntry | None:
    """Return the cookie's entry for `usernames`, unless the password has changed since."""
    if not (entries := _read_entries(request)):
        return None
    username_digests = _compute_digests(tenant_schema, *usernames)
    for entry in entries:
        if entry.username_digest in username_digests:
            user = get_user_model()._default_manager.filter(pk=entry.user_pk).first()
            is_current = user and entry.password_digest in _compute_password_digests(user)
            return entry if is_current else None
    return None


def set_device_cookie(
    request: HttpRequest,
    response: HttpResponseBase,
    user: AbstractBaseUser,
    usernames: Sequence[str],
    tenant_schema: str,
) -> None:
    """Add entries for `usernames` as typed, and for the user's canonical username."""
    entries = _read_entries(request)
    user_pk = str(user.pk)
    password_digests = _compute_password_digests(user)
    # The device keeps its nonce, so that logging in does not reset its failures.
    existing_nonces = (
        entry.nonce
        for entry in entries
        if entry.user_pk == user_pk and entry.password_digest in password_digests
    )
    nonce = next(existing_nonces, None) or secrets.token_hex(8)
    new_entries = [
        DeviceEntry(
            username_digest=_compute_digests(tenant_schema, *spelling)[0],
            user_pk=user_pk,
            password_digest=password_digests[0],
            nonce=nonce,
        )
        for spelling in dict.fromkeys([tuple(usernames), (str(user.get_username()),)])
    ]
    if request.method in ("GET", "HEAD") and set(new_entries) <= set(entries):
        return  # Basic authentication, which checks the password on every request
    replaced_digests = {entry.username_digest for entry in new_entries}
    other_entries = [entry for entry in entries if entry.username_digest not in replaced_digests]
    stored_entries = [astuple(entry) for entry in (*new_entries, *other_entries)]
    response.set_cookie(
        COOKIE_NAME,
        signing.dumps(stored_entries[:MAX_ENTRIES], salt=_SALT),
        max_age=MAX_AGE_SECONDS,
        domain=settings.SESSION_COOKIE_DOMAIN,
        path=settings.SESSION_COOKIE_PATH,
        secure=settings.SESSION_COOKIE_SECURE,
        samesite=settings.SESSION_COOKIE_SAMESITE,
        httponly=True,
    )
    patch_cache_control(response, private=True)


def _read_entries(request: HttpRequest) -> list[DeviceEntry]:
    cookie = request.COOKIES.get(COOKIE_NAME, "")
    try:
        stored_entries = signing.loads(cookie, salt=_SALT, max_age=MAX_AGE_SECONDS)
    except signing.BadSignature, UnicodeError:
        return []
    return [DeviceEntry(*fields) for fields in stored_entries]


def _compute_digests(*values: object) -> list[str]:
    """Return the digest under SECRET_KEY, and then those under its fallbacks."""
    return [signature.hex()[:16] for signature in compute_signatures(_SALT, ascii(values))]


def _compute_password_digests(user: AbstractBaseUser) -> list[str]:
    return _compute_digests(str(user.pk), getattr(user, "password", ""))
