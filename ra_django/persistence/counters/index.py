"""A Bloom filter of the daily counts and penalties that have a record, and of reset counters.

Most clients have neither, so a store's miss on one is no reason for a query. One worker updates the
host's filter when it loads the rules, and the others read it from the host's store.
"""

import gzip
import json
import time
from dataclasses import asdict, dataclass

from ra_django.models import KeptCount
from ra_django.persistence.counters.records import RESET_SUFFIX
from ra_django.persistence.database import get_primary_queryset
from ra_django.stores.base import KeyValueStore
from ra_django.stores.sliding_window import hash_log_key

# With two bits for each record, 100,000 records give under 1% false positives.
_INDEX_BITS = 21
_BIT_MASK = 2**_INDEX_BITS - 1
_FILTER_BYTES = 2**_INDEX_BITS // 8
# The first half of a record's ID is the key for its existence, and the second half for a reset.
_KEY_BYTES = 6
PAGE_SIZE = 20_000
# Deleted records leave the filter only when it is rebuilt.
REBUILD_INTERVAL = 86400
# Rows of this many seconds are read again, since they may be committed out of order.
_OVERLAP_SECONDS = 6
_FILTER_KEY = "record-index.gz"
_STATE_KEY = "record-index"


@dataclass(kw_only=True)
class _IndexState:
    """The field names are the keys of the stored JSON."""

    created_at: float
    updated_at: float = 0  # when the filter last changed; 0 while it is empty
    read_until: float = 0  # a value of the column `changed`
    is_complete: bool = False

    def encode_json(self) -> bytes:
        return json.dumps(asdict(self)).encode()


class RecordIndex:
    def __init__(self, local_store: KeyValueStore) -> None:
        self._store = local_store
        self._filter: bytes | None = None  # None while it is incomplete, and b"" if it is empty
        self._filter_version: float | None = None

    def may_have_record(self, counter_name: str) -> bool:
        if not self._filter:
            return self._filter is None
        return _has_bits(self._filter, hash_log_key(counter_name))

    def may_have_reset(self, counter_name: str) -> bool:
        if not self._filter:
            return self._filter is None
        return _has_bits(self._filter, hash_log_key(counter_name)[_KEY_BYTES:])

    def read_from_store(self) -> None:
        state = self._read_state()
        version = state.updated_at if state and state.is_complete else None
        if version != self._filter_version:
            self._filter = self._read_filter(state) if state and state.is_complete else None
            self._filter_version = version

    def update_from_database(self) -> None:
        """Add one page of new records to the host's filter."""
        now = time.time()
        state = self._read_state()
        if not (state and 0 <= now - state.created_at < REBUILD_INTERVAL):
            state = _IndexState(created_at=now)
        rows = get_primary_queryset(KeptCount).filter(changed__gte=state.read_until)
        page = list(
            rows.exclude(name="")
            .order_by("changed")
            .values_list("id", "name", "changed")[:PAGE_SIZE]
        )
        values = {}
        if page:
            previous_bits = self._read_filter(state)
            if previous_bits is None:  # the file was lost
                self._store.set_values({_STATE_KEY: _IndexState(created_at=now).encode_json()})
                return
            bits = bytearray(previous_bits or _FILTER_BYTES)
            for record_id, name, _changed_at in page:
                _set_bits(bits, bytes.fromhex(record_id))
                if name.endswith(RESET_SUFFIX):
                    _set_bits(bits, bytes.fromhex(record_id)[_KEY_BYTES:])
            if bits != previous_bits:
                values[_FILTER_KEY] = gzip.compress(bits, compresslevel=1)
                state.updated_at = now
        state.is_complete = len(page) < PAGE_SIZE
        state.read_until = now - _OVERLAP_SECONDS if state.is_complete else page[-1][2]
        self._store.set_values({**values, _STATE_KEY: state.encode_json()})

    def _read_state(self) -> _IndexState | None:
        (content,) = self._store.get_values(_STATE_KEY)
        return _IndexState(**json.loads(content)) if content else None

    def _read_filter(self, state: _IndexState) -> bytes | None:
        if not state.updated_at:
            return b""
        (content,) = self._store.get_values(_FILTER_KEY)
        return gzip.decompress(content) if content else None


def _has_bits(bits: bytes, key: bytes) -> bool:
    first, second = _get_bit_indexes(key)
    return bool(bits[first >> 3] >> (first & 7) & bits[second >> 3] >> (second & 7) & 1)


def _set_bits(bits: bytearray, key: bytes) -> None:
    for index in _get_bit_indexes(key):
        bits[index >> 3] |= 1 << (index & 7)


def _get_bit_indexes(key: bytes) -> tuple[int, int]:
    number = int.from_bytes(key[:_KEY_BYTES])
    return number & _BIT_MASK, number >> _INDEX_BITS & _BIT_MASK
