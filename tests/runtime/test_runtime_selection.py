"""Which runtime a process gets. Most tests use a subprocess, to leave the test environment."""

import json
import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from ra_django.runtime.factory import get_runtime

PROJECT_DIRECTORY = Path(__file__).parents[2]

# Each kind of runtime has its own class of rule source.
TEST_RUNTIME = "_TestRuleSource"
MEMORY_DATABASE_RUNTIME = "_MemoryDatabaseRuleSource"
PREFORK_RUNTIME = "EmptyRuleSource"
WORKER_RUNTIME = "RulePoller"

SCRIPT_PREAMBLE = """
import json, sys, threading, types

import django
from django.core.management import call_command
from django.test import Client

django.setup()

from ra_django.models import RateLimit, ThrottledRequest
from ra_django.runtime.factory import get_runtime

def get_runtime_kind():
    return type(get_runtime().rule_source).__name__

def install_fake_uwsgi(*, worker_id=0, mule_id=0, is_spooler=False):
    sys.modules["uwsgi"] = types.SimpleNamespace(
        has_threads=True,
        worker_id=lambda: worker_id,
        mule_id=lambda: mule_id,
        i_am_the_spooler=lambda: is_spooler,
    )

result = {}
"""


@pytest.fixture
def run_script(tmp_path):
    """A function that runs `source` in a new process, and returns the script's `result` dict."""

    def run_script(source, *, is_database_in_memory=False):
        database_name = ":memory:" if is_database_in_memory else str(tmp_path / "site.sqlite3")
        site_settings = {
            "DATABASES": {
                "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database_name}
            },
            "RA_DJANGO": {"STORE": f"file://{tmp_path}"},
        }
        environment = {
            **os.environ,
            "DJANGO_SETTINGS_MODULE": "tests.site.settings",
            "TEST_SITE": json.dumps(site_settings),
        }
        script = f"{SCRIPT_PREAMBLE}\n{dedent(source)}\nprint(json.dumps(result))"
        process = subprocess.run(
            [sys.executable, "-c", script],
            cwd=PROJECT_DIRECTORY,
            env=environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert process.returncode == 0, process.stderr
        assert " ra_django " not in process.stderr  # the logger's name
        return json.loads(process.stdout)

    return run_script


def test_the_test_environment_gets_the_test_runtime():
    assert type(get_runtime().rule_source).__name__ == TEST_RUNTIME


def test_importing_test_utilities_or_sending_locmem_email_does_not_select_the_test_runtime(
    run_script,
):
    result = run_script("""
        import django.test.utils
        from django.core import mail

        mail.send_mail("subject", "body", "from@example.com", ["to@example.com"])
        result["outbox_size"] = len(mail.outbox)
        result["kind"] = get_runtime_kind()
        result["is_reused"] = get_runtime() is get_runtime()
    """)
    assert result["outbox_size"] == 1
    assert result["kind"] == WORKER_RUNTIME
    assert result["is_reused"]


def test_with_an_in_memory_database_a_saved_limit_is_enforced_and_logged(run_script):
    source = """
        call_command("migrate", run_syncdb=True, verbosity=0)
        RateLimit.objects.create(name="hourly", rate="1/h")
        result["statuses"] = [Client().get("/a/").status_code for _ in range(2)]
        result["log_rows"] = list(ThrottledRequest.objects.values("rule", "status", "count"))
        result["kind"] = get_runtime_kind()
        result["thread_count"] = threading.active_count()
    """
    result = run_script(source, is_database_in_memory=True)
    assert result["kind"] == MEMORY_DATABASE_RUNTIME
    assert result["statuses"] == [200, 429]
    assert result["log_rows"] == [{"rule": "hourly", "status": 429, "count": 1}]
    assert result["thread_count"] == 1


def test_an_in_memory_database_without_tables_logs_no_failure(run_script):
    source = """
        result["admitted_status"] = Client().get("/a/").status_code
        result["view_refusal_status"] = Client().get("/status/429/").status_code
    """
    result = run_script(source, is_database_in_memory=True)
    assert result["admitted_status"] == 200
    assert result["view_refusal_status"] == 429


@pytest.mark.parametrize(
    ("uwsgi_arguments", "expected_kind"),
    [
        pytest.param({}, PREFORK_RUNTIME, id="master"),
        pytest.param({"worker_id": 1}, WORKER_RUNTIME, id="worker"),
        pytest.param({"mule_id": 1}, WORKER_RUNTIME, id="mule"),
        pytest.param({"is_spooler": True}, WORKER_RUNTIME, id="spooler"),
    ],
)
def test_under_uwsgi_only_the_master_gets_the_prefork_runtime(
    run_script, uwsgi_arguments, expected_kind
):
    result = run_script(f"""
        install_fake_uwsgi(**{uwsgi_arguments!r})
        result["kind"] = get_runtime_kind()
    """)
    assert result["kind"] == expected_kind


def test_a_warm_up_request_before_the_fork_starts_no_thread_and_creates_no_file(
    run_script, tmp_path
):
    result = run_script("""
        install_fake_uwsgi()
        result["status"] = Client().get("/a/").status_code
        result["thread_count"] = threading.active_count()
    """)
    assert result["status"] == 200
    assert result["thread_count"] == 1
    assert list(tmp_path.iterdir()) == []


def test_the_first_uwsgi_process_gets_the_worker_runtime_once_it_becomes_a_worker(run_script):
    result = run_script("""
        install_fake_uwsgi()
        result["kind_before"] = get_runtime_kind()
        install_fake_uwsgi(worker_id=1)
        result["kind_after"] = get_runtime_kind()
    """)
    assert result["kind_before"] == PREFORK_RUNTIME
    assert result["kind_after"] == WORKER_RUNTIME
