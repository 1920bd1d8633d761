"""Handlers for the dashboard's buttons.

Each checks its permission. A form posts the version that it was rendered from as `seen`, and a
handler does not act on an object that has changed since.
"""

import re
import time
from collections.abc import Callable

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from ra_django.admin.base import ConsoleAdmin, Permission, describe_stale_form
from ra_django.admin.change_messages import ChangeMessage, ChangeType
from ra_django.distribution import loader
from ra_django.models import ClientOverride, MaintenanceWindow, OverloadGuard, RateLimit
from ra_django.models.base import PublishedModel
from ra_django.models.windows import MANUAL_WINDOW_NAME
from ra_django.persistence.database import get_database_alias
from ra_django.presentation import client_usage
from ra_django.rules.durations import parse_duration
from ra_django.rules.rates import parse_rates
lazy from ra_django.presentation.client_lookup import ClientProfile
lazy from ra_django.presentation.descriptions import describe_occurrence, describe_refusal_cause
lazy from ra_django.presentation.rule_warnings import can_exempt_addresses
lazy from ra_django.runtime.factory import get_runtime

MAX_MESSAGE_LENGTH = 2000

# Returns a confirmation page, or None when it is done. Raises ValidationError to show an error.
type ActionHandler = Callable[[ConsoleAdmin, HttpRequest], HttpResponse | None]


def _get_posted_object[M: PublishedModel](
    model_admin: ConsoleAdmin,
    request: HttpRequest,
    model: type[M],
    permission: Permission = Permission.CHANGE,
) -> M:
    """Return the object with the posted `pk`, after checking `permission` and its version."""
    model_admin.require_permission(request, permission, model)
    pk = request.POST.get("pk", "")
    instance = None
    if re.fullmatch("[0-9]{1,18}", pk):
        instance = model._default_manager.using(get_database_alias()).filter(pk=pk).first()
    if instance is None:
        raise ValidationError(_("That no longer exists."))
    version = instance.get_version()
    if request.POST.get("seen", version) != version:
        raise ValidationError(describe_stale_form(instance))
    return instance


def _describe_schedule(window: MaintenanceWindow) -> str:
    return f"{describe_occurrence(window.compile_rule(), time.time())}."


def get_manual_window_version(window: MaintenanceWindow | None) -> str:
    """Return the version of the window that the Start button would replace, or "" if none."""
    if window and window.get_state().is_active_or_scheduled:
        return window.get_version()
    return ""


def _get_start_change_type(*, read_only: bool, has_end: bool) -> ChangeType:
    if read_only:
        return ChangeType.READ_ONLY if has_end else ChangeType.READ_ONLY_INDEFINITELY
    return ChangeType.CLOSE if has_end else ChangeType.CLOSE_INDEFINITELY


def start_maintenance(model_admin: ConsoleAdmin, request: HttpRequest) -> HttpResponse | None:
    """Start the manual window, or return a page that asks for confirmation first."""
    model_admin.require_permission(request, Permission.CHANGE, MaintenanceWindow)
    window = MaintenanceWindow.objects.using_primary().filter(name=MANUAL_WINDOW_NAME).first()
    if window is None:
        model_admin.require_permission(request, Permission.ADD, MaintenanceWindow)
        window = MaintenanceWindow(name=MANUAL_WINDOW_NAME, enabled=False)
    version = get_manual_window_version(window)
    replacement_note = ""
    if version:
        replacement_note = _("It replaces “%s”:") % window + f" {_describe_schedule(window)}"

    duration = request.POST.get("duration", "").strip()
    seconds = parse_duration(duration) if duration else 0
    mode = request.POST.get("mode", "")
    read_only = mode == "read_only"
    message = request.POST.get("message", "").replace("\0", "").strip()[:MAX_MESSAGE_LENGTH]
    window.start_now(seconds, hold=False, read_only=read_only, message=message or None)
    # The button's label promises the whole site.
    window.paths = ""
    window.when = ""
    if error_message := window.get_status().error_message:
        raise ValidationError(f"“{window}”: {error_message}")

    if "ask" in request.POST or request.POST.get("seen", version) != version:
        title = _("Make the site read-only now?") if read_only else _("Close the whole site now?")
        lines = (_describe_schedule(window), window.message, replacement_note)
        fields = {"duration": duration, "mode": mode, "message": message, "seen": version}
        context = {
            "title": title,
            "lines": [line for line in lines if line],
            "hidden_fields": list(fields.items()),
            "confirm_label": _("Start maintenance"),
        }
        return model_admin.render_page(request, "confirm.html", context)
    window.save()
    change_type = _get_start_change_type(read_only=read_only, has_end=bool(seconds))
    change = ChangeMessage(change_type, seconds=seconds)
    model_admin.report_change(request, window, change, detail=_describe_schedule(window))
    return None


def extend_maintenance(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    window = _get_posted_object(model_admin, request, MaintenanceWindow)
    seconds = parse_duration(request.POST.get("by", ""))
    window.extend_by(seconds)
    window.save()
    change = ChangeMessage(ChangeType.EXTEND, seconds=seconds)
    model_admin.report_change(request, window, change, detail=_describe_schedule(window))


def end_maintenance(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    window = _get_posted_object(model_admin, request, MaintenanceWindow)
    if not window.is_active:
        raise ValidationError(_("“%s” has already ended.") % window)
    window.end_now()
    window.save()
    model_admin.report_change(request, window, ChangeMessage(ChangeType.END))
    enabled_windows = MaintenanceWindow.objects.using_primary().filter(enabled=True)
    if active_names := ", ".join(f"“{other}”" for other in enabled_windows if other.is_active):
        messages.warning(request, _("Still active: %s.") % active_names)


def _enforce_rule(
    model_admin: ConsoleAdmin,
    request: HttpRequest,
    rule: RateLimit | OverloadGuard,
    change_type: ChangeType,
) -> None:
    rule.observe_only = False
    rule.save(update_fields=["observe_only"])
    error_message = rule.get_status().error_message
    model_admin.report_change(request, rule, ChangeMessage(change_type), detail=error_message)


def enforce_limit(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    limit = _get_posted_object(model_admin, request, RateLimit)
    _enforce_rule(model_admin, request, limit, ChangeType.ENFORCE_LIMIT)


def enforce_guard(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    guard = _get_posted_object(model_admin, request, OverloadGuard)
    _enforce_rule(model_admin, request, guard, ChangeType.ENFORCE_GUARD)


def set_limit_rate(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    """Give the limit the posted rate, replacing its rate with the same period."""
    limit = _get_posted_object(model_admin, request, RateLimit)
    rates = [*parse_rates(limit.rate), *parse_rates(request.POST.get("rate", ""))[:1]]
    rates_by_period = {rate.period: rate for rate in rates}
    limit.rate = ", ".join(map(str, rates_by_period.values()))
    limit.clean_fields(exclude=[field.name for field in limit._meta.fields if field.name != "rate"])
    limit.save(update_fields=["rate"])
    change = ChangeMessage(ChangeType.SET_RATE, text=limit.rate)
    detail = _("It still only observes.") if limit.observe_only else ""
    model_admin.report_change(request, limit, change, detail=detail)


def _warn_about_remaining_refusals(request: HttpRequest, lookup_id: str) -> None:
    profile = ClientProfile(lookup_id, is_ip_trusted=can_exempt_addresses(request))
    for usage in client_usage.read_profile_usages(
        loader.load_rule_set(), get_runtime().store, profile, time.time()
    ):
        if usage.is_refused:
            cause = describe_refusal_cause(usage, profile)
            messages.warning(request, _("Still refused. %s") % cause)


def unblock_client(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    """Reset the posted client's counters and penalties."""
    model_admin.require_permission(request, Permission.CHANGE, RateLimit)
    lookup_id = request.POST.get("client", "").replace("\0", "")
    if not lookup_id:
        raise ValidationError(_("That no longer exists."))
    profile = ClientProfile(lookup_id, is_ip_trusted=can_exempt_addresses(request))
    store = get_runtime().store
    reset_usages = client_usage.unblock_client(loader.load_rule_set(), store, profile, time.time())
    change = ChangeMessage(ChangeType.UNBLOCK, text=profile.label)
    limit_ids = [usage.limit.id for usage in reset_usages if usage.limit]
    for limit in RateLimit.objects.using_primary().filter(pk__in=limit_ids):
        model_admin.log_change(request, limit, change.format_untranslated())
    if not store.is_healthy:
        messages.warning(request, _("The store is failing, so this holds only until it is back."))
    if reset_usages:
        messages.success(request, str(change))
    else:
        messages.info(request, _("%s had used up nothing.") % profile.label)
    # A client's page also has buttons for the keys that it shares, such as its address.
    page_lookup_id = request.GET.get("id", "").replace("\0", "")
    _warn_about_remaining_refusals(request, page_lookup_id or lookup_id)


def delete_override(model_admin: ConsoleAdmin, request: HttpRequest) -> None:
    override = _get_posted_object(model_admin, request, ClientOverride, Permission.DELETE)
    model_admin.log_deletions(request, [override])  # type: ignore[arg-type]
    messages.success(request, _("Deleted the override “%s”.") % override)
    override.delete()


# By the last segment of the URL `do/<name>/`.
ACTION_HANDLERS: dict[str, ActionHandler] = {
    "start": start_maintenance,
    "extend": extend_maintenance,
    "end": end_maintenance,
    "enforce": enforce_limit,
    "enforce_guard": enforce_guard,
    "rate": set_limit_rate,
    "unblock": unblock_client,
    "lift": delete_override,
}
