"""Two sites never share rules or counts, and one site's processes always do."""

import time

import pytest

from tests.harness.app_servers import AppServer, Gunicorn
from tests.harness.http_client import get_remaining
from tests.harness.services import LatencyProxy, Postgres
from tests.harness.sites import Site
from tests.servers.backends import POSTGRES_REDIS

TAKE_SMS = "from ra_django import limits; print(limits.take('SMS', 7).remaining)"


@pytest.mark.parametrize(
    ("store_name", "has_own_secret"),
    [("redis", True), ("redis", False), ("memcached", False), ("default", False)],
)
def test_a_site_on_a_copy_of_the_database_shares_nothing(
    tmp_path, postgres, configure_store, start_server, start_app_server, store_name, has_own_secret
):
    settings = configure_store(store_name)
    production = Site(tmp_path, postgres.database_settings, **settings)
    production.create_rate_limit("9/h", paths="/b/")
    server = start_app_server(production, Gunicorn())
    assert get_remaining(server.get("/b/")) == 8

    postgres.stop()
    # A physical copy, on the same host as production.
    staging = Site(
        tmp_path, start_server(Postgres(template=postgres)).database_settings, **settings
    )
    if has_own_secret:
        staging.settings["SECRET_KEY"] = "staging"
    staging_server = start_app_server(staging, Gunicorn())
    staging.run_command("maintenance", "on", "--hold", "--name", "staging")
    time.sleep(1)
    assert staging_server.get().status == 503
    assert server.get().status == 200

    postgres.start()
    time.sleep(1)
    assert server.get().status == 200
    assert get_remaining(server.get("/b/")) == 7
    assert production.get_row_count("MaintenanceWindow") == 0


def test_one_site_shares_its_store_under_another_database_address_or_secret_key(
    create_site, postgres, start_server, start_app_server, tmp_path
):
    site = create_site(POSTGRES_REDIS)
    site.create_rate_limit("9/h", name="SMS", key="code")
    assert site.run_python(TAKE_SMS) == "8"

    proxied_site = site.create_replica(tmp_path / "proxied")
    proxied_site.settings["DATABASES"]["default"]["PORT"] = start_server(
        LatencyProxy(postgres)
    ).port
    assert proxied_site.run_python(TAKE_SMS) == "7"

    rotated_site = site.create_replica(tmp_path / "rotated")
    rotated_site.settings["SECRET_KEY"] = "a new secret"
    with AppServer(rotated_site, Gunicorn()) as server:
        assert server.get().status == 200
    site.run_command("maintenance", "on", "--hold")
    postgres.stop()
    new_container = rotated_site.create_replica(tmp_path / "new")
    new_container.settings |= {"SECRET_KEY": "a third", "SECRET_KEY_FALLBACKS": ["a new secret"]}
    assert start_app_server(new_container, Gunicorn()).get().status == 503
