"""What a worker counts between two aggregations."""

from dataclasses import dataclass
from typing import NamedTuple, Self

from ra_django.engine.decision import RefusalKind


class RefusalKey(NamedTuple):
    """Refusals that are equal in all of these fields are counted together."""

    minute: int  # since the epoch
    status: int
    dry_run: bool
    kind: str
    rule_name: str
    rule_id: int
    rate: str
    endpoint: str
    client_key: str = ""
    secondary_key: str = ""  # the user, API key or account, if `client_key` is not just that
    ip_address: str = ""
    username: str = ""
    method: str = ""

    @property
    def log_kind(self) -> str:
        """The `kind` in the log and the metrics, which call a blocking override "block"."""
        return "block" if self.kind == RefusalKind.OVERRIDE else str(self.kind)

    def strip_client(self) -> Self:
        """Return the key that counts this refusal under "others"."""
        return self._replace(client_key="", secondary_key="", ip_address="", username="", method="")


@dataclass(slots=True)
class RefusalStats:
    count: int = 0
    last_refused_at: float = 0
    last_retry_after: int = 0


@dataclass(slots=True)
class LimitStats:
    rule_name: str = ""
    period: int = 0  # of the limit's first rate, in seconds
    matched_count: int = 0
    admitted_count: int = 0
    peak_usage: int = 0  # the highest usage of any one client


@dataclass(slots=True)
class OverloadStats:
    rule_name: str = ""
    matched_count: int = 0
    admitted_count: int = 0
    peak_concurrency: int = 0
    timed_count: int = 0  # requests whose queue time was known
    total_queue_seconds: float = 0
    max_queue_seconds: float = 0

    def add_request(
        self, *, is_admitted: bool, concurrency: int, queue_seconds: float | None
    ) -> None:
        self.matched_count += 1
        self.admitted_count += is_admitted
        self.peak_concurrency = max(self.peak_concurrency, concurrency)
        if queue_seconds is not None:
            self.timed_count += 1
            self.total_queue_seconds += queue_seconds
            self.max_queue_seconds = max(self.max_queue_seconds, queue_seconds)


@dataclass(frozen=True, slots=True, kw_only=True)
class CollectedEvents:
    refusals: dict[RefusalKey, RefusalStats]
    limit_stats: dict[int, LimitStats]  # by rule id
    overload_stats: dict[int, OverloadStats]  # by rule id
