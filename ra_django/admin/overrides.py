"""The admin of client overrides."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.decorators import method_decorator
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _
from django.views.decorators.debug import sensitive_post_parameters

from ra_django.admin.base import Permission, PublishedModelAdmin, describe_inactive_rule
from ra_django.admin.override_form import OverrideForm, find_applicable_limit_names
from ra_django.models import ClientOverride
from ra_django.models.base import PublishedModel
from ra_django.models.overrides import get_users_by_client_key
from ra_django.rules.client_keys import ClientKey, ClientKind, describe_client
from ra_django.rules.compiled import RuleState
from ra_django.rules.normalization import normalize_text
lazy from ra_django.presentation.client_lookup import ClientProfile
lazy from ra_django.presentation.rule_warnings import get_address_exemption_warnings

if TYPE_CHECKING:
    from django.contrib.admin.options import _FieldsetSpec

MAX_SEARCH_RESULTS = 200
MAX_LISTED_LIMITS = 10


def _find_conflicting_blocks(override: ClientOverride) -> Iterator[ClientOverride]:
    """Yield the active blocks that take precedence over `override` under some limit."""
    for other in ClientProfile(override.client_key).find_overrides():
        if other.action != "block" or other.get_state() is not RuleState.ACTIVE:
            continue
        if other.limit_id is None or override.limit_id in (None, other.limit_id):
            yield other


def _get_override_warnings(request: HttpRequest, override: ClientOverride) -> Iterator[str]:
    if override.limit:
        limit_state = override.limit.get_state()
        if limit_state is not RuleState.ACTIVE:
            yield describe_inactive_rule(override.limit, limit_state)
    elif limit_names := find_applicable_limit_names(override):
        template = gettext("It holds only where a limit reads this kind of client: %s.")
        yield template % ", ".join(limit_names[:MAX_LISTED_LIMITS])
    if override.action == "block":
        return
    for block in _find_conflicting_blocks(override):
        yield gettext("A block wins over this: “%s”.") % block
    if ClientKey(override.client).kind == ClientKind.IP:
        yield from get_address_exemption_warnings(request)


@method_decorator(sensitive_post_parameters("client"), name="changeform_view")
class ClientOverrideAdmin(PublishedModelAdmin):
    form = OverrideForm
    change_list_template = "admin/ra_django/overrides.html"
    list_display = (
        "display_client",
        "display_state",
        "action",
        "rate",
        "display_limit",
        "expires_at",
        "note",
    )
    list_filter = ("action",)
    list_select_related = ("limit",)
    fieldsets = (
        (_("Who"), {"fields": ("kind", "client")}),
        (_("What they get"), {"fields": ("action", "rate", "limit")}),
        (_("For how long, and why"), {"fields": ("expires_at", "note")}),
    )

    def get_fieldsets(
        self, request: HttpRequest, obj: ClientOverride | None = None
    ) -> _FieldsetSpec:
        fieldsets = super().get_fieldsets(request, obj)
        if obj and not self.has_change_permission(request, obj):
            # `kind` is not a model field, so a read-only page cannot display it.
            return [(_("Who"), {"fields": ("display_client",)}), *fieldsets[1:]]
        return fieldsets

    def get_urls(self) -> list[URLPattern]:
        return [
            self.build_url_pattern(
                "search/", self.search_view, name="override_search", post_only=True
            ),
            *super().get_urls(),
        ]

    @method_decorator(sensitive_post_parameters("q"))
    def search_view(self, request: HttpRequest) -> HttpResponse:
        """Search by POST, unlike the admin's own search, because the text may be an API key."""
        self.require_permission(request, Permission.VIEW, ClientOverride)
        url = self.reverse_url("clientoverride_changelist")
        search_text = normalize_text(request.POST.get("q", "")).strip()
        if not search_text:
            return HttpResponseRedirect(url)
        matches = [
            *ClientProfile.from_search_text(search_text).find_overrides(),
            *self.get_queryset(request).filter(note__icontains=search_text)[
                : MAX_SEARCH_RESULTS + 1
            ],
        ]
        ids = sorted({override.pk for override in matches})
        if len(ids) > MAX_SEARCH_RESULTS:
            messages.warning(request, gettext("Only the first %d are shown.") % MAX_SEARCH_RESULTS)
        id_list = ",".join(map(str, ids[:MAX_SEARCH_RESULTS])) or "0"  # no row has the ID 0
        return HttpResponseRedirect(f"{url}?id__in={id_list}")

    def get_changelist_instance(self, request: HttpRequest) -> ChangeList:
        """Prefetch the page's usernames in one query."""
        changelist = super().get_changelist_instance(request)
        users = get_users_by_client_key(override.client for override in changelist.result_list)
        for override in changelist.result_list:
            user = users.get(override.client_key)
            override.username = str(user.get_username()) if user else ""
        return changelist

    @admin.display(description=_("client"), ordering="client")
    def display_client(self, override: ClientOverride) -> str:
        return describe_client(override.client_key, override.username)

    @admin.display(description=_("limit"))
    def display_limit(self, override: ClientOverride) -> str:
        return override.limit.name if override.limit else gettext("Every limit")

    def get_save_warnings(self, request: HttpRequest, instance: PublishedModel) -> Iterator[str]:
        yield from super().get_save_warnings(request, instance)
        if isinstance(instance, ClientOverride):
            yield from _get_override_warnings(request, instance)
