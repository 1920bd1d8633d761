"""Recognises a request that failed because the database had no connection left."""

import re
import sys

from django.db import OperationalError
from django.http import HttpRequest

# The messages of PostgreSQL, PgBouncer, MySQL and MariaDB.
_NO_CONNECTION_LEFT = re.compile(
    r"too many (clients|connections)|connection slots|no more connections|max_user_connections",
    re.IGNORECASE,
)
_REQUEST_ATTRIBUTE = "ra_django_lacked_connection"


def mark_refused_connection(request: HttpRequest | None, **kwargs: object) -> None:
    """Receives `got_request_exception`."""
    error = sys.exception()
    if request and isinstance(error, OperationalError) and _NO_CONNECTION_LEFT.search(str(error)):
        setattr(request, _REQUEST_ATTRIBUTE, True)


def was_connection_refused(request: HttpRequest) -> bool:
    return hasattr(request, _REQUEST_ATTRIBUTE)
