"""Background threads, timeouts and their clock. Tests substitute a scheduler with a fake clock."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from math import inf
from typing import Any, override

from django.db import connections

from ra_django.greenlets import find_loop_greenlet
from ra_django.log import log_failure

THREAD_PREFIX = "ra_django-"
# How many seconds a command, or a process that is exiting, waits for the database.
DATABASE_TIMEOUT = 3

_IDLE_POLL_INTERVAL = 0.001
_WAIT_STEP = 0.005
_MAX_COUNTED_STEP = 0.006
_MAX_SLEEP = 3600
_NATIVE_THREAD_COUNT = 8


class Task:
    """Runs `function` on its own thread, which starts when the first run is scheduled.

    Runs that are scheduled before one starts are merged into the earliest.
    """

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self._function = function
        self._thread = threading.Thread(
            target=self._run_forever, name=THREAD_PREFIX + name, daemon=True
        )
        self._state_changed = threading.Condition()
        self._next_run_at = inf
        self._running_since: float | None = None

    def schedule_run(self, max_delay: float = -inf) -> None:
        """Run within `max_delay` seconds, or by default immediately."""
        with self._state_changed:
            if self._thread.ident is None:
                self._thread.start()
            run_at = time.monotonic() + max_delay
            if run_at < self._next_run_at:  # otherwise, waking the thread would be a wasted switch
                self._next_run_at = run_at
                self._state_changed.notify_all()

    def wait_until_idle(self, timeout: float) -> None:
        """Wait for a run that is in progress, or that was scheduled to start immediately."""
        if caller := find_loop_greenlet():
            deadline = time.monotonic() + timeout
            while not self._is_idle() and time.monotonic() < deadline:
                caller.wait_for_seconds(_IDLE_POLL_INTERVAL)
            return
        with self._state_changed:
            self._state_changed.wait_for(self._is_idle, timeout)

    def get_running_seconds(self) -> float:
        """Return how long the current run has taken, or 0 if the task is idle."""
        running_since = self._running_since
        return 0.0 if running_since is None else time.monotonic() - running_since

    def _is_idle(self) -> bool:
        with self._state_changed:
            return self._next_run_at > -inf and not self._running_since

    def _run_function(self) -> None:
        _call_and_close_connections(self._function)

    def _run_forever(self) -> None:
        while True:
            with self._state_changed:
                while (delay := self._next_run_at - time.monotonic()) > 0:
                    self._state_changed.wait(min(delay, _MAX_SLEEP))
                self._next_run_at = inf
                self._running_since = time.monotonic()
            try:
                self._run_function()
            except Exception as error:
                log_failure("internal", f"The thread {self._thread.name} failed", error)
            with self._state_changed:
                self._running_since = None
                self._state_changed.notify_all()


class ConnectedTask(Task):
    """Keeps its database connections between runs. `function` closes them when it is idle."""

    @override
    def _run_function(self) -> None:
        _bypass_connection_pools()
        self._function()


class Scheduler:
    clock = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def create_task(self, name: str, function: Callable[[], object]) -> Task:
        return Task(name, function)

    def create_connected_task(self, name: str, function: Callable[[], object]) -> Task:
        return ConnectedTask(name, function)

    def wait_for_result[T](self, future: Future[T], timeout: float) -> T:
        """Return the result that a task sets, or raise TimeoutError."""
        return wait_for_future(future, timeout)

    def run_query_with_timeout[T](self, query: Callable[[], T]) -> T:
        """Return `query()`, or raise TimeoutError after DATABASE_TIMEOUT."""
        return run_with_timeout(partial(self.run_in_native_thread, query), DATABASE_TIMEOUT)

    def run_in_native_thread[T, *Args](self, function: Callable[[*Args], T], *args: *Args) -> T:
        """Return `function(*args)`, which may block in a database driver.

        Under gevent our threads are greenlets, and a C driver would block all of them, so the
        call moves to an operating system thread. Otherwise it runs on the current thread.
        """
        if not _is_gevent_active():
            return function(*args)
        future: Future[T] = Future()
        self._gevent_thread_pool.apply(_resolve_future, (future, partial(function, *args)))
        return future.result()

    @cached_property
    def _gevent_thread_pool(self) -> Any:
        return import_module("gevent.threadpool").ThreadPool(_NATIVE_THREAD_COUNT)


def run_with_timeout[T](function: Callable[[], T], timeout: float) -> T:
    """Return `function()`, or raise TimeoutError and leave it running on a daemon thread."""
    future: Future[T] = Future()
    thread = threading.Thread(
        target=_resolve_future, args=(future, function), name=THREAD_PREFIX + "call", daemon=True
    )
    thread.start()
    return wait_for_future(future, timeout)


def wait_for_future[T](future: Future[T], timeout: float) -> T:
    """Return the result of one of our threads, or raise TimeoutError.

    A process that gets no CPU delays that thread too, which is no sign of a failing server. So
    this waits in 5 ms steps, and a step that ends late counts as 6 ms.
    """
    caller = find_loop_greenlet()
    while timeout > 0 and not future.done():
        step_started_at = time.monotonic()
        if caller:
            caller.wait_for_future(future, min(timeout, _WAIT_STEP))
        else:
            with suppress(TimeoutError):
                future.exception(min(timeout, _WAIT_STEP))
        timeout -= min(time.monotonic() - step_started_at, _MAX_COUNTED_STEP)
    return future.result(0)


def _is_gevent_active() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _resolve_future[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        future.set_result(_call_and_close_connections(function))
    except Exception as error:
        future.set_exception(error)


def _bypass_connection_pools() -> None:
    """Give this thread connections of its own, since slow views may hold all of a pool's."""
    for alias, settings_dict in connections.settings.items():
        options = settings_dict["OPTIONS"]
        if options.get("pool") and connections[alias].settings_dict is settings_dict:
            unpooled_options = {name: value for name, value in options.items() if name != "pool"}
            connections[alias].settings_dict = {**settings_dict, "OPTIONS": unpooled_options}


def _call_and_close_connections[T](function: Callable[[], T]) -> T:
    """Django closes connections only at the end of a request, so our threads close their own."""
    _bypass_connection_pools()
    try:
        return function()
    finally:
        connections.close_all()
