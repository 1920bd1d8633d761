"""A decorator that confines a shared store to one site's partition."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ra_django.engine.counters import CounterRequest, CounterResult, Reservation
from ra_django.stores.base import LogStore, Store
from ra_django.stores.decorator import StoreDecorator
from ra_django.stores.site_identity import Partition, SiteIdentity

# The heads of the rules that versions 0.1.0 and 0.2.0 publish, with no prefix and no owner.
_RELEASED_HEAD_KEYS = ("head", "head-2")


class PartitionableStore(Store):
    @abstractmethod
    def create_partition(self, prefix: str) -> Store:
        """Return a store whose keys start with `prefix`, on the same connections."""


@dataclass(frozen=True, kw_only=True)
class _Selection:
    partition: Partition
    store: Store
    recorded_id: str  # of the identity, when this was selected


class PartitionedStore(StoreDecorator):
    """`inner` is the unprefixed store. Each read of values also checks the partition."""

    def __init__(self, root: PartitionableStore, identity: SiteIdentity) -> None:
        super().__init__(root)
        self._root = root
        self._identity = identity
        self._selection: _Selection | None = None

    @property
    def site_id(self) -> str:
        """Empty until the store has been reached."""
        return self._selection.partition.site_id if self._selection else ""

    @property
    def log_store(self) -> LogStore:
        return self._get_selection().store.log_store

    def consume_quota[R: CounterRequest](
        self, requests: Sequence[R], *, peek: bool = False, require_current: Sequence[R] = ()
    ) -> list[CounterResult[R]]:
        store = (self._selection or self._get_selection()).store
        return store.consume_quota(requests, peek=peek, require_current=require_current)

    def refund_quota(self, reservations: Sequence[Reservation]) -> None:
        self._get_selection().store.refund_quota(reservations)

    def reset_counters(self, requests: Sequence[CounterRequest]) -> None:
        self._get_selection().store.reset_counters(requests)

    def invalidate_logs(self) -> None:
        self._get_selection().store.invalidate_logs()

    def try_acquire_lock(self, name: str, ttl: int) -> bool:
        return self._get_selection().store.try_acquire_lock(name, ttl)

    def is_locked(self, name: str, ttl: int) -> bool:
        return self._get_selection().store.is_locked(name, ttl)

    def run_housekeeping(self) -> None:
        if self._selection:
            self._selection.store.run_housekeeping()

    def get_values(self, *keys: str) -> list[bytes | None]:
        prefix = self._selection.partition.prefix if self._selection else ""
        values = self._root.get_values(*(prefix + key for key in keys), *self._identity.lookup_keys)
        selection = self._update_selection(values[len(keys) :])
        if selection.partition.prefix != prefix:
            return selection.store.get_values(*keys)
        return values[: len(keys)]

    def set_values(self, values: Mapping[str, bytes]) -> None:
        partition = self._get_selection().partition
        prefixed_values = {partition.prefix + key: value for key, value in values.items()}
        # In the same write, so that even after a flush no site's rules are without their owner.
        self._root.set_values({**self._identity.get_lookup_values(partition), **prefixed_values})

    def _get_selection(self) -> _Selection:
        selection = self._selection
        if selection and selection.recorded_id == self._identity.recorded_id:
            return selection
        return self._update_selection(self._root.get_values(*self._identity.lookup_keys))

    def _update_selection(self, lookup_values: Sequence[bytes | None]) -> _Selection:
        identity = self._identity
        recorded_id = identity.recorded_id
        previous = self._selection
        partition = identity.select_partition(lookup_values, self._should_claim_unprefixed)
        is_unchanged = previous and previous.partition.prefix == partition.prefix
        store = (
            previous.store
            if previous and is_unchanged
            else self._root.create_partition(partition.prefix)
        )
        selection = _Selection(partition=partition, store=store, recorded_id=recorded_id)
        self._selection = selection
        stored_values = dict(zip(identity.lookup_keys, lookup_values, strict=True))
        expected_values = identity.get_lookup_values(partition)
        # A provisional ID does not justify a round trip. The next write includes it.
        is_certain = recorded_id or partition.is_unprefixed
        if is_certain and not expected_values.items() <= stored_values.items():
            self._root.set_values(expected_values)
        return selection

    def _should_claim_unprefixed(self) -> bool:
        """Keep the partition if the store has lost its owner, or take over a released version's."""
        if self._selection:
            return self._selection.partition.is_unprefixed
        return any(self._root.get_values(*_RELEASED_HEAD_KEYS))
