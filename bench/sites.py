"""Django settings for ra_django and for the peer libraries that it is compared with."""

import os
import sys
import tempfile
from contextlib import contextmanager

from tests.harness.sites import Site

BASELINE_SETTINGS = {
    "ROOT_URLCONF": "bench.app",
    "INSTALLED_APPS": [],
    "MIDDLEWARE": [],
    "AUTH_USER_MODEL": "auth.User",
    # By default Django logs every 4xx and 5xx, which would slow down the peers' refusals.
    "LOGGING": {"version": 1, "loggers": {"django.request": {"level": "CRITICAL"}}},
}
PEER_LIMITERS = (
    "django-ratelimit",
    "DRF throttle",
    "django-smart-ratelimit",
    "django-trafficwatch",
    "limits",
)
ASYNC_LIMITS_DRIVERS = ("redispy", "coredis", "valkey")


def build_ra_django_settings(*, store_url="", quota_headers=("x-ratelimit",)):
    """An empty `store_url` selects the embedded store."""
    return BASELINE_SETTINGS | {
        "INSTALLED_APPS": ["ra_django"],
        "MIDDLEWARE": ["ra_django.middleware.RetryAfterMiddleware"],
        "RA_DJANGO": {
            "STORE": store_url,
            "KEYS": {"tenant": "bench.app.get_tenant_key"},
            "QUOTA_HEADERS": quota_headers,
        },
    }


def build_maintenance_mode_settings(state_directory):
    return BASELINE_SETTINGS | {
        "MIDDLEWARE": ["maintenance_mode.middleware.MaintenanceModeMiddleware"],
        "MAINTENANCE_MODE_STATE_FILE_PATH": f"{state_directory}/maintenance_mode_state.txt",
    }


def build_peer_settings(peer_name, *, requests_per_minute, redis=None):
    """Limit each IP with the peer's cheapest algorithm, in `redis` or else in process memory."""
    if redis:
        # django-redis is faster than Django's own backend, which builds a client for each call.
        cache = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis.url}
    else:
        cache = {
            "BACKEND": "django.core.cache.backends.locmem.LocMemCache",
            "OPTIONS": {"MAX_ENTRIES": 10**6},
        }
    cache["KEY_PREFIX"] = f"{peer_name[:8]}{requests_per_minute}".replace(" ", "")

    match peer_name:
        case "django-smart-ratelimit":
            peer_settings = {
                "MIDDLEWARE": ["django_smart_ratelimit.middleware.RateLimitMiddleware"],
                "RATELIMIT_MIDDLEWARE": {"DEFAULT_RATE": f"{requests_per_minute}/m"},
                "RATELIMIT_BACKEND": "redis" if redis else "memory",
                "RATELIMIT_REDIS": {"host": "127.0.0.1", "port": redis.port} if redis else {},
                "RATELIMIT_ALGORITHM": "fixed_window",
            }
        case "django-trafficwatch":
            peer_settings = {
                "MIDDLEWARE": ["django_trafficwatch.middleware.TrafficWatchMiddleware"],
                "TRAFFICWATCH": {
                    "MAX_REQUESTS": requests_per_minute,
                    "BACKEND": "redis" if redis else "fixed",
                },
            }
        case _:
            peer_settings = {
                "MIDDLEWARE": ["bench.app.create_peer_middleware"],
                "BENCH_PEER": peer_name,
                "BENCH_REQUESTS_PER_MINUTE": requests_per_minute,
                "BENCH_REDIS_URL": redis.url if redis else "",
            }
    return BASELINE_SETTINGS | {"CACHES": {"default": cache}} | peer_settings


def build_async_limits_settings(driver, *, requests_per_minute, redis):
    return BASELINE_SETTINGS | {
        "MIDDLEWARE": ["bench.app.create_async_limits_middleware"],
        "BENCH_DRIVER": driver,
        "BENCH_REQUESTS_PER_MINUTE": requests_per_minute,
        "BENCH_REDIS_URL": redis.url,
    }


@contextmanager
def create_temporary_site(settings, *, database=None):
    with tempfile.TemporaryDirectory() as directory:
        yield Site(directory, database=database, **settings)


def call_in_site(site, function, **arguments):
    """Call a module-level function in a new process of `site`, and return what it prints."""
    # Under `python -m`, `__module__` is "__main__", and only the spec has the importable name.
    module_name = sys.modules[function.__module__].__spec__.name
    name = function.__name__
    return site.run_python(f"from {module_name} import {name}; {name}(**{arguments!r})")


def pin_to_one_cpu():
    """Restrict this process, and every process that it starts, to one CPU."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
