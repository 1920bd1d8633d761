"""Loads the rules from the database, after saving any windows that were published without it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from django.db import (
    DatabaseError,
    OperationalError,
    ProgrammingError,
    connections,
    transaction,
)
from django.db.models import Q
from django.utils import timezone

from ra_django.conf import get_config
from ra_django.distribution.snapshot import HistoryEntry, PendingWrite, RuleSnapshot
from ra_django.models import (
    Checkpoint,
    ClientOverride,
    CommandEntry,
    MaintenanceWindow,
    OverloadGuard,
    RateLimit,
)
from ra_django.models.base import RuleModel
from ra_django.moments import microseconds_now, to_datetime
from ra_django.persistence.database import get_database_alias
from ra_django.rules.ruleset import RuleSet
from ra_django.rules.schema import OverloadRuleRow, WindowRow


@dataclass(frozen=True)
class _DatabaseVersion:
    database_id: int = 0
    revision: int = 0


def load_snapshot(published: RuleSnapshot | None = None) -> RuleSnapshot:
    """Return the current rules, after saving the pending windows of the `published` snapshot."""
    version = _read_database_version()
    if published and version.revision < published.revision:
        _check_no_restore_in_progress()
        return _mark_held_windows_pending(published, version.revision)
    if published and any(write.stamp > version.revision for write in published.pending.values()):
        _check_no_restore_in_progress()
        changes = [(published.get_window(name), write) for name, write in published.pending.items()]
        save_windows(changes, skip_saved=True)
        version = _read_database_version()
    return RuleSnapshot(
        windows=MaintenanceWindow.objects.load_rows(),
        limits=RateLimit.objects.load_rows(),
        overrides=ClientOverride.objects.load_rows(~Q(expires_at__lte=timezone.now())),
        guards=_load_overload_rules(),
        database_id=version.database_id,
        revision=version.revision,
    )


def load_rule_set() -> RuleSet:
    """Compile the rules from the database, for the admin, where a worker's own copy may lag."""
    return RuleSet(get_config(), load_snapshot())


def save_history(rule: RuleModel, history: Iterable[HistoryEntry]) -> None:
    CommandEntry.objects.using(get_database_alias()).bulk_create(
        CommandEntry(
            model=str(rule._meta.model_name),
            object_id=rule.pk,
            action_time=to_datetime(entry.timestamp_microseconds / 1e6),
            message=entry.message,
        )
        for entry in history
    )


def save_windows(
    changes: Iterable[tuple[WindowRow, PendingWrite]], *, skip_saved: bool = False
) -> None:
    """Save each window and its history. `skip_saved` omits what the database's revision covers."""
    using = get_database_alias()
    with transaction.atomic(using):
        Checkpoint.acquire_write_lock(using)
        revision = _read_database_version().revision
        saved_until = revision if skip_saved else -1
        for row, write in changes:
            if write.stamp <= saved_until:
                continue
            window = MaintenanceWindow.from_row(row)
            window.save_by_name()
            history = [
                entry for entry in write.history if entry.timestamp_microseconds > saved_until
            ]
            save_history(window, history)
            revision = max(revision + 1, write.stamp)
        # Not the current time, which would also cover changes made while this one was pending.
        Checkpoint.objects.using(using).update(revision=revision)


def _read_database_version() -> _DatabaseVersion:
    row = Checkpoint.objects.using(get_database_alias()).values_list("born", "revision").first()
    return _DatabaseVersion(*row) if row else _DatabaseVersion()


def _check_no_restore_in_progress() -> None:
    """Raise during a restore, when a new row could conflict with the rows being restored."""
    connection = connections[get_database_alias()]
    with connection.cursor() as cursor:
        for model in (Checkpoint, MaintenanceWindow, CommandEntry):
            table = model._meta.db_table
            # pg_restore adds primary keys after the data.
            if not connection.introspection.get_primary_key_column(cursor, table):
                raise DatabaseError(f"{table} has no primary key; a restore may be in progress")


def _load_overload_rules() -> list[OverloadRuleRow]:
    try:
        return OverloadGuard.objects.load_rows(Q(enabled=True))
    except OperationalError, ProgrammingError:
        tables = connections[get_database_alias()].introspection.table_names()
        if OverloadGuard._meta.db_table in tables:
            raise
        return []  # the table's migration has not run yet


def _mark_held_windows_pending(published: RuleSnapshot, restored_revision: int) -> RuleSnapshot:
    """Carry active `hold` windows over a database restore. The next load saves them."""
    snapshot = replace(published, revision=restored_revision)
    history = [HistoryEntry(microseconds_now(), "Kept through a restore of the database.")]
    pending_write = PendingWrite(stamp=published.revision, history=history)
    for window in published.windows:
        if not window.hold or window.name in published.pending:
            continue
        if MaintenanceWindow.from_row(window).is_active:
            snapshot = snapshot.with_pending_window(window, pending_write)
    return snapshot
