"""Base classes of the forms for rules and overrides."""

import json
from datetime import datetime, time
from typing import TYPE_CHECKING, Any, ClassVar
from zlib import crc32

from django import forms
from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import cached_property
from django.utils.translation import gettext

# ModelForm is generic only in the type stubs.
if TYPE_CHECKING:
    ModelForm = forms.ModelForm[Any]
else:
    ModelForm = forms.ModelForm

# Leaves space in the name field for a suffix such as " (2)".
MAX_COPIED_NAME_LENGTH = 90


def _compute_checksum(value: object) -> str:
    """Return a checksum of a field's value, at the precision that a form displays."""
    if isinstance(value, datetime):
        # timestamp() can overflow in the first and last year.
        value = int(value.timestamp()) if 1 < value.year < 9999 else value.year
    elif isinstance(value, time):
        value = value.replace(microsecond=0)
    elif isinstance(value, Model):
        value = value.pk
    text = "" if value is None else " ".join(str(value).split())
    return f"{crc32(text.encode(errors='replace')):x}"


class ConsoleForm(ModelForm):
    """A form that merges concurrent edits field by field, and can ask for confirmation.

    The hidden field `seen` holds a checksum of each value as it was rendered. Comparing that with
    the submitted and the stored value shows who changed a field, so that saving reverts nobody
    else's change.
    """

    request: ClassVar[HttpRequest]  # set by PublishedModelAdmin.get_form()
    # Fields that are consistent only if one operator chose all of them, so they are never merged.
    interdependent_fields: ClassVar[frozenset[str]] = frozenset()

    seen = forms.CharField(widget=forms.HiddenInput, required=False)
    confirm = forms.BooleanField(required=False)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._stored_values = {
            field.name: getattr(self.instance, field.name)
            for field in self.instance._meta.concrete_fields
            if field.name in self.fields
        }
        self._stored_checksums = {
            name: _compute_checksum(value) for name, value in self._stored_values.items()
        }
        self.merged_field_labels: list[str] = []  # fields in which a concurrent edit was kept
        if self.instance.pk:
            self.initial["seen"] = json.dumps(self._stored_checksums)

    def _parse_rendered_checksums(self) -> dict[str, object]:
        if not self.instance.pk:
            return {}
        try:
            checksums = json.loads(self.cleaned_data.get("seen", ""))
        except ValueError:
            return {}
        return checksums if isinstance(checksums, dict) else {}

    def clean(self) -> None:
        super().clean()
        self._merge_concurrent_edits()

    def _merge_concurrent_edits(self) -> None:
        stored = self._stored_checksums
        rendered = stored | self._parse_rendered_checksums()
        names = stored.keys() & self.cleaned_data.keys()
        submitted = {name: _compute_checksum(self.cleaned_data[name]) for name in names}
        edited_here = {name for name in names if submitted[name] != rendered[name]}
        edited_elsewhere = {name for name in names if stored[name] != rendered[name]}
        if edited_here & self.interdependent_fields:
            edited_here |= edited_elsewhere & self.interdependent_fields

        for name in names - edited_here:
            if name in edited_elsewhere:
                self.merged_field_labels.append(str(self.fields[name].label))
            # An unedited datetime keeps the microseconds that the form does not display.
            if name in edited_elsewhere or isinstance(self.cleaned_data[name], datetime):
                self.cleaned_data[name] = self._stored_values[name]

        conflicts = [
            name for name in edited_here & edited_elsewhere if submitted[name] != stored[name]
        ]
        for name in conflicts:
            self._add_conflict_error(name)
            rendered[name] = stored[name]  # so that saving again overwrites the stored value
        if conflicts:
            self.data = self.data.copy()  # type: ignore[attr-defined]
            self.data["seen"] = json.dumps(rendered)

    def _add_conflict_error(self, field_name: str) -> None:
        value = timezone.template_localtime(self._stored_values[field_name])  # type: ignore[attr-defined]
        if isinstance(value, datetime):
            value = f"{value:%Y-%m-%d %H:%M %Z}"
        template = gettext(
            "Since you opened this form, somebody has changed this to “%s”. "
            "Save again to replace that."
        )
        self.add_error(field_name, template % ("" if value is None else value))

    @cached_property
    def changed_data(self) -> list[str]:
        """The fields that differ from the stored values, whatever the page displayed."""
        return [
            name
            for name, checksum in self._stored_checksums.items()
            if _compute_checksum(getattr(self.instance, name)) != checksum
        ]

    def get_confirmation_prompt(self) -> str:
        """Return what the operator must confirm before saving, or "" if nothing."""
        return ""

    def full_clean(self) -> None:
        super().full_clean()
        if not self.is_bound or self.errors or self.cleaned_data["confirm"]:
            return
        if prompt := self.get_confirmation_prompt():
            self.add_error("confirm", gettext("%s Tick the box and save again.") % prompt)


class RuleForm(ConsoleForm):
    def clean_name(self) -> str:
        """With "Save as new", append the first number that makes the name unique."""
        name: str = self.cleaned_data["name"]
        if "_saveasnew" not in self.data:
            return name
        rules = type(self.instance).objects.using_primary()
        existing_names = set(rules.values_list("name", flat=True))
        unique_name = name
        copy_number = 1
        while unique_name in existing_names:
            copy_number += 1
            unique_name = f"{name[:MAX_COPIED_NAME_LENGTH]} ({copy_number})"
        return unique_name
