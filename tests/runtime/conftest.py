"""Fixtures that run the production worker runtime in this process, on a fake scheduler."""

import pytest

from ra_django.runtime import factory
from tests.harness.fake_scheduler import FakeScheduler
from tests.runtime.helpers import FakeRedisStore, Host


@pytest.fixture
def scheduler(clock):
    return FakeScheduler(clock)


@pytest.fixture
def create_host(transactional_db, scheduler, tmp_path, monkeypatch):
    """A function that returns a new Host. All hosts share the database and the scheduler."""
    monkeypatch.setattr(factory, "runtimes_by_pid", {})
    hosts = []

    def create_host():
        host = Host(parent_directory=tmp_path / str(len(hosts)), scheduler=scheduler)
        hosts.append(host)
        return host

    yield create_host
    for host in hosts:
        host.embedded_store.close()


@pytest.fixture
def host(create_host):
    return create_host()


@pytest.fixture
def redis(host):
    """The shared store of the workers that `host` starts."""
    host.shared_store = FakeRedisStore()
    return host.shared_store
