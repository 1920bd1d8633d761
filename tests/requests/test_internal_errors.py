"""When ra_django itself raises, rate limits fail open and maintenance windows fail closed."""

import pytest

from ra_django import compat
from ra_django.log import active_failures
from tests.harness.in_process import BROWSER_HEADERS, create_rate_limit, create_window

STEPS_BEFORE_DECISION = [
    "ra_django.runtime.handler.RequestHandler._start_refresh",
    "ra_django.http.matching.RuleMatcher.match_path",
    "ra_django.http.client_ip.ClientIPResolver.resolve_ip",
    "ra_django.runtime.runtime.decide",
]
STEPS_AFTER_DECISION = [
    "ra_django.events.collector.EventCollector.record_decision",
    "ra_django.http.responses.build_refusal",
]
STEPS_AFTER_VIEW = [
    "ra_django.runtime.handler.ensure_retry_after",
    "ra_django.runtime.handler.add_admission_headers",
]


@pytest.fixture
def inject_error(monkeypatch):
    """A function that makes the given callable raise. The test must log an internal error."""

    def raise_error(*args, **kwargs):
        raise RuntimeError("injected error")

    def patch_target(import_path):
        monkeypatch.setattr(import_path, raise_error)

    yield patch_target
    assert active_failures.pop("internal")


@pytest.mark.parametrize("step", STEPS_BEFORE_DECISION + STEPS_AFTER_DECISION)
def test_window_is_enforced_despite_internal_error(send_request, inject_error, step):
    create_window(read_only=True)
    assert send_request().status_code == 200
    inject_error(step)
    response = send_request("/b/", method="POST", headers=BROWSER_HEADERS)
    assert response.status_code == 503
    assert response["Retry-After"] == "60"
    assert send_request("/b/").status_code == 200


@pytest.mark.parametrize("step", STEPS_BEFORE_DECISION)
def test_rate_limit_fails_open_on_error_before_decision(send_request, inject_error, step):
    create_rate_limit("1/h")
    inject_error(step)
    assert send_request.repeat(2) == [200, 200]


@pytest.mark.parametrize("step", STEPS_AFTER_DECISION)
def test_refusal_is_sent_despite_error_after_decision(send_request, inject_error, caplog, step):
    create_rate_limit("1/h")
    inject_error(step)
    send_request()
    response = send_request()
    assert response.status_code == 429
    assert response["Retry-After"] == "3600"
    assert response["Cache-Control"] == "no-store"
    assert len(caplog.records) == 1


@pytest.mark.parametrize("step", STEPS_AFTER_VIEW)
def test_view_response_is_sent_despite_error_after_view(send_request, inject_error, step):
    create_rate_limit("9/h")
    inject_error(step)
    assert send_request().text == "view"
    assert send_request("/status/429/")["Retry-After"] == "60"


def test_refusal_is_not_logged_if_django_removes_has_been_logged(send_request, monkeypatch, caplog):
    suppress_log = compat.suppress_request_log

    def suppress_log_without_private_attribute(request, response):
        suppress_log(request, response)
        del response._has_been_logged

    monkeypatch.setattr(compat, "suppress_request_log", suppress_log_without_private_attribute)
    create_window(paths="/a/")
    assert send_request("/a/").status_code == 503
    assert send_request("/status/503/").status_code == 503
    assert [record.request.path for record in caplog.records] == ["/status/503/"]


def test_decorator_uses_default_retry_after_if_usage_lookup_fails(send_request, monkeypatch):
    monkeypatch.delattr("ra_django.contrib.ratelimit.get_usage")
    send_request.repeat(2, "/decorated/")
    assert send_request("/decorated/")["Retry-After"] == "60"
