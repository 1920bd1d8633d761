"""Counter tables: for hosts that share no cache, and for the records of long-period counters."""

from django.db import models


class Host(models.Model):
    """A host that has served the site, identified by its embedded store."""

    id = models.CharField(primary_key=True, max_length=16)
    machine = models.CharField(max_length=16)  # survives a reboot, which changes `id`
    first_seen = models.DateTimeField()
    last_seen = models.DateTimeField()

    class Meta:
        default_permissions = ()


class SharedCount(models.Model):
    """One counter's sliding-window log. `stores/database.py` accesses these rows in raw SQL."""

    name = models.CharField(primary_key=True, max_length=26)
    log = models.TextField()
    expires = models.FloatField()
    changed = models.FloatField(db_index=True)  # time of the last refund or reset

    class Meta:
        default_permissions = ()


class KeptCount(models.Model):
    """The record of a counter whose period is a day or longer. See `persistence/counters/`."""

    id = models.CharField(primary_key=True, max_length=24)
    name = models.TextField()  # empty for a quota. Version 0.2.0 stored the counter's name
    log = models.TextField()
    expires = models.FloatField(db_index=True)
    changed = models.FloatField(db_index=True)
    writer = models.CharField(max_length=16)  # ID of the store whose usage was last saved

    class Meta:
        default_permissions = ()
