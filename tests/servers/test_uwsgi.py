"""uWSGI, which forks its workers from C after it has loaded the application."""

import json
import re
import time

import pytest

from tests.harness.app_servers import Uwsgi, wait_for_rule_propagation
from tests.harness.http_client import count_admitted, get_duration, send_concurrent_requests
from tests.harness.processes import wait_until


@pytest.mark.parametrize(
    "config", [Uwsgi(workers=4), Uwsgi(workers=4, options=("--threads=4",))], ids=str
)
def test_rules_apply_in_workers_forked_after_a_warm_up_request(site, start_app_server, config):
    site.create_rate_limit("30/h", paths="/a/")
    server = start_app_server(site, config)
    responses = []
    for _ in range(25):
        responses += send_concurrent_requests(server.port, 8, threads=8)
        time.sleep(0.08)
    assert count_admitted(responses) == 30
    assert max(map(get_duration, responses)) < 1

    site.run_command("maintenance", "on")
    wait_for_rule_propagation()
    assert server.get_statuses(40, "/b/") == [503] * 40
    wait_until(lambda: site.get_refusal_count() == 210)
    assert "WARNING ra_django" not in server.read_log()


@pytest.mark.parametrize("process_type", ["mule", "spooler"])
def test_limits_and_windows_apply_in_background_processes(
    site, start_app_server, tmp_path, process_type
):
    result_path = tmp_path / "result.json"
    site.settings["JOB_RESULT_PATH"] = str(result_path)
    site.create_rate_limit("2/h", name="SMS", key="code")
    site.run_command("maintenance", "on")
    option = "--mule" if process_type == "mule" else f"--spooler={tmp_path / 'jobs'}"
    server = start_app_server(site, Uwsgi(module="tests.site.uwsgi_jobs", options=(option,)))

    server.get(f"/{process_type}/")
    wait_until(result_path.exists)

    result = json.loads(result_path.read_text())
    assert result["allowed"] == [True, True, False, False, False]
    assert result["is_in_maintenance"]


def test_warning_is_logged_when_threads_are_disabled(site, start_app_server):
    server = start_app_server(site, Uwsgi(module="tests.site.uwsgi_without_threads"))
    server.get()
    assert re.search(r"WARNING ra_django .*threads", server.read_log())
