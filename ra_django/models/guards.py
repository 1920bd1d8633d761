from typing import ClassVar

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models
from django.utils.translation import gettext_lazy as _

from ra_django.conf import get_config
from ra_django.models.base import RuleModel
from ra_django.models.managers import RuleManager
from ra_django.rules.compiled import OverloadRule
from ra_django.rules.keys import parse_key
from ra_django.rules.schema import OverloadRuleRow
from ra_django.rules.validation import get_overload_errors


class OverloadGuard(RuleModel):
    """A rule that sheds requests by queue time or by concurrency."""

    row_class = OverloadRuleRow
    field_normalizers: ClassVar = {
        **RuleModel.field_normalizers,
        "key": lambda text: str(parse_key(text.strip() or "all", get_config().keys)),
    }

    max_queue_ms = models.PositiveIntegerField(
        _("longest wait in the queue"),
        null=True,
        blank=True,
        validators=[MinValueValidator(10), MaxValueValidator(600_000)],
        help_text=_(
            "Milliseconds, such as 500. A request that would be queued for longer gets 503."
        ),
    )
    at_once = models.PositiveIntegerField(
        _("most in progress at once"),
        null=True,
        blank=True,
        validators=[MinValueValidator(1), MaxValueValidator(1_000_000)],
        help_text=_("Across all workers and hosts."),
    )
    key = models.CharField(
        _("count each"),
        max_length=100,
        default="all",
        help_text=_("For the most at once: all, or a key such as user or ip, as for a limit."),
    )
    observe_only = models.BooleanField(
        _("observe only"),
        default=False,
        help_text=_("Show on the dashboard what would be refused, and refuse nothing."),
    )

    objects = RuleManager["OverloadGuard"]()

    class Meta:
        ordering = ("name",)
        verbose_name = _("overload guard")
        verbose_name_plural = _("overload guards")

    def clean(self) -> None:
        super().clean()
        try:
            errors = get_overload_errors(self.to_row(), get_config())
        except ValidationError:
            return  # clean_fields() reports the invalid key
        if errors:
            raise ValidationError(errors)

    def to_row(self) -> OverloadRuleRow:
        return OverloadRuleRow.from_mapping(self._serialize_fields())

    def compile_rule(self) -> OverloadRule:
        return OverloadRule(self.to_row(), get_config())
