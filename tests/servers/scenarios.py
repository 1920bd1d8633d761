"""End-to-end scenarios that run against both the checkout and the wheel."""

import time
from collections import Counter
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from tests.harness.admin_client import AdminClient
from tests.harness.app_servers import wait_for_rule_propagation


def sleep_until(timestamp):
    time.sleep(max(0, timestamp - time.time()))


def sleep_for_retry_after(response):
    retry_after = response.headers["Retry-After"]
    if retry_after.isdigit():
        time.sleep(int(retry_after))
    else:
        sleep_until(parsedate_to_datetime(retry_after).timestamp())


def assert_limit_is_exact_and_refusals_are_logged(server, path):
    with AdminClient(server) as admin:
        admin.add_rule("ratelimit", name="exact", rate="100/h", key="ip", paths=path)
    wait_for_rule_propagation()
    status_counts = Counter(server.get_statuses(600, path))
    assert status_counts.total() == 600
    assert status_counts[429] == 500
    time.sleep(2)
    assert server.site.get_saved_refusal_count() == 500
    assert server.site.get_refusal_count() == 500


def assert_window_closes_every_worker_and_ends_on_time(server, path):
    open_statuses = server.get_statuses(40, path)
    with AdminClient(server) as admin:
        ends_at = datetime.fromtimestamp(int(time.time()) + 5, UTC)
        admin.add_rule(
            "maintenancewindow",
            name="now",
            spread=0,
            confirm="on",
            ends_at_0=ends_at.date(),
            ends_at_1=ends_at.time(),
        )
    wait_for_rule_propagation()
    assert server.get_statuses(40, path) == [503] * 40
    sleep_until(ends_at.timestamp() - 0.5)
    assert server.get(path).status == 503
    sleep_until(ends_at.timestamp())
    assert server.get_statuses(40, path) == open_statuses


def assert_client_is_admitted_after_retry_after(server, path_prefix):
    paths_by_form = {form: path_prefix + form for form in ("seconds", "date")}
    with AdminClient(server) as admin:
        for form, path in paths_by_form.items():
            admin.add_rule(
                "ratelimit", name=form, rate="1/2s", key="ip", paths=path, retry_after_form=form
            )
    wait_for_rule_propagation()
    for form, path in paths_by_form.items():
        admitted_status = server.get(path).status
        refusal = server.get(path)
        assert refusal.status == 429
        assert refusal.headers["Retry-After"].isdigit() == (form == "seconds")
        sleep_for_retry_after(refusal)
        assert server.get(path).status == admitted_status
