"""A project's own tests stay isolated and quiet with ra_django installed."""

import threading

from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from ra_django.models import MaintenanceWindow, RateLimit
from tests.harness.in_process import create_rate_limit, create_window, get_refusal_count


def test_requests_without_rules_make_no_query_and_start_no_thread(
    client, db, django_assert_num_queries
):
    initial_threads = set(threading.enumerate())
    with django_assert_num_queries(0):
        assert [client.get("/decorated/").status_code for _ in range(3)] == [200, 200, 429]
    assert set(threading.enumerate()) <= initial_threads


class QuotaIsolationMixin:
    """Both tests exhaust the same quota, so the second one fails if counters leak."""

    def test_quota_starts_full(self):
        self.prepare_rules()
        assert [self.client.get("/a/").status_code for _ in range(3)] == [200, 200, 429]
        assert get_refusal_count() == 1

    test_quota_starts_full_again = test_quota_starts_full

    def prepare_rules(self):
        RateLimit.objects.bulk_create([RateLimit(pk=1, name="limit", rate="2/h")])


class TestInTestCase(QuotaIsolationMixin, TestCase):
    pass


class TestInTransactionTestCase(QuotaIsolationMixin, TransactionTestCase):
    pass


class TestWithSetUpTestData(QuotaIsolationMixin, TestCase):
    @classmethod
    def setUpTestData(cls):
        create_rate_limit("2/h")
        create_window(paths="/b/")

    def prepare_rules(self):
        MaintenanceWindow.objects.update(enabled=False)
        assert self.client.get("/b/", REMOTE_ADDR="192.0.2.9").status_code == 200


class TestWithoutDatabase(SimpleTestCase):
    def test_rules_from_other_tests_do_not_apply(self):
        assert [self.client.get("/a/").status_code for _ in range(3)] == [200] * 3


def test_rule_stops_applying_when_its_transaction_is_rolled_back(send_request):
    with transaction.atomic():
        create_window()
        assert send_request().status_code == 503
        transaction.set_rollback(True)
    assert send_request().status_code == 200


def test_change_in_raw_sql_applies_after_one_second(send_request, clock):
    create_window()
    assert send_request().status_code == 503
    with connection.cursor() as cursor:
        cursor.execute("DELETE FROM ra_django_maintenancewindow")
    clock.shift(1)
    assert send_request().status_code == 200
