"""Choosing which requests share a quota with a rate limit's `key`."""

import pytest

from ra_django.models import ClientOverride
from tests.harness.in_process import (
    RequestSender,
    build_host_options,
    create_rate_limit,
    run_command,
)

HOST_A = build_host_options("a.test")
HOST_B = build_host_options("b.test")
OTHER_IP = {"remote_addr": "192.0.2.9"}


@pytest.mark.usefixtures("forwarded_host")
@pytest.mark.parametrize(
    ("key", "first_request", "same_client_request", "other_client_request"),
    [
        ("network", {}, {"remote_addr": "192.0.2.250"}, {"remote_addr": "192.0.3.1"}),
        (
            "network",
            {"remote_addr": "2001:db8:1::"},
            {"remote_addr": "2001:db8:1:f::"},
            {"remote_addr": "2001:db8:2::"},
        ),
        ("host", HOST_A, build_host_options("A.test:80") | OTHER_IP, HOST_B),
        ("url:id", {"path": "/orders/1/"}, {"path": "/api/orders/01/"}, {"path": "/orders/2/"}),
        ("url:id", {}, {"path": "/b/"}, OTHER_IP),
        ("ip + Host", HOST_A, HOST_A, HOST_B),
        ("host+user", HOST_A, HOST_A, HOST_A | OTHER_IP),
    ],
)
def test_key_determines_which_requests_share_a_quota(
    send_request, key, first_request, same_client_request, other_client_request
):
    create_rate_limit("1/h", key=key)
    assert send_request(**first_request).status_code == 200
    assert send_request(**same_client_request).status_code == 429
    assert send_request(**other_client_request).status_code == 200


@pytest.mark.usefixtures("forwarded_host")
def test_composite_key_can_be_unblocked_and_overridden_by_one_component(send_request, ann):
    create_rate_limit("1/h", key="user+host")
    send_request.client.force_login(ann)
    assert send_request.repeat(2, **HOST_A) == [200, 429]
    run_command("limits", "unblock", "ann")
    assert send_request.repeat(2, **HOST_A) == [200, 429]
    ClientOverride.objects.create(client="host:a.test")
    assert send_request(**HOST_A).status_code == 200


@pytest.mark.parametrize("key", ["user", "user_or_ip", "header:X-Key", "get:k", "post:k"])
def test_missing_key_value_falls_back_to_ip(send_request, key):
    create_rate_limit("2/h", key=key)
    assert send_request.repeat(3, method="POST") == [200, 200, 429]
    assert send_request(method="POST", remote_addr="192.0.2.2").status_code == 200


def test_header_key_has_quota_per_value_and_address_rate_per_ip(send_request):
    create_rate_limit("2/h", key="header:X-Key", address_rate="3/h")
    assert send_request.repeat(3, headers={"X-Key": "a"}) == [200, 200, 429]
    assert send_request(headers={"X-Key": "a"}, remote_addr="192.0.2.2").status_code == 429
    assert send_request(headers={"X-Key": "A"}).status_code == 200
    assert send_request(headers={"X-Key": "b"}).status_code == 429


def test_oversized_key_value_falls_back_to_ip(send_request):
    create_rate_limit("2/h", key="header:X-Key")
    responses = [send_request(headers={"X-Key": letter * 9000}) for letter in "abc"]
    assert [response.status_code for response in responses] == [200, 200, 429]


def test_custom_key_function_is_used_and_falls_back_to_ip_if_it_raises(send_request, settings):
    settings.RA_DJANGO = {"KEYS": {"tenant": lambda group, request: request.GET["tenant"]}}
    create_rate_limit("2/h", key="Tenant")
    assert send_request.repeat(3, "/a/?tenant=1") == [200, 200, 429]
    assert send_request("/a/?tenant=2").status_code == 200
    assert send_request.repeat(3, "/a/") == [200, 200, 429]


def test_custom_key_takes_precedence_over_builtin_key_of_same_name(db, settings):
    settings.RA_DJANGO = {"KEYS": {"account": lambda group, request: request.GET["id"]}}
    create_rate_limit("1/h", key="account")
    send_request = RequestSender("wsgi")
    assert send_request("/a/?id=1").status_code == 200
    assert send_request("/a/?id=2").status_code == 200
    assert send_request("/a/?id=1").status_code == 429
