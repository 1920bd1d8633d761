"""Creating rate limits in the admin: presets, the live summary and its warnings."""

import re

import pytest

from ra_django.admin.limits import PRESETS
from ra_django.models import RateLimit
from tests.admin.helpers import LIMITS_URL, get_form

ADD_URL = LIMITS_URL + "add/"
# Returns the live summary that is displayed beside the unsaved form.
SUMMARY_URL = LIMITS_URL + "describe/"


def test_summary_describes_limit_without_saving_it(admin_client):
    form_data = {"rate": "10/s, 100 per hour", "key": "all", "paths": "api/*", "methods": "post"}
    html = admin_client.post(SUMMARY_URL, form_data).text
    assert "Everybody together may send POST requests to /api/*" in html
    assert "More get 503 and a wait of up to 1 hour." in html
    assert "write 30d" in admin_client.post(SUMMARY_URL, form_data | {"rate": "5/year"}).text
    assert not RateLimit.objects.exists()


@pytest.mark.parametrize("preset", PRESETS)
def test_preset_can_be_saved_unedited(sign_in_guard, admin_client, preset):
    form = get_form(admin_client.get(f"{ADD_URL}?preset={preset}"))
    admin_client.post(ADD_URL, {field.name: field.value() or "" for field in form})
    assert RateLimit.objects.get().rate == PRESETS[preset]["rate"]


def test_summary_warns_about_patterns_that_match_no_route(admin_client):
    matching_patterns = ["/A", "/api/*", "/orders/7/*", "*.json", "name:api:order"]
    unmatched_patterns = ["/api/", "/nowhere/*", "admin:login", "name:api:nope", "name:nope:*"]
    paths = "\n".join(matching_patterns + unmatched_patterns)
    summary = admin_client.post(SUMMARY_URL, {"rate": "1/m", "key": "ip", "paths": paths})
    quoted_patterns = [
        re.search("“(.*?)”", warning)[1] for warning in summary.context["summary"].alerts
    ]
    assert quoted_patterns == [
        "/api/",
        "/nowhere/*",
        "/admin:login",
        "name:api:nope",
        "name:nope:*",
    ]


def test_summary_describes_conditions_penalties_and_spoofable_exemptions(admin_client):
    form_data = {
        "rate": "1/m",
        "key": "url:nope",
        "penalty": "15m, 1h",
        "counts": "failures",
        "when": "host: *.acme.com",
        "unless": "header:X-Pass: yes\nstaff",
    }
    html = admin_client.post(SUMMARY_URL, form_data).text
    assert "only when the host is *.acme.com." in html
    assert "not apply if the header x-pass is yes, or if the user is staff." in html
    assert "refused for 15 minutes, then 1 hour." in html
    assert "may get 4xx" in html
    assert "anybody can lift this rule" in html
    assert "No route here has an argument named “nope”" in html


@pytest.mark.parametrize(
    ("paths", "expects_warning"), [("", False), ("/orders/*", False), ("/reset/*", True)]
)
def test_summary_warns_if_no_matched_route_has_url_key_argument(
    admin_client, paths, expects_warning
):
    html = admin_client.post(SUMMARY_URL, {"rate": "1/m", "key": "url:id", "paths": paths}).text
    assert ("counts by address" in html) == expects_warning


def test_only_fieldsets_with_default_values_are_collapsed(admin_client):
    def get_collapsed_states(url):
        fieldsets = admin_client.get(url).context["adminform"]
        return [fieldset.is_collapsible for fieldset in fieldsets]

    crawlers_preset_url = ADD_URL + "?preset=crawlers"
    assert get_collapsed_states(ADD_URL) == [False, True, True, True, True, True]
    assert get_collapsed_states(crawlers_preset_url) == [False, True, True, True, False, True]
