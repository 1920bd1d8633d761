"""Loads and saves maintenance windows, through the store while the database is down."""

from django.core.management import CommandError

from ra_django.distribution import loader
from ra_django.distribution.snapshot import HistoryEntry, PendingWrite, RuleSnapshot
from ra_django.management.base import DATABASE_ERRORS, describe_database_error
from ra_django.models import MaintenanceWindow
from ra_django.moments import microseconds_now
from ra_django.runtime.runtime import Runtime


class WindowRepository:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.database_error = ""  # set after the first failed query; no other is then attempted

    def load_windows(self) -> list[MaintenanceWindow]:
        try:
            snapshot = self.runtime.publish_rules()
        except DATABASE_ERRORS as error:
            self._fall_back_to_store(error)
            snapshot = self.runtime.publisher.snapshot or RuleSnapshot()
        return [MaintenanceWindow.from_row(row) for row in snapshot.windows]

    def save_windows(self, windows: list[MaintenanceWindow], *, history_message: str) -> None:
        """Save and publish `windows`, or publish them as pending writes if the database is down."""
        if not windows:
            return
        timestamp = microseconds_now()
        pending_write = PendingWrite(timestamp, [HistoryEntry(timestamp, history_message)])
        rows = [window.to_row() for window in windows]
        if not self.database_error:
            try:
                self.runtime.scheduler.run_query_with_timeout(
                    lambda: loader.save_windows((row, pending_write) for row in rows)
                )
                self.runtime.publish_rules()
            except DATABASE_ERRORS as error:
                self._fall_back_to_store(error)
        if self.database_error:
            self.runtime.publisher.publish_pending_windows(rows, pending_write)

    def has_workers(self) -> bool:
        """Return whether any worker has used the store that this process uses."""
        return self.runtime.publisher.sync_with_stores().has_workers

    def _fall_back_to_store(self, error: BaseException) -> None:
        """Record the database error. Raise CommandError if no worker would see the store."""
        self.database_error = describe_database_error(error)
        if not self.has_workers():
            raise CommandError(
                f"Cannot reach the workers. The database is not available ({self.database_error}), "
                f"and no worker has used {self.describe_store()}. Run this where the site runs, "
                "with its settings. Nothing was changed."
            )

    def describe_store(self) -> str:
        store = self.runtime.publisher.store.active_backend
        return f"the {store.kind} store {store.location}".strip()

    def describe_storage_status(self) -> str:
        """Say where rules and counts are stored, and whether the store or database is failing."""
        description = f"Using {self.describe_store()}"
        counting_kind = self.runtime.stores.find_counting_store().kind
        if counting_kind == "database":
            description += " for the rules, and the database for counts"
        elif counting_kind != self.runtime.publisher.store.kind:
            description += f" for the rules, and the {counting_kind} store for counts"
        description += "."
        if not self.runtime.publisher.store.is_healthy:
            description += " The usual store is failing."
        if self.database_error:
            description += (
                f" The database is not available ({self.database_error}), so only the workers on"
                " this store see changes until it is back."
            )
        return description
