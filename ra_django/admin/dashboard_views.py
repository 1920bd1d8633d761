"""The dashboard's URLs and views."""

from collections.abc import Mapping

from django.contrib import messages
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.utils.decorators import method_decorator
from django.utils.translation import gettext as _
from django.views.decorators.debug import sensitive_post_parameters

from ra_django.admin.actions import ACTION_HANDLERS
from ra_django.admin.base import ConsoleAdmin, Permission, with_write_lock
from ra_django.admin.refusal_table import build_client_query_string
from ra_django.http.key_hashing import MAX_KEY_LENGTH
from ra_django.models import (
    ClientOverride,
    MaintenanceWindow,
    OverloadGuard,
    RateLimit,
    ThrottledRequest,
)
from ra_django.rules.normalization import normalize_text
lazy from ra_django.admin.client_detail import build_client_context
lazy from ra_django.admin.dashboard import build_dashboard_context
lazy from ra_django.admin.export import export_refusals_as_csv
lazy from ra_django.admin.filters import DashboardFilters, get_query_parameter
lazy from ra_django.admin.ip_diagnostics import diagnose_client_ip
lazy from ra_django.admin.simulator import simulate_request
lazy from ra_django.admin.simulator_form import SimulatorForm
lazy from ra_django.presentation.client_lookup import ClientProfile
lazy from ra_django.presentation.rule_warnings import can_exempt_addresses
lazy from ra_django.runtime.factory import get_runtime

_MODELS_BY_CONTEXT_NAME: dict[str, type[Model]] = {
    "windows": MaintenanceWindow,
    "limits": RateLimit,
    "overrides": ClientOverride,
    "guards": OverloadGuard,
}


class DashboardAdmin(ConsoleAdmin):
    """The read-only admin of ThrottledRequest, whose change list is the dashboard."""

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Model | None = None) -> bool:
        return False

    def get_urls(self) -> list[URLPattern]:
        action_view = with_write_lock(self.action_view)
        return [
            self.build_url_pattern("", self.changelist_view, name="throttledrequest_changelist"),
            self.build_url_pattern("search/", self.search_view, name="search", post_only=True),
            self.build_url_pattern("client/", self.client_view, name="client"),
            self.build_url_pattern("export/", self.export_view, name="export"),
            self.build_url_pattern("try/", self.simulator_view, name="trial"),
            self.build_url_pattern("do/<str:name>/", action_view, name="do", post_only=True),
        ]

    def _build_permission_context(self, request: HttpRequest) -> dict[str, bool]:
        """Return a flag for each permission and model, such as `can_change_limits`."""
        return {
            f"can_{permission}_{name}": self.has_model_permission(request, permission, model)
            for name, model in _MODELS_BY_CONTEXT_NAME.items()
            for permission in Permission
        }

    def changelist_view(
        self, request: HttpRequest, extra_context: Mapping[str, object] | None = None
    ) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, ThrottledRequest)
        runtime = get_runtime()
        runtime.recorder.flush_events(0)
        filters = DashboardFilters(request.GET)
        context = {
            **build_dashboard_context(runtime, request, filters),
            **self._build_permission_context(request),
            "title": _("Dashboard"),
            "return_query": filters.build_link(),
            **(extra_context or {}),
        }
        # console.js sends X-Live when it polls for the page's content.
        template_name = "live.html" if "X-Live" in request.headers else "dashboard.html"
        return self.render_page(request, template_name, context)

    @method_decorator(sensitive_post_parameters("q"))
    def search_view(self, request: HttpRequest) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, ThrottledRequest)
        search_text = normalize_text(request.POST.get("q", "")).strip()[:MAX_KEY_LENGTH]
        if not search_text:
            return self._redirect_to_origin(request)
        return self._redirect_to_client(ClientProfile.from_search_text(search_text).lookup_id)

    def client_view(self, request: HttpRequest) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, ThrottledRequest)
        lookup_id = get_query_parameter(request.GET, "id")
        if not lookup_id:
            return self._redirect_to_origin(request)
        runtime = get_runtime()
        runtime.recorder.flush_events(0)
        profile = ClientProfile(lookup_id, is_ip_trusted=can_exempt_addresses(request))
        context = {
            **build_client_context(runtime, profile),
            **self._build_permission_context(request),
            "is_subpage": True,
            "return_query": build_client_query_string(lookup_id),
        }
        return self.render_page(request, "client.html", context)

    def export_view(self, request: HttpRequest) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, ThrottledRequest)
        return export_refusals_as_csv(DashboardFilters(request.GET).query)

    @method_decorator(sensitive_post_parameters("key", "headers"))
    def simulator_view(self, request: HttpRequest) -> HttpResponse:
        self.require_permission(request, Permission.VIEW, ThrottledRequest)
        operator_ip = diagnose_client_ip(request)
        form = SimulatorForm(
            request.POST or None, initial={"address": operator_ip.address}, label_suffix=""
        )
        simulation = None
        if form.is_valid():
            simulation = simulate_request(get_runtime(), request, form.get_simulation_input())
        context = {
            "title": _("Try a request"),
            "is_subpage": True,
            "form": form,
            "operator_ip": operator_ip,
            "simulation": simulation,
        }
        return self.render_page(request, "simulator.html", context)

    def action_view(self, request: HttpRequest, name: str) -> HttpResponse:
        if name not in ACTION_HANDLERS:
            raise Http404
        try:
            if confirmation_page := ACTION_HANDLERS[name](self, request):
                return confirmation_page
        except ValidationError as error:
            messages.error(request, " ".join(error.messages))
        return self._redirect_to_origin(request)

    def _redirect_to_client(self, lookup_id: str) -> HttpResponse:
        return HttpResponseRedirect(
            self.reverse_url("client") + build_client_query_string(lookup_id)
        )

    def _redirect_to_origin(self, request: HttpRequest) -> HttpResponse:
        """Redirect to the page that had the form, which the query string identifies."""
        if lookup_id := request.GET.get("id"):
            return self._redirect_to_client(lookup_id)
        limit_id = request.GET.get("peaks", "")
        if limit_id.isascii() and limit_id.isdecimal():
            return HttpResponseRedirect(self.reverse_url("peaks", limit_id))
        query_string = DashboardFilters(request.GET).build_link().rstrip("?")
        return HttpResponseRedirect(self.reverse_url("throttledrequest_changelist") + query_string)
