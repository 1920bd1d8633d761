"""Compares a TOML rule file with the stored rules."""

import copy
import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from django.core.exceptions import NON_FIELD_ERRORS, ValidationError

from ra_django.management.toml_rules import (
    MODELS_BY_SECTION,
    get_configurable_fields,
    is_manual_window,
    load_stored_rules,
    populate_rule,
    serialize_rule,
    suggest_name,
)
from ra_django.models.base import RuleModel
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.rules.normalization import strip_invisible


@dataclass(frozen=True)
class FieldChange:
    """One field that differs. A value of None stands for the field's default."""

    name: str
    old: object
    new: object


@dataclass(frozen=True)
class RuleChange:
    before: RuleModel | None  # None if the file adds the rule
    after: RuleModel | None  # None if the file lacks the rule

    def __str__(self) -> str:
        rule = self.after or self.before
        return f'{rule._meta.verbose_name} "{rule.name}"' if rule else ""

    def get_field_changes(self) -> list[FieldChange]:
        old = _serialize_with_name(self.before)
        new = _serialize_with_name(self.after)
        return [
            FieldChange(name, old.get(name), new.get(name))
            for name in old | new
            if old.get(name) != new.get(name)
        ]


def _serialize_with_name(rule: RuleModel | None) -> dict[str, object]:
    return {"name": rule.name, **serialize_rule(rule)} if rule else {}


def diff_rule_file(content: bytes) -> list[RuleChange]:
    """Return what applying the file would change, or raise one ValidationError for all errors."""
    tables_by_section: dict[str, dict[str, object]] = {section: {} for section in MODELS_BY_SECTION}
    errors: list[str] = []
    for key, tables in _parse_toml(content).items():
        section = key.strip().lower()
        if section not in MODELS_BY_SECTION:
            errors.append(
                f'There is no section "{key}". {suggest_name(section, MODELS_BY_SECTION)}'
            )
        elif not isinstance(tables, dict) or tables_by_section[section].keys() & tables.keys():
            errors.append(f"Give each rule one table of its own, such as [{section}.Name].")
        else:
            tables_by_section[section] |= tables
    changes = []
    for section, tables in tables_by_section.items():
        changes.extend(_diff_section(section, tables, errors))
    if errors:
        raise ValidationError("\n".join(errors))
    return changes


def _parse_toml(content: bytes) -> dict[str, object]:
    try:
        # PowerShell's > writes UTF-16, and Notepad writes a byte order mark.
        return tomllib.loads(content.decode(json.detect_encoding(content)))
    except UnicodeError as error:
        raise ValidationError("The file is not Unicode. Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValidationError(f"The file is not valid TOML: {error}") from error


def _diff_section(
    section: str, tables: Mapping[str, object], errors: list[str]
) -> list[RuleChange]:
    """Return the changes to one kind of rule, and append its error messages to `errors`."""
    model = MODELS_BY_SECTION[section]
    unmatched_rules = {rule.name: rule for rule in load_stored_rules(model)}
    # A table renames a stored rule that differs only in case, if no table matches that exactly.
    absent_names = unmatched_rules.keys() - set(map(strip_invisible, tables))
    renamable_names = {name.casefold(): name for name in absent_names}
    seen_names = set()
    changes = []
    for table_name, table in tables.items():
        name = strip_invisible(table_name)
        if section == "windows" and name.lower() == MANUAL_WINDOW_NAME:
            name = MANUAL_WINDOW_NAME
        stored = unmatched_rules.pop(name, None)
        if stored is None:
            stored = unmatched_rules.pop(renamable_names.pop(name.casefold(), ""), None)
        try:
            if name in seen_names:
                raise ValidationError("It is in the file twice.")
            seen_names.add(name)
            if change := _diff_rule(model, name, table, stored):
                changes.append(change)
        except ValidationError as error:
            errors.extend(_format_errors(f'{section} "{name}"', error))
    if len(seen_names) + len(unmatched_rules) > model.MAX_ROWS:
        errors.append(f"There can be up to {model.MAX_ROWS} {section}.")
    changes.extend(
        RuleChange(before=rule, after=None)
        for rule in unmatched_rules.values()
        if not is_manual_window(rule)
    )
    return changes


def _format_errors(rule_label: str, error: ValidationError) -> Iterator[str]:
    for field_name, field_errors in error.update_error_dict({}).items():
        location = rule_label if field_name == NON_FIELD_ERRORS else f"{rule_label}, {field_name}"
        yield f"{location}: {' '.join(ValidationError(field_errors).messages)}"


def _diff_rule(
    model: type[RuleModel], name: str, table: object, stored: RuleModel | None
) -> RuleChange | None:
    """Return the validated change from `stored` to `table`, or None if they are equal."""
    if not isinstance(table, dict):
        raise ValidationError(f'Each rule is a table, such as [limits."{name}"].')
    updated = copy.copy(stored) if stored else model()
    updated.name = name
    if stored is None and is_manual_window(updated):
        updated.enabled = False
    populate_rule(updated, table)
    change = RuleChange(before=stored, after=updated)
    if stored:
        changed_names = {field.name for field in change.get_field_changes()}
        if not changed_names:
            return None
        # Values that are equal once serialized keep their stored form, microseconds included.
        for field_name in get_configurable_fields(updated).keys() - changed_names:
            setattr(updated, field_name, getattr(stored, field_name))
    updated.full_clean()
    return change
