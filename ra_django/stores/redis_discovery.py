"""Finds the server that holds a site's keys: standalone, behind Sentinel, or in a cluster.

All of our keys share a hash tag, so a cluster keeps them on one node. This works with redis-py and
valkey-py, and takes only addresses and credentials from the site's connection pools.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from ra_django.stores.connection_pool import STORE_TIMEOUT

CLIENT_LIBRARIES = ("redis", "valkey")

_MAINTENANCE_OPTION = re.compile(r"maint|^orig_")
_MOVED_ERROR = re.compile(r"(?:MOVED )?\d+ (?P<host>\S*):(?P<port>\d+)")


class RedisConnection(Protocol):
    host: str
    port: int

    def send_command(self, *arguments: object) -> None: ...

    def send_packed_command(self, command: list[bytes], check_health: bool) -> None: ...

    def read_response(self) -> Any: ...

    def disconnect(self) -> None: ...


class RedisPool(Protocol):
    connection_class: type
    connection_kwargs: dict[str, Any]


@dataclass(frozen=True)
class NodeAddress:
    host: str
    port: int


class RedisDiscovery:
    def __init__(self, get_pools: Callable[[], Sequence[RedisPool]]) -> None:
        """`get_pools` returns the pools of one server or one cluster, and may use the network."""
        self.location = ""  # of the last connection
        self._get_pools = cache(get_pools)
        self._cluster_nodes: list[NodeAddress] = []
        self._sentinel_pools: list[RedisPool] = []

    def open_connection(self, *test_command: object) -> RedisConnection:
        """Return a connection to the first server on which `test_command` succeeds."""
        last_error: Exception = ConnectionError("No Sentinel returned the address of a master")
        for pool, address in self._iter_candidates():
            try:
                return self._connect_and_test(pool, address, test_command)
            except Exception as error:
                last_error = error
            if moved := _MOVED_ERROR.fullmatch(str(last_error)):
                host = moved["host"] or (
                    address.host if address else pool.connection_kwargs["host"]
                )
                target = NodeAddress(host, int(moved["port"]))
                return self._connect_and_test(pool, target, test_command)
        raise last_error

    def _iter_candidates(self) -> Iterator[tuple[RedisPool, NodeAddress | None]]:
        """Yield each pool to try, with the address that replaces the pool's own."""
        pools = self._get_pools()
        if _is_sentinel_pool(pools[0]):
            yield from ((pools[0], address) for address in self._iter_sentinel_masters(pools[0]))
        else:
            yield from ((pools[0], address) for address in self._cluster_nodes)
            yield from ((pool, None) for pool in pools)

    def _iter_sentinel_masters(self, sentinel_managed_pool: Any) -> Iterator[NodeAddress]:
        """Yield the master's address according to each Sentinel that replies."""
        if not self._sentinel_pools:
            sentinels = sentinel_managed_pool.sentinel_manager.sentinels
            self._sentinel_pools = [client.connection_pool for client in sentinels]
        service_name = sentinel_managed_pool.service_name
        for pool in self._sentinel_pools:
            connection = _create_connection(pool)
            try:
                reply = _execute_command(
                    connection, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", service_name
                )
                host, port = reply
            except Exception:  # try this Sentinel last from now on
                other_pools = [other for other in self._sentinel_pools if other is not pool]
                self._sentinel_pools = [*other_pools, pool]
                continue
            finally:
                connection.disconnect()
            yield NodeAddress(host.decode(), int(port))

    def _connect_and_test(
        self, pool: RedisPool, address: NodeAddress | None, test_command: Sequence[object]
    ) -> RedisConnection:
        connection = _create_connection(pool, address)
        try:
            _execute_command(connection, *test_command)
            if address and not _is_sentinel_pool(pool):
                # If this node fails, any other node of the cluster can redirect to its successor.
                self._cluster_nodes = [address, *_list_cluster_nodes(connection)]
        except BaseException:
            connection.disconnect()
            raise
        self.location = getattr(connection, "path", "") or f"{connection.host}:{connection.port}"
        return connection


def _is_sentinel_pool(pool: RedisPool) -> bool:
    return hasattr(pool, "sentinel_manager")


def _list_cluster_nodes(connection: RedisConnection) -> list[NodeAddress]:
    return [
        NodeAddress(host.decode(), port)
        for _first_slot, _last_slot, *nodes in _execute_command(connection, "CLUSTER", "SLOTS")
        for host, port, *_details in nodes
    ]


def _execute_command(connection: RedisConnection, *command: object) -> Any:
    connection.send_command(*command)
    return connection.read_response()


def _create_connection(pool: RedisPool, address: NodeAddress | None = None) -> RedisConnection:
    """Create a connection with the options of `pool`, but with our timeout and no retries."""
    classes = [cls for cls in pool.connection_class.__mro__ if "Sentinel" not in cls.__name__]
    packages = (cls.__module__.partition(".")[0] for cls in classes)
    library = next(package for package in packages if package in CLIENT_LIBRARIES)
    no_backoff = import_module(f"{library}.backoff").NoBackoff()
    options = {
        # With redis-py's maintenance options, a server that migrates could raise the timeout.
        **{
            name: value
            for name, value in pool.connection_kwargs.items()
            if not _MAINTENANCE_OPTION.search(name)
        },
        **(asdict(address) if address else {}),
        "socket_timeout": STORE_TIMEOUT,
        "socket_connect_timeout": STORE_TIMEOUT,
        # With retries, even a short timeout blocks for seconds.
        "retry": import_module(f"{library}.retry").Retry(no_backoff, 0),
        "retry_on_timeout": False,
        "retry_on_error": [],
        "health_check_interval": 0,
        "decode_responses": False,
        "protocol": 2,  # it has no notifications, and needs no round trip for HELLO
        # These omit CLIENT SETINFO, which is another round trip.
        **(
            {"driver_info": None} if library == "redis" else {"lib_name": None, "lib_version": None}
        ),
    }
    options.pop("connection_pool", None)  # only Sentinel's connection class takes it
    connection: RedisConnection = classes[0](**options)
    return connection
