"""The time to refuse a login to a locked account, through Django's LoginView."""

from dataclasses import replace

from bench.comparison import Contender, compare_contenders, print_ratio
from bench.sites import BASELINE_SETTINGS, pin_to_one_cpu
from bench.workload import Workload
from tests.harness.services import Redis

CSRF_TOKEN = "t" * 32
WRONG_PASSWORD_WORKLOAD = Workload(
    username="ann",
    client_count=1,
    path="/login/",
    content_type="application/x-www-form-urlencoded",
    body=f"username=ann&password=wrong&csrfmiddlewaretoken={CSRF_TOKEN}",
    headers={"COOKIE": f"csrftoken={CSRF_TOKEN}"},
    accept="text/html",
)
LOGIN_PRESET = {"key": "account", "rate": "5/15m", "address_rate": "30/15m"}
TEMPLATES = {"registration/login.html": "<form method=post>{% csrf_token %}{{ form }}</form>"}


def build_login_settings(*, app, middleware, auth_backend):
    loaders = [
        ("django.template.loaders.locmem.Loader", TEMPLATES),
        "django.template.loaders.app_directories.Loader",
    ]
    return BASELINE_SETTINGS | {
        "ROOT_URLCONF": "bench.login_urls",
        "INSTALLED_APPS": [
            "django.contrib.contenttypes",
            "django.contrib.auth",
            "django.contrib.sessions",
            app,
        ],
        "MIDDLEWARE": [
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            middleware,
        ],
        "AUTHENTICATION_BACKENDS": [auth_backend, "django.contrib.auth.backends.ModelBackend"],
        "TEMPLATES": [
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "OPTIONS": {"loaders": [("django.template.loaders.cached.Loader", loaders)]},
            }
        ],
    }


def build_ra_django_contenders(redis):
    settings = build_login_settings(
        app="ra_django",
        middleware="ra_django.middleware.RetryAfterMiddleware",
        auth_backend="ra_django.auth.SignInGuard",
    )
    workload = replace(WRONG_PASSWORD_WORKLOAD, limits=[LOGIN_PRESET])
    embedded = Contender(settings=settings, workload=workload, expected_status=429)
    return {
        "ours, embedded": embedded,
        "ours, Redis": replace(embedded, settings=settings | {"RA_DJANGO": {"STORE": redis.url}}),
    }


def build_peer_contenders(redis):
    axes_settings = build_login_settings(
        app="axes",
        middleware="axes.middleware.AxesMiddleware",
        auth_backend="axes.backends.AxesStandaloneBackend",
    )
    axes_redis_settings = axes_settings | {
        "AXES_HANDLER": "axes.handlers.cache.AxesCacheHandler",
        "CACHES": {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis.url}},
    }
    device_cookies_settings = build_login_settings(
        app="django_device_cookies",
        middleware="django_device_cookies.middleware.DeviceCookieMiddleware",
        auth_backend="django_device_cookies.backends.DeviceCookieBackend",
    )
    axes = Contender(settings=axes_settings, workload=WRONG_PASSWORD_WORKLOAD, expected_status=429)
    return {
        "django-axes, SQLite": axes,
        "django-axes, Redis": replace(axes, settings=axes_redis_settings),
        # It refuses a login by rendering the form with an error.
        "django-device-cookies, SQLite": Contender(
            settings=device_cookies_settings, workload=WRONG_PASSWORD_WORKLOAD, expected_status=200
        ),
    }


def main():
    pin_to_one_cpu()
    with Redis() as redis:
        our_contenders = build_ra_django_contenders(redis)
        peer_contenders = build_peer_contenders(redis)
        contenders = our_contenders | peer_contenders
        timings = compare_contenders("A refused sign-in", contenders, batch_size=100)
    fastest_peer_us = min(timings[name].total_us for name in peer_contenders)
    for name in our_contenders:
        print_ratio(f"{name} / fastest peer", timings[name].total_us / fastest_peer_us, maximum=0.5)


if __name__ == "__main__":
    main()
