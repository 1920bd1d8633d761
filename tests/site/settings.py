"""Settings of the test site. In a subprocess, a JSON object in TEST_SITE overrides them.

Two settings exist only for tests. HIDDEN_MODULES lists modules that fail to import. SLOW_IMPORT
names a module whose import takes one second, as it might on a busy machine.
"""

import json
import os
import sys
import time

SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "tests.site.urls"
STATIC_URL = "/static/"
LOGIN_URL = "/login/"
TIME_ZONE = "UTC"
LANGUAGE_CODE = "en"
AUTH_USER_MODEL = "testsite.Member"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "rest_framework.authtoken",
    "tests.site.apps.SiteConfig",
    "ra_django",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "ra_django.middleware.RetryAfterMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

MAILERS = {"default": {"BACKEND": "django.core.mail.backends.locmem.EmailBackend"}}

if "TEST_SITE" in os.environ:
    LOGGING = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"plain": {"format": "%(levelname)s %(name)s %(message)s"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
        "loggers": {
            "ra_django": {"handlers": ["stderr"], "level": "INFO"},
            "django.request": {"handlers": ["stderr"], "level": "ERROR"},
        },
    }
    MIDDLEWARE.insert(-1, "tests.site.middleware.add_timing_headers")
    globals().update(json.loads(os.environ["TEST_SITE"]))
    for hidden_module in globals().get("HIDDEN_MODULES", ()):
        sys.modules[hidden_module] = None
    if slow_module := globals().get("SLOW_IMPORT"):

        def delay_import(event, arguments):
            if event == "import" and arguments[0] == slow_module:
                time.sleep(1)

        sys.addaudithook(delay_import)
