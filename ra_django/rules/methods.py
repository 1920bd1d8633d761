"""Parsing of a rate limit's `methods` field."""

import re

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _
from django_ratelimit import UNSAFE

SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
_WEBDAV_METHODS = ("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT")
KNOWN_METHODS = (
    *SAFE_METHODS,
    *("POST", "PUT", "PATCH", "DELETE", "TRACE", "CONNECT", "QUERY"),
    *_WEBDAV_METHODS,
)
_WILDCARDS = frozenset(("ALL", "*"))


def parse_methods(text: str) -> tuple[str, ...]:
    """Return the named methods in canonical order. An empty result means every method."""
    words = set(re.findall(r"[^\s,;/|'\"\[\]，、]+", text.upper())) - {"AND", "OR"}
    if "UNSAFE" in words:
        words.remove("UNSAFE")
        words.update(UNSAFE)
    if unknown_words := words.difference(KNOWN_METHODS, _WILDCARDS):
        raise ValidationError(
            _("“%(text)s” is not an HTTP method. Write it like GET, POST, or leave it empty."),
            params={"text": min(unknown_words)},
        )
    if words & _WILDCARDS:
        return ()
    return tuple(method for method in KNOWN_METHODS if method in words)
