from types import ModuleType

import pytest


@pytest.fixture
def ann(django_user_model, clock):
    """A user with no password, groups or permissions."""
    return django_user_model.objects.create_user("ann")


@pytest.fixture
def forwarded_host(settings):
    """Take the host from X-Forwarded-Host, which both of Django's test clients can set."""
    settings.USE_X_FORWARDED_HOST = True


@pytest.fixture
def set_urlpatterns(settings):
    """A function that replaces the site's URLconf with the given patterns."""

    def replace_urlconf(*patterns):
        urlconf = ModuleType("urls")
        urlconf.urlpatterns = list(patterns)
        settings.ROOT_URLCONF = urlconf

    return replace_urlconf
