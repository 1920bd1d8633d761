"""Finding out why a client is refused, and unblocking it."""

import pytest
from django.contrib.admin.models import LogEntry
from django.core.management import CommandError

from ra_django.models import ClientOverride, ThrottledRequest
from tests.admin.helpers import DASHBOARD_URL, run_action
from tests.harness.in_process import (
    CLIENT_IP,
    build_host_options,
    create_rate_limit,
    get_refusal_count,
    run_command,
)

API_KEY_HEADERS = {"X-Key": "SECRET"}


@pytest.fixture
def search_client(admin_client):
    """A function that submits the dashboard's search box and returns the resulting page."""

    def submit_search(query):
        return admin_client.post(DASHBOARD_URL + "search/", {"q": query}, follow=True)

    return submit_search


def get_refusal_causes(page):
    return [cause.text for cause in page.context["causes"]]


def count_listed_refusals(page):
    return sum(event.row.count for event in page.context["recent_refusals"])


def test_search_by_user_finds_refusals_by_user_ip_and_login_limit(
    sign_in_guard, send_request, admin_client, search_client, django_user_model
):
    ann = django_user_model.objects.create_user("ann", email="ann@example.com")
    create_rate_limit("5/h", name="members", key="user", address_rate="1/h", paths="/a/")
    create_rate_limit("1/h", name="Login", key="account")
    credentials = '{"username": "Ánn", "password": "x"}'
    send_request.repeat(2, "/sign-in/bare/", method="POST", data=credentials)
    send_request.client.force_login(ann)
    send_request.repeat(3)

    page = search_client(" “ANN@example.com” ")
    assert page.context["title"] == "ann"
    assert count_listed_refusals(page) == 3
    assert get_refusal_causes(page) == [
        "account ann has used up 1/h under “Login”, for another 1 hour.",
        f"{CLIENT_IP} has used up 1/h under “members”, for another 1 hour.",
    ]
    assert "1 of 5/h" in page.text

    message = run_action(
        admin_client, "unblock", from_page=page, client=page.context["profile"].lookup_id
    )
    assert message.startswith(f"Unblocked ann. Still refused. {CLIENT_IP} has used up")
    message = run_action(admin_client, "unblock", from_page=page, client=f"ip:{CLIENT_IP}")
    assert message == f"Unblocked {CLIENT_IP}."
    assert send_request().status_code == 200
    assert LogEntry.objects.count() == 3


def test_search_for_user_refused_by_ip_suggests_asking_for_address(
    send_request, search_client, django_user_model
):
    send_request.client.force_login(django_user_model.objects.create_user("ann"))
    create_rate_limit("1/h")
    send_request.repeat(2)
    assert "Ask them for their address" in search_client("ann").text
    assert "Nobody was found" in search_client("nobody").text


def test_search_by_api_key_finds_address_rate_refusals_and_hides_key(send_request, search_client):
    create_rate_limit("5/h", key="header:X-Key", address_rate="1/h")
    send_request.repeat(3, headers=API_KEY_HEADERS)
    page = search_client("X-Key: SECRET")
    assert count_listed_refusals(page) == 2
    assert len(get_refusal_causes(page)) == 1
    assert "SECRET" not in page.text
    redirect_url, _ = page.redirect_chain[0]
    assert "SECRET" not in redirect_url


def test_event_rows_are_capped_when_one_ip_sends_many_api_keys(send_request):
    create_rate_limit("5/h", key="header:X-Key", address_rate="1/h")
    for index in range(300):
        send_request(headers={"X-Key": str(index)})
    assert ThrottledRequest.objects.count() == 201
    assert get_refusal_count() == 299


@pytest.mark.parametrize(
    ("network", "expected_count"),
    [
        ("192.0.2.0/24", 2),
        ("192.0.2.128/25", 1),
        ("192.0.0.0/12", 3),
        ("2001:db8::/32", 1),
        ("::/0", 1),
    ],
)
def test_search_by_network_finds_refusals_of_its_addresses(
    send_request, search_client, network, expected_count
):
    create_rate_limit("1/h")
    for address in ("192.0.2.1", "192.0.2.200", "192.0.20.1", "2001:db8:0:1::5"):
        send_request.repeat(2, remote_addr=address)
    assert count_listed_refusals(search_client(network)) == expected_count


def test_unblock_resets_only_the_given_client(send_request, admin_client):
    create_rate_limit("1/h", key="header:X-Key")
    assert send_request.repeat(2, headers=API_KEY_HEADERS) == [200, 429]
    assert send_request.repeat(2) == [200, 429]

    client_key = ThrottledRequest.objects.get(client__startswith="key:").client
    hash_prefix = client_key.removeprefix("key:")[:8]
    message = run_action(admin_client, "unblock", client=client_key)
    assert message == f"Unblocked key {hash_prefix}…."
    assert send_request(headers=API_KEY_HEADERS).status_code == 200
    assert send_request().status_code == 429


def test_block_override_is_shown_as_cause_and_removed_by_lift_action(
    send_request, admin_client, search_client
):
    block = ClientOverride.objects.create(client="ip:192.0.2.0/24", action="block", note="Scraper")
    assert len(get_refusal_causes(search_client("192.0.0.0/16"))) == 1
    assert send_request.repeat(2) == [403, 403]
    assert get_refusal_count() == 2
    page = search_client(CLIENT_IP)
    assert get_refusal_causes(page) == ["192.0.2.0/24 is blocked from the whole site."]
    assert count_listed_refusals(page) == 2

    message = run_action(admin_client, "unblock", from_page=page, client=f"ip:{CLIENT_IP}")
    assert "Unblocked" not in message
    assert "Still refused. 192.0.2.0/24 is blocked" in message

    # `seen` is the version of the override that the page displayed.
    assert "had changed" in run_action(admin_client, "lift", from_page=page, pk=block.pk, seen="0")
    run_action(admin_client, "lift", from_page=page, pk=block.pk, seen=block.get_version())
    assert send_request().status_code == 200
    assert get_refusal_causes(search_client(CLIENT_IP)) == []


def test_penalty_and_exhausted_network_quota_are_shown_as_causes(send_request, search_client):
    create_rate_limit("1/m", name="Scanners", penalty="2h", paths="/b/")
    create_rate_limit("1/h", name="Networks", key="network", paths="/a/")
    send_request.repeat(2, "/b/")
    send_request(remote_addr="192.0.2.99")
    assert get_refusal_causes(search_client(CLIENT_IP)) == [
        f"{CLIENT_IP} has a penalty under “Scanners”, for another 2 hours.",
        "192.0.2.0/24 has used up 1/h under “Networks”, for another 1 hour.",
    ]

    exemption = ClientOverride.objects.create(client=f"ip:{CLIENT_IP}")
    assert get_refusal_causes(search_client(f"{CLIENT_IP}.")) == []
    assert send_request().status_code == 200
    exemption.delete()

    output = run_command("limits", "unblock", CLIENT_IP)
    assert "To lift that: limits unblock ip:192.0.2.0/24" in output
    assert "Unblocked 192.0.2.0/24" in run_command("limits", "unblock", "ip:192.0.2.0/24")


def test_unblock_command_accepts_host_and_rejects_unknown_client(send_request, settings):
    settings.USE_X_FORWARDED_HOST = True
    create_rate_limit("1/h", key="host")
    send_request.repeat(2, **build_host_options("b.test"))
    with pytest.raises(CommandError, match="no address or user"):
        run_command("limits", "unblock", "alcie")
    assert "Unblocked b.test" in run_command("limits", "unblock", "B.test")


@pytest.mark.parametrize(
    "client_id", ["ip:", "user:x", "<b>", "a,b,,", "ip:1 + user:", "key:", "ip:9/9", "all"]
)
def test_client_page_renders_and_escapes_malformed_id(admin_client, client_id):
    create_rate_limit(key="user+ip")
    page = admin_client.get(DASHBOARD_URL + "client/", {"id": client_id})
    assert page.status_code == 200
    assert "<b>" not in page.text


@pytest.mark.parametrize("blocked_client", ["192.0.2.0", "192.0.2.9", "192.0.2.0/28"])
def test_block_is_not_shown_for_other_address_in_same_network(db, search_client, blocked_client):
    create_rate_limit("5/h", key="network")
    ClientOverride.objects.create(client=blocked_client, action="block")
    page = search_client("192.0.2.200")
    assert get_refusal_causes(page) == []
    assert page.context["overrides"] == []

    blocked_address = blocked_client.partition("/")[0]
    for query in (blocked_address, "192.0.2.0/24"):
        page = search_client(query)
        assert get_refusal_causes(page) == [f"{blocked_client} is blocked from the whole site."]
        override_labels = [str(entry.override) for entry in page.context["overrides"]]
        assert override_labels == [f"{blocked_client}: Blocked"]


@pytest.mark.parametrize(
    ("ra_django_settings", "expected_statuses", "is_override_ignored"),
    [({}, [200, 429], True), ({"TRUSTED_PROXIES": ["127.0.0.1"]}, [200, 200], False)],
)
def test_client_page_explains_that_higher_rate_for_forwarded_ip_needs_trusted_proxies(
    client, admin_client, settings, ra_django_settings, expected_statuses, is_override_ignored
):
    settings.RA_DJANGO = ra_django_settings
    create_rate_limit("1/h")
    ClientOverride.objects.create(client="192.0.2.5", action="rate", rate="50/h")
    statuses = [client.get("/a/", HTTP_X_FORWARDED_FOR="192.0.2.5").status_code for _ in range(2)]
    assert statuses == expected_statuses

    url = DASHBOARD_URL + "client/?id=ip:192.0.2.5"
    page = admin_client.get(url, HTTP_X_FORWARDED_FOR="192.0.2.1")
    assert bool(get_refusal_causes(page)) == is_override_ignored
    assert ("TRUSTED_PROXIES" in page.text) == is_override_ignored
