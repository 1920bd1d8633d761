"""Detects that records were saved which a store has not seen, and then invalidates its logs.

That happens while hosts count in different stores, and when a store is rolled back to a snapshot.
For this a store holds three values: its ID, the time up to which the table was checked for it, and
the time of its last save.
"""

import secrets
import time

from django.db.models import Max, Q

from ra_django.models import KeptCount
from ra_django.persistence.database import get_primary_queryset
from ra_django.stores.base import Store

# Allows for rows that are committed out of order, and for clock skew between hosts.
_CLOCK_MARGIN_SECONDS = 2
# A host that has been idle for this long may have missed a rollback, and checks in any case.
_IDLE_SECONDS = 3
_LAST_CHECK_KEY = "kept-checked"  # in the host's own store


def _get_key(store: Store, name: str) -> str:
    return f"kept-{store.active_backend.kind}-{name}"


def get_store_id(store: Store) -> str:
    kind = store.active_backend.kind
    if kind == "database":  # all hosts share its counters, though each has its own values
        return kind
    key = _get_key(store, "id")
    (store_id,) = store.get_values(key)
    if not store_id:
        store_id = secrets.token_hex(8).encode()
        store.set_values({key: store_id})
    return store_id.decode()


def record_save_time(store: Store, now: float) -> None:
    store.set_values({_get_key(store, "saved"): repr(now).encode()})


def invalidate_after_missed_saves(store: Store, local_store: Store) -> None:
    """While no record changes, this sends no command to `store`."""
    now = time.time()
    rows = get_primary_queryset(KeptCount)
    last_change = repr(rows.aggregate(last=Max("changed"))["last"])
    previous_check = (local_store.get_values(_LAST_CHECK_KEY)[0] or b"0 ").decode()
    checked_at, _space, previous_change = previous_check.partition(" ")
    local_store.set_values({_LAST_CHECK_KEY: f"{now} {last_change}".encode()})
    if previous_change == last_change and 0 <= now - float(checked_at) < _IDLE_SECONDS:
        return

    seen_key = _get_key(store, "seen")
    values = store.get_values(seen_key, _get_key(store, "saved"))
    seen_until, saved_at = (float(value or 0) for value in values)
    is_missed = ~Q(writer=get_store_id(store))
    if store.active_backend.kind != "database":
        is_missed |= Q(changed__gt=saved_at + _CLOCK_MARGIN_SECONDS)
    if rows.filter(is_missed, changed__gt=seen_until).exists():
        store.invalidate_logs()
    store.set_values({seen_key: repr(now - _CLOCK_MARGIN_SECONDS).encode()})
