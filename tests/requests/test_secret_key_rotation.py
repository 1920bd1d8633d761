"""Rotating SECRET_KEY, which salts the hashes of API keys."""

from ra_django.http.key_hashing import hash_api_key
from ra_django.models import ClientOverride
from tests.harness.in_process import create_rate_limit


def rotate_secret_key(settings):
    settings.SECRET_KEY_FALLBACKS = [settings.SECRET_KEY]
    settings.SECRET_KEY = "new"


def test_usage_is_kept_through_rotation_and_removal_of_fallback(send_request, settings):
    create_rate_limit("3/h", key="header:X-Key", address_rate="7/h")
    assert send_request.repeat(2, headers={"X-Key": "a"}) == [200, 200]

    rotate_secret_key(settings)
    assert send_request.repeat(2, headers={"X-Key": "a"}) == [200, 429]
    assert send_request.repeat(2, headers={"X-Key": "b"}) == [200, 200]

    settings.SECRET_KEY_FALLBACKS = []
    assert send_request.repeat(2, headers={"X-Key": "b"}) == [200, 429]


def test_api_key_override_is_reported_broken_once_its_secret_is_removed(
    send_request, settings, admin_user
):
    create_rate_limit(key="header:X-Key")
    old_block = ClientOverride.objects.create(client=hash_api_key("stolen")[0], action="block")
    rotate_secret_key(settings)
    new_block = ClientOverride.objects.create(client=hash_api_key("leaked")[0], action="block")
    assert send_request(headers={"X-Key": "stolen"}).status_code == 403
    assert send_request(headers={"X-Key": "leaked"}).status_code == 403

    settings.SECRET_KEY_FALLBACKS = []
    old_block.note = "Saving again must not hide the problem."
    old_block.save()
    assert old_block.get_state() == "broken"
    assert new_block.get_state() == "active"
    send_request.client.force_login(admin_user)
    assert "another SECRET_KEY" in send_request("/admin/ra_django/throttledrequest/").text
