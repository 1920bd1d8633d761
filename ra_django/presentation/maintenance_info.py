"""The public description of a maintenance window's occurrence."""

from dataclasses import dataclass
from datetime import datetime
from math import isinf

from ra_django.engine.maintenance import Occurrence
from ra_django.moments import to_datetime


@dataclass(frozen=True)
class Maintenance:
    name: str
    message: str
    read_only: bool
    starts_at: datetime | None  # None if it was started by hand
    ends_at: datetime | None  # None if it is unknown; for a held window, the estimate


def describe_maintenance(occurrence: Occurrence | None) -> Maintenance | None:
    if occurrence is None:
        return None
    return Maintenance(
        name=occurrence.window.name,
        message=occurrence.window.message,
        read_only=occurrence.window.read_only,
        starts_at=None if isinf(occurrence.start) else to_datetime(occurrence.start),
        ends_at=None if isinf(occurrence.expected_end) else to_datetime(occurrence.expected_end),
    )
