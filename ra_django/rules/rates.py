"""Rates, such as `100/m`, and their parsing."""

import re
from collections.abc import Iterable
from functools import lru_cache
from math import inf
from typing import NamedTuple

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.durations import (
    CALENDAR_MONTH,
    MAX_DURATION,
    convert_to_largest_unit,
    normalize_case_and_spaces,
    parse_time_unit,
    reject_ambiguous_unit,
)
from ra_django.rules.normalization import split_list_entries

MAX_RATES = 8
MAX_COUNT = 10**9

_RATE = re.compile(
    r"(?P<count>\d{1,18}) ?(?:r|reqs?|requests?)? ?(?:/|per|every|an? ) ?"
    r"(?P<amount>\d{0,18}) ?(?P<unit>[a-z]*)",
    re.ASCII,
)
_ABBREVIATED_PERIOD = re.compile(r"(?<=\d) ?[rq]p([smhd])$")  # as in "100 rpm"
# A comma between digits, as in 1,000/h, is not a separator, so the error quotes the whole rate.
_RATE_SEPARATOR = re.compile(r"(?<!\d),|,(?!\d)|;| and ")
_MONTH_UNITS = ("mo", "mon", "month", "months")


class Rate(NamedTuple):
    """`requests` in any `period` seconds. It is a tuple because django-ratelimit takes one."""

    requests: int
    period: int

    @lru_cache(1024)  # noqa: B019 - every refusal formats its rate, and rates are immutable
    def __str__(self) -> str:
        if self.period == CALENDAR_MONTH:
            return f"{self.requests}/month"
        amount, unit = convert_to_largest_unit(self.period)
        return f"{self.requests}/{amount}{unit}" if amount > 1 else f"{self.requests}/{unit}"


def _parse_rate(text: str) -> Rate:
    match = _RATE.fullmatch(_ABBREVIATED_PERIOD.sub(r"/\1", text))
    if not match or not (match["amount"] or match["unit"]):
        raise ValidationError(
            _(
                "“%(text)s” is not a rate. Write a whole number without separators, "
                "a slash and a period, such as 1000/h or 5/15m."
            ),
            params={"text": text},
        )
    if match["unit"] in _MONTH_UNITS and match["amount"] in ("", "1"):
        period = CALENDAR_MONTH
    else:
        period = int(match["amount"] or 1) * parse_time_unit(match["unit"] or "s")
    rate = Rate(requests=int(match["count"]), period=period)
    if rate.requests == 0:
        raise ValidationError(
            _(
                "A rate of 0 admits nobody, so no wait would be true. "
                "Use at least 1, such as 1/m, or close the path with a maintenance window."
            )
        )
    if rate.requests > MAX_COUNT or not 0 < rate.period <= MAX_DURATION:
        raise ValidationError(
            _("A rate allows up to 1000000000 requests, in a period from 1s to 366d.")
        )
    return rate


@lru_cache(1024)
def parse_rates(text: str) -> tuple[Rate, ...]:
    normalized = normalize_case_and_spaces(";".join(split_list_entries(text)))
    parts = _RATE_SEPARATOR.split(normalized)
    rates = tuple(dict.fromkeys(_parse_rate(part.strip()) for part in parts if part.strip()))
    if not 0 < len(rates) <= MAX_RATES:
        raise ValidationError(
            _("Give from 1 to %(most)d rates, such as 10/s, 1000/h."), params={"most": MAX_RATES}
        )
    if len({rate.period for rate in rates}) < len(rates):
        raise ValidationError(_("Two of these rates have the same period. Keep one of them."))
    return rates


def format_rates(rates: Iterable[Rate]) -> str:
    return ", ".join(map(str, rates))


def normalize_rates(text: str) -> str:
    reject_ambiguous_unit(text)
    return format_rates(parse_rates(text)) if text.strip() else ""


def get_sustained_rate(rates: Iterable[Rate]) -> float:
    """Return the requests per second that all of `rates` together allow in the long run."""
    return min((rate.requests / rate.period for rate in rates), default=inf)
