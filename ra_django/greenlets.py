"""Runs synchronous code on an event loop, and suspends it whenever it would block.

The policy and the stores are written once, as ordinary functions. Under ASGI they run in a
greenlet, which switches back to the event loop while it waits for a reply. Such code must not hold
a lock across a wait, and must not use Django's ORM.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from greenlet import getcurrent, greenlet

# Starting a greenlet costs about 20 µs, so each thread keeps up to this many for reuse.
MAX_IDLE_GREENLETS = 256


@dataclass(slots=True)
class _Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    is_done: bool = False
    result: Any = None
    error: Exception | None = None
    waiter: asyncio.Future[None] | None = None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.idle_greenlets: list[LoopGreenlet] = []


_thread_state = _ThreadState()


class LoopGreenlet(greenlet):
    """Runs one call at a time. Its parent is the greenlet that runs `loop`."""

    loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        super().__init__(self._run_calls)

    def suspend_call(self) -> Any:
        """Return to the event loop until a callback calls `switch`, and return its argument."""
        return self.parent.switch()  # type: ignore[union-attr]

    def wait_for_seconds(self, seconds: float) -> None:
        self.loop.call_later(seconds, self.switch)
        self.suspend_call()

    def wait_for_future(self, future: Future[Any], timeout: float) -> None:
        """Return when another thread has completed `future`, or after `timeout` seconds."""
        loop = self.loop
        waiter = loop.create_future()

        def wake_from_thread(_future: Future[Any]) -> None:
            if not waiter.done():
                with suppress(RuntimeError):  # the loop has been closed
                    loop.call_soon_threadsafe(_complete_waiter, waiter)

        waiter.add_done_callback(self.switch)
        timer = loop.call_later(timeout, _complete_waiter, waiter)
        future.add_done_callback(wake_from_thread)
        self.suspend_call()
        timer.cancel()

    def _run_calls(self, call: _Call) -> None:
        idle_greenlets = _thread_state.idle_greenlets
        while True:
            try:
                call.result = call.function(*call.args)
            except Exception as error:
                call.error = error
            call.is_done = True
            if call.waiter:
                _complete_waiter(call.waiter)
            if len(idle_greenlets) >= MAX_IDLE_GREENLETS:
                return
            # An idle greenlet must not keep a request alive.
            del call
            self.gr_context = None
            idle_greenlets.append(self)
            call = self.suspend_call()


def find_loop_greenlet() -> LoopGreenlet | None:
    """Return the caller's greenlet if it must suspend, or None if it may block its thread."""
    current = getcurrent()
    return current if type(current) is LoopGreenlet else None


async def run_in_greenlet[T, *Args](function: Callable[[*Args], T], *args: *Args) -> T:
    """Return `function(*args)`.

    A cancellation is raised only once `function` has ended, so the caller can undo its effects.
    """
    idle_greenlets = _thread_state.idle_greenlets
    runner = idle_greenlets.pop() if idle_greenlets else LoopGreenlet()
    loop = runner.loop = asyncio.get_running_loop()
    runner.parent = getcurrent()
    runner.gr_context = copy_context()
    call = _Call(function, args)
    runner.switch(call)
    cancellation = None
    while not call.is_done:
        call.waiter = loop.create_future()
        try:
            await call.waiter
        except asyncio.CancelledError as error:
            cancellation = error
    if exception := cancellation or call.error:
        raise exception
    result: T = call.result
    return result


def _complete_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
