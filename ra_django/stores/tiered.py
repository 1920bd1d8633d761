"""The host's own store as a first tier in front of the database store.

The host has counted no more than the database, so it can refuse without a query. Its counts are
also already there if the database fails, or has only just been selected.
"""

import threading
from collections.abc import Collection, Sequence
from dataclasses import replace

from cachetools import FIFOCache

from ra_django.engine.counters import (
    CounterRequest,
    CounterResult,
    Reservation,
    get_reservations,
    is_refused,
)
from ra_django.rules.rates import Rate
from ra_django.stores.base import HashedLogStore, Store
from ra_django.stores.database import DatabaseStore
from ra_django.stores.decorator import StoreDecorator
from ra_django.stores.sliding_window import RETRY_QUEUE_SUFFIX, hash_log_key

MAX_TRACKED_RESERVATIONS = 4096

# Bounds a host's queries about requests that consume nothing, because they are refused or peeks.
_READ_QUERY_BUDGET = CounterRequest(counter="asking", client="", rate=Rate(10, 1))


class TieredStore(StoreDecorator):
    """`inner` is the database store."""

    def __init__(self, local: Store, database: DatabaseStore) -> None:
        super().__init__(database)
        self.supports_prefetch = True
        self._local = local
        self._database = database
        # Maps a counter's name and an entry's expiry in the database to its expiry on the host.
        self._local_expiries: FIFOCache[tuple[str, float], float] = FIFOCache(
            MAX_TRACKED_RESERVATIONS
        )
        self._lock = threading.Lock()  # for `_local_expiries`

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        if not all(request.is_cacheable for request in requests):
            return self._database.consume_quota(
                requests, peek=peek, require_current=require_current
            )
        local_results = self._local.consume_quota(
            requests, peek=peek, require_current=require_current
        )
        is_refused_locally = is_refused(local_results)
        is_read_only = is_refused_locally or peek
        if is_read_only and not self._acquire_read_budget(requests, peek=peek):
            return local_results

        local_reservations = get_reservations(local_results)
        try:
            outcome = self._database.consume_and_read_exhausted(requests, peek=is_read_only)
        except BaseException:
            self._local.refund_quota(local_reservations)  # the failover repeats them on the host
            raise
        if is_refused(outcome.results):
            self._local.refund_quota(local_reservations)
        if outcome.exhausted_logs:
            self._copy_logs_to_host(outcome.exhausted_logs)
        if is_refused_locally:
            return [
                max(pair, key=lambda result: (not result.has_capacity, result.wait_seconds))
                for pair in zip(local_results, outcome.results, strict=True)
            ]
        self._record_expiries_for_refunds(local_results, outcome.results)
        return outcome.results

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        local_reservations = []
        with self._lock:
            for reservation in reservations:
                entry_id = (reservation.request.name, reservation.expires_at)
                expires_at = self._local_expiries.get(entry_id, 0)
                local_reservations.append(replace(reservation, expires_at=expires_at))
        self._database.refund_quota(reservations)
        self._local.refund_quota(local_reservations)
        clear_stale_local_logs(
            self._local,
            {hash_log_key(reservation.request.name) for reservation in reservations},
            unrefunded_keys={
                hash_log_key(reservation.request.name)
                for reservation in local_reservations
                if not reservation.expires_at
            },
        )

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        self._local.reset_counters(requests)
        self._database.reset_counters(requests)

    def invalidate_logs(self) -> None:
        """The host's tier is checked first, and needs no row that every request would lock."""
        self._local.invalidate_logs()

    # Locks go through both tiers, as any counter does.
    try_acquire_lock = Store.try_acquire_lock
    is_locked = Store.is_locked

    def _acquire_read_budget(self, requests: Sequence[CounterRequest], *, peek: bool) -> bool:
        """Return whether to query the database although nothing will be consumed.

        The database has every host's counts, so its wait may be longer than this host's. One
        refused client causes at most one query a second.
        """
        lock_name = " ".join(f"{request.name} {request.rate.requests}" for request in requests)
        if not (peek or self._local.try_acquire_lock(lock_name, 1)):
            return False
        return self._local.consume_quota([_READ_QUERY_BUDGET])[0].has_capacity

    def _copy_logs_to_host(self, logs: dict[bytes, bytes]) -> None:
        markers = {hash_log_key(_get_copy_marker_name(key)): log for key, log in logs.items()}
        try:
            _get_hashed_log_store(self._local).write_hashed_logs(logs | markers)
        except Exception:
            # `log_store` bypasses the host's failover, so trigger that here. If the error were
            # raised, it would open the circuit of the database, which is healthy.
            self._local.check_health()
            _get_hashed_log_store(self._local).write_hashed_logs(logs | markers)

    def _record_expiries_for_refunds[R: CounterRequest](
        self, local_results: list[CounterResult[R]], database_results: list[CounterResult[R]]
    ) -> None:
        for local_result, result in zip(local_results, database_results, strict=True):
            request = result.request
            may_be_refunded = request.ttl or not request.supports_fixed_window
            if result.expires_at and may_be_refunded:
                with self._lock:
                    self._local_expiries[request.name, result.expires_at] = local_result.expires_at


def clear_stale_local_logs(
    local: Store, invalidated_keys: Collection[bytes], *, unrefunded_keys: Collection[bytes] = ()
) -> None:
    """Clear the host's logs that may now hold more than the database's `invalidated_keys`.

    A log of only the host's own requests is still correct, unless its refund could not be applied
    (`unrefunded_keys`) or it was reset, in which case its retry queue is invalidated too.
    """
    log_store = _get_hashed_log_store(local)
    markers = log_store.read_logs([_get_copy_marker_name(key) for key in invalidated_keys])
    empty_logs = {}
    for key, is_copy in zip(invalidated_keys, markers, strict=True):
        if is_copy or key in unrefunded_keys or key + RETRY_QUEUE_SUFFIX in invalidated_keys:
            empty_logs[key] = b""
            empty_logs[hash_log_key(_get_copy_marker_name(key))] = b""
    if empty_logs:
        log_store.write_hashed_logs(empty_logs)


def _get_copy_marker_name(key: bytes) -> str:
    """While the host has a log of this name, its log under `key` is a copy of the database's."""
    return f"copy:{key.hex()}"


def _get_hashed_log_store(local: Store) -> HashedLogStore:
    log_store = local.log_store
    if not isinstance(log_store, HashedLogStore):
        raise TypeError(f"The {log_store.kind} store cannot be a host's own store")
    return log_store
