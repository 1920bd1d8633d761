"""The SQL of the database store, on one driver connection.

On PostgreSQL it keeps no state in the session between transactions, as pgbouncer requires.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.db import connections

from ra_django.stores.sliding_window import Log

TABLE = "ra_django_sharedcount"

# Only hexadecimal text and numbers are formatted into these statements.
_INSERT = f"INSERT INTO {TABLE} (name, log, expires, changed) VALUES {{rows}}"  # noqa: S608
_PING = f"SELECT 1 FROM {TABLE} WHERE name = ''"  # noqa: S608
_UPDATE = (
    f"UPDATE {TABLE} SET log = '{{log}}', expires = GREATEST(expires, {{expires!r}}),"  # noqa: S608
    " changed = GREATEST(changed, {changed!r}) WHERE name = '{name}'"
)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    timeout_options: dict[str, int]  # so that an unreachable server cannot block the thread
    lock_statements: list[str]  # the last one returns each row's name and log, and the time
    can_combine_statements: bool  # into one round trip
    # For a server that cannot scope timeouts to a transaction: sets them before a series of
    # transactions, and relaxes them afterwards.
    activate_statement: str = ""
    idle_statement: str = ""


DIALECTS = {
    "postgresql": Dialect(
        timeout_options={"connect_timeout": 2, "tcp_user_timeout": 5000, "keepalives_idle": 5},
        lock_statements=[
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            "SET LOCAL synchronous_commit = off",
            # So that a suspended worker loses its row locks.
            "SET LOCAL idle_in_transaction_session_timeout = 1000",
            "SET LOCAL lock_timeout = 1000",
            f"{_INSERT} ON CONFLICT (name) DO UPDATE SET log = {TABLE}.log"
            " RETURNING name, log, extract(epoch FROM clock_timestamp())",
        ],
        can_combine_statements=True,
    ),
    "mysql": Dialect(
        timeout_options={"connect_timeout": 2, "read_timeout": 2, "write_timeout": 2},
        lock_statements=[
            "BEGIN",
            f"{_INSERT} ON DUPLICATE KEY UPDATE log = log",
            "SELECT name, log, TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6"  # noqa: S608
            f" FROM {TABLE} WHERE name IN ({{names}}) FOR UPDATE",
        ],
        can_combine_statements=False,
        # `wait_timeout` ends the session of a suspended worker, which releases its row locks.
        activate_statement="SET SESSION innodb_lock_wait_timeout = 1, wait_timeout = 2",
        idle_statement="SET SESSION wait_timeout = 120",
    ),
}


class LockedLogs(dict[bytes, bytes]):
    """The logs that one transaction has locked, by key. It implements LogTable."""

    def __init__(self, logs: dict[bytes, bytes], now: float) -> None:
        super().__init__(logs)
        self.now = now
        self.row_expiries: dict[bytes, float] = {}  # of the rows to update
        # The logs whose total fell. Hosts learn of them when they load the rules.
        self.invalidated_keys: set[bytes] = set()

    def put(self, key: bytes, log: Log) -> None:
        self[key] = bytes(log)
        self.row_expiries[key] = log[-2] if log[0] else 0.0


class DatabaseSession:
    """Connects on first use. Only one thread may use it at a time."""

    def __init__(self, alias: str, clock: Callable[[], float] | None = None) -> None:
        """`clock` replaces the server's clock."""
        self._alias = alias
        self._clock = clock
        self._dialect = DIALECTS[connections[alias].vendor]
        self._driver_connection: Any = None
        self.has_short_timeout = False  # if so, call `relax_timeout` within a second

    @property
    def is_connected(self) -> bool:
        return self._driver_connection is not None

    def ping_table(self) -> None:
        self._execute_statements([_PING])

    def lock_logs(self, keys: Collection[bytes]) -> LockedLogs:
        """Begin a transaction, and lock the rows of `keys`, creating any that are missing."""
        # All transactions lock in the same order, so that they cannot deadlock.
        names = sorted(f"'{key.hex()}'" for key in keys)
        new_rows = ", ".join(f"({name}, '', 0, 0)" for name in names)
        statements = [
            statement.format(rows=new_rows, names=", ".join(names))
            for statement in self._dialect.lock_statements
        ]
        if self._dialect.activate_statement and not self.has_short_timeout:
            self._execute_statements([self._dialect.activate_statement])
            self.has_short_timeout = True
        rows = self._execute_statements(statements)
        logs = {bytes.fromhex(name): bytes.fromhex(log) for name, log, _time in rows}
        server_time = max(float(timestamp) for _name, _log, timestamp in rows)
        return LockedLogs(logs, now=self._clock() if self._clock else server_time)

    def commit_logs(self, logs: LockedLogs) -> None:
        updates = [
            _UPDATE.format(
                name=key.hex(),
                log=logs[key].hex(),
                expires=expires_at,
                changed=logs.now if key in logs.invalidated_keys else 0.0,
            )
            for key, expires_at in logs.row_expiries.items()
        ]
        self._execute_statements([*updates, "COMMIT"])

    def relax_timeout(self) -> None:
        self._execute_statements([self._dialect.idle_statement])
        self.has_short_timeout = False

    def close(self) -> None:
        self.has_short_timeout = False
        driver_connection = self._driver_connection
        self._driver_connection = None
        with suppress(Exception):  # it may be broken, or None
            driver_connection.close()

    def _open_driver_connection(self) -> Any:
        # It is not in `connections`, so it is outside the site's transactions and pool.
        wrapper = connections.create_connection(self._alias)
        options = {**self._dialect.timeout_options, **wrapper.settings_dict["OPTIONS"]}
        options.pop("pool", None)
        wrapper.settings_dict = {**wrapper.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
        wrapper.connect()
        return wrapper.connection

    def _execute_statements(self, statements: Sequence[str]) -> Sequence[Sequence[Any]]:
        """Return the rows of the last statement."""
        if self._driver_connection is None:
            self._driver_connection = self._open_driver_connection()
        is_combined = self._dialect.can_combine_statements
        with self._driver_connection.cursor() as cursor:
            for sql in ["; ".join(statements)] if is_combined else statements:
                cursor.execute(sql)
            # psycopg 3 starts at the first statement's result, and psycopg 2 has only the last.
            while cursor.description is None and statements[-1] != "COMMIT" and cursor.nextset():
                pass
            return cursor.fetchall() if cursor.description else ()
