"""Selects and creates each process's runtime, on first use and again after a fork."""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial

from django.db import connections

from ra_django import compat
from ra_django.conf import get_config
from ra_django.persistence.database import get_database_alias
from ra_django.runtime import uwsgi
from ra_django.runtime.runtime import Runtime
from ra_django.runtime.worker import create_worker_runtime
from ra_django.stores.factory import create_stores
from ra_django.tasks import DATABASE_TIMEOUT, Scheduler
lazy from ra_django.runtime.inline import create_memory_database_runtime, create_prefork_runtime
lazy from ra_django.runtime.testing import create_test_runtime

runtimes_by_pid: dict[int, Runtime] = {}

# It is not kept by pid, because without a master uWSGI's first process becomes a worker.
_get_prefork_runtime = cache(create_prefork_runtime)


def get_runtime() -> Runtime:
    return runtimes_by_pid.get(os.getpid()) or _select_runtime(os.getpid())


def _select_runtime(pid: int) -> Runtime:
    """The only place that chooses a kind of runtime. No other code knows which it has."""
    if compat.is_testing():
        return runtimes_by_pid.setdefault(pid, create_test_runtime())
    if connections.settings[get_database_alias()]["NAME"] == ":memory:":
        return runtimes_by_pid.setdefault(pid, create_memory_database_runtime())
    if uwsgi.is_prefork_process():
        return _get_prefork_runtime()
    return _start_worker_runtime(pid)


def _start_worker_runtime(pid: int) -> Runtime:
    scheduler = Scheduler()
    stores = create_stores(get_config(), scheduler, get_database_alias())
    runtime = create_worker_runtime(stores, scheduler)
    if runtimes_by_pid.setdefault(pid, runtime) is runtime:  # another thread may have been first
        stores.embedded.environment.register_fork_hooks()
        shut_down = partial(_run_shutdown_hooks, pid, runtime.shutdown_hooks)
        atexit.register(shut_down)
        if celery_signals := sys.modules.get("celery.signals"):  # its workers skip atexit
            celery_signals.worker_process_shutdown.connect(lambda **_: shut_down(), weak=False)
    return runtimes_by_pid[pid]


def _run_shutdown_hooks(pid: int, hooks: Iterable[Callable[[float], None]]) -> None:
    if os.getpid() == pid:  # a forked child inherits the registration, but not the threads
        for hook in hooks:
            hook(DATABASE_TIMEOUT)
