"""The age of the oldest connection that a server has yet to accept.

A request was ahead of that connection, so it has waited about as long. This serves where its own
socket cannot: a TLS handshake after `accept` renews that socket's timestamps, and uvicorn behind a
proxy hides which socket it is.
"""

from math import inf

from ra_django.http.queueing.sock_diag import SocketStates, TcpAddress, list_sockets

# An empty queue is checked at most this often.
_EMPTY_CHECK_INTERVAL = 0.02
# Listing the connections takes about 500 µs, so a list is reused for this long.
_LISTING_TTL = 0.1
_WILDCARD_HOST = bytes(16)


class AcceptQueueMonitor:
    def __init__(self, address: TcpAddress) -> None:
        self._address = address
        self._is_available = True
        self._next_check_at = -inf
        self._listed_at = -inf
        self._arrival_times: list[float] = []  # of the listed connections, oldest first

    def measure_queue_time(self, now: float) -> float | None:
        """Return None if the kernel does not tell, as in some sandboxes."""
        if now >= self._next_check_at:
            try:
                queue_time = self._measure_oldest_age(now)
            except OSError:
                self._is_available = False
                self._next_check_at = now + _LISTING_TTL
            else:
                self._is_available = True
                return queue_time
        return 0 if self._is_available else None

    def _measure_oldest_age(self, now: float) -> float:
        host = self._address.pack_host()
        listeners = [
            record
            for record in list_sockets(self._address, SocketStates.LISTENING)
            if record.packed_local_host in (host, _WILDCARD_HOST)
        ]
        # With SO_REUSEPORT each worker has a queue, and another worker's is not our wait.
        queue_length = listeners[0].queue_length if len(listeners) == 1 else 0
        if not queue_length:
            self._next_check_at = now + _EMPTY_CHECK_INTERVAL
            self._arrival_times = []
            return 0
        if now - self._listed_at > _LISTING_TTL:
            self._listed_at = now
            self._arrival_times = sorted(
                now - record.get_seconds_since_last_data()
                for record in list_sockets(self._address, SocketStates.CONNECTED)
                if record.packed_local_host == host and not record.is_accepted
            )
        # If the queue has shrunk since, its oldest connections have left.
        remaining_times = self._arrival_times[-queue_length:]
        return now - remaining_times[0] if remaining_times else 0
