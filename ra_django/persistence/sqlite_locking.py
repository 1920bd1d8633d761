"""Writes to SQLite in its default, deferred mode without failing the site's own transactions.

In that mode, a transaction that has read fails immediately if it then writes while another
connection holds or awaits the write lock, or under WAL has committed since the read. So we write
only between the site's transactions, and acquire the exclusive lock without queueing for it.

To make its transactions visible to other processes, each holds a shared `flock` on the database's
directory. The file itself would not do: closing a descriptor of it releases SQLite's own locks.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, cast
from weakref import WeakSet, finalize, ref

from django.db import OperationalError, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

if sys.platform != "win32":
    import fcntl

LOCK_TIMEOUT = 2  # seconds
_RETRY_INTERVAL = 0.001

_tracked_connections: WeakSet[BaseDatabaseWrapper] = WeakSet()
_tracked_connections_lock = threading.Lock()


class _SQLiteConnection(Protocol):
    transaction_mode: str | None


def is_deferred_sqlite(connection: BaseDatabaseWrapper) -> bool:
    """Return whether `connection` is to SQLite, with the default `transaction_mode`."""
    mode = str(connection.settings_dict["OPTIONS"].get("transaction_mode") or "deferred")
    return connection.vendor == "sqlite" and mode.lower() == "deferred"


def track_connection(connection: BaseDatabaseWrapper, **kwargs: object) -> None:
    """Receive `connection_created`, so that writes can wait for the connection's transactions."""
    if not is_deferred_sqlite(connection):
        return
    with _tracked_connections_lock:
        is_new = connection not in _tracked_connections
        _tracked_connections.add(connection)
    if is_new:
        _lock_during_transactions(connection)


def _lock_during_transactions(connection: BaseDatabaseWrapper) -> None:
    """Wrap `set_autocommit`, which `atomic` calls at both ends. Django has no signal for either."""
    held_lock = ExitStack()
    finalize(connection, held_lock.close)
    get_connection = ref(connection)  # a cycle would delay closing a finished thread's connection

    def set_autocommit(autocommit: bool, *args: Any, **kwargs: Any) -> None:
        wrapper: Any = get_connection()
        held_lock.close()
        is_atomic = not autocommit and kwargs.get("force_begin_transaction_with_broken_autocommit")
        if is_atomic and wrapper.transaction_mode != "EXCLUSIVE":
            # If our write is stuck, SQLite's own timeout applies.
            with suppress(OperationalError):
                _retry_while_locked(
                    lambda: held_lock.enter_context(_lock_directory(wrapper, is_exclusive=False)),
                    timeout=LOCK_TIMEOUT,
                )
        type(wrapper).set_autocommit(wrapper, autocommit, *args, **kwargs)

    vars(connection)["set_autocommit"] = set_autocommit


@contextmanager
def _lock_directory(connection: BaseDatabaseWrapper, *, is_exclusive: bool) -> Iterator[None]:
    """Raise OperationalError if it is locked. Do nothing if the database has no such directory."""
    path = str(connection.settings_dict["NAME"])
    with ExitStack() as stack:
        if sys.platform != "win32" and os.path.isfile(path):
            try:
                descriptor = os.open(Path(path).parent, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                mode = fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH
                fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                # Closing would not unlock it if a child process had inherited the descriptor.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except BlockingIOError:
                raise OperationalError("database is locked") from None
            except OSError:  # the directory is unreadable, or its file system has no `flock`
                pass
        yield


@contextmanager
def write_transaction(using: str) -> Iterator[None]:
    """Like `transaction.atomic`, but on deferred SQLite it first acquires the exclusive lock."""
    connection = connections[using]
    with ExitStack() as stack:
        if connection.in_atomic_block or not is_deferred_sqlite(connection):
            stack.enter_context(transaction.atomic(using))
        else:
            busy_timeout = stack.enter_context(_use_nonblocking_exclusive_mode(connection))
            # A caller asks for a shorter wait by lowering the connection's own timeout.
            _retry_while_locked(
                lambda: stack.enter_context(_begin_between_transactions(connection)),
                timeout=min(LOCK_TIMEOUT, busy_timeout),
            )
        yield


@contextmanager
def _use_nonblocking_exclusive_mode(connection: BaseDatabaseWrapper) -> Iterator[float]:
    """Make BEGIN lock exclusively or fail at once. Yields the original timeout in seconds."""
    with connection.cursor() as cursor:
        # Opening the cursor connects, which is what sets `transaction_mode`.
        sqlite_connection = cast(_SQLiteConnection, connection)
        original_mode = sqlite_connection.transaction_mode
        (busy_timeout_ms,) = cursor.execute("PRAGMA busy_timeout").fetchone()
        cursor.execute("PRAGMA busy_timeout = 0")
        sqlite_connection.transaction_mode = "EXCLUSIVE"
        try:
            yield busy_timeout_ms / 1000
        finally:
            sqlite_connection.transaction_mode = original_mode
            cursor.execute(f"PRAGMA busy_timeout = {busy_timeout_ms}")


@contextmanager
def _begin_between_transactions(connection: BaseDatabaseWrapper) -> Iterator[None]:
    if _has_open_transaction():
        raise OperationalError("database is locked")
    with _lock_directory(connection, is_exclusive=True), transaction.atomic(connection.alias):
        yield


def _retry_while_locked(acquire_lock: Callable[[], object], *, timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while True:
        try:
            acquire_lock()
        except OperationalError as error:
            if "locked" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_INTERVAL)
        else:
            return


def _has_open_transaction() -> bool:
    with _tracked_connections_lock:
        return any(connection.in_atomic_block for connection in _tracked_connections)
