"""The admin of overload guards."""

from django.utils.translation import gettext_lazy as _

from ra_django.admin.rules import Presets, RuleAdmin, build_collapsed_fieldset

PRESETS: Presets = {
    "busy": {"name": _("Shed when busy"), "max_queue_ms": 500},
    "crawlers": {
        "name": _("Crawlers first"),
        "max_queue_ms": 100,
        "when": "header:user-agent: *bot*, *crawl*, *spider*",
    },
    "each": {
        "name": _("A few at once for each user"),
        "at_once": 4,
        "key": "user",
        "observe_only": True,
    },
}


class OverloadGuardAdmin(RuleAdmin):
    presets = PRESETS
    list_display = ("name", "display_state", "max_queue_ms", "at_once", "key", "display_paths")
    list_filter = ("enabled", "observe_only")
    fieldsets = (
        (None, {"fields": ("name", "enabled", "observe_only", "max_queue_ms", "at_once", "key")}),
        (_("Which requests"), {"fields": ("paths", "except_paths")}),
        (_("Which clients"), build_collapsed_fieldset("when", "unless")),
        (_("What they are told"), build_collapsed_fieldset("message", "retry_after_form")),
    )
