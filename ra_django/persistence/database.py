"""Which database holds the app's tables, and idempotent writes to them."""

from collections.abc import Iterable, Mapping, Sequence

from django.db import connections, router
from django.db.models import Model, QuerySet

from ra_django.models import MaintenanceWindow

UPSERT_BATCH_SIZE = 500


def get_database_alias() -> str:
    """Return the alias of the primary database for the app's rules."""
    return router.db_for_write(MaintenanceWindow)


def get_primary_queryset[M: Model](model: type[M]) -> QuerySet[M]:
    """Return all rows of `model` in the database that it is written to, never in a replica."""
    return model._default_manager.using(router.db_for_write(model))


def upsert_rows(
    model: type[Model], rows: Iterable[Mapping[str, object]], *, update_fields: Sequence[str]
) -> None:
    """Insert `rows`. Where a row's id exists already, update only its `update_fields`."""
    queryset = get_primary_queryset(model)
    needs_target = connections[queryset.db].features.supports_update_conflicts_with_target
    # The spool may hold rows from a later release, with columns that this one lacks.
    known_fields = {field.attname for field in model._meta.concrete_fields}
    queryset.bulk_create(
        [model(**{name: row[name] for name in known_fields & row.keys()}) for row in rows],
        batch_size=UPSERT_BATCH_SIZE,
        update_conflicts=True,
        update_fields=update_fields,
        unique_fields=["id"] if needs_target else None,
    )
