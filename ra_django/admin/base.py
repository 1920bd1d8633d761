"""Base classes of the console's ModelAdmins."""

from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, ClassVar

from django import forms
from django.contrib import admin, messages
from django.core.exceptions import PermissionDenied
from django.db import models, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponseBase, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse, reverse_lazy
from django.utils import timezone
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from ra_django.admin.change_messages import ChangeMessage
from ra_django.admin.fields import LenientSplitDateTimeField, LenientTimeField
from ra_django.admin.forms import ConsoleForm
from ra_django.contrib.tenants import get_tenant_schema
from ra_django.models import Checkpoint
from ra_django.models.base import PublishedModel
from ra_django.models.managers import ModelField
from ra_django.persistence.database import get_database_alias
from ra_django.rules.compiled import RuleState
lazy from ra_django.presentation.descriptions import STATE_LABELS

# ModelAdmin is generic only in the type stubs.
if TYPE_CHECKING:
    ModelAdmin = admin.ModelAdmin[Any]
else:
    ModelAdmin = admin.ModelAdmin

type View = Callable[..., HttpResponseBase]


class Permission(StrEnum):
    VIEW = "view"
    ADD = "add"
    CHANGE = "change"
    DELETE = "delete"


def with_write_lock(view: View) -> View:
    """Run a POST in a transaction that holds the write lock from its start.

    On SQLite, a transaction that reads first fails at once if the recorder is writing.
    """

    def locked_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if request.method != "POST":
            return view(request, *args, **kwargs)
        using = get_database_alias()
        with transaction.atomic(using):
            Checkpoint.acquire_write_lock(using)
            return view(request, *args, **kwargs)

    return locked_view


def describe_inactive_rule(instance: PublishedModel, state: RuleState) -> str:
    template = gettext("“%(name)s” does nothing now, because its state is: %(state)s.")
    return template % {"name": instance, "state": STATE_LABELS[state]}


def describe_stale_form(instance: PublishedModel) -> str:
    template = gettext("“%(name)s” had changed since the page was drawn, so nothing more was done.")
    return template % {"name": instance}


class ConsoleAdmin(ModelAdmin):
    """URL, permission and rendering helpers. Every permission is denied in a tenant's admin."""

    class Media:
        css: ClassVar = {"all": ("ra_django/assets/console.css",)}
        js = ("ra_django/assets/console.js",)

    @property
    def urls(self) -> list[URLPattern]:
        patterns = self.get_urls()
        login_url = reverse_lazy("admin:login", current_app=self.admin_site.name)
        for pattern in patterns:
            # LoginRequiredMiddleware would send the operator to LOGIN_URL, which a window closes.
            pattern.callback.login_url = login_url  # type: ignore[attr-defined]
        return patterns

    def has_module_permission(self, request: HttpRequest) -> bool:
        return not get_tenant_schema(request) and super().has_module_permission(request)

    def has_view_permission(self, request: HttpRequest, obj: models.Model | None = None) -> bool:
        return not get_tenant_schema(request) and super().has_view_permission(request, obj)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return not get_tenant_schema(request) and super().has_add_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: models.Model | None = None) -> bool:
        return not get_tenant_schema(request) and super().has_change_permission(request, obj)

    def has_delete_permission(self, request: HttpRequest, obj: models.Model | None = None) -> bool:
        return not get_tenant_schema(request) and super().has_delete_permission(request, obj)

    def has_model_permission(
        self, request: HttpRequest, permission: Permission, model: type[models.Model]
    ) -> bool:
        """Ask the ModelAdmin that is registered for `model`, which a project may have replaced."""
        if not self.admin_site.is_registered(model):
            return False
        model_admin = self.admin_site.get_model_admin(model)
        return bool(getattr(model_admin, f"has_{permission}_permission")(request))

    def require_permission(
        self, request: HttpRequest, permission: Permission, model: type[models.Model]
    ) -> None:
        if not self.has_model_permission(request, permission, model):
            raise PermissionDenied

    def build_url_pattern(
        self, route: str, view: View, *, name: str, post_only: bool = False
    ) -> URLPattern:
        """Return the pattern of an admin view whose URL name is `admin:ra_django_<name>`."""

        def post_only_view(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            if request.method == "POST":
                return view(request, *args, **kwargs)
            # A POST after the session expired returns from the login page as a GET.
            messages.warning(
                request, gettext("Nothing was done. If you had to sign in, try again.")
            )
            return HttpResponseRedirect(self.reverse_url(f"{self.opts.model_name}_changelist"))

        admin_view = self.admin_site.admin_view(post_only_view if post_only else view)
        return path(route, admin_view, name=f"ra_django_{name}")

    def reverse_url(self, name: str, *args: object) -> str:
        return reverse(f"admin:ra_django_{name}", args=args, current_app=self.admin_site.name)

    def report_change(
        self,
        request: HttpRequest,
        instance: PublishedModel,
        message: ChangeMessage,
        *,
        detail: str = "",
    ) -> None:
        """Add `message` to the history of `instance`, and show it with `detail` to the operator."""
        self.log_change(request, instance, message.format_untranslated())
        messages.success(request, f"“{instance}”: {message} {detail}".strip())

    def render_page(
        self, request: HttpRequest, template_name: str, context: Mapping[str, object]
    ) -> TemplateResponse:
        request.current_app = self.admin_site.name
        full_context = {
            **self.admin_site.each_context(request),
            "opts": self.opts,
            "media": self.media,
            **context,
        }
        return TemplateResponse(request, f"admin/ra_django/{template_name}", full_context)


@method_decorator(with_write_lock, name="changeform_view")
@method_decorator(with_write_lock, name="changelist_view")
@method_decorator(with_write_lock, name="delete_view")
class PublishedModelAdmin(ConsoleAdmin):
    """The base admin of rules and overrides."""

    save_as = True
    change_form_template = "admin/ra_django/change_form.html"
    formfield_overrides: ClassVar = {
        models.TextField: {"widget": forms.Textarea({"rows": 3, "class": "vLargeTextField"})},
        models.DateTimeField: {"form_class": LenientSplitDateTimeField},
        models.TimeField: {"form_class": LenientTimeField},
    }

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return super().get_queryset(request).using(get_database_alias())

    def formfield_for_dbfield(
        self, db_field: ModelField, request: HttpRequest, **kwargs: Any
    ) -> forms.Field | None:
        field = super().formfield_for_dbfield(db_field, request, **kwargs)
        if field and isinstance(db_field, models.DateTimeField):
            time_zone_note = gettext("Time zone: %s.") % timezone.get_current_timezone_name()
            field.help_text = f"{field.help_text} {time_zone_note}"
        return field

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> type[ConsoleForm]:
        # The admin passes no request to a form's constructor, but builds a class for each request.
        form_class = super().get_form(request, *args, **kwargs)
        return type(form_class.__name__, (form_class,), {"request": request})

    def get_save_warnings(self, request: HttpRequest, instance: PublishedModel) -> Iterator[str]:
        """Yield the warnings to show after `instance` is saved or enabled."""
        status = instance.get_status()
        if not status.state.has_effect:
            yield f"{describe_inactive_rule(instance, status.state)} {status.error_message}".strip()

    def save_model(
        self, request: HttpRequest, obj: PublishedModel, form: ConsoleForm, change: bool
    ) -> None:
        super().save_model(request, obj, form, change)
        if form.merged_field_labels:
            template = gettext(
                "Since you opened the form, somebody had changed: %s. That was kept."
            )
            messages.warning(request, template % ", ".join(sorted(form.merged_field_labels)))
        for warning in self.get_save_warnings(request, obj):
            messages.warning(request, warning)

    @admin.display(description=_("state"))
    def display_state(self, instance: PublishedModel) -> str:
        status = instance.get_status()
        return format_html(
            '<span class="ra-badge ra-{}">{}</span> {}',
            status.state,
            STATE_LABELS[status.state],
            status.error_message,
        )
