"""Running alongside CORS, caching, login-required, WhiteNoise, DRF throttles and htmx."""

import pytest

from ra_django.models import ThrottledRequest
from tests.harness.in_process import create_rate_limit, create_window, get_refusal_count

LOGIN_REQUIRED_MIDDLEWARE = "django.contrib.auth.middleware.LoginRequiredMiddleware"


@pytest.mark.parametrize("configured_headers", [[], ["X-Custom"]])
def test_cors_exposes_retry_after_and_configured_headers(
    send_request, settings, configured_headers
):
    settings.MIDDLEWARE = ["corsheaders.middleware.CorsMiddleware", *settings.MIDDLEWARE]
    settings.CORS_ALLOW_ALL_ORIGINS = True
    settings.CORS_EXPOSE_HEADERS = configured_headers
    create_window()
    response = send_request(headers={"Origin": "https://app.example"})
    assert response.status_code == 503
    assert response["Access-Control-Allow-Origin"] == "*"
    exposed_headers = set(response["Access-Control-Expose-Headers"].split(", "))
    assert exposed_headers >= {"Retry-After", *configured_headers}


def test_site_cache_stores_no_quota_headers_or_refusals(send_request, settings):
    settings.MIDDLEWARE = [
        "django.middleware.cache.UpdateCacheMiddleware",
        *settings.MIDDLEWARE,
        "django.middleware.cache.FetchFromCacheMiddleware",
    ]
    create_rate_limit("9/h")
    fresh_response = send_request("/a/")
    cached_response = send_request("/a/", remote_addr="192.0.2.2")
    assert "Age" in cached_response
    assert "X-RateLimit-Remaining" not in fresh_response
    assert "X-RateLimit-Remaining" not in cached_response

    window = create_window()
    assert send_request("/a/").status_code == 503
    assert send_request("/b/").status_code == 503
    window.delete()
    assert send_request("/a/").status_code == 200
    assert send_request("/b/").status_code == 200


def test_window_takes_precedence_over_login_required_redirect(send_request, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, LOGIN_REQUIRED_MIDDLEWARE]
    assert send_request("/a/").status_code == 302
    create_window()
    assert send_request("/a/").status_code == 503
    assert send_request("/admin/login/").status_code == 200


@pytest.mark.parametrize("page", ["throttledrequest/", "throttledrequest/try/", "ratelimit/add/"])
def test_login_required_redirects_admin_pages_to_admin_login(client, db, settings, page):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, LOGIN_REQUIRED_MIDDLEWARE]
    create_window()
    response = client.get(f"/back-office/ra_django/{page}", follow=True)
    assert response.status_code == 200
    assert response.request["PATH_INFO"] == "/back-office/login/"


def test_whitenoise_serves_static_files_during_window(client, db, settings, tmp_path):
    (tmp_path / "site.css").write_text("a{}")
    settings.STATIC_ROOT = tmp_path
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "whitenoise.middleware.WhiteNoiseMiddleware"]
    create_window()
    assert b"".join(client.get("/static/site.css").streaming_content) == b"a{}"


def test_streaming_response_gets_quota_headers_and_is_not_consumed(client, db):
    create_rate_limit("2/h")
    response = client.get("/stream/")
    assert response["X-RateLimit-Remaining"] == "1"
    assert list(response.streaming_content) == [b"one", b"two"]


def test_drf_throttle_refusals_are_recorded(send_request):
    assert send_request.repeat(2, "/drf/throttled/") == [200, 200]
    assert send_request("/drf/throttled/")["Retry-After"] == "60"
    assert get_refusal_count() == 1
    assert ThrottledRequest.objects.get().rule == "DRF throttle"


def test_boosted_htmx_get_is_redirected_to_maintenance_page(send_request):
    create_window()
    boosted = {"HX-Request": "true", "HX-Boosted": "true"}
    assert send_request("/a/?page=2", headers=boosted)["HX-Redirect"] == "/a/?page=2"
    assert not send_request("/%2Fevil.example/", headers=boosted)["HX-Redirect"].startswith("//")
    assert "HX-Redirect" not in send_request(method="POST", headers=boosted)
    assert "HX-Redirect" not in send_request(headers={"HX-Request": "true"})


def test_middleware_listed_twice_counts_request_once(send_request, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "ra_django.middleware.RetryAfterMiddleware"]
    create_rate_limit("2/h")
    assert send_request.repeat(3) == [200, 200, 429]
    assert get_refusal_count() == 1
