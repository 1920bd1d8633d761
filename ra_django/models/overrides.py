from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, ClassVar

from django.contrib.auth import get_user_model
from django.contrib.auth.base_user import AbstractBaseUser
from django.core.exceptions import ValidationError
from django.db import models
from django.utils.translation import gettext_lazy as _

from ra_django.conf import get_config, secret_ids
from ra_django.models.base import PublishedModel
from ra_django.models.limits import RateLimit
from ra_django.models.managers import PublishedManager
from ra_django.rules.client_keys import ClientKey, ClientKind, describe_client
from ra_django.rules.overrides import Override, parse_client_key
from ra_django.rules.plans import parse_costs
from ra_django.rules.rates import normalize_rates, parse_rates
from ra_django.rules.schema import OverrideRow
from ra_django.rules.validation import describe_excessive_cost

# Keeps the joined IDs within the max_length of `ClientOverride.secret_ids`.
MAX_SECRET_IDS = 25


def get_users_by_client_key(client_keys: Iterable[str]) -> dict[str, AbstractBaseUser]:
    """Fetch, in one query, the users that the `user:` keys among `client_keys` refer to."""
    user_model = get_user_model()
    user_ids = []
    for client_key in map(ClientKey, client_keys):
        if client_key.kind == ClientKind.USER:
            with suppress(ValidationError):
                user_ids.append(user_model._meta.pk.to_python(client_key.value))
    users = user_model._default_manager.filter(pk__in=user_ids)
    return {ClientKey.from_value(ClientKind.USER, user.pk): user for user in users}


class OverrideManager(PublishedManager["ClientOverride"]):
    def get_by_natural_key(self, client_key: str, limit_name: str) -> ClientOverride:
        return self.get(client=client_key, limit__name=limit_name or None)


class ClientOverride(PublishedModel):
    """An exemption, a custom rate or a block for one client, under one limit or all limits."""

    MAX_ROWS = 20_000
    row_class = OverrideRow
    field_normalizers: ClassVar = {"client": parse_client_key, "rate": normalize_rates}

    client = models.CharField(_("client"), max_length=191, db_index=True)
    limit = models.ForeignKey(
        RateLimit,
        on_delete=models.CASCADE,
        null=True,
        blank=True,
        related_name="overrides",
        verbose_name=_("limit"),
        help_text=_(
            "Empty is every limit. A block of an address or a user then covers the whole site."
        ),
    )
    action = models.CharField(
        _("action"),
        max_length=6,
        default="exempt",
        choices=[("exempt", _("Exempt")), ("rate", _("Another rate")), ("block", _("Blocked"))],
        help_text=_("A blocked client gets 403 and no Retry-After."),
    )
    rate = models.CharField(
        _("rate"), max_length=200, blank=True, default="", help_text=_("Such as 1000/m.")
    )
    expires_at = models.DateTimeField(
        _("expires"), null=True, blank=True, help_text=_("Empty never expires.")
    )
    note = models.CharField(_("note"), max_length=500, blank=True, default="")
    # For a hashed client: the IDs of the site's secret keys when the override was entered.
    secret_ids = models.CharField(
        max_length=200, blank=True, default="", db_default="", editable=False
    )

    objects: ClassVar[OverrideManager] = OverrideManager()

    class Meta:
        verbose_name = _("client override")
        verbose_name_plural = _("client overrides")

    def __str__(self) -> str:
        return f"{describe_client(self.client_key, self.username)}: {self.get_action_display()}"

    @property
    def client_key(self) -> ClientKey:
        """`client` in canonical form. Code may have saved it raw, as an address without `ip:`."""
        with suppress(ValidationError):
            return parse_client_key(self.client)
        return ClientKey(self.client)

    @cached_property
    def username(self) -> str:
        user = get_users_by_client_key([self.client]).get(self.client)
        return str(user.get_username()) if user else ""

    def save(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("username", None)  # invalidate the cached property
        unchanged = ClientOverride.objects.using_primary().filter(pk=self.pk, client=self.client)
        if not unchanged.exists():
            is_hashed = ClientKey(self.client).is_hashed
            self.secret_ids = " ".join(secret_ids()[:MAX_SECRET_IDS]) if is_hashed else ""
        super().save(*args, **kwargs)

    def natural_key(self) -> tuple[str, str]:
        return self.client, self.limit.name if self.limit else ""

    natural_key.dependencies = ("ra_django.ratelimit",)  # type: ignore[attr-defined]

    def clean(self) -> None:
        super().clean()
        if (self.action == "rate") != bool(self.rate):
            raise ValidationError({"rate": _("Give a rate with “Another rate”, and only then.")})
        if error_message := self._get_cost_error():
            raise ValidationError({"rate": error_message})
        duplicates = ClientOverride.objects.filter(client=self.client, limit=self.limit_id)
        if duplicates.exclude(pk=self.pk).exists():
            raise ValidationError(_("This client already has an override there. Edit that one."))

    def _get_cost_error(self) -> str:
        """Return an error message if one request can cost more than `rate` allows, else ""."""
        limits = [self.limit] if self.limit else RateLimit.objects.using_primary().exclude(costs="")
        try:
            lowest_rate = min(parse_rates(self.rate))
            costs = [path_cost.cost for limit in limits for path_cost in parse_costs(limit.costs)]
        except ValidationError:
            return ""  # clean_fields() reports an invalid rate, and a broken limit is skipped
        highest_cost = max(costs, default=0)
        if highest_cost > lowest_rate.requests:
            return describe_excessive_cost(highest_cost, lowest_rate)
        return ""

    def to_row(self) -> OverrideRow:
        return OverrideRow.from_mapping(self._serialize_fields())

    def compile_rule(self) -> Override:
        return Override(self.to_row(), get_config())
