"""The two ways to start: the wheel in a new project, and the demo."""

import re
import subprocess
import sys
from dataclasses import dataclass

from tests.harness.app_servers import Gunicorn
from tests.harness.http_client import send_http_request
from tests.harness.processes import Server
from tests.harness.sites import ROOT, NewProject, get_base_environment
from tests.servers import scenarios

MINIMAL_SETTINGS = """
INSTALLED_APPS += ["ra_django"]
MIDDLEWARE += ["ra_django.middleware.RetryAfterMiddleware"]
"""


def install_wheel(target_directory):
    def run_module(*arguments):
        command = [sys.executable, "-m", *map(str, arguments)]
        subprocess.run(command, check=True, cwd=target_directory, env=get_base_environment())

    run_module("build", "--wheel", "--no-isolation", "--outdir", target_directory, ROOT)
    (wheel_path,) = target_directory.glob("*.whl")
    run_module(
        "pip", "install", "--no-deps", "--no-index", "--target", target_directory, wheel_path
    )


def test_wheel_works_in_a_new_project(tmp_path, start_app_server):
    install_wheel(tmp_path)
    assert (tmp_path / "ra_django/static/ra_django/assets/console.css").exists()
    assert (tmp_path / "ra_django/locale/zh_Hans/LC_MESSAGES/django.mo").exists()
    site = NewProject(tmp_path, settings_code=MINIMAL_SETTINGS, python_path=tmp_path).migrate()
    assert site.run_python("import ra_django; print(ra_django.__file__)").startswith(str(tmp_path))

    site.create_operator()
    server = start_app_server(site, Gunicorn(workers=4))
    scenarios.assert_limit_is_exact_and_refusals_are_logged(server, "/a/")
    scenarios.assert_window_closes_every_worker_and_ends_on_time(server, "/")
    scenarios.assert_client_is_admitted_after_retry_after(server, "/wait/")


@dataclass(frozen=True)
class ProbeAttempt:
    elapsed_seconds: int
    status: int


class DemoServer(Server):
    cwd = ROOT

    def __init__(self):
        super().__init__()
        data_directory = str(self.directory)
        self.env = get_base_environment() | {"DEMO_DATA": data_directory, "TMPDIR": data_directory}

    def build_command(self):
        return [sys.executable, "manage.py", "demo", "--port", self.port]

    def get_status(self, path):
        return send_http_request(self.port, path).status

    def run_probe(self, path):
        command = [sys.executable, "manage.py", "probe", f"http://127.0.0.1:{self.port}{path}"]
        output = subprocess.check_output(command, cwd=self.cwd, env=self.env, text=True)
        return [
            ProbeAttempt(round(float(line.partition("s")[0])), int(line.split()[1]))
            for line in output.splitlines()
        ]


def test_demo_serves_answers_probes_and_keeps_its_data_across_a_restart(start_server):
    demo = start_server(DemoServer())
    assert "Fire a burst" in send_http_request(demo.port, "/").text
    assert [demo.get_status("/api/orders/1/") for _ in range(11)] == [200] * 10 + [429]

    assert demo.run_probe("/flaky/") == [
        ProbeAttempt(elapsed_seconds=0, status=503),
        ProbeAttempt(elapsed_seconds=1, status=503),
        ProbeAttempt(elapsed_seconds=2, status=200),
    ]
    assert demo.run_probe("/flaky/?wait=3") == [
        ProbeAttempt(elapsed_seconds=0, status=503),
        ProbeAttempt(elapsed_seconds=3, status=503),
        ProbeAttempt(elapsed_seconds=6, status=200),
    ]
    last_attempt = demo.run_probe("/flaky/?form=date&wait=3")[-1]
    assert last_attempt.status == 200
    # It is 5 if the clock's second changed between Retry-After and Date being set.
    assert last_attempt.elapsed_seconds in (5, 6)

    demo.stop()
    demo.start()
    assert demo.get_status("/api/orders/1/") == 429
    first_password, second_password = re.findall(r"operator / (\S+)", demo.read_log())
    assert first_password == second_password
