"""Rows of the refusal log, as they are buffered, spooled and written."""

import secrets
from itertools import count
from typing import TypedDict

from ra_django.models.log import ID_BITS

MINUTE = 60
HOUR = 3600
DAY = 86400


class LogRow(TypedDict, total=False):
    """The column values of one row. The keys are also the spool's JSON format.

    A row with `at` is a ThrottledRequest, one with `span` a Tally, and one with `sketch` a Peaks.
    """

    id: int
    start: int
    # ThrottledRequest and Tally
    status: int
    observed: bool
    kind: str
    rule: str
    rule_id: int
    endpoint: str
    count: int
    # ThrottledRequest
    at: float
    rate: str
    client: str
    address: str
    username: str
    method: str
    key: str
    retry_after: int
    # Tally
    span: int
    peak: int
    # Peaks
    counter: str
    period: int
    sketch: str


class RowIdGenerator:
    """Generates primary keys that sort by minute, from a random offset for each worker."""

    def __init__(self) -> None:
        self._serials = count(secrets.randbits(ID_BITS - 1))

    def generate_id(self, timestamp: int) -> int:
        return timestamp // MINUTE << ID_BITS | next(self._serials)
