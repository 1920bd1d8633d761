import json
import re
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError
from django.db import transaction

from ra_django.distribution import loader
from ra_django.distribution.snapshot import HistoryEntry
from ra_django.management.base import OperatorCommand, add_django_options
from ra_django.management.rule_diff import FieldChange, RuleChange, diff_rule_file
from ra_django.management.toml_rules import MODELS_BY_SECTION, export_rules, load_stored_rules
from ra_django.models import Checkpoint, MaintenanceWindow, RateLimit
from ra_django.models.base import RuleModel
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.moments import microseconds_now
from ra_django.persistence.database import get_database_alias
from ra_django.presentation.rule_warnings import get_rule_warnings
from ra_django.rules.compiled import RuleState
from ra_django.runtime.factory import get_runtime

EXIT_DIFFERENT = 1
EXIT_FAILED = 2
MAX_FILE_BYTES = 20 * 2**20
MAX_WHOLE_VALUES_LENGTH = 400
_UNORDERED_LIST_FIELDS = ("paths", "except_paths", "when", "unless", "allowed_addresses")
_ENTRY_SEPARATOR = re.compile(r"[,:] ")


class RulesDifferError(CommandError):
    """`rules diff` found differences. Every other CommandError exits with EXIT_FAILED."""


def _read_rule_file(path: str) -> bytes:
    try:
        with sys.stdin.buffer if path == "-" else Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise CommandError(f"A file of rules can be up to {MAX_FILE_BYTES // 2**20} MiB.")
    return content


def _format_value(value: object) -> str:
    return "(default)" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _list_entries(value: object) -> dict[str, None]:
    """Return the entries of a list field as an ordered set. A condition's line has several."""
    lines = value if isinstance(value, list) else [value or ""]
    return dict.fromkeys(entry for line in lines for entry in _ENTRY_SEPARATOR.split(str(line)))


def _format_difference(field: FieldChange) -> str:
    """Show both values, or for a long list only the entries that differ."""
    both_values = f"{_format_value(field.old)} -> {_format_value(field.new)}"
    if len(both_values) <= MAX_WHOLE_VALUES_LENGTH or field.name not in _UNORDERED_LIST_FIELDS:
        return both_values
    old_entries = _list_entries(field.old)
    new_entries = _list_entries(field.new)
    removed = [f"- {entry}" for entry in old_entries if entry and entry not in new_entries]
    added = [f"+ {entry}" for entry in new_entries if entry and entry not in old_entries]
    return ", ".join(removed + added) or "the same entries, rearranged"


def _format_field_changes(change: RuleChange) -> list[str]:
    lines = []
    for field in change.get_field_changes():
        if change.before:
            lines.append(f"{field.name}: {_format_difference(field)}")
        elif field.name != "name":
            lines.append(f"{field.name}: {_format_value(field.new)}")
    return lines


def _format_change(change: RuleChange, *, removal_text: str) -> str:
    """Format a change as a diff entry. `removal_text` follows a rule that the file lacks."""
    if change.after is None:
        line = f"- {change} {removal_text}"
        if isinstance(change.before, RateLimit) and (count := change.before.overrides.count()):
            line += f", with its overrides ({count})"
        return line
    state = change.after.get_state()
    warnings = []
    if state not in (RuleState.OFF, RuleState.BROKEN):
        warnings.extend(get_rule_warnings(change.after))
    if state is RuleState.ENDED:
        warnings.append("It has ended, so it does nothing.")
    lines = [
        f"{'~' if change.before else '+'} {change}",
        *_format_field_changes(change),
        *(f"! {warning}" for warning in warnings),
    ]
    return "\n    ".join(lines)


def _closes_site(rule: RuleModel | None) -> bool:
    return isinstance(rule, MaintenanceWindow) and rule.closes_site


def _reject_site_closure(changes: list[RuleChange]) -> None:
    for change in changes:
        if _closes_site(change.after) and not _closes_site(change.before):
            raise CommandError(
                f"The {change} would close the whole site now. Add --close-site if you mean "
                "that. Nothing was changed."
            )


def _reject_pruning_all_rules(changes: list[RuleChange]) -> None:
    """Reject an empty file, which usually means that the command that wrote it failed."""
    if not changes or any(change.after for change in changes):
        return
    stored_count = sum(
        load_stored_rules(model).exclude(name=MANUAL_WINDOW_NAME).count()
        for model in MODELS_BY_SECTION.values()
    )
    if len(changes) == stored_count:
        raise CommandError("The file is empty of rules, so --prune would delete them all.")


def _write_history(rule: RuleModel, summary: str) -> None:
    loader.save_history(
        rule, [HistoryEntry(microseconds_now(), f"manage.py rules apply: {summary}")]
    )


def _save_change(change: RuleChange, *, using: str, prune: bool) -> None:
    if change.after:
        summary = "; ".join(_format_field_changes(change)) if change.before else "added"
        change.after.save(using=using)
        _write_history(change.after, summary)
    elif change.before and prune:
        _write_history(change.before, f"deleted {change}")
        change.before.delete()


class Command(OperatorCommand):
    help = (
        "Keep windows, limits and guards in a TOML file: export them, compare with it, or apply it."
    )

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True)
        subparsers.add_parser("export", help="Write the rules to standard output.")
        diff_parser = subparsers.add_parser(
            "diff", help="Show what differs, and exit with 1 if anything does."
        )
        apply_parser = subparsers.add_parser(
            "apply", help="Make the rules as the file says, all or none."
        )
        for subparser in (diff_parser, apply_parser):
            subparser.add_argument("file", help="Its path, or - for standard input.")
        apply_parser.add_argument(
            "--prune", action="store_true", help="Delete rules that the file lacks."
        )
        apply_parser.add_argument(
            "--close-site",
            action="store_true",
            help="Allow a window that closes the whole site now.",
        )
        add_django_options(subparsers.choices.values())

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            return super().execute(*args, **options)
        except RulesDifferError as error:
            # Django prints the exception's class name, which must stay "CommandError".
            raise CommandError(str(error), returncode=EXIT_DIFFERENT) from None
        except CommandError as error:
            error.returncode = EXIT_FAILED
            raise

    def handle(self, *args: Any, action: str, **options: Any) -> None:
        if action == "export":
            if hasattr(self.stdout, "reconfigure"):  # TOML is UTF-8 under any locale
                self.stdout.reconfigure(encoding="utf-8")
            self.stdout.write(export_rules(), ending="")
            return
        content = _read_rule_file(options["file"])
        if action == "diff":
            self._print_diff(content)
        else:
            self._apply_file(content, prune=options["prune"], allow_closure=options["close_site"])

    def _print_diff(self, content: bytes) -> None:
        changes = diff_rule_file(content)
        if not changes:
            self.stdout.write("The rules are as the file says.")
            return
        removal_text = "is not in the file; --prune deletes it"
        lines = [_format_change(change, removal_text=removal_text) for change in changes]
        self.stdout.write("\n".join(lines))
        raise RulesDifferError("The rules differ from the file.")

    def _apply_file(self, content: bytes, *, prune: bool, allow_closure: bool) -> None:
        using = get_database_alias()
        with transaction.atomic(using):
            Checkpoint.acquire_write_lock(using)
            try:
                changes = diff_rule_file(content)
            except ValidationError as error:
                raise CommandError(f"{error.messages[0]}\nNothing was changed.") from error
            if not allow_closure:
                _reject_site_closure(changes)
            if prune:
                _reject_pruning_all_rules(changes)
            removal_text = "is deleted" if prune else "is not in the file, and is kept"
            lines = [_format_change(change, removal_text=removal_text) for change in changes]
            for change in changes:
                _save_change(change, using=using, prune=prune)
        get_runtime().publish_rules()
        self.stdout.write("\n".join(lines) or "The rules were already as the file says.")
