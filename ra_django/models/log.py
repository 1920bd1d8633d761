"""The refusal log and traffic totals. Each worker writes its own rows and generates their IDs."""

import secrets
import time

from django.db import models
from django.utils.translation import gettext_lazy as _

ID_BITS = 37

# A Tally with this `status` counts the requests that a rule matched.
MATCHED = 0
# A Tally of this `kind` counts an overload guard's requests whose queue time was measured.
TIMED = "timed"
# A Tally of this `kind` sums those queue times, in milliseconds.
WAITED = "waited"


def new_id() -> int:
    """Return a random ID that sorts by minute. A sequence could collide after a restore."""
    return int(time.time()) // 60 << ID_BITS | secrets.randbits(ID_BITS)


class BaseLogRow(models.Model):
    """A count of the requests in one interval with the same rule, endpoint and outcome."""

    id = models.BigIntegerField(primary_key=True, default=new_id, editable=False)
    start = models.BigIntegerField()  # of the minute or hour, in epoch seconds
    status = models.PositiveSmallIntegerField()
    observed = models.BooleanField(default=False)  # an observe-only rule would have refused
    kind = models.CharField(max_length=6, default="limit")  # window, limit, guard, block or code
    rule = models.CharField(max_length=100)
    rule_id = models.BigIntegerField(default=0, db_default=0)  # stable when the rule is renamed
    endpoint = models.CharField(max_length=191, blank=True)
    count = models.BigIntegerField(default=1)

    class Meta:
        abstract = True


class ThrottledRequest(BaseLogRow):
    """The identical refusals that one worker sent to one client in one minute.

    A row with an empty `client` aggregates the clients beyond the cap on detail rows.
    """

    at = models.DateTimeField()  # of the latest refusal, as is `retry_after`
    client = models.CharField(max_length=191, blank=True)
    address = models.CharField(max_length=45, blank=True)
    username = models.CharField(max_length=150, blank=True)
    # The user, API key or account, when `client` is an address or a composite key.
    key = models.CharField(max_length=191, blank=True, default="", db_default="")
    method = models.CharField(max_length=20, blank=True)
    rate = models.CharField(max_length=30, blank=True)
    retry_after = models.BigIntegerField(default=0)

    class Meta:
        default_permissions = ("view",)
        verbose_name = _("throttled request")
        verbose_name_plural = _("dashboard")  # its label on the admin's index
        indexes = (
            models.Index(fields=["start", "at"], name="ra_django_log_start"),
            *(
                models.Index(fields=[field, "start"], name=f"ra_django_log_{field}")
                for field in ("client", "address", "username", "key", "rule", "endpoint")
            ),
            models.Index(fields=["status", "observed", "start"], name="ra_django_log_status"),
        )

    def __str__(self) -> str:
        return f"{self.status} {self.endpoint}"


class Tally(BaseLogRow):
    """Request totals per minute or hour, which stay exact when per-client rows are dropped."""

    span = models.PositiveSmallIntegerField()  # interval length in seconds: 60 or 3600
    peak = models.BigIntegerField(default=0)  # highest usage of any one client

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["span", "start"], name="ra_django_tally_start"),)


class Peaks(models.Model):
    """One worker's daily `PeakSketch` of per-client usage under an observe-only limit."""

    id = models.BigIntegerField(primary_key=True, default=new_id, editable=False)
    start = models.BigIntegerField()
    counter = models.CharField(max_length=60, db_index=True)
    period = models.BigIntegerField()
    sketch = models.TextField()  # JSON: [is_complete, [[client_hash, peak], ...]]

    class Meta:
        default_permissions = ()
