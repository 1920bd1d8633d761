"""Exempting a client, blocking it, or giving it a different rate with a ClientOverride."""

from datetime import timedelta

import pytest
from django.utils import timezone

from ra_django.http.key_hashing import hash_api_key
from ra_django.models import ClientOverride
from tests.harness.in_process import CLIENT_IP, create_rate_limit, wsgi_only


def create_override(client=CLIENT_IP, **fields):
    override = ClientOverride(client=client, **fields)
    override.full_clean()
    override.save()


def test_network_exemption_applies_to_direct_clients_until_it_expires(send_request, clock):
    create_rate_limit("2/h")
    create_override(client="192.0.2.0/28", expires_at=timezone.now() + timedelta(minutes=1))
    assert send_request.repeat(4) == [200] * 4
    assert send_request.repeat(3, remote_addr="192.0.2.16") == [200, 200, 429]
    proxied_statuses = send_request.repeat(3, remote_addr="10.0.0.1", forwarded_for="192.0.2.5")
    assert proxied_statuses == [200, 200, 429]
    clock.shift(60)
    assert send_request.repeat(3) == [200, 200, 429]


def test_rate_override_applies_to_its_limit_only_and_keeps_usage(send_request):
    limit = create_rate_limit("2/h", paths="/a/")
    create_rate_limit("2/h", name="other", paths="/b/")
    send_request("/a/")
    create_override(action="rate", rate="3/h", limit=limit)
    assert send_request.repeat(3, "/a/") == [200, 200, 429]
    assert send_request.repeat(3, "/b/") == [200, 200, 429]


def test_block_returns_403_without_retry_after_except_in_admin(send_request):
    create_override(action="block")
    response = send_request(remote_addr="10.0.0.1", forwarded_for=CLIENT_IP)
    assert response.status_code == 403
    assert "Retry-After" not in response
    assert send_request("/admin/login/").status_code == 200
    assert send_request(remote_addr="192.0.2.2").status_code == 200


def test_overrides_apply_to_api_keys_and_users(send_request, admin_user):
    create_rate_limit("2/h", key="header:Authorization")
    create_override(client=hash_api_key("gold")[0])
    create_override(client=hash_api_key("stolen")[0], action="block")
    assert send_request.repeat(3, headers={"Authorization": "Bearer gold"}) == [200] * 3
    assert send_request(headers={"Authorization": "bearer  stolen"}).status_code == 403

    create_override(client=f"user:{admin_user.pk}", action="rate", rate="1/h")
    send_request.client.force_login(admin_user)
    assert send_request.repeat(2) == [200, 429]


@pytest.mark.parametrize("override_rate", ["1/h", "1/d", "1/h, 1/d"])
def test_stricter_override_keeps_address_rate(send_request, override_rate):
    create_rate_limit("2/h", key="header:X-Key", address_rate="3/h")
    create_override(action="rate", rate=override_rate)
    statuses = [send_request(headers={"X-Key": key}).status_code for key in "aabcd"]
    assert statuses == [200, 429, 200, 200, 429]


@pytest.mark.parametrize(("key", "expected_status"), [("ip", 429), ("all", 503)])
def test_stricter_override_does_not_reset_usage(send_request, key, expected_status):
    create_rate_limit("2/m", key=key)
    assert send_request.repeat(2) == [200, 200]
    create_override(action="rate", rate="2/h")
    assert send_request().status_code == expected_status


@pytest.mark.parametrize(
    ("override_rate", "expected_allowed_count"),
    [("5/2s", 12), ("1/10s", 6), ("10/s, 9/h", 9), ("10/s", 60), ("30/m", 30)],
)
@wsgi_only
def test_override_is_compared_with_rate_of_nearest_period(
    send_request, clock, override_rate, expected_allowed_count
):
    create_rate_limit("10/s, 12/h")
    create_override(action="rate", rate=override_rate)
    statuses = []
    for _ in range(60):
        clock.shift(0.99)
        statuses.append(send_request().status_code)
    assert statuses.count(200) == expected_allowed_count


def test_lowering_one_rate_keeps_other_rates(send_request, clock):
    create_rate_limit("3/m, 3/h")
    create_override(action="rate", rate="2/m")
    assert send_request.repeat(3) == [200, 200, 429]
    clock.shift(60)
    assert send_request.repeat(2) == [200, 429]


def test_higher_override_for_ip_replaces_address_rate(send_request):
    create_rate_limit("1/h", key="header:X-Key", address_rate="2/h")
    create_override(action="rate", rate="4/h")
    assert send_request.repeat(5, headers={"X-Key": "a"}) == [200] * 4 + [429]


@pytest.mark.parametrize("is_limit_specific", [False, True])
def test_observe_only_limit_does_not_enforce_api_key_block(send_request, is_limit_specific):
    limit = create_rate_limit(key="header:X-Key", observe_only=True)
    create_override(
        client=hash_api_key("stolen")[0], action="block", limit=limit if is_limit_specific else None
    )
    assert send_request.repeat(3, headers={"X-Key": "stolen"}) == [200] * 3
