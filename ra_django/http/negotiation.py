"""What a request's headers say about the kind of client."""

from functools import lru_cache

from django.http import HttpRequest

_MAX_ACCEPT_LENGTH = 500
_RESPONSE_TYPES = ["application/json", "application/problem+json", "text/html"]


def is_preflight(request: HttpRequest) -> bool:
    return request.method == "OPTIONS" and "HTTP_ACCESS_CONTROL_REQUEST_METHOD" in request.META


def prefers_html(request: HttpRequest) -> bool:
    accept = request.META.get("HTTP_ACCEPT", "")
    return len(accept) <= _MAX_ACCEPT_LENGTH and _accept_header_prefers_html(accept)


@lru_cache(256)
def _accept_header_prefers_html(accept: str) -> bool:
    if "html" not in accept.lower():
        return False
    request = HttpRequest()
    request.META["HTTP_ACCEPT"] = accept
    try:
        return request.get_preferred_type(_RESPONSE_TYPES) == "text/html"
    except ValueError, LookupError:  # a parameter names an unknown encoding
        return False
