"""The base admin of maintenance windows, rate limits and overload guards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin.views.main import PAGE_VAR
from django.core.exceptions import PermissionDenied, ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern
from django.utils.text import Truncator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.admin.base import PublishedModelAdmin
from ra_django.admin.change_messages import ChangeMessage, ChangeType, translate_change_message
from ra_django.admin.forms import ConsoleForm, RuleForm
from ra_django.models import CommandEntry
from ra_django.models.base import PublishedModel, RuleModel
from ra_django.persistence.database import get_database_alias
from ra_django.presentation.rule_warnings import get_rule_warnings
from ra_django.rules.compiled import OverloadRule, RuleState
lazy from ra_django.presentation.descriptions import describe_rule
lazy from ra_django.presentation.queue_measures import describe_queue_measures

if TYPE_CHECKING:
    from django.contrib.admin.options import _FieldOpts

HISTORY_PAGE_SIZE = 100
MAX_LISTED_PATHS = 3

# Initial values for the add form, by the value of its `preset` parameter.
type Presets = Mapping[str, Mapping[str, object]]


@dataclass(frozen=True)
class RuleSummary:
    """What a form's rule would do if it were saved now."""

    sentences: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)  # validation errors, or else warnings


def build_collapsed_fieldset(*field_names: str) -> _FieldOpts:
    return {"fields": field_names, "classes": ("collapse",)}


def _expand_if_customized(options: dict[str, Any], form: ConsoleForm) -> dict[str, Any]:
    """Return a fieldset's options, without `collapse` if any field differs from its default."""
    if "collapse" not in options.get("classes", ()):
        return options
    defaults = type(form.instance)()
    for name in options["fields"]:
        value = form[name].value() if name in form.fields else getattr(form.instance, name)
        if str(value or "") != str(getattr(defaults, name) or ""):
            return {**options, "classes": ()}
    return options


def _summarize_form(request: HttpRequest, form: ConsoleForm) -> RuleSummary:
    instance: RuleModel = form.instance
    errors_by_field = {
        name: errors
        for name, errors in form.errors.as_data().items()
        if name not in ("name", "confirm")
    }
    if errors_by_field:
        alerts: list[str] = []
        for name, errors in errors_by_field.items():
            prefix = f"{form.fields[name].label}: " if name in form.fields else ""
            # On the add form, a field that is still empty is not yet an error.
            alerts.extend(
                prefix + error.messages[0]
                for error in errors
                if instance.pk or error.code not in ("required", "blank")
            )
        return RuleSummary(alerts=alerts)
    try:
        rule = instance.compile_rule()
    except ValidationError as error:
        return RuleSummary(alerts=error.messages if instance.pk else [])
    sentences = describe_rule(rule)
    uses_queue_time = isinstance(rule, OverloadRule) and rule.max_queue_seconds
    if uses_queue_time and (queue_measures := describe_queue_measures(request)):
        sentences.insert(1, queue_measures)
    if instance.get_state() is RuleState.OFF:
        sentences.insert(0, gettext("It is off, and does nothing. Switched on, it would do this:"))
    return RuleSummary(sentences=sentences, alerts=get_rule_warnings(instance, request))


class RuleAdmin(PublishedModelAdmin):
    form = RuleForm
    presets: ClassVar[Presets] = {}
    # The method names are the values that the change list posts.
    actions = ("enable_rules", "disable_rules")
    search_fields = ("name", "paths")
    change_form_template = "admin/ra_django/rule_form.html"

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        preset = self.presets.get(request.GET.get("preset", ""), {})
        return {**preset, **super().get_changeform_initial_data(request)}

    def get_urls(self) -> list[URLPattern]:
        name = f"{self.opts.model_name}_describe"
        pattern = self.build_url_pattern("describe/", self.summary_view, name=name, post_only=True)
        return [pattern, *super().get_urls()]

    def summary_view(self, request: HttpRequest) -> HttpResponse:
        """Render the summary of an unsaved form. console.js calls this as the operator types."""
        if not (self.has_add_permission(request) or self.has_change_permission(request)):
            raise PermissionDenied
        instance = self.get_object(request, request.GET.get("pk", ""))
        if instance and not self.has_view_or_change_permission(request, instance):
            raise PermissionDenied
        form_class = self.get_form(request, instance)
        form = form_class(request.POST, instance=instance)
        return self.render_page(
            request, "summary.html", {"summary": _summarize_form(request, form)}
        )

    def get_save_warnings(self, request: HttpRequest, instance: PublishedModel) -> Iterator[str]:
        yield from super().get_save_warnings(request, instance)
        if isinstance(instance, RuleModel) and instance.get_state().has_effect:
            yield from get_rule_warnings(instance, request)

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        admin_form = context["adminform"]
        form = admin_form.form
        context["summary"] = _summarize_form(request, form)
        admin_form.fieldsets = [
            (title, _expand_if_customized(options, form)) for title, options in admin_form.fieldsets
        ]
        if not context["original"]:
            context["presets"] = {key: preset["name"] for key, preset in self.presets.items()}
        if "name" in form.fields:  # a read-only form has no fields
            url = self.reverse_url(f"{self.opts.model_name}_describe")
            context["summary_url"] = f"{url}?pk={form.instance.pk or ''}"
        return super().render_change_form(request, context, *args, **kwargs)

    def history_view(
        self, request: HttpRequest, object_id: str, extra_context: dict[str, Any] | None = None
    ) -> HttpResponse:
        """Add the changes made by management commands, and translate the console's messages."""
        response = super().history_view(request, object_id, extra_context)
        context = getattr(response, "context_data", None)
        if not context:  # a redirect, because the object does not exist
            return response
        command_entries = CommandEntry.objects.using(get_database_alias()).filter(
            model=self.opts.model_name, object_id=context["object"].pk
        )
        entries = [*context["action_list"].paginator.object_list, *command_entries]
        entries.sort(key=lambda entry: entry.action_time)
        paginator = self.get_paginator(request, entries, HISTORY_PAGE_SIZE)  # type: ignore[arg-type]
        page = paginator.get_page(request.GET.get(PAGE_VAR, 1))
        for entry in page:
            if not isinstance(entry, CommandEntry):
                entry.change_message = translate_change_message(entry.change_message)
        context["action_list"] = page
        context["page_range"] = paginator.get_elided_page_range(page.number)
        context["pagination_required"] = paginator.num_pages > 1
        return response

    def set_rules_enabled(
        self, request: HttpRequest, queryset: QuerySet[Any], *, enabled: bool
    ) -> None:
        rules = list(queryset.exclude(enabled=enabled))
        if not rules:
            self.message_user(request, gettext("Nothing needed changing."))
        change = ChangeMessage(ChangeType.ENABLE if enabled else ChangeType.DISABLE)
        for rule in rules:
            rule.enabled = enabled
            rule.save(update_fields=["enabled"])
            self.report_change(request, rule, change)
            if enabled:
                for warning in self.get_save_warnings(request, rule):
                    self.message_user(request, warning, messages.WARNING)

    @admin.action(description=_("Enable the selected rules"), permissions=["change"])
    def enable_rules(self, request: HttpRequest, queryset: QuerySet[Any]) -> HttpResponse | None:
        self.set_rules_enabled(request, queryset, enabled=True)
        return None

    @admin.action(description=_("Disable the selected rules"), permissions=["change"])
    def disable_rules(self, request: HttpRequest, queryset: QuerySet[Any]) -> None:
        self.set_rules_enabled(request, queryset, enabled=False)

    @admin.display(description=_("paths"))
    def display_paths(self, rule: RuleModel) -> str:
        if getattr(rule, "key", "") == "code":
            return gettext("In code")
        paths = rule.paths.splitlines()
        if len(paths) > MAX_LISTED_PATHS:
            paths = [*paths[:MAX_LISTED_PATHS], "…"]
        text = "  ".join(paths) or gettext("Whole site")
        return f"{text} · {Truncator(rule.when).chars(60)}" if rule.when else text
