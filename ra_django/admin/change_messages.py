"""History messages for console actions, stored in English and translated on display."""

import re
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum

from django.core.exceptions import ValidationError
from django.utils import translation
from django.utils.translation import gettext, gettext_noop

from ra_django.rules.durations import describe_duration, parse_duration


class ChangeType(StrEnum):
    """The values are stored in LogEntry and parsed back, so they must not change."""

    CLOSE = gettext_noop("Closed the whole site for %(length)s.")
    CLOSE_INDEFINITELY = gettext_noop("Closed the whole site until ended by hand.")
    READ_ONLY = gettext_noop("Made the site read-only for %(length)s.")
    READ_ONLY_INDEFINITELY = gettext_noop("Made the site read-only until ended by hand.")
    EXTEND = gettext_noop("Extended maintenance by %(length)s.")
    END = gettext_noop("Ended maintenance.")
    ENABLE = gettext_noop("Enabled.")
    DISABLE = gettext_noop("Disabled.")
    CREATE_BYPASS_LINK = gettext_noop("Made a new bypass link.")
    REVOKE_BYPASS_LINK = gettext_noop("Revoked the bypass link.")
    ENFORCE_LIMIT = gettext_noop("The limit is now enforced.")
    ENFORCE_GUARD = gettext_noop("The guard is now enforced.")
    SET_RATE = gettext_noop("Set the rate to %(text)s.")
    UNBLOCK = gettext_noop("Unblocked %(text)s.")


@dataclass(frozen=True)
class ChangeMessage:
    change_type: ChangeType
    seconds: int = 0
    text: str = ""

    def __str__(self) -> str:
        duration = describe_duration(self.seconds) if self.seconds else ""
        return gettext(self.change_type.value) % {"length": duration, "text": self.text}

    def format_untranslated(self) -> str:
        with translation.override(None):
            return str(self)


def translate_change_message(stored_message: str) -> str:
    """Translate a message from `format_untranslated`. Any other is returned unchanged."""
    for change_type in ChangeType:
        # Turn each %(name)s placeholder into a named group.
        pattern = re.sub(r"%\\\((\w+)\\\)s", r"(?P<\1>.+)", re.escape(change_type.value))
        if match := re.fullmatch(pattern, stored_message):
            params = match.groupdict()
            with suppress(ValidationError):
                seconds = parse_duration(params["length"]) if "length" in params else 0
                return str(ChangeMessage(change_type, seconds=seconds, text=params.get("text", "")))
    return stored_message
