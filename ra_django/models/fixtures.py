"""Validation of the rules and overrides that `loaddata` saves."""

from dataclasses import replace
from typing import Any

from django.core.exceptions import ValidationError
from django.core.management import CommandError

from ra_django.conf import get_config
from ra_django.models.base import RuleModel
from ra_django.models.limits import RateLimit
from ra_django.models.overrides import ClientOverride
from ra_django.models.windows import MANUAL_WINDOW_NAME, MaintenanceWindow
from ra_django.rules.overrides import Override


def _preserve_manual_window_state(window: MaintenanceWindow, using: str) -> None:
    """Keep a fixture from starting or ending manual maintenance."""
    stored = MaintenanceWindow.objects.using(using).filter(name=MANUAL_WINDOW_NAME).first()
    if window.name != MANUAL_WINDOW_NAME:
        if stored and stored.pk == window.pk and stored.is_active:
            raise CommandError(f'"{window}" would replace "{MANUAL_WINDOW_NAME}", which is active.')
    elif stored:
        if stored.is_active and stored.message == stored.occasion_message:
            window.message = stored.message
        for field_name in MaintenanceWindow.MANUAL_STATE_FIELDS:
            setattr(window, field_name, getattr(stored, field_name))
    else:
        window.enabled = False
        window.bypass_nonce = ""


def _preserve_usage(limit: RateLimit, using: str) -> None:
    """Keep the counters of a limit that the fixture updates."""
    stored = RateLimit.objects.using(using).filter(pk=limit.pk, name=limit.name).first()
    if stored:
        limit.counter_salt = stored.counter_salt


def prepare_fixture_instance(
    instance: RuleModel | ClientOverride, raw: bool, using: str, **kwargs: Any
) -> None:
    """On pre_save of a fixture, preserve manual maintenance and reject a rule that is invalid."""
    if not raw:
        return
    if isinstance(instance, MaintenanceWindow):
        _preserve_manual_window_state(instance, using)
    elif isinstance(instance, RateLimit):
        _preserve_usage(instance, using)
    try:
        if isinstance(instance, ClientOverride):
            # An override hashed under another SECRET_KEY is loaded, and displayed as broken.
            Override(replace(instance.to_row(), secret_ids=""), get_config())
        elif instance.enabled:
            instance.compile_rule()
    except ValidationError as error:
        label = f'{instance._meta.verbose_name} "{instance.to_row()}"'
        raise CommandError(f"The {label} is wrong: {' '.join(error.messages)}") from error
