"""Detects whether more than one host serves the site. Each host registers when it loads rules."""

import hashlib
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from django.db.models.functions import Now

from ra_django.models import Host, SharedCount
from ra_django.persistence.database import get_database_alias, upsert_rows
from ra_django.stores.base import Store
from ra_django.stores.tiered import clear_stale_local_logs

# A new host counts in the database for this long, in case other hosts are starting with it.
DISCOVERY_PERIOD = timedelta(seconds=10)
# A host that has not registered for this long is deleted.
HOST_TTL = timedelta(days=30)
HEARTBEAT_INTERVAL = timedelta(hours=1)
# The most recent hosts are enough to decide, however many containers have been replaced.
MAX_COMPARED_HOSTS = 10

_HOST_ID_KEY = "host"
_MULTIPLE_HOSTS_KEY = "several-hosts"
_INVALIDATED_UNTIL_KEY = "counts-seen"


@dataclass(frozen=True, kw_only=True)
class HostIdentity:
    host_id: str  # empty while another worker is generating it
    machine_id: str
    invalidated_until: float  # the latest `SharedCount.changed` that this host has processed


@dataclass(frozen=True, kw_only=True)
class HostRegistration:
    has_multiple_hosts: bool
    # When each shared counter was reset or refunded, by its hashed key in hexadecimal.
    invalidated_counters: Mapping[str, float] = field(default_factory=dict)


class HostState:
    """This host's side of the registry, which its workers share through the local store."""

    def __init__(self, local_store: Store) -> None:
        self._store = local_store

    def has_multiple_hosts(self) -> bool:
        return self._store.get_values(_MULTIPLE_HOSTS_KEY) == [b"1"]

    def get_identity(self) -> HostIdentity:
        if self._store.get_values(_HOST_ID_KEY) == [None] and self._store.try_acquire_lock(
            "naming", 1
        ):
            self._store.set_values({_HOST_ID_KEY: secrets.token_hex(8).encode()})
        host_id, invalidated_until = self._store.get_values(_HOST_ID_KEY, _INVALIDATED_UNTIL_KEY)
        return HostIdentity(
            host_id=(host_id or b"").decode(),
            machine_id=self._compute_machine_id(),
            invalidated_until=float(invalidated_until or 0),
        )

    def apply_registration(self, registration: HostRegistration) -> None:
        """Store the result of `register_host`, and drop local copies of invalidated counters."""
        self._store.set_values(
            {_MULTIPLE_HOSTS_KEY: b"1" if registration.has_multiple_hosts else b"0"}
        )
        if counters := registration.invalidated_counters:
            clear_stale_local_logs(self._store, {bytes.fromhex(key) for key in counters})
            self._store.set_values({_INVALIDATED_UNTIL_KEY: repr(max(counters.values())).encode()})

    def _compute_machine_id(self) -> str:
        system_id = ""
        with suppress(OSError):
            system_id = Path("/etc/machine-id").read_text()
        parent_directory = str(Path(self._store.active_backend.location).parent)
        fingerprint = repr((socket.gethostname(), system_id, parent_directory))
        return hashlib.sha256(fingerprint.encode()).hexdigest()[:16]


def register_host(identity: HostIdentity) -> HostRegistration:
    """Record in the database that this host is serving, and look for other hosts."""
    hosts = Host.objects.using(get_database_alias())
    hosts_by_recency = hosts.annotate(now=Now()).order_by("-last_seen")
    this_host = hosts_by_recency.filter(pk=identity.host_id).first()
    if this_host is None:
        if identity.host_id:
            _insert_host(identity)
        return HostRegistration(has_multiple_hosts=True)

    now = this_host.now  # by the database's clock
    recent_hosts = hosts_by_recency.filter(last_seen__gt=now - HOST_TTL)
    other_hosts = list(recent_hosts.exclude(pk=identity.host_id)[:MAX_COMPARED_HOSTS])
    has_new_host = any(host.first_seen >= this_host.last_seen for host in other_hosts)
    if has_new_host or now - this_host.last_seen > HEARTBEAT_INTERVAL:
        hosts.filter(pk=identity.host_id).update(last_seen=Now())
        hosts.filter(last_seen__lt=now - HOST_TTL).delete()

    # Replicas may share a machine id, as does one host across a reboot. Only replicas overlap.
    has_other_host = any(
        host.machine != identity.machine_id or host.last_seen >= this_host.first_seen
        for host in other_hosts
    )
    counters = SharedCount.objects.using(get_database_alias())
    invalidated_counters = counters.filter(changed__gt=identity.invalidated_until)
    return HostRegistration(
        has_multiple_hosts=has_other_host or now - this_host.first_seen < DISCOVERY_PERIOD,
        invalidated_counters=dict(invalidated_counters.values_list("name", "changed")),
    )


def _insert_host(identity: HostIdentity) -> None:
    row = {
        "id": identity.host_id,
        "machine": identity.machine_id,
        "first_seen": Now(),
        "last_seen": Now(),
    }
    upsert_rows(Host, [row], update_fields=["last_seen"])
