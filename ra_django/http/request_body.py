"""Reads a field of the request body without consuming the body."""

from collections.abc import Mapping

from django.conf import settings
from django.core.exceptions import BadRequest, SuspiciousOperation
from django.http import HttpRequest, QueryDict, RawPostDataException, UnreadablePostError
from django.http.multipartparser import MultiPartParserError

from ra_django import compat
from ra_django.http import body_fields

MAX_BODY_BYTES = 2_621_440  # Django's default DATA_UPLOAD_MAX_MEMORY_SIZE

_URLENCODED_TYPE = "application/x-www-form-urlencoded"
_FORM_TYPES = (_URLENCODED_TYPE, "multipart/form-data")
_CACHE_ATTRIBUTE = "ra_django_posted_values"
_PARSE_ERRORS = (
    ValueError,
    LookupError,
    RecursionError,
    BadRequest,
    SuspiciousOperation,
    RawPostDataException,
    UnreadablePostError,
    MultiPartParserError,
)


def get_posted_values(request: HttpRequest, field_name: str) -> list[str] | None:
    """Return each value that a view could read for `field_name`, or None if that is unknown."""
    values_by_field: dict[str, list[str] | None] = vars(request).setdefault(_CACHE_ATTRIBUTE, {})
    if field_name not in values_by_field:
        values_by_field[field_name] = _find_posted_values(request, field_name)
    return values_by_field[field_name]


def _find_posted_values(request: HttpRequest, field_name: str) -> list[str] | None:
    if compat.has_parsed_form(request) and field_name in request.POST:
        return [str(request.POST[field_name])]
    body = read_body(request)
    if body is None:
        return None
    if not body:
        return []
    if not body_fields.has_linear_codec(request.encoding):
        return None

    # DRF parses a content type with a wildcard as a form, and a view may parse any body as JSON.
    has_wildcard_type = "*" in (request.content_type or "")
    content_type = _URLENCODED_TYPE if has_wildcard_type else request.content_type or ""
    is_form = content_type in _FORM_TYPES
    form = _parse_form(request, body, content_type, field_name) if is_form else None
    json_object = _parse_json(request, body, field_name) if b"{" in body or not is_form else None
    documents = [document for document in (form, json_object) if document is not None]
    if not documents:
        return None

    values = [value for document in documents if (value := document.get(field_name)) is not None]
    if has_wildcard_type and not values:
        return None
    if any(isinstance(value, list | dict) for value in values):
        return None
    return [str(value) for value in values]


def read_body(request: HttpRequest) -> bytes | None:
    """Return the body, or None if it is unreadable or longer than MAX_BODY_BYTES."""
    try:
        if int(request.META.get("CONTENT_LENGTH") or 0) > MAX_BODY_BYTES:
            return None
        body = compat.peek_body(request, MAX_BODY_BYTES + 1)
    except _PARSE_ERRORS:
        return None
    return body if len(body) <= MAX_BODY_BYTES else None


def _parse_form(
    request: HttpRequest, body: bytes, content_type: str, field_name: str
) -> QueryDict | None:
    """Let Django parse only the part of the form that may be `field_name`."""
    try:
        if content_type == _URLENCODED_TYPE:
            body = body_fields.reduce_urlencoded_body(body, field_name)
        else:
            boundary = (request.content_params or {})["boundary"]
            encoding = request.encoding or settings.DEFAULT_CHARSET
            body = body_fields.reduce_multipart_body(body, boundary, field_name, encoding)
    except _PARSE_ERRORS:
        return None
    request_copy = compat.copy_request_with_body(request, body)
    request_copy.method = "POST"  # Django parses a form for no other method
    request_copy.content_type = content_type
    try:
        return request_copy.POST
    except _PARSE_ERRORS:
        return None
    finally:
        request_copy.close()


def _parse_json(request: HttpRequest, body: bytes, field_name: str) -> Mapping[str, object] | None:
    """Return None for invalid JSON, and an empty mapping for JSON without the field."""
    try:
        return body_fields.parse_json_field(body, request.encoding, field_name)
    except _PARSE_ERRORS:
        return None
