"""Keeps apart the sites that share a Redis, a cache or a host.

Their settings may give them one namespace. Each site therefore has an ID, which selects its
partition of that namespace. The database records the ID (`persistence/site_registry.py`). The store
maps each fingerprint of the settings to it too, so that it is known while the database is down.

One site owns the unprefixed partition, which is where versions up to 0.2.0 kept their data.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

OWNER_KEY = "site-owner"


@dataclass(frozen=True, kw_only=True)
class Partition:
    site_id: str
    is_unprefixed: bool

    @property
    def prefix(self) -> str:
        return "" if self.is_unprefixed else f"{self.site_id}/"


class SiteIdentity:
    def __init__(self, fingerprints: Sequence[str]) -> None:
        """`fingerprints` are those under SECRET_KEY, and then under SECRET_KEY_FALLBACKS."""
        self.recorded_id = ""  # the database's, once it has been read
        self.host_site_id = fingerprints[0]  # the one that selected the host's directory
        self.lookup_keys = [OWNER_KEY, *(f"site-of-{fingerprint}" for fingerprint in fingerprints)]
        self._fingerprints = fingerprints

    def select_partition(
        self, values: Sequence[bytes | None], should_claim: Callable[[], bool]
    ) -> Partition:
        """`values` are those of `lookup_keys`.

        `should_claim` is called if the unprefixed partition has no owner, and returns whether this
        site takes it.
        """
        owner_id, *mapped_ids = ((value or b"").decode() for value in values)
        own_ids = [*filter(None, [self.recorded_id, *mapped_ids]), *self._fingerprints]
        is_owner = owner_id in own_ids if owner_id else should_claim()
        return Partition(site_id=own_ids[0], is_unprefixed=is_owner)

    def get_lookup_values(self, partition: Partition) -> Mapping[str, bytes]:
        """Return the values with which any process with these settings selects `partition`."""
        owner_key, own_key, *_fallback_keys = self.lookup_keys
        keys = [owner_key, own_key] if partition.is_unprefixed else [own_key]
        return dict.fromkeys(keys, partition.site_id.encode())
