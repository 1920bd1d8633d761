"""Checking which rules apply to a request on the "Try a request" page."""

import re

from ra_django.models import ClientOverride
from tests.admin.helpers import DASHBOARD_URL, DEFAULT_SITE_DASHBOARD_URL
from tests.harness.in_process import create_rate_limit, create_window


def simulate_get(client, path, *, dashboard_url=DASHBOARD_URL, is_proxied=False, **form_data):
    """Submit the simulator's form and return the HTML.

    With `is_proxied`, the operator's own request has an X-Forwarded-For header.
    """
    headers = {"X-Forwarded-For": "192.0.2.8"} if is_proxied else {}
    form_data |= {"method": "GET", "path": path}
    return client.post(dashboard_url + "try/", form_data, headers=headers).text


def test_simulation_reports_quota_without_consuming_it(admin_client, send_request):
    url = "https://example.com/a/#top"
    create_rate_limit("2/h", paths="/a/", key="header:X-Key")
    send_request(headers={"X-Key": "k"})
    for _ in range(3):
        assert "1 left of 2/h" in simulate_get(admin_client, url, key="k")

    send_request(headers={"X-Key": "k"})
    html = simulate_get(admin_client, url, key="k", is_proxied=True)
    assert "Refused with 429" in html
    assert "Retry-After: 3600" in html
    assert "192.0.2.8</strong> Taken from X-Forwarded" in html
    assert "No rule covers" in simulate_get(admin_client, "b", key="k")


def test_simulation_matches_real_request_and_flags_view_level_limits(admin_client, send_request):
    def simulate_request(path, **form_data):
        return simulate_get(admin_client, path, is_proxied=True, **form_data)

    assert "Goes through" in simulate_request("/a/")
    for path in ("/decorated/", "/class/", "/stacked-class/", "/drf/decorated/"):
        assert re.search("(?s)May go through.*@ratelimit", simulate_request(path))
    assert "DRF throttle" in simulate_request("/drf/throttled/")

    create_window(allowed_addresses="203.0.113.7")
    assert send_request(remote_addr="10.0.0.1", forwarded_for="203.0.113.7").status_code == 503
    html = simulate_request("/a/", address="203.0.113.7")
    assert re.search("(?s)Refused with 503.*TRUSTED_PROXIES is set", html)

    ClientOverride.objects.create(client="ip:203.0.113.0/24", action="block")
    assert "An override blocks 203.0.113.0/24." in simulate_request("/a/", address="203.0.113.7")


def test_simulation_evaluates_host_query_and_header_conditions(admin_client):
    def simulate_request(url, headers=""):
        return simulate_get(
            admin_client, url, dashboard_url=DEFAULT_SITE_DASHBOARD_URL, headers=headers
        )

    create_window(when="host: acme.test\nget:do: export", unless="header:X-Pass: yes")
    assert "Refused with 503" in simulate_request("https://acme.test/a/?do=export")
    assert "Applies only when the host is acme.test." in simulate_request("/a/?do=export")
    html = simulate_request("https://acme.test/?do=export", headers="x-pass: YES")
    assert "Lifted, because the header" in html
