"""The sliding-window log algorithm. The conformance suite holds sliding_window.lua equal to it.

A log is an array of doubles: `[total cost, expiry, cost, expiry, cost, ...]`, oldest entry first.
So `log[0]` is the total, `log[1]` the first expiry and `log[-2]` the last. All releases use this
layout.
"""

import struct
import time
from array import array
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2s
from math import ceil
from typing import Any, NamedTuple, Protocol

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation, RetryMode
from ra_django.rules.durations import MAX_DURATION
from ra_django.rules.rates import MAX_COUNT, Rate

# For a count above this, entries in the same 64th of the period merge, which bounds a log's size.
BUCKET_COUNT = 64
# Retry slots exist for periods up to this many seconds, and add at most this much to a wait.
MAX_RETRY_SLOT_SECONDS = 15
# A request that can be delayed reserves no later slot if capacity is at most this far off.
MAX_DELAY_SECONDS = 0.1
# The most by which a prefetched batch's entry outlasts its period.
MAX_BATCH_TTL = 1
# A log's key with this suffix holds its retry queue.
RETRY_QUEUE_SUFFIX = b"+"

EMPTY_LOG = bytes(8)

# Consuming this marks each existing log as stale: its last entry gives the time of invalidation.
INVALIDATION_REQUEST = CounterRequest(
    counter="invalidated",
    client="",
    rate=Rate(MAX_COUNT, MAX_DURATION),
    supports_fixed_window=False,
    is_cacheable=False,
)
# Exceeds the rounding error of a timestamp, so that a log from the same instant is stale too.
_INVALIDATION_MARGIN = 0.001
_LAST_EXPIRY = struct.Struct("d8x")

type Log = array[float]


class StaleLogError(Exception):
    """A log that had to be current is missing, or older than the last invalidation.

    Nothing was consumed.
    """


class LogTable(Protocol):
    """Encoded logs by key. An LMDB transaction has this interface."""

    def get(self, key: bytes, /) -> Any: ...  # bytes, or None

    def put(self, key: bytes, log: Any, /) -> object: ...


class EvictionPriority(NamedTuple):
    """The lowest is evicted first."""

    utilization: float  # of the rate, from 0.5 to 1; 0 if it is under half
    cost_seconds: float  # the total cost, times the seconds until the last entry expires


@lru_cache(4096)
def hash_log_key(name: str) -> bytes:
    """Hashing makes any range of adjacent keys a uniform sample for eviction."""
    return blake2s(name.encode(errors="surrogatepass")).digest()[:12]


_INVALIDATION_KEY = hash_log_key(INVALIDATION_REQUEST.name)


def get_log_and_queue_keys(
    requests: Sequence[CounterRequest], encode_key: Callable[[str], bytes] = hash_log_key
) -> list[bytes]:
    suffixes = (b"", RETRY_QUEUE_SUFFIX)
    return [encode_key(request.name) + suffix for request in requests for suffix in suffixes]


def consume_quota[R: CounterRequest](
    table: LogTable,
    requests: Sequence[R],
    peek: bool,
    now: float | None,
    require_current: Container[CounterRequest] = (),
) -> list[CounterResult[R]]:
    """Implements `Store.consume_quota`. The caller holds the table's lock.

    `now` is None for this host's clock. A time from before the lock could free capacity early.
    """
    if now is None:
        now = time.time()
    loaded = []
    exceeded_groups = []  # "" stands for the enforced requests
    for request in requests:
        limit, period = request.rate
        key = hash_log_key(request.name)
        log = _load_log(table, key, now)
        if log[0] and log[-2] > now + period + (MAX_BATCH_TTL if limit > BUCKET_COUNT else 0):
            # The clock has stepped back. Shift the log as if its newest entry were made now.
            log = array("d", shift_timestamps(bytes(log), now + period - log[-2]))
            _save_log(table, key, log, limit)
        is_exceeded = log[0] + (request.cost or 1) > limit
        if is_exceeded:
            exceeded_groups.append(request.dry_run_group)
        elif require_current and request in require_current:
            _check_log_is_current(table, log, period)
        loaded.append((request, key, log, limit, period, is_exceeded))

    is_refused = "" in exceeded_groups
    results = []
    for request, key, log, limit, period, is_exceeded in loaded:
        cost = request.cost
        if is_exceeded:
            wait_seconds = _get_available_at(log, max_total=limit - (cost or 1)) - now
            remaining = max(limit - int(log[0]), 0)
            results.append(CounterResult(request, False, remaining, wait_seconds, now))
        elif peek or is_refused or not cost or request.dry_run_group in exceeded_groups:
            wait_seconds = log[1] - now if log[0] else 0.0
            results.append(CounterResult(request, True, limit - int(log[0]), wait_seconds, now))
        else:
            add_entry(log, cost, now + (request.ttl or period), limit, period)
            _save_log(table, key, log, limit)
            remaining = limit - int(log[0])
            results.append(CounterResult(request, True, remaining, log[1] - now, now, log[-2]))

    if is_refused and not peek:
        _reserve_retry_slot(table, _find_longest_refusal(results))
    return results


def refund_quota(table: LogTable, reservations: Sequence[Reservation], now: float | None) -> None:
    """Implements `CounterStore.refund_quota`. The caller holds the table's lock."""
    if now is None:
        now = time.time()
    for reservation in reservations:
        key = hash_log_key(reservation.request.name)
        log = _load_log(table, key, now)
        if remove_reserved_cost(log, reservation, now):
            _save_log(table, key, log, reservation.request.rate.requests)


def remove_reserved_cost(log: Log, reservation: Reservation, now: float) -> int:
    """Subtract the reservation from its entry. Return how much of its cost the entry had."""
    period = reservation.request.rate.period
    expires_at = reservation.expires_at
    index = next((index for index in range(1, len(log), 2) if log[index] >= expires_at), None)
    # Merging may have postponed the entry, but never out of its bucket.
    if index is None or expires_at <= max(now, log[index] - period / BUCKET_COUNT):
        return 0
    cost = min(reservation.cost, log[index + 1])
    log[0] -= cost
    log[index + 1] -= cost
    if not log[index + 1]:
        del log[index : index + 2]
    return int(cost)


def restore_logs(table: LogTable, logs: Mapping[str, bytes], now: float | None) -> None:
    """Implements `LogStore.restore_logs`. The caller holds the table's lock."""
    if now is None:
        now = time.time()
    for name, encoded_log in logs.items():
        key = hash_log_key(name)
        log = decode_unexpired(encoded_log, now)
        if log[0] > _load_log(table, key, now)[0]:
            table.put(key, log)


def merge_logs(logs: Iterable[Log], rate: Rate) -> Log:
    """Return a log with the entries of all `logs`."""
    entries = [entry for log in logs for entry in zip(log[1::2], log[2::2], strict=True)]
    merged = array("d", EMPTY_LOG)
    for expires_at, cost in sorted(entries):
        add_entry(merged, cost, expires_at, *rate)
    return merged


def shift_timestamps(encoded_log: bytes, seconds: float) -> bytes:
    """Return the log as it would be by a clock that is `seconds` ahead."""
    log = array("d", encoded_log)
    log[1::2] = array("d", [expiry + seconds if expiry > 0 else expiry for expiry in log[1::2]])
    return bytes(log)


def decode_unexpired(encoded_log: bytes, now: float) -> Log:
    log = _decode_log(encoded_log)
    _remove_expired(log, now)
    return log


def get_eviction_priority(encoded_log: bytes, now: float) -> EvictionPriority | None:
    """Return None if the log has expired."""
    log = _decode_log(encoded_log)
    if len(log) == 1 or not log[-2] > now:
        return None
    limit = -log[1]  # see `_save_log`
    _remove_expired(log, now)
    utilization = min(log[0] / limit, 1) if limit > 0 else 0
    return EvictionPriority(utilization, log[0] * (log[-2] - now))


def _check_log_is_current(table: LogTable, log: Log, period: int) -> None:
    if not log[0]:
        raise StaleLogError
    invalidations = table.get(_INVALIDATION_KEY)
    if invalidations and len(invalidations) > _LAST_EXPIRY.size:
        (last_expiry,) = _LAST_EXPIRY.unpack(invalidations[-_LAST_EXPIRY.size :])
        if log[-2] - period < last_expiry - MAX_DURATION + _INVALIDATION_MARGIN:
            raise StaleLogError


def _decode_log(encoded_log: bytes) -> Log:
    return array("d", encoded_log if len(encoded_log) % 16 == 8 else EMPTY_LOG)


def _load_log(table: LogTable, key: bytes, now: float) -> Log:
    """Return the unexpired entries. A missing or corrupt log is returned as an empty one."""
    encoded_log = table.get(key)
    if encoded_log and len(encoded_log) % 16 == 8 and len(encoded_log) > 8:
        log = array("d", encoded_log)
        if log[1] <= now:
            _remove_expired(log, now)
        if 0.0 < log[0] < 1e18 and len(log) > 1:
            return log
    return array("d", EMPTY_LOG)


def _save_log(table: LogTable, key: bytes, log: Log, limit: int) -> None:
    if log[0] * 2 >= limit:
        # Record the limit for `get_eviction_priority`, as an expired entry of cost 0.
        log = log[:1] + array("d", (-limit, 0)) + log[1:]
    table.put(key, log)


def _remove_expired(log: Log, now: float) -> None:
    index = 1
    length = len(log)
    while index < length and log[index] <= now:
        log[0] -= log[index + 1]
        index += 2
    del log[1:index]


def add_entry(log: Log, cost: float, expires_at: float, limit: int, period: int) -> None:
    last_expiry = log[-2] if log[0] else 0
    if expires_at <= last_expiry or (
        limit > BUCKET_COUNT and expires_at - expires_at % (period / BUCKET_COUNT) <= last_expiry
    ):
        # A merged entry takes the later expiry, so it never frees capacity early.
        log[-2] = expires_at if expires_at > last_expiry else last_expiry
        log[-1] += cost
    else:
        log.extend((expires_at, cost))
    log[0] += cost


def _get_available_at(log: Log, *, max_total: int) -> float:
    """Return when the total, which now exceeds `max_total`, falls to that or less."""
    index = 1
    total = log[0] - log[2]
    while total > max_total and index + 2 < len(log):
        index += 2
        total -= log[index + 1]
    return log[index]


def _find_longest_refusal[R: CounterRequest](results: list[CounterResult[R]]) -> CounterResult[R]:
    refusals = (
        result for result in results if not (result.has_capacity or result.request.dry_run_group)
    )
    return max(refusals, key=lambda result: result.wait_seconds)


def _reserve_retry_slot[R: CounterRequest](table: LogTable, refusal: CounterResult[R]) -> None:
    """Set `refusal.wait_seconds` to a free slot, in whole seconds, unless that is too far off.

    The retry queue is a second log that runs ahead of the clock. It holds what the first log
    will hold if every refused client retries when it was told to.
    """
    request = refusal.request
    limit, period = request.rate
    if request.retry_mode is RetryMode.NONE or period > MAX_RETRY_SLOT_SECONDS:
        return
    now = refusal.timestamp
    wait_seconds = refusal.wait_seconds
    log_key = hash_log_key(request.name)
    queue_key = log_key + RETRY_QUEUE_SUFFIX
    queue = _load_log(table, queue_key, now=0)
    if not queue[0] or queue[-2] - period <= now:  # no slot is pending
        queue = _load_log(table, log_key, now)
    # Waits are whole seconds, so a slot may be up to 1 s before the previous one. A strict order
    # would lose a second whenever two requests arrived at different fractions of a second.
    available_at = max(now + wait_seconds, queue[-2] - period - 1)
    if queue[0] + request.cost > limit:
        available_at = max(available_at, _get_available_at(queue, max_total=limit - request.cost))
    slot_seconds = ceil(available_at - now)
    if slot_seconds > wait_seconds + MAX_RETRY_SLOT_SECONDS:
        return
    can_delay = request.retry_mode is RetryMode.DELAY_OR_RESERVE
    if can_delay and wait_seconds <= MAX_DELAY_SECONDS and slot_seconds > 1:
        # It is probably a retry that is slightly early for its slot, and must not lose it.
        refusal.should_delay = True
        return
    _remove_expired(queue, now + slot_seconds - 1)
    add_entry(queue, request.cost, now + slot_seconds + period, limit, period)
    table.put(queue_key, queue)
    refusal.wait_seconds = slot_seconds
    refusal.is_retry_reserved = True
