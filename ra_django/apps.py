from django.apps import AppConfig
from django.utils.translation import gettext_lazy as _


class RaDjangoConfig(AppConfig):
    name = "ra_django"
    verbose_name = _("Maintenance and limits")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        # Not a lazy import, which Django would resolve too early by inspecting this module.
        from ra_django.receivers import connect_receivers  # noqa: PLC0415

        connect_receivers(self)
