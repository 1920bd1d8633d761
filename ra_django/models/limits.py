from typing import Any, ClassVar

from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from ra_django.conf import get_config
from ra_django.models.base import RuleModel
from ra_django.models.managers import RuleManager
from ra_django.models.normalizers import normalize_choice, normalize_costs
from ra_django.moments import microseconds_now
from ra_django.rules.compiled import RateLimitRule
from ra_django.rules.durations import normalize_penalty
from ra_django.rules.keys import parse_key
from ra_django.rules.methods import parse_methods
from ra_django.rules.plans import normalize_plans
from ra_django.rules.rates import normalize_rates
from ra_django.rules.schema import LimitRow
from ra_django.rules.validation import get_limit_errors


class RateLimit(RuleModel):
    """A rule that limits how many requests each client may send in a period."""

    row_class = LimitRow
    field_normalizers: ClassVar = {
        **RuleModel.field_normalizers,
        "rate": normalize_rates,
        "address_rate": normalize_rates,
        "key": lambda text: str(parse_key(text, get_config().keys)),
        "methods": lambda text: ", ".join(parse_methods(text)),
        "counts": normalize_choice,
        "penalty": normalize_penalty,
        "plans": normalize_plans,
        "costs": normalize_costs,
    }

    rate = models.CharField(
        _("rate"),
        max_length=200,
        help_text=_("Such as 100/m, 5/15m or 5000/month. Several all hold: 10/s, 1000/h."),
    )
    key = models.CharField(
        _("count each"),
        max_length=100,
        default="ip",
        help_text=_(
            "ip, network, user, account (failed sign-ins), host, header:X-Api-Key, get:token, "
            "post:email, url:slug, code (no request), or all for one shared allowance. Join keys "
            "with +. A request without the key counts by its address."
        ),
    )
    address_rate = models.CharField(
        _("also limit each address to"),
        max_length=200,
        blank=True,
        default="",
        help_text=_(
            "Clients choose their own headers and fields, so pair such a key with a rate for "
            "each address, such as 20/15m."
        ),
    )
    methods = models.CharField(
        _("methods"),
        max_length=200,
        blank=True,
        default="",
        help_text=_("Such as POST, PUT. Empty is every method. GET covers HEAD."),
    )
    applies_to = models.CharField(
        _("applies to"),
        max_length=9,
        blank=True,
        default="",
        choices=[
            ("", _("Everybody")),
            ("anonymous", _("Anonymous clients only")),
            ("signed_in", _("Signed-in clients only")),
        ],
    )
    exempt_staff = models.BooleanField(_("exempt staff"), default=False)
    observe_only = models.BooleanField(
        _("observe only"),
        default=False,
        help_text=_("Show on the dashboard what would be refused, and refuse nothing."),
    )
    counts = models.CharField(
        _("what counts"),
        max_length=9,
        blank=True,
        default="",
        db_default="",
        choices=[
            ("", _("Every request")),
            ("failures", _("Failures (4xx)")),
            ("successes", _("Successes (below 400)")),
        ],
    )
    penalty = models.CharField(
        _("penalty"),
        max_length=200,
        blank=True,
        default="",
        db_default="",
        help_text=_(
            "How long a client that goes over is refused, the first, second and each later "
            "time, such as 15m, 1h, 1d. A day without going over starts the list again."
        ),
    )
    plans = models.TextField(
        _("plans"),
        blank=True,
        default="",
        db_default="",
        help_text=_(
            "One a line, such as Pro: 100/s, 1000000/month. The first plan that the client has "
            "replaces the rate. By default, a user's groups are their plans."
        ),
    )
    costs = models.TextField(
        _("costs"),
        blank=True,
        default="",
        db_default="",
        help_text=_(
            "One a line, such as /api/export/* = 10. The first that matches counts; else 1."
        ),
    )

    # Part of the counters' names, since a restored database gives an ID to a second limit.
    counter_salt = models.BigIntegerField(default=0, db_default=0, editable=False)

    objects = RuleManager["RateLimit"]()

    class Meta:
        ordering = ("name",)
        verbose_name = _("rate limit")
        verbose_name_plural = _("rate limits")

    def save(self, *args: Any, **kwargs: Any) -> None:
        if self.pk is None:
            self.prepare_insert()
        super().save(*args, **kwargs)

    def prepare_insert(self) -> None:
        self.counter_salt = microseconds_now()

    def clean(self) -> None:
        super().clean()
        try:
            errors = get_limit_errors(self.to_row(), get_config())
        except ValidationError:
            return  # clean_fields() reports the invalid field
        if errors:
            raise ValidationError(errors)
        if "account" in parse_key(self.key, get_config().keys).kinds:
            self.counts = "failures"

    def to_row(self) -> LimitRow:
        return LimitRow.from_mapping(self._serialize_fields())

    def compile_rule(self) -> RateLimitRule:
        return RateLimitRule(self.to_row(), get_config())
