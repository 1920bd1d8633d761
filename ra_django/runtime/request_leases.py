"""The leases that a worker's in-flight requests hold, and their renewal."""

import threading
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from django.http import HttpRequest

from ra_django.engine.counters import CounterStore, Reservation
from ra_django.engine.leases import LEASE_TTL, ConcurrencyLimiter, duplicate_leases
from ra_django.log import log_failure
from ra_django.rules.compiled import OverloadRule

RENEWAL_INTERVAL = LEASE_TTL / 3


@dataclass(slots=True, kw_only=True)
class _HeldLeases:
    store: CounterStore  # from which they were acquired
    leases: Sequence[Reservation]
    renewed_at: float
    overload_rules: Sequence[OverloadRule] = ()  # to be told the request's duration


class RequestLeases:
    def __init__(
        self, inflight_requests: Container[HttpRequest], clock: Callable[[], float]
    ) -> None:
        self.by_request: dict[HttpRequest, _HeldLeases] = {}
        self._inflight_requests = inflight_requests
        self._clock = clock
        self._lock = threading.Lock()  # orders a request's end and a renewal of its leases

    def add_leases(
        self,
        request: HttpRequest,
        leases: Sequence[Reservation],
        store: CounterStore,
        overload_rules: Sequence[OverloadRule],
    ) -> None:
        self.by_request[request] = _HeldLeases(
            store=store, leases=leases, renewed_at=self._clock(), overload_rules=overload_rules
        )

    def ensure_lease(
        self, request: HttpRequest, limiter: ConcurrencyLimiter, store: CounterStore
    ) -> None:
        """Acquire a lease from `limiter` for `request`, unless it already holds one."""
        held = self.by_request.get(request)
        held = held or _HeldLeases(store=store, leases=(), renewed_at=self._clock())
        if any(lease.request.counter == limiter.counter for lease in held.leases):
            return
        if lease := limiter.acquire_lease(held.store):
            self._replace_leases(request, held, old_leases=(), new_leases=[lease])

    def release_leases(self, request: HttpRequest, started_at: float | None = None) -> None:
        """Refund the request's leases. With `started_at`, also record its duration."""
        with self._lock:
            held = self.by_request.pop(request, None)
        if held is None:
            return
        try:
            held.store.refund_quota(held.leases)
            if started_at is not None:
                for rule in held.overload_rules:
                    rule.record_request_duration(self._clock() - started_at)
        except Exception as error:
            log_failure("internal", "Could not release a request's leases", error)

    def renew_leases(self) -> None:
        """Renew the leases that are due, and release those of abandoned requests."""
        now = self._clock()
        for request, held in self.by_request.copy().items():
            if request not in self._inflight_requests:
                self.release_leases(request)
            elif now - held.renewed_at > RENEWAL_INTERVAL:
                held.renewed_at = now
                old_leases = held.leases
                new_leases = duplicate_leases(held.store, old_leases)
                self._replace_leases(request, held, old_leases=old_leases, new_leases=new_leases)

    def _replace_leases(
        self,
        request: HttpRequest,
        held: _HeldLeases,
        *,
        old_leases: Sequence[Reservation],
        new_leases: Sequence[Reservation],
    ) -> None:
        """If the request has ended meanwhile, it released the old leases, so refund the new."""
        with self._lock:
            is_inflight = (
                request in self._inflight_requests
                and self.by_request.setdefault(request, held) is held
            )
            if is_inflight:
                other_leases = [lease for lease in held.leases if lease not in old_leases]
                held.leases = [*other_leases, *new_leases]
        if surplus_leases := old_leases if is_inflight else new_leases:
            held.store.refund_quota(surplus_leases)
