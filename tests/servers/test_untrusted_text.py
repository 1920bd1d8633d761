"""Text that a client controls is stored in PostgreSQL and displayed safely."""

from tests.harness.admin_client import DASHBOARD_PATH, AdminClient
from tests.harness.app_servers import Gunicorn
from tests.harness.http_client import send_http_request
from tests.harness.processes import wait_until
from tests.servers.backends import POSTGRES_DEFAULT

RULE_NAME = "=1+1<img src=x>"
# A username comes from the project's own authentication, so it can contain anything.
REFUSE_USER_WITH_INVALID_NAME = r"""
from django.contrib.auth import get_user_model
from ra_django import limits
user = get_user_model()(pk="\0" * 5000, username="=\0\ud800<i>" * 1000)
assert [limits.take("code", user).allowed for _ in range(2)] == [True, False]
"""


def test_nul_bytes_markup_and_formulas_are_logged_and_escaped(create_site, start_app_server):
    site = create_site(POSTGRES_DEFAULT)
    site.create_rate_limit("1/h", name=RULE_NAME, key="post:username")
    site.create_rate_limit("1/h", name="code", key="code")
    server = start_app_server(site, Gunicorn())
    request_options = {
        "path": "/reset/%00<b>=1+1/?%00",
        "method": "POST",
        "headers": {
            "Content-Type": "application/x-www-form-urlencoded",
            "X-Forwarded-For": "<b>" * 1700,
        },
        "body": "username=%00<script>=1%2B1" + "x" * 5000,
    }
    assert send_http_request(server.port, **request_options).status == 200
    assert send_http_request(server.port, **request_options).status == 429
    site.run_python(REFUSE_USER_WITH_INVALID_NAME)
    wait_until(lambda: site.get_refusal_count() == 2)

    with AdminClient(server) as admin:
        page = admin.get(f"{DASHBOARD_PATH}?user=%00").text
        csv_export = admin.get(f"{DASHBOARD_PATH}export/").text
    assert "=1+1&lt;img src=x&gt;" in page
    assert "<img src=x>" not in page
    assert "<i>" not in page
    assert "\0" not in page
    assert "\0" not in csv_export
    assert f",'{RULE_NAME}," in csv_export
    assert ",=" not in csv_export
