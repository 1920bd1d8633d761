"""Connections to a remote store, with one deadline for all the steps of a call."""

import time
from collections.abc import Callable

from ra_django.tasks import run_with_timeout

# All times are in seconds.
# The longest that a request waits for a store.
STORE_TIMEOUT = 0.15
# The longest that it waits for a store and for the rule poller together.
COMBINED_TIMEOUT = 0.21
# What remains of that after the longest wait for the poller.
MIN_STORE_TIMEOUT = 0.04
# A store with slower replies leaves a request less time to wait for the poller.
HIGH_LATENCY_THRESHOLD = 0.02
# Connecting takes several round trips, each with its own timeout. A request waits for twice their
# usual total on top of its timeout, up to this long.
MAX_CONNECT_ALLOWANCE = 1.0
MAX_IDLE_CONNECTIONS = 32


def get_store_timeout(stalled_since: float | None) -> float:
    """Return a request's timeout for a store that has had a call pending since `stalled_since`.

    That call may be the poller's, for which the request may already have waited.
    """
    stalled_seconds = 0 if stalled_since is None else time.monotonic() - stalled_since
    return min(STORE_TIMEOUT, max(COMBINED_TIMEOUT - stalled_seconds, MIN_STORE_TIMEOUT))


class ConnectionPool[C]:
    """Separate from the site's own pool, whose connections have no deadline."""

    def __init__(
        self,
        connect: Callable[[], C],
        disconnect: Callable[[C], object],
        max_idle_connections: int = MAX_IDLE_CONNECTIONS,
    ) -> None:
        self.last_used_at = time.monotonic()
        self._max_idle_connections = max_idle_connections
        self._connect = connect
        self._disconnect = disconnect
        self._idle_connections: list[C] = []
        self._connecting_since: float | None = None
        self._connect_seconds = STORE_TIMEOUT  # of the last connection; an estimate until then

    def run_operation[T, *Args](
        self, operation: Callable[[C, *Args], T], *args: *Args, with_deadline: bool = False
    ) -> T:
        """Return `operation(connection, *args)`.

        Each socket call has a timeout. `with_deadline` also bounds connecting, which takes several.
        """
        started_at = time.monotonic()
        elapsed = 0.0
        if (connection := self.take_idle_connection()) is not None:
            try:
                return self._run_and_release(connection, operation, *args)
            except Exception:
                # The server may have closed the idle connection. A timeout is not retried.
                elapsed = time.monotonic() - started_at
                if elapsed > STORE_TIMEOUT * 0.9:
                    raise
        if not with_deadline:
            return self._run_on_new_connection(operation, *args)
        # If this times out, the connection is still added to the pool for the next request.
        connect_allowance = min(2 * self._connect_seconds, MAX_CONNECT_ALLOWANCE)
        timeout = get_store_timeout(self._connecting_since) - elapsed + connect_allowance
        return run_with_timeout(lambda: self._run_on_new_connection(operation, *args), timeout)

    def take_idle_connection(self) -> C | None:
        """Return a connection that the caller must release or discard."""
        try:
            return self._idle_connections.pop()
        except IndexError:
            return None

    def release_connection(self, connection: C) -> None:
        self.last_used_at = time.monotonic()
        if len(self._idle_connections) < self._max_idle_connections:
            self._idle_connections.append(connection)
        else:
            self._disconnect(connection)

    def discard_connection(self, connection: C) -> None:
        self._disconnect(connection)
        self.close()  # the same cause has probably broken the idle connections

    def close(self) -> None:
        """Close the idle connections. The pool remains usable."""
        while (connection := self.take_idle_connection()) is not None:
            self._disconnect(connection)

    def _run_on_new_connection[T, *Args](
        self, operation: Callable[[C, *Args], T], *args: *Args
    ) -> T:
        started_at = time.monotonic()
        self._connecting_since = self._connecting_since or started_at
        try:
            connection = self._connect()
            self._connect_seconds = time.monotonic() - started_at
        finally:
            self._connecting_since = None
        return self._run_and_release(connection, operation, *args)

    def _run_and_release[T, *Args](
        self, connection: C, operation: Callable[[C, *Args], T], *args: *Args
    ) -> T:
        try:
            result = operation(connection, *args)
        except BaseException:
            self.discard_connection(connection)
            raise
        self.release_connection(connection)
        return result
