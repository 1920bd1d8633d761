"""Keeps one process's rule snapshot in sync with the stores and the database."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import inf
from operator import attrgetter

from ra_django.distribution.serialization import (
    CURRENT_FORMAT,
    DECODE_ERRORS,
    LEGACY_FORMAT,
    SnapshotFormat,
    encode_snapshot,
    parse_head_serial,
)
from ra_django.distribution.snapshot import PendingWrite, RuleSnapshot
from ra_django.rules.schema import WindowRow
from ra_django.stores.base import Store
from ra_django.stores.connection_pool import STORE_TIMEOUT, get_store_timeout

# How long one load from the database serves all workers, unless the change token changes.
FRESH_SECONDS = 1
# A snapshot that no load has confirmed for this long may lack a change that is overdue.
STALE_SECONDS = 2
# A worker tells other hosts of a load at most this often, which bounds its commands to the store.
CONFIRMATION_INTERVAL = 4
# A host relies on other hosts' loads for at most this long, since a load has other work to do.
MAX_SECONDS_BETWEEN_LOADS = 5
MAX_PUBLISH_ATTEMPTS = 3
MAX_PENDING_HISTORY = 50

_CHANGE_TOKEN_KEY = "token"  # noqa: S105 - a new random value after each commit that changes a rule
_HAS_WORKERS_KEY = "worker"  # set once a worker, not just a command, has used the store
_LOAD_SECONDS_KEY = "took"  # the typical duration of a load

_CONFIRMATION_KEY = "confirmed"  # a new random value after a load, following its lock's name
# Names of the expiring locks in the host's store, which are held for FRESH_SECONDS.
_LOADING_LOCK = "reading"  # a process has started a load
_LOADED_LOCK = "read"  # a process has completed a load
_LOAD_FAILED_LOCK = "failing"
_HOST_LOADED_LOCK = "host-read"  # this one is held for MAX_SECONDS_BETWEEN_LOADS


@dataclass(frozen=True, kw_only=True)
class SyncStatus:
    """The state of the main store."""

    change_token: str
    serial: int
    is_fresh: bool  # whether its snapshot was loaded from the database within FRESH_SECONDS
    has_workers: bool


@dataclass(frozen=True, kw_only=True)
class _StoreState:
    store: Store
    change_token: str
    has_workers: bool
    snapshot: RuleSnapshot | None  # in the current format
    legacy_snapshot: RuleSnapshot | None  # in format 1, and only if that one is newer
    has_legacy_head: bool
    load_seconds: float  # 0 if no load has been timed
    confirmation: bytes
    read_at: float

    def get_snapshots(self) -> list[RuleSnapshot]:
        return [snapshot for snapshot in (self.snapshot, self.legacy_snapshot) if snapshot]


class Publisher:
    def __init__(
        self,
        main_store: Store,
        local_store: Store,
        load_snapshot: Callable[[RuleSnapshot | None], RuleSnapshot],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`load_snapshot` reads the database, given the last published snapshot."""
        self.store = main_store
        self.snapshot: RuleSnapshot | None = None
        self.load_seconds = 0.0  # the typical duration of `load_snapshot`
        self._local_store = local_store
        self._load_snapshot = load_snapshot
        self._store_states: list[_StoreState] = []  # as of the last sync, the main store last
        self._stale_since: float | None = None  # while a load is awaited, by `time.monotonic`
        self._clock = clock
        self._confirmed_at = -inf
        self._saw_confirmation_at = -inf  # of another worker
        self._lock = threading.RLock()

    def read_local_snapshot(self) -> None:
        """Start from the host's own copy of the rules, unless a snapshot is known already."""
        with self._lock:
            state = self._read_store_state(self._local_store)
            self.load_seconds = state.load_seconds or self.load_seconds
            snapshots = state.get_snapshots()
            self.snapshot = self.snapshot or max(snapshots, key=attrgetter("serial"), default=None)

    def sync_with_stores(
        self, *, register_worker: bool = False, reuse_shared_state: bool = False
    ) -> SyncStatus:
        """Reconcile the snapshots of this process and the stores, and update those that differ.

        With `reuse_shared_state`, a shared store is read only if the host's snapshot has changed.
        """
        with self._lock:
            previous_state = self._store_states[-1] if self._store_states else None
            # The host keeps its own copy, for workers that start while a shared store is down.
            local_state = self._read_store_state(self._local_store)
            self._store_states = [local_state]
            if self.store is not self._local_store and self.store.is_healthy:
                can_reuse = reuse_shared_state and self._is_reusable(previous_state, local_state)
                self._store_states.append(
                    previous_state
                    if previous_state and can_reuse
                    else self._read_store_state(self.store)
                )
            for state in self._store_states:
                if register_worker and not state.has_workers:
                    state.store.set_values({_HAS_WORKERS_KEY: b"1"})
            main_state = self._store_states[-1]
            self.load_seconds = (
                local_state.load_seconds or main_state.load_seconds or self.load_seconds
            )
            fresh_snapshot = self._find_recently_loaded_snapshot(main_state, previous_state)
            if merged := self._merge_snapshots(fresh_snapshot):
                self._adopt_and_publish_snapshot(merged)
            is_fresh = fresh_snapshot is not None and merged is fresh_snapshot
            self._stale_since = None if is_fresh else self._stale_since or time.monotonic()
            return SyncStatus(
                change_token=main_state.change_token,
                serial=self.snapshot.serial if self.snapshot else 0,
                is_fresh=is_fresh,
                has_workers=main_state.has_workers,
            )

    def get_query_timeout(self) -> float:
        """Return how long a request may wait for one query, judging by the loads of the rules."""
        if self.load_seconds > STORE_TIMEOUT / 2:  # a distant database
            return min(2 * self.load_seconds, STALE_SECONDS)
        return get_store_timeout(self._stale_since)

    def try_claim_refresh(self, status: SyncStatus) -> bool:
        """Return whether this process is the one that should load from the database now."""
        if not self.snapshot:
            return True
        lock_name = _format_lock_name(_LOADING_LOCK, status.change_token, status.serial)
        return self._local_store.try_acquire_lock(lock_name, FRESH_SECONDS)

    def report_load_failure(self) -> None:
        """Tell the host's other workers, for FRESH_SECONDS, not to wait for the database."""
        self._local_store.try_acquire_lock(_LOAD_FAILED_LOCK, FRESH_SECONDS)

    def should_skip_waiting_for_load(self) -> bool:
        """Return whether a worker has just failed to load, and a snapshot can serve meanwhile."""
        return self._is_locked(_LOAD_FAILED_LOCK) and self.snapshot is not None

    def announce_change(self) -> None:
        """Invalidate the published snapshot, so that the next poll loads from the database."""
        self.store.set_values({_CHANGE_TOKEN_KEY: secrets.token_hex(8).encode()})

    def publish_from_database(
        self, *, follows_sync: bool = False, marks_fresh: bool = False
    ) -> None:
        """Load the rules and write them to the stores. Database errors propagate.

        With `follows_sync`, unchanged rules cost no read of a shared store. `marks_fresh` spares
        other workers their load, and is for a caller that has also done the work that precedes one.
        """
        for _ in range(MAX_PUBLISH_ATTEMPTS):
            status = self.sync_with_stores(reuse_shared_state=follows_sync)
            previous = self.snapshot
            started_at = time.monotonic()
            loaded = self._load_snapshot(previous)
            duration = time.monotonic() - started_at
            with self._lock:
                is_unchanged = previous == loaded
                new_status = self.sync_with_stores(reuse_shared_state=follows_sync and is_unchanged)
                if new_status.serial != status.serial:
                    continue  # another process published meanwhile, and its load may be newer
                if previous and is_unchanged:
                    snapshot = previous
                else:
                    snapshot = loaded.with_serial_after(status.serial)
                self._adopt_and_publish_snapshot(snapshot)
                # After a longer load the process may have been suspended, and the result be stale.
                if duration < STALE_SECONDS:
                    self._record_load_duration(duration)
                    if marks_fresh:
                        self._announce_load(status.change_token, snapshot.serial)
                return

    def publish_pending_windows(self, windows: Iterable[WindowRow], change: PendingWrite) -> None:
        """Publish `windows` that could not be saved to the database."""
        with self._lock:
            self.sync_with_stores()
            snapshot = self.snapshot or RuleSnapshot()
            for window in windows:
                earlier_write = snapshot.pending.get(window.name, PendingWrite(stamp=0, history=[]))
                pending_write = PendingWrite(
                    stamp=max(change.stamp, snapshot.revision + 1, earlier_write.stamp + 1),
                    history=(earlier_write.history + change.history)[-MAX_PENDING_HISTORY:],
                )
                snapshot = snapshot.with_pending_window(window, pending_write)
            self._adopt_and_publish_snapshot(snapshot.with_serial_after(snapshot.serial))

    def _read_store_state(self, store: Store) -> _StoreState:
        change_token, has_workers, load_seconds, confirmation, head, legacy_head = store.get_values(
            _CHANGE_TOKEN_KEY,
            _HAS_WORKERS_KEY,
            _LOAD_SECONDS_KEY,
            _CONFIRMATION_KEY,
            CURRENT_FORMAT.head_key,
            LEGACY_FORMAT.head_key,
        )
        snapshot = self._read_or_invalidate_snapshot(store, CURRENT_FORMAT, head) if head else None
        legacy_snapshot = None
        if legacy_head and (parse_head_serial(legacy_head) or 0) > (
            snapshot.serial if snapshot else 0
        ):
            legacy_snapshot = self._read_or_invalidate_snapshot(store, LEGACY_FORMAT, legacy_head)
        return _StoreState(
            store=store,
            change_token=(change_token or b"").hex(),
            has_workers=bool(has_workers),
            snapshot=snapshot,
            legacy_snapshot=legacy_snapshot,
            has_legacy_head=bool(legacy_head),
            load_seconds=float(load_seconds or 0),
            confirmation=confirmation or b"",
            read_at=self._clock(),
        )

    def _read_or_invalidate_snapshot(
        self, store: Store, snapshot_format: SnapshotFormat, head: bytes
    ) -> RuleSnapshot | None:
        if self.snapshot and self.snapshot.serial == parse_head_serial(head):
            return self.snapshot
        try:
            return snapshot_format.decode_body(store.get_values(snapshot_format.body_key)[0] or b"")
        except DECODE_ERRORS:
            # Without a head, any process that has the snapshot writes it again.
            store.set_values({snapshot_format.head_key: b""})
            return None

    def _is_reusable(self, shared_state: _StoreState | None, local_state: _StoreState) -> bool:
        return bool(
            shared_state
            and shared_state.store is self.store
            and self._clock() - shared_state.read_at < FRESH_SECONDS
            and self.snapshot
            and shared_state.snapshot is local_state.snapshot is self.snapshot
        )

    def _find_recently_loaded_snapshot(
        self, state: _StoreState, previous_state: _StoreState | None
    ) -> RuleSnapshot | None:
        """Return the store's snapshot if a load has confirmed it within FRESH_SECONDS."""
        if state.snapshot is None:
            return None
        lock_name = _format_lock_name(_LOADED_LOCK, state.change_token, state.snapshot.serial)
        # Hosts' clocks may differ, so a confirmation is recent if the last poll did not see it.
        if (
            previous_state is not None
            and state.confirmation != previous_state.confirmation
            and state.confirmation.startswith(f"{lock_name} ".encode())
            and state.read_at - previous_state.read_at < FRESH_SECONDS
        ):
            self._saw_confirmation_at = state.read_at
            if self._local_store.is_locked(_HOST_LOADED_LOCK, MAX_SECONDS_BETWEEN_LOADS):
                return state.snapshot
        return state.snapshot if self._is_locked(lock_name) else None

    def _merge_snapshots(self, fresh_snapshot: RuleSnapshot | None) -> RuleSnapshot | None:
        """Return the fresh or else the newest snapshot, with every pending window that is known."""
        candidates = [self.snapshot] if self.snapshot else []
        for state in reversed(self._store_states):
            candidates += state.get_snapshots()
        if not candidates:
            return None
        newest = max(candidates, key=attrgetter("serial"))
        base = fresh_snapshot or newest
        merged = base
        for candidate in candidates:
            merged = merged.with_pending_windows_from(candidate)
        if merged is not base or merged.serial < newest.serial:
            merged = merged.with_serial_after(newest.serial)
        return merged

    def _adopt_and_publish_snapshot(self, snapshot: RuleSnapshot) -> None:
        self.snapshot = snapshot
        for state in self._store_states:
            if state.snapshot and state.snapshot.serial == snapshot.serial:
                continue
            values = encode_snapshot(snapshot)
            if state.has_legacy_head:
                # The copy in format 1 is superseded, and must not return if this one is lost.
                values[LEGACY_FORMAT.head_key] = b""
            state.store.set_values(values)

    def _record_load_duration(self, duration: float) -> None:
        self._stale_since = None
        # It rises by 10% at most, so that one slow load is not mistaken for network latency.
        self.load_seconds = min(duration, 1.1 * self.load_seconds or duration)
        self._local_store.set_values({_LOAD_SECONDS_KEY: b"%f" % self.load_seconds})

    def _announce_load(self, change_token: str, serial: int) -> None:
        """Tell the other workers that the snapshot is fresh, and other hosts how long that took."""
        lock_name = _format_lock_name(_LOADED_LOCK, change_token, serial)
        self._local_store.try_acquire_lock(lock_name, FRESH_SECONDS)
        if self.store is self._local_store:
            return
        self._local_store.try_acquire_lock(_HOST_LOADED_LOCK, MAX_SECONDS_BETWEEN_LOADS)
        # If all workers confirmed together, none could for the rest of the interval.
        is_redundant = self._clock() - self._saw_confirmation_at < FRESH_SECONDS / 2
        if not is_redundant and self._clock() - self._confirmed_at >= CONFIRMATION_INTERVAL:
            self._confirmed_at = self._clock()
            confirmation = f"{lock_name} {secrets.token_hex(4)}".encode()
            self.store.set_values(
                {_LOAD_SECONDS_KEY: b"%f" % self.load_seconds, _CONFIRMATION_KEY: confirmation}
            )
            # So that the next poll does not take it for another host's.
            self._store_states[-1] = replace(self._store_states[-1], confirmation=confirmation)

    def _is_locked(self, lock_name: str) -> bool:
        return self._local_store.is_locked(lock_name, FRESH_SECONDS)


def _format_lock_name(prefix: str, change_token: str, serial: int) -> str:
    return f"{prefix}:{change_token}:{serial}"
