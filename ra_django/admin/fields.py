"""Form fields for dates, times and weekdays."""

from datetime import date, time
from typing import Any

from django import forms
from django.utils import formats
from django.utils.translation import gettext_lazy as _

from ra_django.rules.normalization import normalize_text

_TWELVE_HOUR_FORMATS = ("%I:%M %p", "%I:%M%p", "%I:%M:%S %p", "%I %p", "%I%p")


class LenientDateField(forms.DateField):
    """Also accepts full-width digits and typographic dashes."""

    default_error_messages = {  # noqa: RUF012
        "invalid": _("Write the date like 2030-12-31, and the time in its own box.")
    }

    def to_python(self, value: Any) -> date | None:
        return super().to_python(normalize_text(value) if isinstance(value, str) else value)


class LenientTimeField(forms.TimeField):
    """Also accepts full-width digits and the 12-hour clock."""

    default_error_messages = {"invalid": _("Write the time like 23:30 or 11:30 PM.")}  # noqa: RUF012

    def to_python(self, value: Any) -> time | None:
        # Set here because the formats depend on the active language.
        self.input_formats = [*formats.get_format("TIME_INPUT_FORMATS"), *_TWELVE_HOUR_FORMATS]
        return super().to_python(normalize_text(value) if isinstance(value, str) else value)


class LenientSplitDateTimeField(forms.SplitDateTimeField):
    default_error_messages = {  # noqa: RUF012
        "invalid_date": _("Give a date too, such as 2030-12-31."),
        "invalid_time": _("Give a time too, such as 23:30."),
    }

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.fields = (LenientDateField(required=False), LenientTimeField(required=False))


class WeekdaysField(forms.MultipleChoiceField):
    """Checkboxes for a model field that stores text such as "mon, wed"."""

    widget = forms.CheckboxSelectMultiple

    def prepare_value(self, value: Any) -> Any:
        if isinstance(value, str):
            return [day.strip().lower()[:3] for day in value.split(",") if day.strip()]
        return value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)

    def clean(self, value: object) -> str:
        return ", ".join(super().clean(value))
