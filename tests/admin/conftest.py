import pytest

from tests.harness.in_process import RequestSender, create_rate_limit, create_window


@pytest.fixture
def admin_client(clock, admin_client):
    """Log in after freezing the clock. Otherwise the session could be expired at NOON."""
    return admin_client


@pytest.fixture
def send_request(db, clock):
    """A WSGI-only RequestSender: the admin does not depend on the server interface."""
    return RequestSender("wsgi")


@pytest.fixture
def sample_traffic(send_request, admin_client, clock):
    """Record one 429 30.5 hours ago, two 503s 30 minutes ago, and three 429s now.

    An observe-only limit also records four requests now.
    """
    create_rate_limit("1/h", name="keys", key="header:X-Key", paths="/a/")
    create_rate_limit("1/h", name="dry run", paths="/api/*", observe_only=True)
    create_rate_limit("1/h", name="typo", paths="/nowhere/")
    window = create_window(paths="/b/")
    send_request.repeat(2, remote_addr="192.0.2.3")

    clock.shift(30 * 3600)
    send_request.repeat(2, "/b/", remote_addr="192.0.2.2")
    window.delete()

    clock.shift(1800)
    send_request.repeat(4, headers={"X-Key": "SECRET"})
    send_request.repeat(5, "/api/x/")
