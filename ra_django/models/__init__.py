from ra_django.models.counters import Host, KeptCount, SharedCount
from ra_django.models.guards import OverloadGuard
from ra_django.models.limits import RateLimit
from ra_django.models.log import Peaks, Tally, ThrottledRequest
from ra_django.models.metadata import Checkpoint, CommandEntry, SiteRecord
from ra_django.models.overrides import ClientOverride
from ra_django.models.windows import MaintenanceWindow

__all__ = [
    "Checkpoint",
    "ClientOverride",
    "CommandEntry",
    "Host",
    "KeptCount",
    "MaintenanceWindow",
    "OverloadGuard",
    "Peaks",
    "RateLimit",
    "SharedCount",
    "SiteRecord",
    "Tally",
    "ThrottledRequest",
]
