"""Which back end `create_stores` selects from CACHES, RATELIMIT_USE_CACHE and STORE."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from django.core.cache import caches

from ra_django.conf import get_config
from ra_django.stores.factory import create_stores
from ra_django.tasks import Scheduler
from tests.harness.certificates import create_certificate
from tests.harness.processes import find_free_port
from tests.harness.services import Memcached, Redis
from tests.stores.helpers import consume_one, create_request


@dataclass(frozen=True, kw_only=True)
class SecureRedis:
    """A server whose password is "secret"."""

    tls_url: str
    certificate_path: Path
    socket_path: Path


@pytest.fixture(autouse=True)
def _isolate_state_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.fixture
def memcached_alias(settings, start_server):
    settings.CACHES = {**settings.CACHES, "counts": start_server(Memcached()).cache_settings}
    return "counts"


@pytest.fixture
def secure_redis(start_server, tmp_path):
    certificate_path, key_path = create_certificate(tmp_path)
    tls_port = find_free_port()
    redis_options = [
        *("--requirepass", "secret", "--unixsocket", "socket"),
        *("--tls-port", tls_port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", certificate_path, "--tls-key-file", key_path),
    ]
    server = start_server(Redis(*redis_options))
    return SecureRedis(
        tls_url=f"rediss://127.0.0.1:{tls_port}/1",
        certificate_path=certificate_path,
        socket_path=server.directory / "socket",
    )


def get_active_backend_kind():
    """Create the stores, and return the kind of back end that counts a request."""
    store = create_stores(get_config(), Scheduler()).main
    assert consume_one(store, create_request(limit=5, period=60)) == 4
    store.close()
    return store.active_backend.kind


def test_a_per_process_cache_is_not_used():
    assert get_active_backend_kind() == "embedded"


@pytest.mark.servers
def test_ratelimit_use_cache_selects_the_cache(settings, memcached_alias):
    settings.RATELIMIT_USE_CACHE = memcached_alias
    assert get_active_backend_kind() == "cache"


@pytest.mark.servers
def test_store_selects_a_cache_without_affecting_the_default_cache(settings, memcached_alias):
    settings.RA_DJANGO = {"STORE": f"cache://{memcached_alias}"}
    default_cache = caches["default"]
    assert get_active_backend_kind() == "cache"
    assert caches["default"] is default_cache
    assert default_cache._cache == {}


@pytest.mark.servers
def test_the_password_and_tls_options_of_djangos_redis_cache_are_used(settings, secure_redis):
    settings.CACHES = {
        "default": {
            "BACKEND": "django.core.cache.backends.redis.RedisCache",
            "LOCATION": secure_redis.tls_url,
            "OPTIONS": {"password": "secret", "ssl_ca_certs": str(secure_redis.certificate_path)},
        }
    }
    assert get_active_backend_kind() == "redis"


@pytest.mark.servers
def test_the_password_and_tls_options_of_django_redis_are_used(settings, secure_redis):
    settings.CACHES = {
        "default": {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": secure_redis.tls_url,
            "OPTIONS": {
                "PASSWORD": "secret",
                "CONNECTION_POOL_KWARGS": {"ssl_ca_certs": str(secure_redis.certificate_path)},
            },
        }
    }
    assert get_active_backend_kind() == "redis"


@pytest.mark.servers
def test_store_accepts_a_tls_url_with_a_password(settings, secure_redis):
    query = f"password=secret&ssl_ca_certs={secure_redis.certificate_path}"
    settings.RA_DJANGO = {"STORE": f"{secure_redis.tls_url}?{query}"}
    assert get_active_backend_kind() == "redis"


@pytest.mark.servers
def test_store_accepts_a_unix_socket_url_with_a_password(settings, secure_redis):
    settings.RA_DJANGO = {"STORE": f"unix://:secret@{secure_redis.socket_path}"}
    assert get_active_backend_kind() == "redis"
