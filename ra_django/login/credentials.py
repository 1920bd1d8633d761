"""Finds the account's name among the credentials that are passed to `authenticate()`."""

import re
from collections.abc import Mapping

from django.contrib.auth import get_user_model

_COMMON_USERNAME_KEYS = ("username", "email", "phone", "login")
_PASSWORD_NAME_PATTERN = re.compile("pass(w|code|phrase|$)|pwd", re.IGNORECASE)
_SECRET_NAME_PATTERN = re.compile("api|token|key|secret|pass|pwd|signature|otp|code", re.IGNORECASE)


def extract_usernames(credentials: Mapping[str, object]) -> tuple[str, ...] | None:
    """Return the values that name the account, or None if `credentials` has no password."""
    if not any(
        _PASSWORD_NAME_PATTERN.search(key) and value is not None
        for key, value in credentials.items()
    ):
        return None
    username_keys = (get_user_model().USERNAME_FIELD, *_COMMON_USERNAME_KEYS)
    values = (credentials.get(key) for key in username_keys)
    if usernames := [str(value) for value in values if value not in (None, "")]:
        return tuple(dict.fromkeys(usernames))
    # A custom backend's account is named by all of its other arguments together.
    combined_name = " ".join(
        str(credentials[key])
        for key in sorted(credentials)
        if not _SECRET_NAME_PATTERN.search(key) and isinstance(credentials[key], str | int)
    )
    return (combined_name,) if combined_name else ()
