"""The embedded store's LMDB environment: opening it, repairing it, and running transactions."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import lmdb

from ra_django.stores.connection_pool import STORE_TIMEOUT
from ra_django.stores.file_lock import FileLock
from ra_django.stores.state_directory import StateDirectory
from ra_django.tasks import THREAD_PREFIX

# `FileLock` orders the transactions, since LMDB's own lock has no timeout. On Linux, workers of
# version 0.2.0 take only LMDB's, so it is taken too. Elsewhere it would outlive a killed holder.
USE_LMDB_LOCK = sys.platform == "linux"
# The GIL's switch interval during a transaction, in seconds.
SWITCH_INTERVAL = 2e-5

_FILE_NAMES = ("data.mdb", "lock.mdb")
_CORRUPTION_ERRORS = (
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.PageFullError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.ProblemError,
    lmdb.VersionMismatchError,
)
_REPAIRABLE_ERRORS = (*_CORRUPTION_ERRORS, lmdb.MapFullError, lmdb.MapResizedError)
# A full map gets one eviction sweep for each this many bytes of its size.
_BYTES_PER_REPAIR_SWEEP = 2**16


@dataclass(frozen=True, slots=True)
class _Environment:
    lmdb_environment: lmdb.Environment
    file_lock: FileLock

    def run_locked[T, *Args](
        self, function: Callable[[lmdb.Transaction, *Args], T], *args: *Args
    ) -> T:
        self.file_lock.acquire_lock()
        try:
            # `write=True`, but py-lmdb parses positional arguments faster.
            with self.lmdb_environment.begin(None, None, True) as transaction:
                return function(transaction, *args)
        finally:
            self.file_lock.release_lock()


class LMDBEnvironment:
    """Opens on first use. Every transaction is a write, since a killed reader would pin pages."""

    def __init__(
        self,
        *,
        find_directory: Callable[[], StateDirectory],
        map_size: int,
        evict_entries: Callable[[lmdb.Transaction], None],
    ) -> None:
        self.directory: StateDirectory | None = None
        self._find_directory = find_directory
        self._map_size = map_size
        self._evict_entries = evict_entries
        self._environment: _Environment | None = None
        self._resources = ExitStack()
        self._open_inodes: list[int] = []
        self._sole_request_thread: int | None = None
        self._lock = threading.Lock()  # held during each transaction, and across a fork

    def run_transaction[T, *Args](
        self, function: Callable[[lmdb.Transaction, *Args], T], *args: *Args
    ) -> T:
        """Return `function(transaction, *args)`. On a full or corrupt map, repair it and retry."""
        with self._lock:
            environment = self._environment or self._open_environment()
            previous_interval = 0.0
            if threading.get_ident() != self._sole_request_thread:
                # Each LMDB call releases the GIL. Beside a busy thread, reacquiring it would take
                # 5 ms each time, while every worker on the host waits for the file's lock.
                previous_interval = sys.getswitchinterval()
                sys.setswitchinterval(SWITCH_INTERVAL)
            try:
                return environment.run_locked(function, *args)
            except _REPAIRABLE_ERRORS as error:
                return self._repair_environment(environment, error).run_locked(function, *args)
            finally:
                if previous_interval:  # plus 0.5 µs, because Python truncates to microseconds
                    sys.setswitchinterval(previous_interval + 5e-7)

    def refresh_state(self) -> None:
        """Reopen files that were deleted or replaced, and note which threads serve requests."""
        request_threads = [
            thread.ident
            for thread in threading.enumerate()
            if not thread.name.startswith(THREAD_PREFIX)
        ]
        self._sole_request_thread = request_threads[0] if len(request_threads) == 1 else None
        inodes = self._get_inodes()
        with self._lock:
            if self._environment is None or inodes != self._open_inodes:
                self._open_environment()

    def reopen_if_moved(self) -> None:
        """Follow a change of the site's identity to its directory."""
        with self._lock:
            if self.directory and self._find_directory().path != self.directory.path:
                self._open_environment()

    def get_utilization(self, transaction: lmdb.Transaction) -> float:
        """Return the fraction of the map that is in use."""
        stat = transaction.stat()
        page_count = stat["leaf_pages"] + stat["branch_pages"] + stat["overflow_pages"]
        return float(page_count * stat["psize"] / self._map_size)

    def register_fork_hooks(self) -> None:
        """LMDB cannot be used across a fork, so a child closes it, outside any transaction."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._lock.acquire,
                after_in_parent=self._lock.release,
                after_in_child=self._lock.release,
            )
            os.register_at_fork(after_in_child=self.close)

    def close(self) -> None:
        self._environment = None
        self._resources.close()

    def _get_inodes(self) -> list[int]:
        """Return the inode numbers of the files, or nothing if one is missing."""
        if self.directory is None:
            return []
        try:
            return [os.stat(self.directory.path / name).st_ino for name in _FILE_NAMES]
        except OSError:
            return []

    def _open_environment(self, *, is_corrupt: bool = False) -> _Environment:
        """With `is_corrupt`, replace the files, unless another worker already has."""
        directory = self._find_directory()
        with directory.lock_exclusively():
            self.directory = directory
            inodes = self._get_inodes()
            recreate = not inodes or (is_corrupt and inodes == self._open_inodes)
            try:
                self._environment = self._map_files(directory, recreate=recreate)
            except _CORRUPTION_ERRORS:
                self._environment = self._map_files(directory, recreate=True)
            self._open_inodes = self._get_inodes()
        return self._environment

    def _map_files(self, directory: StateDirectory, *, recreate: bool) -> _Environment:
        self.close()
        descriptors = []
        for name in _FILE_NAMES:
            flags = os.O_RDWR
            if recreate:  # both files, since the old lock table would corrupt new data
                directory.remove_file(name)
                flags |= os.O_CREAT | os.O_EXCL
            descriptors.append(directory.open_file(name, flags))
            # Closing it before the environment would release LMDB's fcntl lock.
            self._resources.callback(os.close, descriptors[-1])
        data_descriptor, lock_descriptor = descriptors

        with ExitStack() as stack:
            path = str(directory.path)
            if directory.owner_uid != os.geteuid():
                # LMDB opens by path, so give it paths that the directory's owner cannot redirect.
                path = stack.enter_context(tempfile.TemporaryDirectory())
                for name, descriptor in zip(_FILE_NAMES, descriptors, strict=True):
                    os.symlink(f"/dev/fd/{descriptor}", f"{path}/{name}")
            environment = lmdb.open(
                path,
                map_size=self._map_size,
                lock=USE_LMDB_LOCK,
                writemap=True,
                sync=False,
                metasync=False,
                readahead=False,
            )
            self._resources.enter_context(environment)
        if hasattr(os, "posix_fallocate"):
            # On a full disk, writing to a hole in the map would kill the worker with SIGBUS.
            os.posix_fallocate(data_descriptor, 0, self._map_size)
        return _Environment(environment, FileLock(lock_descriptor, STORE_TIMEOUT))

    def _repair_environment(self, environment: _Environment, error: Exception) -> _Environment:
        """Evict from a full map. Replace one that is corrupt, or too full to delete from."""
        if isinstance(error, lmdb.MapFullError):
            with suppress(lmdb.MapFullError, *_CORRUPTION_ERRORS):
                for _ in range(self._map_size // _BYTES_PER_REPAIR_SWEEP):
                    environment.run_locked(self._evict_entries)
                return environment
        return self._open_environment(is_corrupt=not isinstance(error, lmdb.MapResizedError))
