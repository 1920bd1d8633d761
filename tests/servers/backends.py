"""Combinations of a database and a store, by the names that the fixtures accept."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Backends:
    database: str
    # With "default", there is no setting: one host uses its embedded store, and several hosts
    # use the database.
    store: str = "default"

    def __str__(self):
        return f"{self.database}+{self.store}"


SQLITE_DEFAULT = Backends(database="sqlite")
SQLITE_REDIS = Backends(database="sqlite", store="redis")
SQLITE_MEMCACHED = Backends(database="sqlite", store="memcached")
SQLITE_FIXED_WINDOW = Backends(database="sqlite", store="fixed-window")
POSTGRES_DEFAULT = Backends(database="postgres")
POSTGRES_REDIS = Backends(database="postgres", store="redis")
POSTGRES_MEMCACHED = Backends(database="postgres", store="memcached")
POSTGRES_FIXED_WINDOW = Backends(database="postgres", store="fixed-window")
POSTGRES_ONLY = Backends(database="postgres", store="database")
PGBOUNCER_DEFAULT = Backends(database="pgbouncer")
MARIADB_DEFAULT = Backends(database="mariadb")
MARIADB_ONLY = Backends(database="mariadb", store="database")
MYSQL_DEFAULT = Backends(database="mysql")
