"""Adding ra_django to a site that already uses django-ratelimit's @ratelimit decorator."""

import pytest
from django.core.exceptions import PermissionDenied

from ra_django.contrib import ratelimit
from ra_django.models import ThrottledRequest
from tests.harness.in_process import advance_past_retry_after, create_rate_limit, get_refusal_count


class CustomRatelimitError(Exception):
    pass


@pytest.mark.parametrize("retry_after_form", ["seconds", "date"])
@pytest.mark.parametrize(
    "path", ["/decorated/", "/class/", "/drf/decorated/", "/stacked/", "/stacked-class/"]
)
def test_decorator_returns_429_with_sufficient_retry_after(
    send_request, clock, settings, path, retry_after_form
):
    settings.RA_DJANGO = {"RETRY_AFTER_FORM": retry_after_form}
    assert send_request.repeat(2, path) == [200, 200]
    response = send_request(path)
    assert response.status_code == 429
    assert get_refusal_count() == 1
    advance_past_retry_after(clock, response)
    assert send_request(path).status_code == 200


def test_retry_one_second_before_retry_after_is_refused(send_request, clock):
    send_request.repeat(2, "/decorated/")
    advance_past_retry_after(clock, send_request("/decorated/"))
    clock.shift(-1)
    assert send_request("/decorated/").status_code == 429


def test_permission_denied_and_block_false_are_unchanged(send_request):
    response = send_request("/forbidden/")
    assert response.status_code == 403
    assert "Retry-After" not in response

    # This view has block=False and returns `request.limited`.
    assert send_request("/annotated/").text == "False"
    assert send_request("/annotated/").text == "True"
    assert get_refusal_count() == 0


def test_rate_limit_and_decorator_each_count_a_request_once(send_request):
    create_rate_limit("5/h")
    assert send_request("/decorated/")["X-RateLimit-Remaining"] == "4"
    assert send_request("/decorated/")["X-RateLimit-Remaining"] == "3"
    assert send_request("/decorated/").status_code == 429
    event = ThrottledRequest.objects.get()
    assert event.rule == "@ratelimit"
    assert event.rate == "2/m"
    assert event.count == 1


def test_custom_ratelimit_view_is_used_and_gets_retry_after(send_request, clock, settings):
    settings.RATELIMIT_VIEW = "tests.site.views.build_custom_refusal"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django_ratelimit.middleware.RatelimitMiddleware"]
    send_request.repeat(2, "/stacked/")
    response = send_request("/stacked/")
    assert response.text == "the project's own"
    advance_past_retry_after(clock, response)
    assert send_request("/stacked/").status_code == 200


def test_custom_exception_class_is_raised(send_request, settings, monkeypatch):
    monkeypatch.setattr(ratelimit.RecordingRatelimited, "project_exception_class", None)
    settings.RATELIMIT_EXCEPTION_CLASS = f"{__name__}.CustomRatelimitError"
    ratelimit.install_exception_class()
    send_request.repeat(2, "/decorated/")
    with pytest.raises(CustomRatelimitError):
        send_request("/decorated/")

    settings.RATELIMIT_EXCEPTION_CLASS = PermissionDenied
    ratelimit.install_exception_class()
    assert send_request("/decorated/").status_code == 403


def test_decorator_refusal_is_not_logged(send_request, caplog):
    assert send_request.repeat(3, "/decorated/") == [200, 200, 429]
    assert not caplog.records
