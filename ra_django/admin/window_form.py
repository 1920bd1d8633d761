"""The form of a maintenance window."""

from contextlib import suppress
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from django.conf import settings
from django.core.exceptions import ValidationError
from django.utils import timezone
from django.utils.dates import WEEKDAYS_ABBR
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.admin.fields import WeekdaysField
from ra_django.admin.forms import RuleForm
from ra_django.models.base import SUPPORTED_YEARS
from ra_django.moments import to_datetime
from ra_django.rules.schedule import WEEKDAY_NAMES, parse_time_zone

_DATETIME_FIELDS = frozenset({"starts_at", "ends_at"})


class WindowForm(RuleForm):
    """Displays and parses the start and end in the window's own time zone, if it has one."""

    interdependent_fields = _DATETIME_FIELDS | {"time_zone", "repeat_from", "repeat_until"}
    weekdays = WeekdaysField(
        label=_("Weekdays"),
        choices=[(day[:3], WEEKDAYS_ABBR[index]) for index, day in enumerate(WEEKDAY_NAMES)],
        required=False,
        help_text=_("None is every day."),
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._already_closed_site = bool(self.instance.pk) and self.instance.closes_site
        self.fields["confirm"].label = gettext("Yes, close the whole site now")
        if field := self.fields.get("time_zone"):
            default_note = gettext("Empty is %s.") % settings.TIME_ZONE
            field.help_text = f"{field.help_text} {default_note}"
            field.widget.attrs["placeholder"] = " "  # for :placeholder-shown in console.css
        for name in _DATETIME_FIELDS & self.fields.keys():
            self._localize_datetime_field(name)

    def _get_time_zone(self) -> ZoneInfo | None:
        """Return the submitted time zone, or on an unbound form the stored one, if it is valid."""
        name = self.data.get("time_zone", "") if self.is_bound else self.instance.time_zone
        with suppress(ValidationError):
            return parse_time_zone(name)
        return None

    def _localize_datetime_field(self, name: str) -> None:
        time_zone = self._get_time_zone()
        time_zone_name = time_zone.key if time_zone else timezone.get_current_timezone_name()
        note = gettext("Time zone: %s, unless you give another below.") % time_zone_name
        self.fields[name].help_text = f"{self.instance._meta.get_field(name).help_text} {note}"
        initial = self.initial.get(name)
        if time_zone and not self.is_bound and isinstance(initial, datetime):
            # Naive, so that the widget does not convert it to the current time zone.
            local_time = to_datetime(initial.timestamp()).astimezone(time_zone)
            self.initial[name] = local_time.replace(tzinfo=None)

    def full_clean(self) -> None:
        with timezone.override(self._get_time_zone() or timezone.get_current_timezone()):
            super().full_clean()

    def clean(self) -> None:
        time_zone = self._get_time_zone()
        for name in _DATETIME_FIELDS:
            value = self.cleaned_data.get(name)
            if time_zone and value and value.year in SUPPORTED_YEARS:
                self.cleaned_data[name] = to_datetime(value.replace(tzinfo=time_zone).timestamp())
        super().clean()

    def get_confirmation_prompt(self) -> str:
        if self.instance.closes_site and not self._already_closed_site:
            return gettext("This closes the whole site right now.")
        return ""
