"""A lock between processes that has a timeout, since its holder may be frozen."""

import sys
import time

if sys.platform != "win32":
    import fcntl

# All times are in seconds.
_FIRST_RETRY_DELAY = 1e-5
_MAX_RETRY_DELAY = 0.002
# A process that gets no CPU must not blame the holder, so one sleep counts for at most this long.
_MAX_COUNTED_SLEEP = 0.003


class FileLock:
    """An `flock`, which the kernel releases for a dead holder. One thread may use it at a time."""

    def __init__(self, descriptor: int, timeout: float) -> None:
        self._descriptor = descriptor
        self._timeout = timeout
        # Since the lock was last acquired, so that callers who queue up share one timeout.
        self._waited_seconds = 0.0

    def acquire_lock(self) -> None:
        """Raise TimeoutError if another process keeps the lock."""
        retry_delay = _FIRST_RETRY_DELAY
        while True:
            try:
                fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._wait_for_retry(retry_delay)
                retry_delay = min(2 * retry_delay, _MAX_RETRY_DELAY)
            else:
                self._waited_seconds = 0
                return

    def release_lock(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def _wait_for_retry(self, delay: float) -> None:
        if self._waited_seconds >= self._timeout:
            raise TimeoutError(f"Another process has held a lock for over {self._timeout} s")
        started_at = time.monotonic()
        time.sleep(delay)
        self._waited_seconds += min(time.monotonic() - started_at, _MAX_COUNTED_SLEEP)
