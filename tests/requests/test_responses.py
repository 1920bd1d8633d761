"""The body and headers of a refusal, quota headers, and Retry-After on a view's own response."""

import copy
from datetime import timedelta

import pytest
from django.http import HttpResponse, HttpResponseRedirect
from django.urls import path

from ra_django import set_retry_after
from tests.harness.in_process import BROWSER_HEADERS, NOON, create_rate_limit, create_window


def failing_context_processor(request):
    raise RuntimeError


@pytest.mark.parametrize(
    "accept", ["application/json", "*/*", "", "application/json, text/html;q=0.1", "html;;=*"]
)
def test_api_client_gets_problem_json(send_request, accept):
    create_window(message='"Back" soon\n…')
    response = send_request(headers={"Accept": accept})
    assert response["Content-Type"] == "application/problem+json"
    assert response["Cache-Control"] == "no-store"
    assert response.json() == {
        "type": "about:blank",
        "title": "Service Unavailable",
        "status": 503,
        "detail": '"Back" soon\n…',
        "retry_after": int(response["Retry-After"]),
    }


def test_browser_gets_html_with_escaped_message(send_request):
    create_window(message="<script>{{ 1 }}", ends_at=NOON + timedelta(minutes=25))
    html = send_request(headers=BROWSER_HEADERS).text
    assert "&lt;script&gt;{{ 1 }}" in html
    assert "try again in 25 minutes" in html


def test_refusal_page_follows_accept_language(send_request):
    create_window()
    assert "维护中" in send_request(headers=BROWSER_HEADERS | {"Accept-Language": "zh-CN"}).text
    assert "Down for maintenance" in send_request(headers=BROWSER_HEADERS).text


@pytest.mark.parametrize(
    ("template_source", "expected_text"),
    [
        ("Ours: {{ retry_after }}", "Ours: 60"),
        ("{% if %}", "Down for maintenance"),
        ("{% url 'nowhere' %}", "Down for maintenance"),
    ],
)
def test_custom_template_is_used_and_falls_back_to_builtin_on_error(
    send_request, settings, tmp_path, template_source, expected_text
):
    (tmp_path / "ra_django").mkdir()
    (tmp_path / "ra_django/503.html").write_text(template_source)
    engine = copy.deepcopy(settings.TEMPLATES[0]) | {"DIRS": [tmp_path]}
    engine["OPTIONS"]["context_processors"].append(f"{__name__}.failing_context_processor")
    settings.TEMPLATES = [engine]
    create_window()
    response = send_request(headers=BROWSER_HEADERS)
    assert response.status_code == 503
    assert expected_text in response.text


def test_refusal_responses_do_not_share_headers(send_request):
    create_window()
    first_response = send_request()
    first_response["X-One"] = "1"
    assert "X-One" not in send_request()


def test_quota_headers_follow_setting_and_report_most_restrictive_rate(send_request, settings):
    settings.RA_DJANGO = {"QUOTA_HEADERS": ["x-ratelimit", "IETF"]}
    create_rate_limit("2/m, 100/h", name='the "API" é')
    first_response = send_request()
    assert first_response["X-RateLimit-Limit"] == "2"
    assert first_response["X-RateLimit-Remaining"] == "1"
    assert int(first_response["X-RateLimit-Reset"]) == int(NOON.timestamp()) + 61
    expected_policy = '"the _API_ _ (per m)";q=2;w=60, "the _API_ _ (per h)";q=100;w=3600'
    assert first_response["RateLimit-Policy"] == expected_policy

    send_request()
    expected_usage = '"the _API_ _ (per m)";a=0;w=60, "the _API_ _ (per h)";a=98;w=3600'
    assert send_request()["RateLimit"] == expected_usage

    settings.RA_DJANGO = {"QUOTA_HEADERS": []}
    assert not [name for name in send_request().headers if "ratelimit" in name.lower()]


def test_publicly_cacheable_response_has_no_quota_headers(send_request):
    create_rate_limit()
    assert "X-RateLimit-Limit" not in send_request("/shared/")


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize(
    ("view_retry_after", "expected"),
    [
        (None, "60"),
        ("7", "7"),
        ("Wed, 10 Mar 2027 13:00:00 GMT", "Wed, 10 Mar 2027 13:00:00 GMT"),
        ("0", "1"),
        ("2.5", "3"),
        ("soon", "60"),
        ("Thu, 01 Jan 1970 00:00:00 GMT", "1"),
        ("Wed Mar 10 12:00:10 2027", "10"),
    ],
)
def test_429_or_503_from_view_gets_valid_retry_after(
    send_request, status, view_retry_after, expected
):
    query = "" if view_retry_after is None else f"?retry_after={view_retry_after}"
    assert send_request(f"/status/{status}/{query}")["Retry-After"] == expected


@pytest.mark.parametrize(
    ("when", "form", "expected"),
    [
        (1.2, "", "2"),
        (-5, "", "1"),
        (timedelta(minutes=2), "seconds", "120"),
        (NOON + timedelta(seconds=30), "", "30"),
        (NOON.replace(tzinfo=None, minute=1), "", "60"),
        (30, "date", "Wed, 10 Mar 2027 12:00:31 GMT"),
        (NOON - timedelta(days=1), " Date", "Wed, 10 Mar 2027 12:00:01 GMT"),
    ],
)
def test_set_retry_after_accepts_seconds_timedelta_and_datetime(clock, when, form, expected):
    assert set_retry_after(HttpResponseRedirect("/"), when, form=form)["Retry-After"] == expected


@pytest.mark.parametrize(("when", "form"), [(float("nan"), ""), (1, "minutes")])
def test_set_retry_after_rejects_invalid_arguments(when, form):
    with pytest.raises(ValueError, match="not"):
        set_retry_after(HttpResponse(), when, form=form)


def test_quota_headers_are_added_if_view_replaced_headers_with_dict(send_request, set_urlpatterns):
    def respond_with_plain_headers(request):
        response = HttpResponse()
        response.headers = {"Content-Type": "text/plain"}
        return response

    set_urlpatterns(path("a/", respond_with_plain_headers))
    create_rate_limit("2/h")
    assert send_request()["X-RateLimit-Remaining"] == "1"
