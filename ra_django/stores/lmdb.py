"""The embedded store: an LMDB file that all workers on a host share."""

import os
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from math import inf
from typing import cast

import lmdb

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores import sliding_window
from ra_django.stores.base import HashedLogStore, StoreScope
from ra_django.stores.lmdb_environment import LMDBEnvironment
from ra_django.stores.site_identity import SiteIdentity
from ra_django.stores.state_directory import (
    StateDirectory,
    find_or_create_state_directory,
    find_site_directory,
)

# Mapped pages count towards each worker's resident memory, so the default is small.
DEFAULT_MEGABYTES = 32
# Eviction starts at this utilization, because a full map cannot even delete.
EVICTION_THRESHOLD = 0.7
SWEEP_SAMPLE_SIZE = 96
WRITES_PER_SWEEP = 32

# A value's key has this prefix, and its data begins with an expiry time.
_VALUE_KEY_PREFIX = b"\xffdocument:"
_VALUE_EXPIRY = struct.Struct("d")
# Values with this suffix are large. They are files, since a fragmented map may not fit them.
_FILE_VALUE_SUFFIX = ".gz"


class EmbeddedStore(HashedLogStore):
    kind = "embedded"
    scope = StoreScope.HOST

    def __init__(
        self,
        namespace: str,
        parent_directory: str = "",
        megabytes: int = DEFAULT_MEGABYTES,
        identity: SiteIdentity | None = None,
    ) -> None:
        """Without `identity`, `namespace` alone selects the directory."""
        map_size = megabytes * 2**20
        find_directory = (
            partial(find_site_directory, identity) if identity else find_or_create_state_directory
        )
        self.environment = LMDBEnvironment(
            find_directory=partial(find_directory, namespace, parent_directory, map_size),
            map_size=map_size,
            evict_entries=_sweep_sample,
        )
        self._writes_since_sweep = 0

    @property
    def location(self) -> str:
        directory = self.environment.directory
        return str(directory.path) if directory else ""

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        self._writes_since_sweep += len(requests)
        while self._writes_since_sweep >= WRITES_PER_SWEEP:
            self._writes_since_sweep -= WRITES_PER_SWEEP
            self.environment.run_transaction(self._evict_if_above_threshold)
        return self.environment.run_transaction(
            sliding_window.consume_quota, requests, peek, None, require_current
        )

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        self.environment.run_transaction(sliding_window.refund_quota, reservations, None)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        keys = sliding_window.get_log_and_queue_keys(requests)
        self.environment.run_transaction(_delete_keys, keys)

    def read_logs(self, names: Sequence[str]) -> list[bytes]:
        keys = [sliding_window.hash_log_key(name) for name in names]
        return self.environment.run_transaction(
            lambda transaction: [bytes(transaction.get(key) or b"") for key in keys]
        )

    def write_hashed_logs(self, logs: Mapping[bytes, bytes]) -> None:
        self.environment.run_transaction(_put_items, logs)

    def restore_logs(self, logs: Mapping[str, bytes]) -> None:
        self.environment.run_transaction(sliding_window.restore_logs, logs, None)

    def get_values(self, *keys: str) -> list[bytes | None]:
        return self.environment.run_transaction(
            lambda transaction: [self._read_value(transaction, key) for key in keys]
        )

    def set_values(self, values: Mapping[str, bytes]) -> None:
        items = {}
        for key, value in values.items():
            if key.endswith(_FILE_VALUE_SUFFIX):
                self._get_directory().write_file(key, value)
            else:
                items[_VALUE_KEY_PREFIX + key.encode()] = _VALUE_EXPIRY.pack(inf) + value
        try:
            self.environment.run_transaction(_put_items, items)
        except lmdb.MapFullError:  # a missing value is safer than a stale one
            self.environment.run_transaction(_delete_keys, items)

    def run_housekeeping(self) -> None:
        self.environment.refresh_state()
        self.environment.run_transaction(partial(_sweep_sample, evict_unexpired=False))

    def close(self) -> None:
        self.environment.close()

    def _evict_if_above_threshold(self, transaction: lmdb.Transaction) -> None:
        if self.environment.get_utilization(transaction) > EVICTION_THRESHOLD:
            _sweep_sample(transaction)

    def _get_directory(self) -> StateDirectory:
        # A transaction opens the environment, which finds the directory.
        return self.environment.directory or self.environment.run_transaction(
            lambda _transaction: self._get_directory()
        )

    def _read_value(self, transaction: lmdb.Transaction, key: str) -> bytes | None:
        if key.endswith(_FILE_VALUE_SUFFIX):
            return self._get_directory().read_file(key)
        data = transaction.get(_VALUE_KEY_PREFIX + key.encode())
        return None if data is None else bytes(data[_VALUE_EXPIRY.size :])


def _put_items(transaction: lmdb.Transaction, items: Mapping[bytes, bytes]) -> None:
    for key, value in items.items():
        transaction.put(key, value)


def _delete_keys(transaction: lmdb.Transaction, keys: Iterable[bytes]) -> None:
    for key in keys:
        transaction.delete(key)


def _sweep_sample(transaction: lmdb.Transaction, *, evict_unexpired: bool = True) -> None:
    """Delete the expired entries in a random sample.

    With `evict_unexpired`, keep only half a sample's worth of logs, by eviction priority.
    """
    now = time.time()
    cursor = transaction.cursor()
    keys_to_delete = []
    candidates = []
    if cursor.set_range(os.urandom(4)) or cursor.first():
        # They are memoryviews only in a transaction that was begun with `buffers=True`.
        items = cast("Iterable[tuple[bytes, bytes]]", cursor)
        for key, data in islice(items, SWEEP_SAMPLE_SIZE):
            if key.startswith(_VALUE_KEY_PREFIX):
                if len(data) < _VALUE_EXPIRY.size or _VALUE_EXPIRY.unpack_from(data)[0] < now:
                    keys_to_delete.append(key)
            elif (priority := sliding_window.get_eviction_priority(data, now)) is None:
                keys_to_delete.append(key)
            elif evict_unexpired:
                candidates.append((priority, key))
    keys_to_delete += [key for _priority, key in sorted(candidates)[: -SWEEP_SAMPLE_SIZE // 2]]
    _delete_keys(transaction, keys_to_delete)
