"""The paths that stay reachable under a site-wide rule: admin, static files and health checks."""

import pytest
from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.urls import path, re_path

from tests.harness.in_process import create_rate_limit, create_window
from tests.site import views


def create_admin_site_using_login_url():
    """Return an AdminSite that redirects to LOGIN_URL, as single sign-on setups do."""
    site = admin.AdminSite(name="wrapped")
    site.login = login_required(site.login)
    return site


def test_logged_out_and_rate_limited_operator_can_log_in_and_end_window(client, admin_user):
    create_rate_limit("1/h")
    assert [client.get("/a/").status_code for _ in range(2)] == [200, 429]
    window = create_window()
    assert client.get("/static/admin/css/base.css").status_code not in (429, 503)
    client.post("/back-office/login/", {"username": "admin", "password": "password"})
    client.post("/back-office/ra_django/throttledrequest/do/end/", {"pk": window.pk})
    assert client.get("/a/", REMOTE_ADDR="192.0.2.9").status_code == 200


@pytest.mark.parametrize("pattern", ["/admin/login/", "/Admin/*", "name:admin:login"])
def test_limit_applies_to_exempt_path_only_if_it_names_it(send_request, pattern):
    create_rate_limit("1/h", name="broad", paths="/*\n/a*")
    create_rate_limit("2/h", paths=pattern)
    assert send_request.repeat(3, "/admin/login/") == [200, 200, 429]


def test_limit_on_admin_does_not_apply_to_ra_django_pages(admin_client):
    create_rate_limit("1/h", paths="/admin/*")
    assert [admin_client.get("/admin/").status_code for _ in range(2)] == [200, 429]
    assert admin_client.get("/admin/ra_django/ratelimit/").status_code == 200


def test_admin_or_static_url_at_root_does_not_exempt_whole_site(
    send_request, set_urlpatterns, settings
):
    settings.STATIC_URL = "/"
    settings.MEDIA_URL = "/media/"
    set_urlpatterns(path("a/", views.respond_ok), path("", admin.site.urls))
    create_window()
    assert send_request("/a/").status_code == 503
    assert send_request("/nothing/").status_code == 503
    assert send_request("/login/").status_code == 200
    assert send_request("/admin/css/base.css").status_code != 503


def test_path_similar_to_exempt_path_is_not_exempt(send_request, set_urlpatterns):
    set_urlpatterns(re_path("", views.respond_ok))
    create_window()
    assert send_request("/healthz").status_code == 200
    assert send_request("/healthz/").status_code == 200
    assert send_request("/HEALTHZ").status_code == 503
    assert send_request("/healthz/x").status_code == 503
    assert send_request("/healthzz").status_code == 503


def test_login_url_is_exempt_from_windows_only_if_admin_uses_it(send_request, set_urlpatterns):
    create_window()
    assert send_request("/login/").status_code == 503
    site = create_admin_site_using_login_url()
    set_urlpatterns(path("login/", views.respond_ok), path("admin/", site.urls))
    create_rate_limit("2/h")
    assert send_request.repeat(3, "/login/") == [200, 200, 429]


def test_paths_under_login_url_are_exempt_except_registration(send_request, set_urlpatterns):
    site = create_admin_site_using_login_url()
    set_urlpatterns(path("admin/", site.urls), re_path("", views.respond_ok))
    create_window()
    assert send_request("/login/code/").status_code == 200
    assert send_request("/login/sign-up/").status_code == 503
    assert send_request("/login/register/").status_code == 503
    assert send_request("/logins/").status_code == 503


def test_health_check_uses_neither_store_nor_database(
    send_request, monkeypatch, django_assert_num_queries
):
    create_window()
    create_rate_limit()
    monkeypatch.delattr("ra_django.stores.sliding_window.consume_quota")
    with django_assert_num_queries(0):
        assert send_request("/healthz").status_code == 200


@pytest.mark.parametrize("static_url", ["https://cdn.example.com/api/", "/api/"])
def test_only_static_files_are_exempt_under_static_url(
    send_request, set_urlpatterns, settings, tmp_path, static_url
):
    (tmp_path / "collected.1f.css").write_text("a{}")
    settings.STATIC_URL = static_url
    settings.STATIC_ROOT = tmp_path
    set_urlpatterns(re_path(r"^api/(?!.*\.css$)", views.respond_ok))
    create_window()
    assert send_request("/api/x/").status_code == 503
    assert send_request("/api/x.json").status_code == 503
    assert send_request("/api/admin/").status_code == 503
    assert send_request("/api/x/../admin/css/base.css").status_code == 503
    assert send_request("/api/.%00").status_code == 503
    assert send_request("/api/admin/css/base.css").status_code != 503
    assert send_request("/api/collected.1f.css").status_code != 503


def test_also_open_setting_adds_to_default_exempt_paths(send_request, set_urlpatterns, settings):
    set_urlpatterns(re_path("", views.respond_ok))
    settings.RA_DJANGO = {"ALSO_OPEN": ["/hooks/*"]}
    create_window()
    assert send_request("/metrics").status_code == 200
    assert send_request("/healthz").status_code == 200
    assert send_request("/hooks/pay/").status_code == 200
    assert send_request("/a/").status_code == 503
