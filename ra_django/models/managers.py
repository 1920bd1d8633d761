"""Managers for the models whose rows are published to the workers."""

from collections.abc import Iterable, Mapping
from datetime import datetime, time
from functools import lru_cache
from typing import Any

from django.db import connections, models, router
from django.dispatch import Signal

# Sent after update() and bulk_create(), which do not send post_save.
bulk_changed = Signal()

type ModelField = models.Field[Any, Any]


def serialize_field_values(values: Mapping[str, object]) -> dict[str, object]:
    """Convert datetimes to epoch seconds and times to ISO strings, as `rules.schema` expects."""
    serialized = dict(values)
    for name, value in values.items():
        if isinstance(value, datetime):
            serialized[name] = value.timestamp()
        elif isinstance(value, time):
            serialized[name] = value.isoformat()
    return serialized


def get_migrated_fields(model: type[models.Model]) -> list[ModelField]:
    """Return the fields whose columns exist. In a deploy, new code runs before its migration."""
    connection = connections[router.db_for_write(model)]
    table = connection.ops.quote_name(model._meta.db_table)
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {table} WHERE 1 = 0")  # noqa: S608
        columns = {column[0] for column in cursor.description}
    return [field for field in model._meta.concrete_fields if field.column in columns]


# Rules are loaded every second, and creating their rows again would be most of that cost.
@lru_cache(40_000)
def _create_row(row_class: Any, field_names: tuple[str, ...], record: tuple[object, ...]) -> Any:
    return row_class.from_mapping(
        serialize_field_values(dict(zip(field_names, record, strict=True)))
    )


class PublishedQuerySet[M: models.Model](models.QuerySet[M]):
    """A queryset whose bulk writes send `bulk_changed`."""

    def update(self, **values: Any) -> int:
        row_count = super().update(**values)
        bulk_changed.send(self.model, using=self.db)
        return row_count

    def bulk_create(self, objs: Iterable[Any], *args: Any, **kwargs: Any) -> list[M]:
        instances = list(objs)
        for instance in instances:
            if instance.pk is None:
                instance.prepare_insert()
        instances = super().bulk_create(instances, *args, **kwargs)
        bulk_changed.send(self.model, using=self.db)
        return instances


class PublishedManager[M: models.Model](models.Manager[M]):
    def get_queryset(self) -> PublishedQuerySet[M]:
        return PublishedQuerySet(self.model, using=self._db)

    def using_primary(self) -> models.QuerySet[M]:
        """Query the database that takes writes, because a replica may lag."""
        return self.using(router.db_for_write(self.model))

    def load_rows(self, *conditions: models.Q) -> list[Any]:
        """Return the matches as instances of the model's `row_class`, from migrated columns."""
        row_class = self.model.row_class  # type: ignore[attr-defined]
        field_names = tuple(field.attname for field in get_migrated_fields(self.model))
        records = self.using_primary().filter(*conditions).order_by("pk").values_list(*field_names)
        return [_create_row(row_class, field_names, record) for record in records]


class RuleManager[M: models.Model](PublishedManager[M]):
    def get_by_natural_key(self, name: str) -> M:
        return self.get(name=name)
