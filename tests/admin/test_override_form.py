"""Blocking or exempting one client, or changing its rate, in the admin."""

import pytest
from django.contrib.admin.models import LogEntry
from django.core import serializers

from ra_django.http.key_hashing import hash_api_key
from ra_django.models import ClientOverride
from tests.admin.helpers import (
    OVERRIDES_URL,
    get_change_url,
    get_form,
    get_initial_form_data,
    post_and_get_messages,
)
from tests.harness.in_process import NOON, create_rate_limit

ADD_URL = OVERRIDES_URL + "add/"


@pytest.mark.parametrize(
    ("limit_key", "client_kind", "client_input", "request_options"),
    [
        ("ip", "ip", " 127.0.0.9/24 ", {}),
        ("ip", "user", "ADMIN", {}),
        ("header:X-Key", "key", "X-Key: Bearer SECRET", {"headers": {"X-Key": "SECRET"}}),
        ("get:key", "field", "SECRET", {"data": {"key": "secret"}}),
    ],
)
def test_client_input_is_normalized_and_api_key_is_not_stored(
    admin_client, limit_key, client_kind, client_input, request_options
):
    create_rate_limit(key=limit_key)
    form_data = {"kind": client_kind, "client": client_input, "action": "block", "confirm": "on"}
    admin_client.post(ADD_URL, form_data)
    assert admin_client.get("/a/", **request_options).status_code == 403
    override = ClientOverride.objects.get()
    assert "SECRET" not in serializers.serialize("json", [override, *LogEntry.objects.all()])

    # Submitting the client as the form displays it must not change the client.
    url = get_change_url(override)
    initial = get_form(admin_client.get(url)).initial
    form_data = {"kind": initial["kind"], "client": initial["client"], "action": "exempt"}
    admin_client.post(url, form_data)
    assert ClientOverride.objects.get(action="exempt").client == override.client
    assert "Every limit" in admin_client.get(OVERRIDES_URL).text


@pytest.mark.parametrize(
    ("invalid_data", "expected_error"),
    [
        ({"client": "nonsense"}, "not an address"),
        ({"kind": "user", "client": "ghost"}, "No single user"),
        ({"action": "rate"}, "Give a rate"),
        ({"client": "192.0.2.7"}, "already has an override"),
    ],
)
def test_invalid_override_shows_error(admin_client, invalid_data, expected_error):
    ClientOverride.objects.create(client="ip:192.0.2.7")
    form_data = {"kind": "ip", "client": "192.0.2.1", "action": "exempt"} | invalid_data
    assert expected_error in admin_client.post(ADD_URL, form_data).text


@pytest.mark.parametrize(
    ("client_kind", "client_input"), [("ip", "127.0.0.0/8"), ("user", "admin")]
)
def test_blocking_own_ip_or_user_requires_confirmation(admin_client, client_kind, client_input):
    form_data = {"kind": client_kind, "client": client_input, "action": "block"}
    assert "This blocks you too" in admin_client.post(ADD_URL, form_data).text
    assert admin_client.post(ADD_URL, form_data | {"confirm": "on"}).status_code == 302
    assert admin_client.get("/a/").status_code == 403
    assert admin_client.get(OVERRIDES_URL).status_code == 200


def test_action_has_no_default_and_prefilled_block_expires_after_one_day(admin_client):
    url = ADD_URL + "?client=ip:203.0.113.9"
    assert "required" in admin_client.post(url, get_initial_form_data(admin_client, url)).text
    admin_client.post(url, get_initial_form_data(admin_client, url + "&action=block"))
    assert ClientOverride.objects.get(action="block").expires_at.day == NOON.day + 1


def test_api_key_override_requires_limit_keyed_by_api_key(admin_client):
    ip_limit = create_rate_limit(name="addresses", paths="/b/")
    form_data = {"kind": "key", "client": "SECRET", "action": "rate", "rate": "1000/m"}
    assert "would do nothing" in admin_client.post(ADD_URL, form_data).text

    create_rate_limit("1/m", key="header:X-Key", address_rate="2/m", paths="/a/")
    assert "would do nothing" in admin_client.post(ADD_URL, form_data | {"limit": ip_limit.pk}).text

    messages = post_and_get_messages(admin_client, ADD_URL, form_data)
    assert "only where a limit reads this kind of client: limit." in messages
    for _ in range(9):
        assert admin_client.get("/a/", headers={"X-Key": "SECRET"}).status_code == 200


def test_search_finds_override_without_putting_query_in_url(admin_client, admin_user):
    user_override = ClientOverride.objects.create(client=f"user:{admin_user.pk}", note="about user")
    ClientOverride.objects.create(client=hash_api_key("SECRET")[0], note="about key")
    ClientOverride.objects.create(client="ip:192.0.2.0/24", note="about a network")
    ClientOverride.objects.create(client="2001:db8::1", note="about an address")
    expected_label_by_query = {
        "ADMIN": "admin",
        "SECRET": "key ",
        "192.0.2.77": "192.0.2.0/24",
        "2001:db8::/32": "db8::1",
        "About KEY": "key ",
    }
    for query, expected_label in expected_label_by_query.items():
        page = admin_client.post(OVERRIDES_URL + "search/", {"q": query}, follow=True)
        (override,) = page.context["cl"].result_list
        assert expected_label in str(override)
        redirect_url, _ = page.redirect_chain[0]
        assert query not in redirect_url
    assert "admin: Exempt" in admin_client.get(get_change_url(user_override)).text


def test_exemption_inside_blocked_network_warns_that_block_takes_precedence(admin_client):
    ClientOverride.objects.create(client="ip:192.0.2.0/24", action="block")
    form_data = {"kind": "ip", "client": "192.0.2.4", "action": "exempt"}
    messages = post_and_get_messages(admin_client, ADD_URL, form_data)
    assert "A block wins over this: “192.0.2.0/24" in messages


@pytest.mark.parametrize("network", ["192.0.2.0/24", "2001:db8::/32"])
def test_override_created_without_ip_prefix_is_listed_and_editable(admin_client, network):
    override = ClientOverride.objects.create(client=network)
    assert f">{network}</a>" in admin_client.get(OVERRIDES_URL).text
    form = get_form(admin_client.get(get_change_url(override)))
    assert form.initial["kind"] == "ip"
    assert form.initial["client"] == network


def test_a_user_who_does_not_exist_cannot_be_blocked(admin_client):
    form_data = {"kind": "user", "client": "user:999", "action": "block"}
    response = admin_client.post("/admin/ra_django/clientoverride/add/", form_data)
    assert "client" in response.context["adminform"].form.errors
    assert not ClientOverride.objects.exists()
