"""Helpers for tests that run Django in the pytest process."""

import json
from contextvars import Context
from datetime import UTC, datetime
from io import StringIO

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.test import AsyncClient, Client
from rest_framework.authtoken.models import Token

from ra_django.models import MaintenanceWindow, OverloadGuard, RateLimit

# The start time of the `clock` fixture. The 250 ms expose errors in rounding to whole seconds.
NOON = datetime(2027, 3, 10, 12, 0, 0, 250_000, tzinfo=UTC)
BROWSER_HEADERS = {"Accept": "text/html,application/xhtml+xml,*/*;q=0.8"}
CLIENT_IP = "192.0.2.1"
SIGN_IN_GUARD_BACKENDS = ["ra_django.auth.SignInGuard", "django.contrib.auth.backends.ModelBackend"]
HTTP_DATE_FORMAT = "%a, %d %b %Y %H:%M:%S GMT"

# For a test that sends hundreds of requests to check arithmetic, which both interfaces share.
wsgi_only = pytest.mark.parametrize("send_request", ["wsgi"], indirect=True)


class _AsyncClient(AsyncClient):
    """An AsyncClient whose ASGI scope has a configurable client address."""

    remote_addr = None

    def _base_scope(self, **request):
        client = self.remote_addr and [self.remote_addr, 1]
        return super()._base_scope(**request) | {"client": client}


class RequestSender:
    """One synchronous API over Django's test clients. `interface` is "wsgi" or "asgi"."""

    def __init__(self, interface):
        self.client = Client() if interface == "wsgi" else _AsyncClient()

    def __call__(
        self,
        path="/a/",
        method="GET",
        *,
        remote_addr=CLIENT_IP,
        forwarded_for=None,
        headers=(),
        **options,
    ):
        """Send one request and return the response. `options` go to `Client.generic()`."""
        headers = dict(headers)
        if forwarded_for:
            headers["X-Forwarded-For"] = forwarded_for
        if isinstance(self.client, Client):
            return self.client.generic(
                method, path, headers=headers, REMOTE_ADDR=remote_addr, **options
            )
        self.client.remote_addr = remote_addr

        async def send():
            return await self.client.generic(method, path, headers=headers, **options)

        # Every URLResolver that a test creates leaves a ContextVar in this thread's context, and
        # asgiref copies them all on each thread switch. An empty Context avoids that cost.
        return Context().run(async_to_sync(send))

    def repeat(self, count, *args, **kwargs):
        """Send the same request `count` times and return the status codes."""
        return [self(*args, **kwargs).status_code for _ in range(count)]


def build_host_options(host):
    """Return RequestSender arguments for a request to `host`. Needs USE_X_FORWARDED_HOST."""
    return {"headers": {"X-Forwarded-Host": host}}


def create_token_headers(user, scheme="Token"):
    """Create a DRF token for `user` and return the Authorization header that carries it."""
    return {"Authorization": f"{scheme} {Token.objects.create(user=user).key}"}


def _validate_and_save(rule):
    rule.full_clean()
    rule.save()
    return rule


def create_rate_limit(rate="2/h", name="limit", **fields):
    return _validate_and_save(RateLimit(name=name, rate=rate, **fields))


def create_window(name="window", spread=0, **fields):
    return _validate_and_save(MaintenanceWindow(name=name, spread=spread, **fields))


def create_overload_guard(name="guard", **fields):
    return _validate_and_save(OverloadGuard(name=name, **fields))


def run_command(*arguments):
    """Run a management command and return its standard output."""
    output = StringIO()
    call_command(*arguments, stdout=output)
    return output.getvalue()


def get_refusal_count():
    """Return the total that `manage.py throttled` reports."""
    return json.loads(run_command("throttled", "--json"))["total"]


def advance_past_retry_after(clock, response):
    """Move `clock` to exactly the time that the response's Retry-After gives, in either form."""
    retry_after = response["Retry-After"]
    if retry_after.isdigit():
        clock.shift(int(retry_after))
    else:
        clock.move_to(datetime.strptime(retry_after, HTTP_DATE_FORMAT).replace(tzinfo=UTC))
