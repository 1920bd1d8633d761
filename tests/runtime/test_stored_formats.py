"""Bytes that earlier releases stored are still read, and only the current formats are written."""

import base64
import json
import os

import pytest

from ra_django.distribution.serialization import CURRENT_FORMAT, LEGACY_FORMAT
from ra_django.models import CommandEntry, MaintenanceWindow, ThrottledRequest
from tests.harness.in_process import create_window
from tests.runtime.helpers import drop_column_temporarily, simulate_database_outage

# A pending window "manual" on /a/, and a limit of 1/h on /b/.
FORMAT_1_HEAD = b"7.a637a1e5516a5b5e97b1e11c"
FORMAT_1_BODY = base64.b64decode(
    "eAGlUstuwjAQvPcropyhQIXaio/oD0TIWvCmSfFL9gZIEf/eXTcEqKpeGvkQj/cxs7MvD9ViUvCpTmWry1XhOmMm"
    "RenAIt9KC64DUzKCDjYGJYRihwwEoCZJzAxmOeC4xUBqhAWLSLFXUBNGVftoJVxwiynBe+7w5qlIsEdd9Ejylggi"
    "JQXEwQMbdPoeaLy5YRIRtPLO9JxRg0nCLmJAIFVHL02HOgPYOWrNFT0g7jT0WYsQoNai+vQu08uMgnTghOc5P4Mx"
    "/qCYZV3f9MsoagVaRxaHY7VNHyAl5bzbjgX9dgup9U7dzEEagf7oEkmVG/EjyFMYSJ/XV8PYu9GtxneRp8DIH25t"
    "/uOW1I5AWcli1sh1hzL3sg3fCrJ8dYkRzCI1Xo8DgRBMi0mRlzQJwCNa3pyfI/WbhHGPd85m5az+dNnMFf9yog1c"
    "bLmYPy2Xy9f58HHppk3koxCsql+eeb15DR9DX1hoHfHU2KXCu2I6zSu2Xp/P6y8xEPgt"
)

# One detail row, without the bracket that closes the file's array.
SPOOL_PREFIX = (
    b'[{"status": 429, "observed": false, "kind": "limit", "rule": "hourly", "endpoint": "/b/",'
    b' "start": 4102444800, "rate": "1/h", "client": "ip:192.0.2.1", "address": "192.0.2.1",'
    b' "username": "", "method": "GET", "id": 4611686018427387904, "count": 3,'
    b' "at": 4102444801.5, "retry_after": 60}'
)
SPOOL_0_1_0 = SPOOL_PREFIX + b"]"
SPOOL_0_2_0 = SPOOL_PREFIX + b', {"later": [{"rule_id": 5, "key": "user:7"}]}]'


def store_format_1_rules(host):
    host.embedded_store.set_values({"rules": FORMAT_1_BODY, "head": FORMAT_1_HEAD})


def recover_spool_file(host, scheduler, content):
    """Store `content` as a stopped worker's spool file, and let a new worker find it."""
    worker = host.start_worker()
    host.embedded_store.set_values({"worker": b"1"})  # creates the state directory
    host.state_directory.write_file(f"spool-{os.getpid()}-00000000.json", content)
    worker()
    scheduler.sleep(2)


def test_format_1_rules_apply_without_the_database(host):
    store_format_1_rules(host)
    with simulate_database_outage():
        worker = host.start_worker()
        assert worker("/a/").status_code == 503
        assert worker.repeat(2, path="/b/") == [200, 429]


def test_a_pending_window_in_format_1_is_saved_with_its_history(host, scheduler):
    store_format_1_rules(host)
    worker = host.start_worker()
    for _ in range(2):  # the first load only finds that the database's revision is older
        worker()
        scheduler.sleep(2)
    assert MaintenanceWindow.objects.get(hold=True).message == "Not saved yet"
    assert CommandEntry.objects.get().message == "manage.py maintenance on --hold"


def test_superseded_format_1_rules_are_invalidated(host):
    store_format_1_rules(host)
    worker = host.start_worker()
    worker()
    assert not host.embedded_store.get_values(LEGACY_FORMAT.head_key)[0]


def test_only_the_current_format_is_published(host):
    worker = host.start_worker()
    create_window()
    worker()
    assert host.embedded_store.get_values(CURRENT_FORMAT.body_key) != [None]
    assert host.embedded_store.get_values(LEGACY_FORMAT.body_key) == [None]


@pytest.mark.parametrize(
    ("content", "expected_rule_id", "expected_key"),
    [
        pytest.param(SPOOL_0_1_0, 0, "", id="0.1.0"),
        pytest.param(SPOOL_0_2_0, 5, "user:7", id="0.2.0"),
    ],
)
def test_an_earlier_spool_file_is_recovered(
    host, scheduler, content, expected_rule_id, expected_key
):
    recover_spool_file(host, scheduler, content)
    row = ThrottledRequest.objects.get()
    assert row.count == 3
    assert row.rule_id == expected_rule_id
    assert row.key == expected_key
    assert not host.list_spool_files()


def test_a_truncated_spool_file_is_deleted(host, scheduler):
    recover_spool_file(host, scheduler, SPOOL_PREFIX)
    assert not ThrottledRequest.objects.exists()
    assert not host.list_spool_files()


def test_log_rows_stay_in_the_spool_until_their_table_is_migrated(host, scheduler):
    worker = host.start_worker()
    window = create_window()
    with drop_column_temporarily(ThrottledRequest, field_name="method"):
        worker.repeat(2)
        scheduler.sleep(3)
        assert ThrottledRequest.objects.count() == 0
        [spool_file] = host.list_spool_files()
        assert {row["rule_id"] for row in json.loads(spool_file.read_bytes())} == {window.pk}
    scheduler.sleep(2)
    assert ThrottledRequest.objects.get().count == 2
    assert not host.list_spool_files()
