"""Limiting each user, whether a session, DRF or Django Ninja authenticates the request."""

import pytest
from rest_framework.test import APIClient

from ra_django.models import ClientOverride, ThrottledRequest
from tests.harness.in_process import create_rate_limit, create_token_headers


def test_session_user_has_one_quota_across_ips(send_request, admin_user):
    create_rate_limit("2/h", key="user")
    assert send_request.repeat(3) == [200, 200, 429]
    send_request.client.force_login(admin_user)
    responses = [send_request(remote_addr=f"192.0.2.{index}") for index in range(3)]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert ThrottledRequest.objects.filter(username="admin", client=f"user:{admin_user.pk}")


@pytest.mark.parametrize(("path", "scheme"), [("/drf/token/", "Token"), ("/ninja/me", "Bearer")])
def test_token_users_have_separate_quotas_and_invalid_tokens_share_one(
    send_request, django_user_model, path, scheme
):
    create_rate_limit("2/h", key="user")
    for username in ("ann", "bob"):
        headers = create_token_headers(django_user_model.objects.create_user(username), scheme)
        assert send_request.repeat(3, path, headers=headers) == [200, 200, 429]
    responses = [
        send_request(path, headers={"Authorization": f"{scheme} guess{index}"})
        for index in range(3)
    ]
    assert [response.status_code for response in responses] == [401, 401, 429]


def test_drf_view_can_read_body_after_middleware_authenticates(send_request, admin_user):
    create_rate_limit(key="user")
    response = send_request(
        "/drf/token/",
        method="POST",
        headers=create_token_headers(admin_user),
        data='{"a": 1}',
        content_type="application/json",
    )
    assert response.json() == {"a": 1}


@pytest.mark.parametrize(
    ("fields", "anonymous_status", "member_status", "staff_status"),
    [
        ({"applies_to": "anonymous"}, 429, 200, 200),
        ({"applies_to": "signed_in"}, 200, 429, 429),
        ({"exempt_staff": True}, 429, 429, 200),
    ],
)
def test_applies_to_and_exempt_staff_select_users(
    send_request, django_user_model, ann, fields, anonymous_status, member_status, staff_status
):
    create_rate_limit("1/h", key="user", **fields)
    assert send_request.repeat(2) == [200, anonymous_status]
    send_request.client.force_login(ann)
    assert send_request.repeat(2) == [200, member_status]
    send_request.client.force_login(django_user_model.objects.create_user("bob", is_staff=True))
    assert send_request.repeat(2) == [200, staff_status]


def test_limit_by_ip_does_not_access_session(send_request, admin_user):
    create_rate_limit("2/h")
    send_request.client.force_login(admin_user)
    for _ in range(3):
        assert "Cookie" not in send_request()["Vary"]


def test_request_with_session_and_token_counts_for_user_that_view_authenticates(
    send_request, ann, django_user_model
):
    create_rate_limit("1/h", key="user")
    bob_headers = create_token_headers(django_user_model.objects.create_user("bob"))
    send_request.client.force_login(ann)
    # /drf/who/ prefers the session. /drf/token/ accepts only the token.
    assert send_request("/drf/who/", headers=bob_headers).json() == "ann"
    assert send_request("/drf/token/", headers=bob_headers).status_code == 200
    ClientOverride.objects.create(client=f"user:{ann.pk}", action="block")
    assert send_request("/drf/who/", headers=bob_headers).status_code == 403


def test_drf_authenticator_can_read_url_arguments(send_request, django_user_model):
    create_rate_limit("2/h", key="user")
    for username in ("ann", "bob"):
        django_user_model.objects.create_user(username)
        assert send_request.repeat(3, f"/drf/as/{username}/") == [200, 200, 429]


def test_force_authenticated_users_have_separate_quotas(db, django_user_model):
    create_rate_limit("2/h", key="user")
    client = APIClient()
    for username in ("ann", "bob"):
        client.force_authenticate(django_user_model.objects.create_user(username))
        assert [client.get("/drf/token/").status_code for _ in range(3)] == [200, 200, 429]
