import secrets
from datetime import timedelta
from math import inf
from typing import Any, ClassVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator
from django.db import models
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ra_django.conf import get_config
from ra_django.models.base import RuleModel
from ra_django.models.managers import RuleManager
from ra_django.moments import to_datetime
from ra_django.rules.addresses import normalize_networks
from ra_django.rules.compiled import MaintenanceRule, RuleState
from ra_django.rules.schedule import (
    WEEKDAY_NAMES,
    get_schedule_errors,
    parse_time_zone,
    parse_weekdays,
)
from ra_django.rules.schema import WindowRow

# The window that the commands and the dashboard's Start button act on.
MANUAL_WINDOW_NAME = "manual"
_SCHEDULE_FIELDS = ("starts_at", "ends_at", "repeat_from", "repeat_until", "weekdays", "time_zone")


class MaintenanceWindow(RuleModel):
    """A rule that closes the site, or part of it, once or on a repeating schedule."""

    # Set by starting and ending the manual window. They are this site's state, not configuration,
    # so fixtures and rule files do not copy them.
    MANUAL_STATE_FIELDS = (
        "enabled",
        "starts_at",
        "ends_at",
        "hold",
        "read_only",
        "paths",
        "when",
        "occasion_message",
        "bypass_nonce",
    )
    row_class = WindowRow
    field_normalizers: ClassVar = {
        **RuleModel.field_normalizers,
        "weekdays": lambda text: ", ".join(WEEKDAY_NAMES[day][:3] for day in parse_weekdays(text)),
        "time_zone": lambda text: text.strip() and parse_time_zone(text).key,
        "allowed_addresses": lambda text: "\n".join(normalize_networks(text)),
    }

    starts_at = models.DateTimeField(
        _("starts"), null=True, blank=True, help_text=_("Empty starts at once.")
    )
    ends_at = models.DateTimeField(
        _("ends"), null=True, blank=True, help_text=_("Empty lasts until you switch it off.")
    )
    hold = models.BooleanField(
        _("hold until ended by hand"),
        default=False,
        help_text=_("The end is then only the estimate that clients are told."),
    )
    read_only = models.BooleanField(
        _("read-only"),
        default=False,
        help_text=_("Visitors can still read (GET, HEAD, OPTIONS). Only changes are refused."),
    )
    repeat_from = models.TimeField(_("repeat from"), null=True, blank=True)
    repeat_until = models.TimeField(
        _("repeat until"),
        null=True,
        blank=True,
        help_text=_("It may cross midnight, as 23:30 until 00:30 does."),
    )
    weekdays = models.CharField(
        _("weekdays"), max_length=80, blank=True, default="", help_text=_("None is every day.")
    )
    time_zone = models.CharField(
        _("time zone"),
        max_length=64,
        blank=True,
        default="",
        help_text=_("The clock that the times here are on, such as Europe/Berlin."),
    )
    spread = models.PositiveIntegerField(
        _("spread the return over"),
        default=60,
        validators=[MaxValueValidator(3600)],
        help_text=_(
            "Seconds. Clients come back over this long, or a tenth of their wait if that is "
            "less, instead of all at once. 0 turns it off."
        ),
    )
    allow_staff = models.BooleanField(_("let staff through"), default=False)
    allowed_addresses = models.TextField(
        _("let these addresses through"),
        blank=True,
        default="",
        help_text=_("One a line, such as 192.0.2.7 or 198.51.100.0/24."),
    )
    # The bypass link is this value signed with SECRET_KEY.
    bypass_nonce = models.CharField(max_length=32, blank=True, default="", editable=False)
    # The message of the last start_now(). Unlike one saved in the form, it is not reused.
    occasion_message = models.TextField(blank=True, default="", editable=False)
    # When one occurrence of a repeating window was ended or extended, and its new end.
    adjusted_at = models.DateTimeField(null=True, blank=True, editable=False)
    adjusted_end = models.DateTimeField(null=True, blank=True, editable=False)

    objects = RuleManager["MaintenanceWindow"]()

    class Meta:
        ordering = ("name",)
        verbose_name = _("maintenance window")
        verbose_name_plural = _("maintenance windows")

    def _clear_stale_state(self) -> set[str]:
        """Clear the bypass link and adjustment if now invalid, and return the fields cleared."""
        cleared: set[str] = set()
        if not (self.bypass_nonce or self.adjusted_at):
            return cleared
        if self.bypass_nonce and not self.enabled:
            cleared.add("bypass_nonce")
        new_row = self.to_row()
        for stored_row in MaintenanceWindow.objects.load_rows(models.Q(pk=self.pk)):
            # A link expires with its window, and stays invalid if the window is reused.
            if self.from_row(stored_row).get_state() in (RuleState.ENDED, RuleState.OFF):
                cleared.add("bypass_nonce")
            # A new schedule discards a manual adjustment to an occurrence of the old one.
            if any(
                getattr(stored_row, name) != getattr(new_row, name) for name in _SCHEDULE_FIELDS
            ):
                self.adjusted_at = None
                self.adjusted_end = None
                cleared |= {"adjusted_at", "adjusted_end"}
        if "bypass_nonce" in cleared:
            self.bypass_nonce = ""
        return cleared

    def save(self, *args: Any, **kwargs: Any) -> None:
        cleared_fields = self._clear_stale_state()
        if kwargs.get("update_fields"):
            kwargs["update_fields"] = {*kwargs["update_fields"], *cleared_fields}
        super().save(*args, **kwargs)

    def clean(self) -> None:
        super().clean()
        if errors := get_schedule_errors(self.to_row()):
            raise ValidationError(errors)
        self._clear_stale_state()

    def to_row(self) -> WindowRow:
        return WindowRow.from_mapping(self._serialize_fields())

    def compile_rule(self) -> MaintenanceRule:
        return MaintenanceRule(self.to_row(), get_config())

    @property
    def is_active(self) -> bool:
        return self.get_state() is RuleState.ACTIVE

    @property
    def closes_site(self) -> bool:
        return self.is_active and self.compile_rule().closes_site(timezone.now().timestamp())

    def get_version(self) -> str:
        """Add the active occurrence's start, so that a stale form cannot act on the next one."""
        version = super().get_version()
        now = timezone.now().timestamp()
        if not self.is_active:
            return f"{version}."
        occurrence_start = self.compile_rule().schedule.get_next_interval(now).start
        return f"{version}.{occurrence_start}"

    def rotate_bypass_nonce(self) -> None:
        """Create a new bypass link, which invalidates the previous one. Does not save."""
        self.bypass_nonce = secrets.token_hex(16)

    def start_now(
        self, seconds: int | None, *, hold: bool, read_only: bool, message: str | None
    ) -> None:
        """Activate the window for `seconds`, or indefinitely for None or 0. Does not save."""
        if self.repeat_from:
            raise ValidationError(_("This window repeats. Start one with another name."))
        now = timezone.now()
        if not self.is_active:
            self.starts_at = None
            self.bypass_nonce = ""
            self.hold = False
            if self.message == self.occasion_message:
                self.message = ""
        self.enabled = True
        # Only end_now() releases a hold: a second start must not let the site reopen by itself.
        self.hold = self.hold or hold
        self.read_only = read_only
        self.ends_at = now + timedelta(seconds=seconds) if seconds else None
        if message is not None:
            self.message = message
            self.occasion_message = message

    def extend_by(self, seconds: int) -> None:
        """Postpone the end of the active occurrence. Does not save."""
        if not self.is_active:
            raise ValidationError(_("This window is not active, so there is nothing to extend."))
        now = timezone.now().timestamp()
        expected_end = self.compile_rule().schedule.get_expected_end(now, now)
        new_end = to_datetime((now if expected_end == inf else expected_end) + seconds)
        if self.repeat_from:
            self.adjusted_at = to_datetime(now)
            self.adjusted_end = new_end
            return
        if self.ends_at is None:
            # An open-ended window gains only an estimate. It must not end by itself.
            self.hold = True
        self.ends_at = new_end

    def end_now(self) -> None:
        """End the active occurrence, and disable a window that does not repeat. Does not save."""
        self.bypass_nonce = ""
        if self.repeat_from:
            now = timezone.now()
            self.adjusted_at = now
            self.adjusted_end = now
        else:
            self.enabled = False
