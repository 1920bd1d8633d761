"""Records the site's ID in the database, so that all processes that use this database share it.

The row also names the running database instance. In a copy of the database it names another one,
so the copy's site records its own ID instead of adopting the original's.
"""

import hashlib
import os
import socket
import time
from math import inf

from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from ra_django.models import SiteRecord
from ra_django.persistence.database import get_database_alias, upsert_rows
from ra_django.persistence.sqlite_locking import write_transaction
from ra_django.stores.factory import Stores

# After a restart or a failover, the row names the new instance within this many seconds.
CHECK_INTERVAL = 60
_INSTANCE_QUERIES = {
    # A physical copy has the same system identifier, but not the same start time.
    "postgresql": "SELECT extract(epoch FROM pg_postmaster_start_time()), current_database()",
    "mysql": "SHOW VARIABLES WHERE Variable_name IN"
    " ('datadir', 'hostname', 'port', 'server_uid', 'server_uuid')",
}


class SiteRegistry:
    def __init__(self, stores: Stores) -> None:
        self._stores = stores
        self._next_check_at = -inf

    def update_site_id(self) -> None:
        """Adopt the database's ID, or record ours. Raise only if the database is unreachable."""
        stores = self._stores
        identity = stores.identity
        connection = connections[get_database_alias()]
        is_needed = stores.partitioned or connection.vendor in _INSTANCE_QUERIES
        if not (identity and is_needed) or time.monotonic() < self._next_check_at:
            return
        connection.ensure_connection()
        # Two processes may record their IDs together. An early second check makes them agree.
        is_first_check = self._next_check_at == -inf
        self._next_check_at = time.monotonic() + (1 if is_first_check else CHECK_INTERVAL)
        own_id = stores.partitioned.site_id if stores.partitioned else ""
        try:
            recorded_id = _read_or_record_site_id(connection, own_id or identity.host_site_id)
        except DatabaseError:  # the table is not migrated yet, or the database is read-only
            return
        if recorded_id != identity.recorded_id:
            identity.recorded_id = recorded_id
            stores.embedded.environment.reopen_if_moved()


def _read_or_record_site_id(connection: BaseDatabaseWrapper, own_id: str) -> str:
    instance_id = _get_instance_id(connection)
    rows = SiteRecord.objects.using(connection.alias)
    if record := rows.filter(database_instance=instance_id).first():
        return record.site_id
    values = {"site_id": own_id, "database_instance": instance_id}
    with write_transaction(connection.alias):
        # It fails during a restore, where a plain insert would duplicate the restored row.
        upsert_rows(SiteRecord, [{"id": 1, **values}], update_fields=list(values))
    return own_id


def _get_instance_id(connection: BaseDatabaseWrapper) -> str:
    database_name = str(connection.settings_dict["NAME"])
    details: object
    if query := _INSTANCE_QUERIES.get(connection.vendor):
        with connection.cursor() as cursor:
            cursor.execute(query)
            details = list(cursor.fetchall())
    else:
        inode = os.stat(database_name).st_ino if os.path.isfile(database_name) else 0
        details = (socket.gethostname(), inode)
    return hashlib.sha256(repr((database_name, details)).encode()).hexdigest()[:24]
