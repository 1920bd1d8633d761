"""Abstract base classes of the rule and override models."""

from collections.abc import Collection, Mapping
from datetime import datetime
from functools import partial
from typing import ClassVar, Self
from zlib import crc32

from django.core.exceptions import ValidationError
from django.db import connections, models, router
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ra_django.models.managers import ModelField, get_migrated_fields, serialize_field_values
from ra_django.models.normalizers import (
    FieldNormalizer,
    normalize_choice,
    normalize_conditions,
    normalize_message,
    normalize_paths,
)
from ra_django.models.status import RuleStatus
from ra_django.moments import to_datetime
from ra_django.rules.compiled import Rule, RuleState
from ra_django.rules.normalization import normalize_text, strip_invisible
from ra_django.rules.overrides import Override
from ra_django.rules.schema import Row
from ra_django.rules.validation import describe_contradiction

SUPPORTED_YEARS = range(2000, 3000)
# Every other text field has its letters, quotes and dashes normalized before it is parsed.
_FREE_TEXT_FIELDS = ("name", "message", "note")


class PublishedModel(models.Model):
    """A model whose rows are published to the workers."""

    MAX_ROWS: ClassVar[int]
    row_class: ClassVar[type[Row]]
    field_normalizers: ClassVar[Mapping[str, FieldNormalizer]]

    class Meta:
        abstract = True

    def _serialize_fields(self) -> dict[str, object]:
        names = [field.attname for field in self._meta.concrete_fields]
        return serialize_field_values({name: getattr(self, name) for name in names})

    def to_row(self) -> Row:
        """Return the field values in the form that is published."""
        raise NotImplementedError

    @classmethod
    def from_row(cls, row: Row) -> Self:
        values = {}
        for field in cls._meta.concrete_fields:
            value = getattr(row, field.attname)
            if isinstance(field, models.DateTimeField) and value is not None:
                values[field.attname] = to_datetime(value)
            else:
                values[field.attname] = field.to_python(value)
        return cls(**values)

    def prepare_insert(self) -> None:
        """Set the fields that must be unique to a new row."""

    def get_version(self) -> str:
        """Return a checksum of the fields, which a form posts back for optimistic locking."""
        return f"{crc32(ascii(self.to_row()).encode()):x}"

    def compile_rule(self) -> Rule | Override:
        """Parse the fields into the object that the engine uses, or raise ValidationError."""
        raise NotImplementedError

    def get_status(self) -> RuleStatus:
        """Return the current state, with the validation error if the rule does not compile."""
        if not getattr(self, "enabled", True):
            return RuleStatus(RuleState.OFF)
        try:
            state = self.compile_rule().get_state(timezone.now().timestamp())
        except ValidationError as error:
            return RuleStatus(RuleState.BROKEN, error.messages[0])
        return RuleStatus(RuleState(state))

    def get_state(self) -> RuleState:
        return self.get_status().state

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        excluded = set(exclude or ())
        errors = self._normalize_fields(excluded) | self._validate_years(excluded)
        try:
            super().clean_fields(excluded | set(errors))
        except ValidationError as error:
            errors = error.update_error_dict(errors)
        if errors:
            raise ValidationError(errors)

    def _normalize_fields(self, excluded: set[str]) -> dict[str, list[ValidationError]]:
        """Apply `field_normalizers` in place, and return their errors by field name."""
        errors = {}
        for name, normalize in self.field_normalizers.items():
            if name in excluded:
                continue
            text = str(getattr(self, name) or "")
            try:
                if name not in _FREE_TEXT_FIELDS:
                    text = normalize_text(text)
                setattr(self, name, normalize(text))
            except ValidationError as error:
                errors[name] = error.error_list
        return errors

    def _validate_years(self, excluded: set[str]) -> dict[str, list[ValidationError]]:
        errors = {}
        for field in self._meta.concrete_fields:
            if field.name in excluded:
                continue
            value = getattr(self, field.attname)
            if isinstance(value, datetime) and value.year not in SUPPORTED_YEARS:
                message = _("Give a year from 2000 to 2999, or leave this empty.")
                errors[field.name] = [ValidationError(message)]
        return errors

    def clean(self) -> None:
        if self._state.adding and type(self)._default_manager.count() >= self.MAX_ROWS:
            raise ValidationError(
                _("There can be up to %(most)d of these. Delete some that you no longer need."),
                params={"most": self.MAX_ROWS},
            )


class RuleModel(PublishedModel):
    """The fields that maintenance windows, rate limits and overload guards share."""

    MAX_ROWS = 5000
    field_normalizers: ClassVar[Mapping[str, FieldNormalizer]] = {
        "name": strip_invisible,
        "message": normalize_message,
        "paths": normalize_paths,
        "except_paths": normalize_paths,
        "retry_after_form": normalize_choice,
        "when": partial(normalize_conditions, require_all=True),
        "unless": partial(normalize_conditions, require_all=False),
    }

    name = models.CharField(_("name"), max_length=100, unique=True)
    enabled = models.BooleanField(_("enabled"), default=True)
    paths = models.TextField(
        _("paths"),
        blank=True,
        default="",
        help_text=_(
            "One a line; empty is the whole site. /login/ is one path, /api/* is all under it, "
            "/orders/&lt;id&gt;/ takes one segment, name:api:order-detail is a URL name."
        ),
    )
    except_paths = models.TextField(
        _("except paths"),
        blank=True,
        default="",
        help_text=_("Paths to leave alone, such as /api/webhooks/*."),
    )
    retry_after_form = models.CharField(
        _("Retry-After form"),
        max_length=7,
        blank=True,
        default="",
        choices={"": _("The site's setting"), "seconds": _("Seconds"), "date": _("HTTP date")},
    )
    message = models.TextField(
        _("message"),
        max_length=2000,
        blank=True,
        default="",
        help_text=_("Plain text that refused clients see, such as “We are upgrading the shop.”"),
    )
    when = models.TextField(
        _("only when"),
        blank=True,
        default="",
        db_default="",
        help_text=_(
            "One condition a line, and all must hold: host: *.example.com, or "
            "header:User-Agent: *GPTBot*, *CCBot*, or get:action: export, or signed_in."
        ),
    )
    unless = models.TextField(
        _("unless"),
        blank=True,
        default="",
        db_default="",
        help_text=_(
            "One condition a line, and any one lifts the rule: address: 192.0.2.0/24, or "
            "group: Support, or staff."
        ),
    )

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return self.name

    def natural_key(self) -> tuple[str]:
        return (self.name,)

    def compile_rule(self) -> Rule:
        raise NotImplementedError

    def clean(self) -> None:
        super().clean()
        try:
            contradiction = self.compile_rule().conditions.find_contradiction()
        except ValidationError:
            return  # the invalid field is reported by itself
        if contradiction:
            raise ValidationError(describe_contradiction(contradiction))

    def save_by_name(self) -> None:
        """Update or insert the rule with this name, even if the latest migration has not run."""
        model = type(self)
        using = router.db_for_write(model)
        fields = [field for field in get_migrated_fields(model) if not field.primary_key]
        same_name = model._default_manager.using(using).filter(name=self.name)
        if not same_name.exists():
            self._insert_columns(fields, using)
        self.pk = same_name.values_list("pk", flat=True).get()
        self.save(using=using, update_fields=[field.name for field in fields])

    def _insert_columns(self, fields: list[ModelField], using: str) -> None:
        """Insert in raw SQL, because the ORM would also name columns that do not exist yet."""
        connection = connections[using]
        quote_name = connection.ops.quote_name
        table = quote_name(self._meta.db_table)
        columns = ", ".join(quote_name(str(field.column)) for field in fields)
        placeholders = ", ".join("%s" for _field in fields)
        values = [
            field.get_db_prep_save(getattr(self, field.attname), connection) for field in fields
        ]
        with connection.cursor() as cursor:
            cursor.execute(f"INSERT INTO {table} ({columns}) VALUES ({placeholders})", values)  # noqa: S608
