"""The operators' console in the Django admin."""

from django.contrib import admin
from django.db.models import Model

from ra_django.admin.base import ConsoleAdmin
from ra_django.admin.dashboard_views import DashboardAdmin
from ra_django.admin.guards import OverloadGuardAdmin
from ra_django.admin.limits import RateLimitAdmin
from ra_django.admin.overrides import ClientOverrideAdmin
from ra_django.admin.windows import MaintenanceWindowAdmin
from ra_django.models import (
    ClientOverride,
    MaintenanceWindow,
    OverloadGuard,
    RateLimit,
    ThrottledRequest,
)

__all__ = ["register"]

_ADMIN_CLASSES: dict[type[Model], type[ConsoleAdmin]] = {
    MaintenanceWindow: MaintenanceWindowAdmin,
    RateLimit: RateLimitAdmin,
    OverloadGuard: OverloadGuardAdmin,
    ClientOverride: ClientOverrideAdmin,
    ThrottledRequest: DashboardAdmin,
}


def register(site: admin.AdminSite, base: type | None = None) -> None:
    """Add the console to a custom AdminSite. The default site has it already.

    `base` is the ModelAdmin subclass that an admin theme such as Unfold requires.
    """
    for model, admin_class in _ADMIN_CLASSES.items():
        if base:
            if site.is_registered(model):
                site.unregister(model)
            site.register(model, type(admin_class.__name__, (admin_class, base), {}))
        elif not site.is_registered(model):
            site.register(model, admin_class)


register(admin.site)
