"""Behaviour that all rule types share in the admin: states, errors, warnings and copying."""

import re

import pytest

from ra_django.models import MaintenanceWindow, RateLimit
from tests.admin.helpers import (
    LIMITS_URL,
    OVERRIDES_URL,
    WINDOW_FORM_DATA,
    WINDOWS_URL,
    get_change_url,
    get_initial_form_data,
    post_and_get_messages,
)
from tests.harness.in_process import NOON, create_rate_limit, create_window


def test_changelists_show_state_of_each_rule(admin_client):
    def get_badge_states(url):
        return re.findall(r'ra-badge ra-([^"]*)', admin_client.get(url).text)

    create_window(name="a")
    create_window(name="b", starts_at=NOON.replace(year=2030))
    create_window(name="c", ends_at=NOON)
    create_window(name="d", enabled=False)
    create_rate_limit(observe_only=True)
    invalid_limit = RateLimit.objects.create(name="z", rate="5/<b>")
    assert get_badge_states(WINDOWS_URL) == ["active", "scheduled", "ended", "off"]
    assert get_badge_states(LIMITS_URL) == ["observing", "broken"]
    assert "5/&lt;b&gt;” is not a rate" in admin_client.get(get_change_url(invalid_limit)).text


def test_save_as_new_numbers_copies_and_omits_bypass_link(admin_client):
    window = create_window(paths="/a/", bypass_nonce="a" * 32)
    limit = create_rate_limit()
    for rule in (window, limit):
        url = get_change_url(rule)
        for _ in range(2):
            admin_client.post(url, get_initial_form_data(admin_client, url) | {"_saveasnew": ""})
        names = list(type(rule).objects.values_list("name", flat=True))
        assert names == [rule.name, f"{rule.name} (2)", f"{rule.name} (3)"]
    assert MaintenanceWindow.objects.exclude(bypass_nonce="").count() == 1


@pytest.mark.parametrize(
    ("changelist_url", "invalid_data", "expected_error"),
    [
        (LIMITS_URL, {"rate": ""}, "required"),
        (
            WINDOWS_URL,
            {
                "starts_at_0": "2031-01-01",
                "starts_at_1": "3:00",
                "ends_at_0": "2030-01-01",
                "ends_at_1": "3:00",
            },
            "after the start",
        ),
        (
            WINDOWS_URL,
            {"ends_at_0": "9999-12-31", "ends_at_1": "23:59", "time_zone": "Pacific/Honolulu"},
            "2000 to 2999",
        ),
        (
            WINDOWS_URL,
            {"starts_at_0": "0001-01-01", "starts_at_1": "0:00", "time_zone": "Asia/Tokyo"},
            "2000 to 2999",
        ),
        (WINDOWS_URL, {"ends_at_0": "2030-01-01"}, "Give a time too, such as 23:30"),
        (WINDOWS_URL, {"ends_at_0": "2030-01-01 23:30", "ends_at_1": "x"}, "like 2030-12-31"),
        (
            WINDOWS_URL,
            {"repeat_from": "half past", "repeat_until": "3:00"},
            "like 23:30 or 11:30 PM",
        ),
    ],
)
@pytest.mark.parametrize("enabled_data", [{}, {"enabled": "on"}], ids=["disabled", "enabled"])
def test_invalid_input_shows_error_in_add_change_and_summary_views(
    admin_client, changelist_url, invalid_data, expected_error, enabled_data
):
    create_rule = create_rate_limit if changelist_url == LIMITS_URL else create_window
    rule = create_rule(enabled=False)
    form_data = {"name": "new", "key": "ip", "spread": 0} | invalid_data | enabled_data
    summary_url = f"{changelist_url}describe/?pk={rule.pk}"
    for url in (changelist_url + "add/", get_change_url(rule), summary_url):
        html = admin_client.post(url, form_data).text
        assert expected_error in html
        # The summary, which precedes the links, must not describe an invalid rule as active.
        assert not re.search(r"\bNow\b", html.partition("ra-links")[0])


@pytest.mark.parametrize(
    ("changelist_url", "form_data", "expected_warning"),
    [
        (WINDOWS_URL, {"ends_at_0": "2020-01-01", "ends_at_1": "3:00"}, "its state is: Ended"),
        (
            WINDOWS_URL,
            {"paths": "/a/", "except_paths": "/hoooks/"},
            "No URL on this site is “/hoooks/”",
        ),
        (LIMITS_URL, {"rate": "1/m", "key": "ip", "paths": "/logn/"}, "No URL on this site"),
        (
            OVERRIDES_URL,
            {
                "kind": "ip",
                "client": "192.0.2.7",
                "action": "block",
                "expires_at_0": "2020-01-01",
                "expires_at_1": "3:00",
            },
            "Ended",
        ),
    ],
)
def test_saving_ineffective_rule_shows_warning(
    admin_client, changelist_url, form_data, expected_warning
):
    add_url = changelist_url + "add/"
    messages = post_and_get_messages(admin_client, add_url, WINDOW_FORM_DATA | form_data)
    assert expected_warning in messages
