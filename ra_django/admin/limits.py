"""The admin of rate limits."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import URLPattern
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.admin.base import Permission
from ra_django.admin.rules import Presets, RuleAdmin, build_collapsed_fieldset
from ra_django.models import RateLimit
from ra_django.rules.compiled import RuleState
lazy from ra_django.admin.rate_suggestions import build_suggestions_context
lazy from ra_django.runtime.factory import get_runtime

AI_CRAWLER_CONDITION = (
    "header:user-agent: *GPTBot*, *ClaudeBot*, *CCBot*, *Bytespider*, *Amazonbot*, "
    "*PerplexityBot*, *meta-externalagent*"
)
PRESETS: Presets = {
    "login": {
        "name": _("Login"),
        "key": "account",
        "rate": "5/15m",
        "address_rate": "30/15m",
        "counts": "failures",
    },
    "api": {
        "name": _("API with keys"),
        "paths": "/api/*",
        "key": "header:x-api-key",
        "rate": "10/s, 1000/h",
        "address_rate": "3000/h",
    },
    "plans": {
        "name": _("API with plans"),
        "paths": "/api/*",
        "key": "user",
        "rate": "10/s, 10000/month",
        "plans": "Pro: 100/s, 1000000/month",
        "counts": "successes",
        "address_rate": "200/s",
    },
    "guard": {"name": _("Whole-site cap"), "key": "all", "rate": "200/s", "observe_only": True},
    "scanners": {
        "name": _("Scanners"),
        "rate": "60/m",
        "counts": "failures",
        "penalty": "15m, 1h, 1d",
    },
    "crawlers": {
        "name": _("AI crawlers"),
        "key": "all",
        "rate": "30/m",
        "when": AI_CRAWLER_CONDITION,
        "unless": "signed_in",
    },
}


class RateLimitAdmin(RuleAdmin):
    presets = PRESETS
    list_display = ("name", "display_state", "rate", "key", "display_methods", "display_paths")
    list_filter = ("enabled", "observe_only")
    fieldsets = (
        (None, {"fields": ("name", "enabled", "observe_only", "rate", "key", "paths")}),
        (_("More about counting"), build_collapsed_fieldset("address_rate", "counts", "penalty")),
        (_("Plans and costs"), build_collapsed_fieldset("plans", "costs")),
        (_("Which requests"), build_collapsed_fieldset("except_paths", "methods")),
        (
            _("Which clients"),
            build_collapsed_fieldset("when", "unless", "applies_to", "exempt_staff"),
        ),
        (_("What they are told"), build_collapsed_fieldset("message", "retry_after_form")),
    )

    @admin.display(description=_("methods"))
    def display_methods(self, limit: RateLimit) -> str:
        return limit.methods or gettext("any")

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        limit = context["original"]
        if limit and limit.get_state() is RuleState.OBSERVING:
            context["suggestions_url"] = self.reverse_url("peaks", limit.pk)
        return super().render_change_form(request, context, *args, **kwargs)

    def get_urls(self) -> list[URLPattern]:
        return [
            self.build_url_pattern("<int:pk>/peaks/", self.rate_suggestions_view, name="peaks"),
            *super().get_urls(),
        ]

    def rate_suggestions_view(self, request: HttpRequest, pk: int) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, RateLimit)
        limit = get_object_or_404(self.get_queryset(request), pk=pk)
        get_runtime().recorder.flush_events(0)
        context = {
            "title": gettext("Choose a number for “%s”") % limit,
            "is_subpage": True,
            "limit": limit,
            "can_change": self.has_model_permission(request, Permission.CHANGE, RateLimit),
        }
        if limit.get_state().has_effect:
            context |= build_suggestions_context(limit.compile_rule())
        return self.render_page(request, "rate_suggestions.html", context)
