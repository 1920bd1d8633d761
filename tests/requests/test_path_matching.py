"""Selecting requests with a rule's `paths`, `except_paths` and `methods`."""

import pytest
from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.urls import path, re_path
from django.utils.translation import gettext_lazy

from ra_django.models import RateLimit
from tests.harness.in_process import create_rate_limit, create_window
from tests.site import views


@pytest.mark.parametrize(
    ("patterns", "urls"),
    [
        ("/login/", ["/login/", "/%6Cogin/", "/login/?next=1"]),
        ("/LOGIN", ["/login/"] * 3),
        ("/orders/<id>/", ["/orders/1/", "/orders/2/", "/orders/001/"]),
        ("/orders/1/", ["/orders/1/", "/orders/01/", "/orders/001/"]),
        ("/loose/", ["/loose/", "/x/loose/", "/loose/y"]),
        ("/things/", ["/things/", "/things.json", "/things.json/"]),
        ("name:api:order", ["/api/orders/1/", "/api/orders/2/", "/api/orders/03/"]),
        ("name:api:*", ["/api/orders/1/"] * 3),
        ("/a/\n/b/", ["/a/", "/b/", "/a/"]),
        ("/api/*\n/api/x/", ["/api/x/"] * 3),
    ],
)
def test_all_urls_that_resolve_to_matched_view_share_a_quota(send_request, patterns, urls):
    create_rate_limit("2/h", paths=patterns)
    assert [send_request(url).status_code for url in urls] == [200, 200, 429]
    assert send_request("/").status_code == 200


def test_except_paths_and_methods_restrict_a_rule(send_request):
    create_rate_limit("1/h", except_paths="/b/", methods="get")
    assert send_request.repeat(2, "/b/") == [200, 200]
    assert send_request.repeat(2, method="POST") == [200, 200]
    # HEAD counts as GET.
    assert send_request(method="HEAD").status_code == 200
    assert send_request(method="GET").status_code == 429


def test_patterns_match_under_language_prefixes(send_request, set_urlpatterns):
    set_urlpatterns(
        *i18n_patterns(path("login/", views.respond_ok), path("admin/", admin.site.urls))
    )
    create_rate_limit("2/h", paths="/login/")
    assert send_request("/en/login/").status_code == 200
    assert send_request("/de/login/").status_code == 200
    assert send_request("/fr/login/").status_code == 429

    create_window()
    assert send_request("/de/login/", remote_addr="192.0.2.2").status_code == 503
    assert send_request("/de/admin/login/").status_code == 200


@pytest.mark.parametrize("pattern", ["/a/", "/shop/a/"])
def test_patterns_match_with_or_without_script_name(client, db, pattern):
    def get_status(url):
        return client.get(url, SCRIPT_NAME="/shop").status_code

    create_rate_limit("2/h", paths=pattern)
    assert [get_status("/a/") for _ in range(3)] == [200, 200, 429]

    create_window()
    assert get_status("/b/") == 503
    assert get_status("/healthz") == 200
    assert get_status("/admin/login/") == 200


def test_rule_for_one_url_of_catch_all_route_matches_only_that_url(send_request, set_urlpatterns):
    set_urlpatterns(re_path(r"^.*$", views.respond_ok))
    create_window(paths="/checkout/\n/")
    assert send_request("/checkout/").status_code == 503
    assert send_request("/").status_code == 503
    assert send_request("/about/").status_code == 200


def test_invalid_rules_are_skipped_and_valid_ones_apply(send_request):
    RateLimit.objects.create(name="bad rate", rate="5/month")
    RateLimit.objects.create(name="bad key", rate="1/h", key="os.system")
    RateLimit.objects.create(name="bad path", rate="1/h", paths="^/a/$")
    create_rate_limit("2/h")
    assert send_request.repeat(3) == [200, 200, 429]


@pytest.mark.parametrize("url", ["/%00", "/%ff%fe", "/" + "a/" * 3000, "/a/%0a", "/a.b.", "/./../"])
def test_malformed_path_is_counted(send_request, url):
    create_rate_limit("1/h", paths="/*\n*a*a*a*a*b\nname:x")
    assert send_request.repeat(2, url) == [404, 429]


def test_translated_route_is_resolved_per_language(send_request, set_urlpatterns):
    # Django's German catalogue translates "Home" as "Start".
    set_urlpatterns(path(gettext_lazy("Home"), views.respond_ok, name="home"))
    create_rate_limit("2/h", paths="name:home")
    assert send_request("/Start").status_code == 404
    assert send_request.repeat(3, "/Start", headers={"Accept-Language": "de"}) == [200, 200, 429]


def test_urlconf_is_not_traversed_when_there_are_no_rules(send_request, monkeypatch):
    monkeypatch.setattr("ra_django.http.urlconf.iter_routes", None)
    assert send_request().status_code == 200
