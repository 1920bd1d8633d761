"""A host that counts in the database continues from its own counts while that is unavailable."""

import time

import pytest

from tests.harness.app_servers import Gunicorn
from tests.harness.http_client import (
    MAX_ADDED_SECONDS,
    count_admitted,
    get_duration,
    send_concurrent_requests,
)
from tests.harness.processes import wait_until
from tests.servers.backends import POSTGRES_ONLY


@pytest.fixture
def site(create_site):
    return create_site(POSTGRES_ONLY)


@pytest.mark.parametrize("fault", ["stopped", "hung", "locked"])
def test_host_continues_from_its_own_count_during_an_outage(
    site, postgres, start_app_server, exit_stack, fault
):
    site.create_rate_limit("10/h", key="header:X-Key")
    server = start_app_server(site, Gunicorn())
    assert server.get_sequential_statuses(6, X_Key="a") == [200] * 6
    match fault:
        case "stopped":
            postgres.stop()
            end_outage = postgres.start
        case "hung":
            postgres.suspend_with_children()
            end_outage = postgres.resume_with_children
        case "locked":
            lock_holder = exit_stack.enter_context(postgres.connect())
            lock_holder.execute("LOCK ra_django_sharedcount")
            end_outage = lock_holder.rollback
    time.sleep(2.2)
    responses = [server.get(X_Key="a") for _ in range(8)]
    end_outage()

    assert count_admitted(responses) == 4
    assert max(map(get_duration, responses)) <= MAX_ADDED_SECONDS
    wait_until(
        lambda: server.get(X_Key="a") and "database store has recovered" in server.read_log()
    )
    assert "ERROR" not in server.read_log()


@pytest.mark.parametrize("refund_cause", ["unused prefetch", "failed request"])
def test_refund_does_not_erase_the_count_that_a_host_needs_during_an_outage(
    site, postgres, start_app_server, refund_cause
):
    if refund_cause == "unused prefetch":
        limit = 1000
        site.create_rate_limit(f"{limit}/h")
    else:
        limit = 700
        site.create_rate_limit(f"{limit}/h", counts="successes")
    server = start_app_server(site, Gunicorn())
    assert server.get_statuses(500) == [200] * 500
    if refund_cause == "failed request":
        assert server.get("/missing/").status == 404
    time.sleep(2.2)
    assert postgres.query_value("SELECT count(*) FROM ra_django_sharedcount WHERE changed > 0") == 1

    postgres.stop()
    assert count_admitted(send_concurrent_requests(server.port, 700)) == limit - 500
