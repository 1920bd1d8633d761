"""Fixtures for tests on real servers. Each database starts as a copy of a migrated template."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.harness.app_servers import AppServer, Gunicorn
from tests.harness.browser import Browser, launch_chromium
from tests.harness.fork_server import ForkServer
from tests.harness.services import MariaDB, Memcached, MySQL, PgBouncer, Postgres, Redis
from tests.harness.sites import Site, build_sqlite_settings
from tests.site.settings import MIDDLEWARE


@pytest.fixture(scope="session", autouse=True)
def _use_fork_server():
    with ForkServer() as fork_server, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Site, "fork_server", fork_server)
        yield


@pytest.fixture(autouse=True)
def _delete_embedded_stores(tmp_path):
    """pytest keeps `tmp_path` after the run, and a store's files are large."""
    yield
    for state_directory in list(tmp_path.glob("**/ra_django-*/")):
        shutil.rmtree(state_directory, ignore_errors=True)


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def executor():
    with ThreadPoolExecutor(24) as executor:
        yield executor


def create_template_site(tmp_path_factory, database=None):
    site = Site(tmp_path_factory.mktemp("template"), database).migrate()
    site.create_operator()
    return site


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    return create_template_site(tmp_path_factory).directory / "db.sqlite3"


@pytest.fixture(scope="session")
def postgres_template(tmp_path_factory):
    with Postgres() as server:
        create_template_site(tmp_path_factory, server.database_settings)
        server.stop()
        yield server


@pytest.fixture(scope="session")
def mariadb_template(tmp_path_factory):
    with MariaDB() as server:
        create_template_site(tmp_path_factory, server.database_settings)
        server.stop(signal.SIGTERM)
        yield server


@pytest.fixture
def postgres(start_server, postgres_template):
    return start_server(Postgres(template=postgres_template))


@pytest.fixture
def mariadb(start_server, mariadb_template):
    return start_server(MariaDB(template=mariadb_template))


@pytest.fixture
def mysql(start_server, tmp_path_factory):
    server = start_server(MySQL())
    create_template_site(tmp_path_factory, server.database_settings)
    return server


@pytest.fixture
def pgbouncer(start_server, postgres):
    return start_server(PgBouncer(postgres))


@pytest.fixture
def redis(start_server):
    return start_server(Redis())


@pytest.fixture
def memcached(start_server):
    return start_server(Memcached())


@pytest.fixture
def configure_database(request, tmp_path):
    """Return a function that starts the named, migrated database, and returns its settings."""

    def configure_database(database_name):
        if database_name == "sqlite":
            shutil.copy(request.getfixturevalue("sqlite_template"), tmp_path)
            return build_sqlite_settings(tmp_path)
        return request.getfixturevalue(database_name).database_settings

    return configure_database


@pytest.fixture
def configure_store(request):
    """Return a function that starts the named store, and returns the settings that select it."""

    def configure_store(store_name):
        match store_name:
            case "default":
                return {}
            case "database":
                return {"RA_DJANGO": {"STORE": "database://"}}
            case "redis":
                return {"RA_DJANGO": {"STORE": request.getfixturevalue("redis").url}}
            case "memcached":
                return {"CACHES": {"default": request.getfixturevalue("memcached").cache_settings}}
            case "fixed-window":
                return configure_store("memcached") | {"RA_DJANGO": {"STORE": "cache://default"}}
        raise ValueError(f"unknown {store_name=}")

    return configure_store


@pytest.fixture
def site(tmp_path, configure_database):
    """One host on SQLite."""
    return Site(tmp_path, configure_database("sqlite"))


@pytest.fixture
def create_hosts(tmp_path, configure_database, configure_store):
    """Return a function that creates hosts that share a database, a store and a SECRET_KEY."""

    def create_hosts(host_count, backends, **settings):
        database = configure_database(backends.database)
        settings |= configure_store(backends.store)
        return [
            Site(tmp_path / f"host-{index}", database, SECRET_KEY=str(tmp_path), **settings)
            for index in range(host_count)
        ]

    return create_hosts


@pytest.fixture
def create_site(create_hosts):
    """Return a function that creates one host."""
    return lambda backends, **settings: create_hosts(1, backends, **settings)[0]


@pytest.fixture
def start_app_server(exit_stack):
    """Return a function that serves a site until the end of the test."""

    def start_app_server(site, config, *, server_class=AppServer):
        server = server_class(site, config)
        exit_stack.callback(server.destroy)
        # pytest shows captured output if the test fails.
        exit_stack.callback(lambda: print(f"Log of {config}:\n{server.read_log()}"))
        return server.start()

    return start_app_server


@pytest.fixture(scope="module")
def chromium():
    """Not for the session: Playwright keeps an event loop running in the main thread."""
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def browser(chromium, site, start_app_server):
    """A browser for `site`, which is served with a strict Content-Security-Policy."""
    site.settings["WHITENOISE_USE_FINDERS"] = True
    site.settings["MIDDLEWARE"] = [
        "tests.site.middleware.add_strict_csp",
        "whitenoise.middleware.WhiteNoiseMiddleware",
        *MIDDLEWARE,
    ]
    with Browser(chromium, start_app_server(site, Gunicorn(workers=2, threads=4))) as browser:
        yield browser
