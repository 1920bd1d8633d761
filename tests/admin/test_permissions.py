"""What staff with only view permissions can see and do."""

import re
from html import unescape

import pytest
from django.contrib.auth.models import Permission
from django.test import Client

from ra_django.models import ClientOverride, RateLimit
from tests.admin.helpers import DASHBOARD_URL, WINDOWS_URL, get_change_url
from tests.harness.in_process import NOON, create_window

pytestmark = pytest.mark.usefixtures("sample_traffic")


@pytest.fixture
def staff_user(sample_traffic, django_user_model):
    """A staff user with no permissions."""
    return django_user_model.objects.create_user("viewer", is_staff=True)


@pytest.fixture
def staff_client(staff_user):
    client = Client()
    client.force_login(staff_user)
    return client


def test_actions_require_change_permission_post_and_csrf_token(
    admin_client, staff_user, staff_client
):
    window = create_window(paths="/b/")
    override = ClientOverride.objects.create(client="ip:192.0.2.1")
    for page_path in ("", "export/", "try/"):
        assert staff_client.get(DASHBOARD_URL + page_path).status_code == 403

    staff_user.user_permissions.set(Permission.objects.filter(codename__startswith="view_"))
    html = staff_client.get(DASHBOARD_URL).text
    assert "keys" in html
    assert "/do/" not in html
    assert "Unblock" not in html
    for rule in (window, override, RateLimit.objects.first()):
        page = staff_client.get(get_change_url(rule))
        assert page.status_code == 200
        assert "bypass link" not in page.text

    actions = ["start", "extend", "end", "enforce", "unblock"]
    action_urls = [f"{DASHBOARD_URL}do/{action}/" for action in actions]
    action_urls.append(f"{WINDOWS_URL}{window.pk}/bypass/")
    for url in action_urls:
        assert staff_client.post(url, {"pk": window.pk}).status_code == 403
        assert "Nothing was done" in admin_client.get(url, follow=True).text

    admin_client.handler.enforce_csrf_checks = True
    for url in action_urls:
        assert admin_client.post(url, {"pk": window.pk}).status_code == 403


def test_dashboard_links_only_to_pages_that_user_may_view(staff_user, staff_client):
    create_window(paths="/b/")
    create_window(name="later", starts_at=NOON.replace(year=2030))
    RateLimit.objects.create(name="invalid", rate="lots")
    ClientOverride.objects.create(client="ip:192.0.2.1", action="block")
    staff_user.user_permissions.set(Permission.objects.filter(codename="view_throttledrequest"))
    for url in (DASHBOARD_URL, DASHBOARD_URL + "client/?id=ip:192.0.2.1"):
        html = staff_client.get(url).text
        links = set(re.findall(r'<a [^>]*href="(/back-office/[^"]*)"', html))
        assert {staff_client.get(unescape(link)).status_code for link in links} == {200}
