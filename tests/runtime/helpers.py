"""Simulated hosts, workers and outages."""

import os
from contextlib import contextmanager
from copy import deepcopy

from django.db import OperationalError, connection

from ra_django.greenlets import find_loop_greenlet
from ra_django.runtime import factory
from ra_django.runtime.worker import create_worker_runtime
from ra_django.stores.factory import StoreBuilder
from ra_django.stores.lmdb import EmbeddedStore
from ra_django.stores.memory import MemoryStore
from tests.harness.in_process import RequestSender


class Worker(RequestSender):
    """A simulated server process. Calling it sends a request, which its own runtime handles."""

    def __init__(self, runtime, interface):
        super().__init__(interface)
        self.runtime = runtime

    def __call__(self, *args, **kwargs):
        self.activate_runtime()
        return super().__call__(*args, **kwargs)

    def activate_runtime(self):
        """Make later requests, commands and model saves use this worker's runtime."""
        factory.runtimes_by_pid[os.getpid()] = self.runtime


class Host:
    """A simulated machine, whose workers share one embedded store."""

    def __init__(self, *, parent_directory, scheduler):
        self._scheduler = scheduler
        self.embedded_store = EmbeddedStore(
            namespace="site", parent_directory=str(parent_directory), megabytes=1
        )
        self.shared_store = None  # affects only the workers that start after it is set

    @property
    def state_directory(self):
        return self.embedded_store.environment.directory

    def start_worker(self, interface="wsgi"):
        builder = StoreBuilder(self.embedded_store, self._scheduler)
        stores = builder.build_stores(shared=self.shared_store)
        worker = Worker(create_worker_runtime(stores, self._scheduler), interface)
        worker.activate_runtime()
        return worker

    def list_spool_files(self):
        return list(self.state_directory.path.glob("spool-*"))


class FakeRedisStore(MemoryStore):
    """An in-memory store that the runtime treats as remote, with switches for two failures."""

    kind = "redis"
    is_blocking = True

    def __init__(self):
        super().__init__()
        self.is_down = False
        self.is_read_only = False
        self.on_suspend = None  # if set, a call from an event loop runs it and then suspends

    def consume_quota(self, requests, **options):
        self._raise_if_failing(is_write=True)
        if self.on_suspend and (caller := find_loop_greenlet()):
            self.on_suspend()
            caller.wait_for_seconds(0)
        return super().consume_quota(requests, **options)

    def set_values(self, values):
        self._raise_if_failing(is_write=True)
        super().set_values(values)

    def get_values(self, *keys):
        self._raise_if_failing(is_write=False)
        return super().get_values(*keys)

    def read_logs(self, names):
        self._raise_if_failing(is_write=False)
        return super().read_logs(names)

    def delete_all_keys(self):
        self.close()

    def create_snapshot(self):
        return deepcopy((self._logs, self._values))

    def restore_snapshot(self, snapshot):
        self._logs, self._values = snapshot

    def _raise_if_failing(self, *, is_write):
        if self.is_down or (is_write and self.is_read_only):
            raise ConnectionError


@contextmanager
def simulate_database_outage():
    def raise_operational_error(*args):
        raise OperationalError("the database is down")

    with connection.execute_wrapper(raise_operational_error):
        yield


@contextmanager
def drop_column_temporarily(model, field_name):
    """Simulate a migration that has not been applied yet."""
    field = model._meta.get_field(field_name)
    with connection.schema_editor() as editor:
        editor.remove_field(model, field)
    try:
        yield
    finally:
        with connection.schema_editor() as editor:
            editor.add_field(model, field)
