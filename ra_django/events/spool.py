"""Keeps unsaved log rows on disk, so that they survive a worker that stops before writing them."""

import json
import os
import secrets
from collections.abc import Callable, Sequence

from ra_django.events.log_rows import LogRow
from ra_django.log import log_failure
from ra_django.stores.lmdb import EmbeddedStore


class Spool:
    """One JSON file for each worker, in the embedded store's state directory."""

    def __init__(self, store: EmbeddedStore) -> None:
        self._environment = store.environment
        self._filename = f"spool-{os.getpid()}-{secrets.token_hex(4)}.json"

    def replace_rows(self, rows: Sequence[LogRow]) -> None:
        """Overwrite this worker's file with `rows`, or delete it if there are none."""
        try:
            directory = self._environment.directory
            if directory and rows:
                directory.write_file(self._filename, json.dumps(rows).encode())
            elif directory:
                directory.remove_file(self._filename)
        except OSError as error:
            log_failure("spool", "Cannot write unsaved refusals to the spool file", error)

    def find_orphaned_files(self) -> list[str]:
        """Return the names of the spool files whose workers have stopped."""
        directory = self._environment.directory
        paths = directory.path.glob("spool-*") if directory else ()
        return [path.name for path in paths if self._is_orphaned(path.name)]

    def recover_orphaned_rows(self, write_rows: Callable[[Sequence[LogRow]], None]) -> None:
        """Pass each orphaned file's rows to `write_rows`, and delete the file unless it raises."""
        directory = self._environment.directory
        if not directory:
            return
        for filename in self.find_orphaned_files():
            # Any other suffix is the temporary file of an interrupted write. The content is
            # missing if another worker has recovered the file first.
            content = directory.read_file(filename) if filename.endswith(".json") else None
            if content and (rows := parse_spool_file(content)):
                write_rows(rows)
            directory.remove_file(filename)

    def _is_orphaned(self, filename: str) -> bool:
        if self._filename in filename:
            return False
        pid = int(filename.split("-")[1])
        # A restarted container reuses process ids, so a dead worker's may now be this worker's.
        return pid == os.getpid() or not _is_process_running(pid)


def parse_spool_file(content: bytes) -> list[LogRow]:
    """Return the rows in a spool file, or no rows if a power failure has truncated it."""
    try:
        entries = json.loads(content)
    except json.JSONDecodeError, UnicodeDecodeError:
        return []
    if entries and "later" in entries[-1]:
        # Version 0.2.0 stores each row's `rule_id` and `key` in a list in the last entry.
        extra_columns = entries.pop()["later"]
        return [row | extra for row, extra in zip(entries, extra_columns, strict=True)]
    return list(entries)


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # signal 0 checks that the process exists, and is not delivered
    except OSError:
        return False
    return True
