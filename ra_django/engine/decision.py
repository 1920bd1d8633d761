"""The result of the policy, with everything that the response and the log need."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from ra_django.engine.counters import Reservation
from ra_django.engine.limit_requests import LimitResult
from ra_django.rules.compiled import MaintenanceRule, OverloadRule


class RefusalKind(StrEnum):
    WINDOW = "window"
    LIMIT = "limit"
    GUARD = "guard"
    OVERRIDE = "override"
    CODE = "code"  # the view's own refusal


@dataclass(slots=True, kw_only=True)
class Refusal:
    """Receivers of `request_refused` get this, so the documented attributes are public."""

    status: int  # 429, 503, or 403 for a blocked client
    kind: RefusalKind
    rule: str  # the rule's name
    client: str  # the client key
    retry_after: int = 0  # seconds; 0 if waiting would not help
    retry_at: float = 0  # the same time, in seconds since the epoch
    uses_http_date: bool = False
    message: str = ""  # the operator's
    rate: str = ""  # the rate or threshold that was exceeded
    rule_id: int = 0
    secondary_key: str = ""  # the user, key or account, if `client` is an address or composite
    ends_at: float = 0  # the window's expected end, if that is later than `retry_at`


@dataclass(slots=True)
class LoadSample:
    """What an overload rule measured for one request."""

    rule: OverloadRule
    queue_seconds: float | None
    concurrency: int = 0


@dataclass(slots=True)
class Decision:
    results: Sequence[LimitResult] = ()
    most_restrictive: LimitResult | None = None  # among the enforced results
    refusal: Refusal | None = None
    dry_run_refusals: Sequence[Refusal] = ()
    # Active windows that exempt this client but not others, so shared caches must not store it.
    exempting_windows: Sequence[MaintenanceRule] = ()
    load_samples: Sequence[LoadSample] = ()
    leases: Sequence[Reservation] = ()  # the caller refunds these when the response closes
    delay_seconds: float = 0  # if set, the caller may sleep this long and decide again
