"""Tables that describe the rules: their site, their revision, and the history of commands."""

from typing import ClassVar

from django.db import models
from django.db.models.functions import Greatest
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from ra_django.moments import microseconds_now


class Checkpoint(models.Model):
    """A singleton whose revision distinguishes a restored database from an edited one."""

    # The database's ID. It is part of each counter name, so a new database inherits no counts.
    born = models.BigIntegerField(default=microseconds_now)
    # When a window last changed, in epoch microseconds. Only a restore decreases it.
    revision = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ()

    @classmethod
    def advance_revision(cls, using: str) -> None:
        revision = microseconds_now()
        checkpoints = cls.objects.using(using)
        if not checkpoints.update(revision=Greatest(models.F("revision") + 1, revision)):
            checkpoints.get_or_create(pk=1, defaults={"revision": revision})

    @classmethod
    def acquire_write_lock(cls, using: str) -> None:
        """Lock with a no-op update. SQLite does not wait for the lock after a transaction reads."""
        cls.objects.using(using).update(revision=models.F("revision"))


class SiteRecord(models.Model):
    """A singleton with the ID that keeps this site apart from others in a shared store."""

    site_id = models.CharField(max_length=24)
    database_instance = models.CharField(max_length=24)  # for which `site_id` was recorded

    class Meta:
        default_permissions = ()


class CommandEntry(models.Model):
    """A history entry for a management command. The admin's LogEntry requires a user."""

    model = models.CharField(max_length=30)
    object_id = models.BigIntegerField(db_index=True)
    action_time = models.DateTimeField(default=timezone.now)
    message = models.TextField()

    class Meta:
        default_permissions = ()

    # The part of LogEntry's interface that the admin's history template uses.
    user: ClassVar = {"get_username": _("Command line"), "get_full_name": ""}

    def get_change_message(self) -> str:
        return self.message
