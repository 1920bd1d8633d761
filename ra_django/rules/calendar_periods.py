"""Calendar months. A month's name is part of its counter's name, so each starts from zero."""

from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

# Midnight is on a quarter hour of UTC in every time zone, so a quarter hour is in one month.
_QUARTER_HOUR = 900


@dataclass(frozen=True, slots=True)
class Month:
    name: str  # such as "2027-03"
    start: float
    end: float


def get_month(timestamp: float, time_zone_name: str) -> Month:
    return _get_month_of_quarter_hour(int(timestamp // _QUARTER_HOUR), time_zone_name)


@lru_cache(8)
def _get_month_of_quarter_hour(quarter_hour: int, time_zone_name: str) -> Month:
    zone = ZoneInfo(time_zone_name)
    local = datetime.fromtimestamp(quarter_hour * _QUARTER_HOUR, zone)
    start = datetime(local.year, local.month, 1, tzinfo=zone)
    end = datetime(local.year + local.month // 12, local.month % 12 + 1, 1, tzinfo=zone)
    return Month(
        name=f"{local.year}-{local.month:02}", start=start.timestamp(), end=end.timestamp()
    )
