"""A store's timeout measures the store. Time in which the worker cannot run does not count."""

import ctypes
import time

import pytest
import redis
from django.db.utils import ConnectionHandler

from ra_django.stores.database import DatabaseStore
from ra_django.stores.memory import MemoryStore
from ra_django.stores.redis import RedisStore
from ra_django.stores.redis_discovery import RedisDiscovery
from ra_django.tasks import Scheduler
from tests.harness.services import Postgres, Redis
from tests.harness.sites import Site
from tests.stores.helpers import consume_one, create_request

pytestmark = pytest.mark.servers


def block_all_threads():
    time.sleep(0.01)  # lets the caller start waiting
    ctypes.PyDLL(None).usleep(500_000)  # a PyDLL call holds the GIL
    time.sleep(0.01)


def block_current_thread():
    time.sleep(1)


@pytest.fixture(params=["redis", "postgresql"])
def create_store(request, start_server, tmp_path, monkeypatch, django_db_blocker):
    """A factory of stores whose background thread calls `block` during `consume_quota`."""

    def create_redis_store(*, block):
        pool = redis.ConnectionPool.from_url(start_server(Redis()).url)

        def get_pools():
            block()
            return [pool]

        store = RedisStore(RedisDiscovery(get_pools), "site", Scheduler())
        request.addfinalizer(store.close)
        return store

    def create_database_store(*, block):
        def get_time():
            block()
            return time.time()

        database_settings = start_server(Postgres()).database_settings
        Site(tmp_path, database_settings).migrate()
        connections = ConnectionHandler({"default": database_settings})
        monkeypatch.setattr("ra_django.stores.database_session.connections", connections)
        start_server(django_db_blocker.unblock())
        store = DatabaseStore(
            "default", value_store=MemoryStore(), scheduler=Scheduler(), clock=get_time
        )
        request.addfinalizer(store.close)
        return store

    return create_redis_store if request.param == "redis" else create_database_store


def test_a_call_does_not_time_out_while_the_whole_worker_is_blocked(create_store):
    store = create_store(block=block_all_threads)
    assert consume_one(store, create_request(limit=5, period=60)) == 4


def test_a_slow_call_times_out_while_the_worker_can_run(create_store):
    store = create_store(block=block_current_thread)
    with pytest.raises(TimeoutError):
        consume_one(store, create_request(limit=5, period=60))
    time.sleep(1.2)  # lets the abandoned call finish before the server stops
