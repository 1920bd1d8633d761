"""Several hosts share their counters and their rules."""

import time

import pytest

from tests.harness.admin_client import DASHBOARD_PATH, AdminClient
from tests.harness.app_servers import ColdAppServer, Gunicorn, Uvicorn
from tests.harness.http_client import count_admitted, get_retry_after, send_round_robin_requests
from tests.harness.processes import wait_until
from tests.harness.services import (
    LatencyProxy,
    Sentinel,
    build_sentinel_cache_settings,
    start_redis_cluster,
)
from tests.harness.sites import Site
from tests.servers.backends import (
    MARIADB_DEFAULT,
    PGBOUNCER_DEFAULT,
    POSTGRES_DEFAULT,
    POSTGRES_ONLY,
)


def count_admitted_by(servers, request_count):
    return count_admitted(send_round_robin_requests(servers, request_count))


def assert_limit_is_exact_across(hosts, start_app_server):
    hosts[0].create_rate_limit("100/h")
    servers = [start_app_server(host, Gunicorn(workers=2)) for host in hosts]
    assert count_admitted_by(servers, 600) == 100
    wait_until(lambda: hosts[0].get_refusal_count() == 500)
    for server in servers:
        assert "ra_django" not in server.read_log()


@pytest.mark.parametrize(
    "backends", [POSTGRES_DEFAULT, MARIADB_DEFAULT, PGBOUNCER_DEFAULT], ids=str
)
def test_limit_is_exact_across_three_hosts_that_share_a_database(
    create_hosts, start_app_server, backends
):
    assert_limit_is_exact_across(create_hosts(3, backends), start_app_server)


def test_limit_is_exact_across_three_hosts_with_redis_sentinel(
    create_hosts, redis, start_server, start_app_server
):
    caches = {"default": build_sentinel_cache_settings(start_server(Sentinel(redis)))}
    assert_limit_is_exact_across(create_hosts(3, POSTGRES_DEFAULT, CACHES=caches), start_app_server)


def test_limit_is_exact_across_three_hosts_with_redis_cluster(
    create_hosts, start_server, start_app_server
):
    first_node, *_ = start_redis_cluster(start_server)
    hosts = create_hosts(3, POSTGRES_DEFAULT, RA_DJANGO={"STORE": first_node.url})
    assert_limit_is_exact_across(hosts, start_app_server)


def get_dashboard_after_probation(server, postgres):
    """A new host counts in the database at first. Backdate every host to end that period."""
    wait_until(
        lambda: server.get("/b/") and postgres.query_value("SELECT count(*) FROM ra_django_host")
    )
    postgres.run_client(
        "psql", "-c", "UPDATE ra_django_host SET first_seen = now() - interval '1m'"
    )
    time.sleep(2)
    with AdminClient(server) as admin:
        return admin.get(DASHBOARD_PATH).text


def test_single_host_uses_its_embedded_store_until_its_container_is_replaced(
    create_hosts, postgres, start_app_server
):
    first_host, second_host, third_host = create_hosts(3, POSTGRES_DEFAULT)
    first_host.create_rate_limit("5/h", paths="/a/")
    server = start_app_server(first_host, Gunicorn(workers=2))
    assert "Embedded store is healthy" in get_dashboard_after_probation(server, postgres)
    assert server.get_statuses(2) == [200] * 2
    shared_counter_count = postgres.query_value(
        "SELECT count(*) FROM ra_django_sharedcount WHERE expires > extract(epoch FROM now()) + 60"
    )
    assert shared_counter_count == 0

    # A host that only runs commands is not registered.
    second_host.run_command("maintenance", "on")
    second_host.run_command("maintenance", "off")
    assert "Embedded store is healthy" in get_dashboard_after_probation(server, postgres)

    server.stop()
    server = start_app_server(second_host, Gunicorn(workers=2))
    time.sleep(1)
    dashboard = get_dashboard_after_probation(server, postgres)
    assert "Database store is healthy" in dashboard
    assert "More than one host" in dashboard
    assert "the database for counts" in second_host.run_command("maintenance", "status").stdout
    assert count_admitted_by([server], 3) == 3

    server.stop()
    assert count_admitted_by([start_app_server(third_host, Uvicorn())], 9) == 2


def test_repeated_refusals_do_not_write_to_the_database_and_unblock_reaches_every_host(
    create_hosts, postgres, start_app_server
):
    def get_last_transaction_id():
        return postgres.query_value("SELECT max(xmin::text::bigint) FROM ra_django_sharedcount")

    hosts = create_hosts(2, POSTGRES_ONLY)
    hosts[0].create_rate_limit("10/h", paths="/a/")
    servers = [start_app_server(host, Gunicorn(workers=2, threads=8)) for host in hosts]
    admin_server, other_server = servers
    assert count_admitted_by(servers, 60) == 10
    initial_transaction_id = get_last_transaction_id()
    assert count_admitted_by(servers, 1500) == 0
    # The difference includes the transactions that write the log.
    assert get_last_transaction_id() - initial_transaction_id < 40
    wait_until(lambda: postgres.count_client_connections() <= 4)
    wait_until(lambda: hosts[0].get_refusal_count() == 1550)

    with AdminClient(admin_server) as admin:
        response = admin.post(f"{DASHBOARD_PATH}do/unblock/", {"client": "ip:127.0.0.1"})
    assert "Unblocked" in response.text
    time.sleep(2)
    assert count_admitted_by([other_server], 4) + count_admitted_by(servers, 40) == 10
    assert count_admitted_by([other_server], 4) == 0


def test_retry_after_includes_requests_on_other_hosts_after_the_rate_is_lowered(
    create_hosts, start_app_server
):
    hosts = create_hosts(2, POSTGRES_DEFAULT)
    hosts[0].create_rate_limit("10/m")
    first_server, second_server = (start_app_server(host, Gunicorn()) for host in hosts)
    assert first_server.get_statuses(3) == [200] * 3
    hosts[0].run_python("RateLimit.objects.update(rate='9/m')")
    time.sleep(4)
    assert second_server.get_statuses(3) == [200] * 3
    admitted_at = time.monotonic()
    hosts[0].run_python("RateLimit.objects.update(rate='3/m')")
    time.sleep(2)
    assert get_retry_after(first_server.get()) >= 59 - (time.monotonic() - admitted_at)


def test_refund_on_one_host_is_available_on_a_host_that_has_refused_the_client(
    create_hosts, executor, start_app_server
):
    hosts = create_hosts(2, POSTGRES_ONLY)
    hosts[0].create_rate_limit("2/h", counts="successes")
    first_server, second_server = (start_app_server(host, Gunicorn()) for host in hosts)
    assert second_server.get().status == 200
    failing_request = executor.submit(first_server.get, "/slow/1.5/?status=500")
    time.sleep(0.7)
    assert second_server.get().status == 429
    assert failing_request.result().status == 500
    time.sleep(2)
    assert second_server.get_statuses(2).count(200) == 1


def test_rules_arrive_on_time_through_a_connection_pool_after_a_database_restart(
    create_hosts, postgres, start_app_server
):
    pooled_database = postgres.database_settings | {"OPTIONS": {"pool": {"min_size": 8}}}
    serving_host, command_host = create_hosts(
        2, POSTGRES_DEFAULT, DATABASES={"default": pooled_database}
    )
    server = start_app_server(serving_host, Gunicorn())
    assert server.get().status == 200
    time.sleep(1)
    postgres.stop()
    postgres.start()
    command_host.run_command("maintenance", "on")
    wait_until(lambda: server.get().status == 503, timeout=2)


def test_new_or_resumed_container_with_a_slow_database_admits_nobody_during_maintenance(
    create_site, postgres, start_server, start_app_server, tmp_path
):
    command_host = create_site(POSTGRES_DEFAULT)
    command_host.run_command("maintenance", "on", "--hold")
    proxy = start_server(LatencyProxy(postgres, round_trip_seconds=0.03))
    container = Site(tmp_path / "container", postgres.database_settings | {"PORT": proxy.port})
    server = start_app_server(container, Gunicorn(threads=8), server_class=ColdAppServer)
    assert server.get_statuses(200) == [503] * 200

    command_host.run_command("maintenance", "off")
    wait_until(lambda: server.get().status == 200)
    server.suspend_with_children()
    command_host.run_command("maintenance", "on", "--hold")
    time.sleep(2)
    server.resume_with_children()
    assert server.get_statuses(200) == [503] * 200
