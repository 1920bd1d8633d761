"""The admin of maintenance windows."""

import time
from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import get_object_or_404
from django.urls import URLPattern, get_script_prefix
from django.utils.translation import gettext_lazy as _

from ra_django.admin.base import Permission, describe_stale_form, with_write_lock
from ra_django.admin.change_messages import ChangeMessage, ChangeType
from ra_django.admin.rules import RuleAdmin, build_collapsed_fieldset
from ra_django.admin.window_form import WindowForm
from ra_django.conf import get_config
from ra_django.engine.decision import Refusal, RefusalKind
from ra_django.engine.retry_after import compute_retry_at, find_downtime_end
from ra_django.http.responses import build_refusal
from ra_django.models import MaintenanceWindow
from ra_django.rules.compiled import BYPASS_PATH, MaintenanceRule, RuleState
lazy from ra_django.presentation.descriptions import describe_occurrence


def _get_bypass_link_version(window: MaintenanceWindow) -> str:
    """Return a prefix of the token, which the form posts back for optimistic locking."""
    return window.compile_rule().bypass_token[:6]


def _build_preview_refusal(window: MaintenanceRule, now: float) -> Refusal:
    retry_at = compute_retry_at([window], now, get_config())
    return Refusal(
        status=503,
        kind=RefusalKind.WINDOW,
        rule=window.name,
        client="",
        retry_after=round(retry_at - now),
        retry_at=retry_at,
        message=window.message,
        ends_at=find_downtime_end([window], now, later_than=retry_at) or 0,
    )


class MaintenanceWindowAdmin(RuleAdmin):
    form = WindowForm
    list_display = ("name", "display_state", "display_schedule", "display_paths", "read_only")
    fieldsets = (
        (None, {"fields": ("name", "enabled", "message")}),
        (_("When"), {"fields": ("starts_at", "ends_at", "time_zone", "hold")}),
        (_("What closes"), {"fields": ("paths", "except_paths", "read_only")}),
        (
            _("Repeat"),
            build_collapsed_fieldset("repeat_from", "repeat_until", "weekdays")
            | {"description": _("With a repeat, the start and end above bound the whole series.")},
        ),
        (
            _("Who is refused"),
            build_collapsed_fieldset("when", "unless", "allow_staff", "allowed_addresses"),
        ),
        (_("Coming back"), build_collapsed_fieldset("spread", "retry_after_form")),
    )

    @admin.display(description=_("when"))
    def display_schedule(self, window: MaintenanceWindow) -> str | None:
        if not window.get_state().is_active_or_scheduled:
            return None
        return describe_occurrence(window.compile_rule(), time.time())

    @admin.action(description=_("Enable the selected rules"), permissions=["change"])
    def enable_rules(
        self, request: HttpRequest, queryset: QuerySet[MaintenanceWindow]
    ) -> HttpResponse | None:
        """Enable the windows, after confirmation if one of them would close the whole site."""
        windows = list(queryset.filter(enabled=False))
        for window in windows:
            window.enabled = True  # not saved; only to evaluate closes_site
        closing_windows = [window for window in windows if window.closes_site]
        if closing_windows and "confirm" not in request.POST:
            selection = [(ACTION_CHECKBOX_NAME, window.pk) for window in windows]
            context = {
                "title": _("Close the whole site now?"),
                "lines": closing_windows,
                "hidden_fields": [*selection, ("action", "enable_rules")],
                "confirm_label": _("Yes, close the whole site now"),
            }
            return self.render_page(request, "confirm.html", context)
        self.set_rules_enabled(request, queryset, enabled=True)
        return None

    def get_urls(self) -> list[URLPattern]:
        bypass_view = with_write_lock(self.bypass_view)
        return [
            self.build_url_pattern("<int:pk>/preview/", self.preview_view, name="preview"),
            self.build_url_pattern("<int:pk>/bypass/", bypass_view, name="bypass", post_only=True),
            *super().get_urls(),
        ]

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        if context["original"]:
            # Reload it, because a form with errors has already modified `original`.
            window = self.get_queryset(request).get(pk=context["original"].pk)
            context.update(self._build_links_context(request, window))
        return super().render_change_form(request, context, *args, **kwargs)

    def _build_links_context(
        self, request: HttpRequest, window: MaintenanceWindow
    ) -> dict[str, str]:
        state = window.get_state()
        if state is RuleState.BROKEN:
            return {}
        context = {"preview_url": self.reverse_url("preview", window.pk)}
        if state.is_active_or_scheduled and self.has_change_permission(request, window):
            context["bypass_form_url"] = self.reverse_url("bypass", window.pk)
            context["bypass_link_version"] = _get_bypass_link_version(window)
            if token := window.compile_rule().bypass_token:
                path = get_script_prefix().rstrip("/") + BYPASS_PATH + token
                context["bypass_link"] = request.build_absolute_uri(path)
        return context

    def preview_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Render the 503 page that visitors would get, with status 200."""
        self.require_permission(request, Permission.VIEW, MaintenanceWindow)
        window = get_object_or_404(self.get_queryset(request), pk=pk)
        window.enabled = True  # not saved; a disabled window can be previewed too
        state = window.get_state()
        if state is RuleState.BROKEN:
            raise Http404
        rule = window.compile_rule()
        preview_time = time.time()
        if state is RuleState.SCHEDULED:
            preview_time = rule.schedule.get_next_interval(preview_time).start
        response = build_refusal(request, _build_preview_refusal(rule, preview_time), as_html=True)
        response.status_code = 200
        del response["Refresh"]
        del response["Retry-After"]
        return response

    def bypass_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        """Create or revoke the window's bypass link."""
        self.require_permission(request, Permission.CHANGE, MaintenanceWindow)
        window = get_object_or_404(self.get_queryset(request), pk=pk)
        redirect = HttpResponseRedirect(self.reverse_url("maintenancewindow_change", pk))
        can_have_link = window.get_state().is_active_or_scheduled
        version = _get_bypass_link_version(window) if can_have_link else ""
        if not can_have_link or request.POST.get("seen", version) != version:
            messages.error(request, describe_stale_form(window))
            return redirect
        if "revoke" in request.POST:
            window.bypass_nonce = ""
        else:
            window.rotate_bypass_nonce()
        window.save(update_fields=["bypass_nonce"])
        change_type = (
            ChangeType.CREATE_BYPASS_LINK if window.bypass_nonce else ChangeType.REVOKE_BYPASS_LINK
        )
        self.report_change(request, window, ChangeMessage(change_type))
        return redirect
