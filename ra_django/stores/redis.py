"""Redis or Valkey. One script call handles all matching limits, on the server's clock."""

import hashlib
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from enum import IntEnum
from functools import lru_cache
from importlib.resources import files
from typing import Any

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.rules.rates import Rate
from ra_django.stores.base import LogStore, StoreScope
from ra_django.stores.connection_pool import HIGH_LATENCY_THRESHOLD
from ra_django.stores.partitioned import PartitionableStore
from ra_django.stores.redis_connections import SharedConnections
from ra_django.stores.redis_discovery import RedisConnection, RedisDiscovery
from ra_django.stores.sliding_window import (
    INVALIDATION_REQUEST,
    StaleLogError,
    get_log_and_queue_keys,
)
from ra_django.tasks import Scheduler

_SCRIPT = files(__package__).joinpath("sliding_window.lua").read_bytes()
_SCRIPT_SHA = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest().encode()
# The script's header comment describes these.
_HEADER_FORMAT = struct.Struct("<2d")
_REQUEST_FORMAT = struct.Struct("<7d")
_RESULT_FORMAT = struct.Struct("<6d")


class _Operation(IntEnum):
    PEEK = 0
    CONSUME = 1
    REFUND = 2
    RESTORE = 3


class RedisStore(LogStore, PartitionableStore):
    kind = "redis"
    scope = StoreScope.SITE
    supports_prefetch = True

    def __init__(
        self,
        discovery: RedisDiscovery,
        namespace: str,
        scheduler: Scheduler,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`clock` replaces the server's clock."""
        self._discovery = discovery
        self._key_prefix = f"ra:{{{namespace}}}:"
        self._clock = clock
        self._connections = SharedConnections(self._open_connection, scheduler)
        self._pack_cached_call = lru_cache(4096)(self._pack_consume_call)

    @property
    def location(self) -> str:
        return self._discovery.location

    @property
    def is_blocking(self) -> bool:
        return True

    @property
    def is_high_latency(self) -> bool:
        return self._connections.last_latency > HIGH_LATENCY_THRESHOLD

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        now = self._clock() if self._clock else 0
        command = self._pack_cached_call(peek, now, tuple(require_current), *requests)
        reply = self._connections.execute_script(command)
        if require_current and not reply:
            raise StaleLogError
        timestamp = time.time()
        results = []
        for request, values in zip(requests, _RESULT_FORMAT.iter_unpack(reply), strict=True):
            has_capacity, remaining, wait_seconds, expires_at, is_reserved, should_delay = values
            result = CounterResult(
                request,
                has_capacity > 0,
                int(remaining),
                wait_seconds,
                timestamp,
                expires_at,
                is_reserved > 0,
                should_delay > 0,
            )
            results.append(result)
        return results

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        argument = _HEADER_FORMAT.pack(_Operation.REFUND, self._clock() if self._clock else 0)
        for reservation in reservations:
            limit, period = reservation.request.rate
            expires_at = reservation.expires_at
            argument += _REQUEST_FORMAT.pack(limit, period, reservation.cost, 0, 0, 0, expires_at)
        requests = [reservation.request for reservation in reservations]
        command = _pack_script_call(
            get_log_and_queue_keys(requests, self._encode_log_key), argument
        )
        self._connections.execute_script(command)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        if requests:
            self._execute_command(b"DEL", *get_log_and_queue_keys(requests, self._encode_log_key))

    def read_logs(self, names: Sequence[str]) -> list[bytes]:
        if not names:
            return []
        logs = self._execute_command(b"MGET", *map(self._encode_log_key, names))
        return [log or b"" for log in logs]

    def restore_logs(self, logs: Mapping[str, bytes]) -> None:
        if logs:
            header = _HEADER_FORMAT.pack(_Operation.RESTORE, self._clock() if self._clock else 0)
            keys = [self._encode_log_key(name) for name in logs]
            command = _pack_script_call(keys, header, *logs.values())
            self._connections.execute_script(command)

    def get_values(self, *keys: str) -> list[bytes | None]:
        return list(self._execute_command(b"MGET", *map(self._encode_value_key, keys)))

    def set_values(self, values: Mapping[str, bytes]) -> None:
        arguments: list[bytes] = []
        for key, value in values.items():
            arguments += (self._encode_value_key(key), value)
        self._execute_command(b"MSET", *arguments)

    def create_partition(self, prefix: str) -> RedisStore:
        partition = copy(self)  # it shares the connections
        partition._key_prefix += prefix
        partition._pack_cached_call = lru_cache(4096)(partition._pack_consume_call)
        return partition

    def close(self) -> None:
        self._connections.close()

    def _open_connection(self) -> RedisConnection:
        # Running the script loads it, finds our node in a cluster, and tests the permissions.
        requests = [CounterRequest(counter="probe", client="", rate=Rate(1, 1))]
        keys = get_log_and_queue_keys(requests, self._encode_log_key)
        argument = _pack_requests(_Operation.PEEK, 0, requests)
        return self._discovery.open_connection("EVAL", _SCRIPT, len(keys), *keys, argument)

    def _encode_log_key(self, name: str) -> bytes:
        # The terminator keeps a name that ends in "+" apart from a retry queue's key.
        return f"{self._key_prefix}{name};".encode(errors="surrogatepass")

    def _encode_value_key(self, key: str) -> bytes:
        return (self._key_prefix + key).encode()

    def _pack_consume_call(
        self,
        peek: bool,
        now: float,
        require_current: tuple[CounterRequest, ...],
        *requests: CounterRequest,
    ) -> bytes:
        operation = _Operation.PEEK if peek else _Operation.CONSUME
        keys = get_log_and_queue_keys(requests, self._encode_log_key)
        if require_current:
            keys.append(self._encode_log_key(INVALIDATION_REQUEST.name))
        return _pack_script_call(keys, _pack_requests(operation, now, requests, require_current))

    def _execute_command(self, *arguments: bytes) -> Any:
        return self._connections.execute_command(_pack_command(*arguments))


def _pack_requests(
    operation: _Operation,
    now: float,
    requests: Sequence[CounterRequest],
    require_current: Sequence[CounterRequest] = (),
) -> bytes:
    argument = _HEADER_FORMAT.pack(operation, now)
    group_numbers = {"": 0}
    for request in requests:
        limit, period = request.rate
        group = group_numbers.setdefault(request.dry_run_group, len(group_numbers))
        ttl = request.ttl or period
        argument += _REQUEST_FORMAT.pack(
            limit, period, request.cost, group, request.retry_mode, ttl, request in require_current
        )
    return argument


def _pack_script_call(keys: Sequence[bytes], *arguments: bytes) -> bytes:
    return _pack_command(b"EVALSHA", _SCRIPT_SHA, b"%d" % len(keys), *keys, *arguments)


def _pack_command(*arguments: bytes) -> bytes:
    bulk_strings = (b"$%d\r\n%b\r\n" % (len(argument), argument) for argument in arguments)
    return b"*%d\r\n" % len(arguments) + b"".join(bulk_strings)
