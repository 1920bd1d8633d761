import os
from contextlib import ExitStack

import pytest
import time_machine
from django.core.cache import cache
from hypothesis import settings as hypothesis_settings

from ra_django.log import active_failures
from tests.harness.in_process import NOON, SIGN_IN_GUARD_BACKENDS, RequestSender
from tests.harness.processes import MissingProgramError

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def _skip_if_program_is_missing():
    """Skip a test whose external program is not installed. In CI, fail it."""
    try:
        return (yield)
    except MissingProgramError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _skip_if_program_is_missing())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _skip_if_program_is_missing())


def pytest_itemcollected(item):
    if item.path.parent.name == "servers" or "run_script" in item.fixturenames:
        item.add_marker("servers")


@pytest.fixture(autouse=True)
def _fail_on_internal_error():
    """ra_django logs its own exceptions and fails open, so a test could pass despite one."""
    active_failures.clear()
    cache.clear()
    yield
    assert "internal" not in active_failures


@pytest.fixture
def start_server():
    """A function that enters a server's context manager and exits it after the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def clock():
    """Freeze time at NOON. Tests move it with `shift()` and `move_to()`."""
    with time_machine.travel(NOON, tick=False) as frozen_clock:
        yield frozen_clock


@pytest.fixture
def sign_in_guard(settings):
    settings.AUTHENTICATION_BACKENDS = SIGN_IN_GUARD_BACKENDS


@pytest.fixture(params=["wsgi", "asgi"])
def send_request(request, db, clock):
    """A RequestSender. Each test that uses it runs once under WSGI and once under ASGI."""
    return RequestSender(request.param)
