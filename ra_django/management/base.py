"""The base class and helpers of the management commands."""

import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Sequence
from io import TextIOWrapper
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import BaseCommand, CommandError
from django.db import Error as DatabaseError

from ra_django.rules.durations import parse_duration

DATABASE_ERRORS = (DatabaseError, TimeoutError)


def parse_duration_argument(text: str) -> int:
    """Convert an argument such as "30m" to seconds, for argparse's `type=`."""
    try:
        return parse_duration(text)
    except ValidationError as error:
        raise ArgumentTypeError(error.messages[0]) from None


def describe_database_error(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0] or "it did not answer in time"
    if "ra_django_" in first_line:  # the error names one of this app's tables
        return f"{first_line}; has migrate been run?"
    return first_line


def add_django_options(subparsers: Iterable[ArgumentParser]) -> None:
    """Accept Django's common options after a subcommand, which is where scripts put them."""
    for parser in subparsers:
        for option in ("--settings", "--pythonpath"):
            parser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
        parser.add_argument("-v", "--verbosity", type=int, default=SUPPRESS, help=SUPPRESS)
        for flag in ("--traceback", "--no-color"):
            parser.add_argument(flag, action="store_true", default=SUPPRESS, help=SUPPRESS)


class OperatorCommand(BaseCommand):
    """A command that reports validation and database errors without a traceback."""

    # A failing check elsewhere in the project must not stop an operator during an incident.
    requires_system_checks = ()

    def execute(self, *args: Any, **options: Any) -> str | None:
        if isinstance(sys.stdout, TextIOWrapper):  # a rule's name may not fit its encoding
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().execute(*args, **options)
        except ValidationError as error:
            raise CommandError(" ".join(error.messages)) from error
        except DATABASE_ERRORS as error:
            cause = describe_database_error(error)
            raise CommandError(f"The database is not available: {cause}") from error


def _replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Align `rows` in columns. Control characters are replaced, as some text is client input."""
    text_rows = [[_replace_control_characters(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths, strict=True)) for row in text_rows)
    return "\n".join(line.rstrip() for line in lines)
