"""Converts between rules and TOML tables. A table holds only the fields that are not defaults."""

import copy
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time
from difflib import get_close_matches
from zoneinfo import ZoneInfo

import tomli_w
from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import models, router
from django.utils.dateparse import parse_datetime

from ra_django.models import MaintenanceWindow, OverloadGuard, RateLimit
from ra_django.models.base import SUPPORTED_YEARS, RuleModel
from ra_django.models.managers import ModelField
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.moments import to_datetime
from ra_django.rules.schedule import parse_time_zone

MODELS_BY_SECTION: dict[str, type[RuleModel]] = {
    "windows": MaintenanceWindow,
    "limits": RateLimit,
    "guards": OverloadGuard,
}
# Text fields with one entry a line, which TOML holds as arrays.
_LIST_FIELDS = ("paths", "except_paths", "when", "unless", "allowed_addresses", "plans", "costs")


def load_stored_rules(model: type[RuleModel]) -> models.QuerySet[RuleModel]:
    return model._default_manager.using(router.db_for_write(model))


def is_manual_window(rule: RuleModel) -> bool:
    return isinstance(rule, MaintenanceWindow) and rule.name == MANUAL_WINDOW_NAME


def get_configurable_fields(rule: RuleModel) -> dict[str, ModelField]:
    """Return the fields that a file may set, which excludes this site's state and secrets."""
    excluded = {"id", "name"}
    if is_manual_window(rule):
        excluded.update(MaintenanceWindow.MANUAL_STATE_FIELDS)
    return {
        field.name: field
        for field in rule._meta.fields
        if field.editable and field.name not in excluded
    }


def _is_temporary_message(rule: RuleModel, field_name: str) -> bool:
    """Return whether the field holds a message that was given for one start of a window."""
    if field_name != "message" or not isinstance(rule, MaintenanceWindow):
        return False
    return bool(rule.message) and rule.message == rule.occasion_message


def _get_time_zone(rule: RuleModel) -> ZoneInfo | None:
    with suppress(ValidationError):
        return parse_time_zone(getattr(rule, "time_zone", ""))
    return None


def serialize_rule(rule: RuleModel) -> dict[str, object]:
    """Return the rule's TOML table, with normalized values."""
    normalized = copy.copy(rule)
    with suppress(ValidationError):  # an invalid field is exported unchanged
        normalized.clean_fields()
    table = {}
    for name, field in get_configurable_fields(rule).items():
        value = getattr(normalized, name)
        if value == field.get_default() or _is_temporary_message(rule, name):
            continue
        if isinstance(value, datetime):
            value = to_datetime(int(value.timestamp())).astimezone(_get_time_zone(rule) or UTC)
        elif name in _LIST_FIELDS and len(value.splitlines()) > 1:
            value = value.splitlines()
        table[name] = value
    return table


def export_rules() -> str:
    """Return all stored rules as a TOML document."""
    document: dict[str, dict[str, object]] = {}
    for section, model in MODELS_BY_SECTION.items():
        for rule in sorted(load_stored_rules(model), key=lambda rule: rule.name):
            table = serialize_rule(rule)
            if table or not is_manual_window(rule):
                document.setdefault(section, {})[rule.name] = table
    return tomli_w.dumps(document, indent=2)


def _parse_datetime_value(rule: RuleModel, value: object) -> datetime:
    if isinstance(value, str) and ":" in value:
        with suppress(ValueError):
            value = parse_datetime(value.strip())
    if not isinstance(value, datetime) or value.year not in SUPPORTED_YEARS:
        raise ValidationError("Give a date and a time, such as 2030-12-31T23:30:00Z.")
    time_zone = value.tzinfo or _get_time_zone(rule) or ZoneInfo(settings.TIME_ZONE)
    return to_datetime(value.replace(tzinfo=time_zone).timestamp())


def _parse_field_value(rule: RuleModel, field: ModelField, value: object) -> object:
    """Convert a TOML value to the field's type, or raise ValidationError."""
    if isinstance(field, models.DateTimeField):
        return _parse_datetime_value(rule, value)
    if isinstance(field, models.TimeField):
        if not isinstance(value, time | str):
            raise ValidationError("Give a time of day, such as 03:00:00.")
        return field.to_python(value)
    if isinstance(field, models.BooleanField | models.IntegerField):
        example = True if isinstance(field, models.BooleanField) else 60
        if type(value) is not type(example):  # isinstance() would accept a bool as an int
            raise ValidationError(f"Give a value like {json.dumps(example)}, with no quotes.")
        return value
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str) for line in lines):
        raise ValidationError("Give text in quotes, or a list of texts.")
    return "\n".join(map(str, lines))


def suggest_name(unknown_name: str, known_names: Collection[str]) -> str:
    """Return a sentence with the closest of `known_names`, or with all of them."""
    if matches := get_close_matches(unknown_name, known_names, n=1):
        return f"Did you mean {matches[0]}?"
    return f"The choices are {', '.join(known_names)}."


def populate_rule(rule: RuleModel, table: Mapping[str, object]) -> None:
    """Set the fields of `rule` from `table`, and reset the others to their defaults."""
    fields = get_configurable_fields(rule)
    values = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise ValidationError("It has a field twice, in different spellings.")
    errors = {}
    for name in values.keys() - fields.keys():
        if is_manual_window(rule) and name in MaintenanceWindow.MANUAL_STATE_FIELDS:
            errors[name] = "Starting maintenance sets this."
        else:
            errors[name] = f"No such field. {suggest_name(name, fields)}"
    # `time_zone` comes first, because naive datetimes are interpreted in it.
    for name in sorted(fields, key=lambda name: name != "time_zone"):
        try:
            if name in values:
                setattr(rule, name, _parse_field_value(rule, fields[name], values[name]))
            elif not _is_temporary_message(rule, name):
                setattr(rule, name, fields[name].get_default())
        except ValidationError as error:
            errors[name] = error.messages[0]
    if errors:
        raise ValidationError(errors)
