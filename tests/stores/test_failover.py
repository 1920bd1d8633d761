"""How failover interacts with the refusal cache and with the database store's first tier."""

from ra_django.stores import sliding_window
from ra_django.stores.database import ConsumeOutcome
from ra_django.stores.factory import StoreBuilder
from ra_django.stores.memory import MemoryStore
from tests.harness.fake_scheduler import FakeScheduler
from tests.stores.helpers import REFUSED, consume_one, consume_repeatedly, create_request


class UnreliableStore(MemoryStore):
    """Fails to consume while `is_failing` is set."""

    is_failing = False

    def consume_quota(self, requests, **options):
        if self.is_failing:
            raise ConnectionError
        return super().consume_quota(requests, **options)


class StoreThatFailsOnLogWrite(UnreliableStore):
    def write_hashed_logs(self, logs):
        self.is_failing = True
        raise OSError


class FakeDatabaseStore(MemoryStore):
    """Reports the log of every request as exhausted, so that the host copies it."""

    kind = "database"

    def consume_and_read_exhausted(self, requests, *, peek):
        results = self.consume_quota(requests, peek=peek)
        names = [request.name for request in requests]
        keys = map(sliding_window.hash_log_key, names)
        logs = dict(zip(keys, self.read_logs(names), strict=True))
        return ConsumeOutcome(results=results, exhausted_logs=logs)


def test_a_refusal_by_the_fallback_is_not_repeated_after_recovery(clock):
    scheduler = FakeScheduler(clock)
    primary = UnreliableStore()
    builder = StoreBuilder(embedded=MemoryStore(), scheduler=scheduler)
    store = builder.build_stores(shared=primary).main
    request = create_request(limit=1, period=60)
    primary.is_failing = True
    assert consume_repeatedly(store, request, times=2) == [0, REFUSED]
    primary.is_failing = False
    store.check_health()
    assert consume_one(store, request) == 0


def test_a_failure_to_copy_a_log_to_the_host_does_not_disable_the_database_store(clock):
    builder = StoreBuilder(embedded=StoreThatFailsOnLogWrite(), scheduler=FakeScheduler(clock))
    stores = builder.build_stores(database=FakeDatabaseStore())
    request = create_request(limit=1, period=60)
    assert consume_repeatedly(stores.database, request, times=2) == [0, REFUSED]
    assert stores.database.is_healthy
    assert not stores.local.is_healthy
