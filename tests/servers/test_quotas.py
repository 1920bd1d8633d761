"""Long-period quotas on real workers, in scheduled jobs and in Celery."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tests.harness.app_servers import AppServer, Gunicorn, Uvicorn
from tests.harness.http_client import get_remaining, get_retry_after
from tests.harness.processes import Server, wait_until
from tests.servers.backends import (
    MARIADB_ONLY,
    POSTGRES_DEFAULT,
    POSTGRES_ONLY,
    SQLITE_DEFAULT,
    SQLITE_REDIS,
)

CREATE_CUSTOMERS = """
from django.contrib.auth.models import Group
from rest_framework.authtoken.models import Token
from tests.site.models import Member
for name in ("free", "pro"):
    Token.objects.create(key=name, user=Member.objects.create_user(name))
Member.objects.get(username="pro").groups.add(Group.objects.create(name="Pro"))
"""
QUOTAS_BY_CUSTOMER = {"free": 50, "pro": 200}
COSTS_BY_ENDPOINT = {"light": 1, "heavy": 7, "broken": 3}
COUNT_SAVED_COUNTERS = "print(KeptCount.objects.exclude(changed=0).count())"
CELERY_TASKS = """
import django
from celery import Celery
django.setup()
from ra_django import limits
app = Celery(broker="{url}", backend="{url}")
@app.task
def send_sms():
    return limits.take("SMS", "1").allowed
"""


@dataclass(frozen=True)
class ApiCall:
    customer: str
    endpoint: str = "light"

    def send_to(self, server):
        return server.get(f"/drf/priced/{self.endpoint}/", Authorization=f"Token {self.customer}")


def count_retries_until_admitted(server, call):
    retry_count = 0
    while (response := call.send_to(server)).status == 429:
        time.sleep(get_retry_after(response))
        retry_count += 1
    return retry_count


@pytest.mark.parametrize(
    "backends", [SQLITE_DEFAULT, SQLITE_REDIS, POSTGRES_ONLY, MARIADB_ONLY], ids=str
)
def test_each_plan_gets_exactly_its_quota_and_is_admitted_on_its_first_retry(
    create_site, start_app_server, backends
):
    site = create_site(backends)
    site.run_python(CREATE_CUSTOMERS)
    site.create_rate_limit(
        "50/month",
        plans="Pro: 200/month",
        key="user",
        counts="successes",
        paths="/drf/priced/*",
        costs="/drf/priced/heavy/ = 7\n/drf/priced/broken/ = 3",
    )
    server = start_app_server(site, Gunicorn(workers=4))
    server.warm_up()
    generator = random.Random(1)
    calls = [
        ApiCall(
            customer=generator.choice(list(QUOTAS_BY_CUSTOMER)),
            endpoint=generator.choice(list(COSTS_BY_ENDPOINT)),
        )
        for _ in range(300)
    ]
    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(lambda call: call.send_to(server), calls))
    time.sleep(2)  # for refunds to reach every worker
    for customer, quota in QUOTAS_BY_CUSTOMER.items():
        admitted_cost = sum(
            COSTS_BY_ENDPOINT[call.endpoint]
            for call, response in zip(calls, responses, strict=True)
            if call.customer == customer and response.status == 200
        )
        while ApiCall(customer).send_to(server).status == 200:
            admitted_cost += 1
        assert admitted_cost == quota

    def get_max_retry_count(customer):
        return max(
            count_retries_until_admitted(server, ApiCall(customer, endpoint))
            for endpoint in ["heavy", "light"] * 4
        )

    site.run_python("RateLimit.objects.update(rate='10/2s', plans='Pro: 20/2s')")
    time.sleep(2)
    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(get_max_retry_count, QUOTAS_BY_CUSTOMER)) == [1, 1]


def consume_60_and_wait_for_backup(server):
    assert server.get_statuses(60) == [200] * 60
    time.sleep(2)  # counters are saved every second


def test_quota_survives_the_replacement_of_its_container(create_hosts, start_app_server):
    old_host, new_host = create_hosts(2, POSTGRES_DEFAULT)
    old_host.create_rate_limit("100/month")
    old_server = start_app_server(old_host, Gunicorn(workers=2))
    # A host that has long been the only one counts in its embedded store.
    wait_until(lambda: old_server.get("/healthz") and old_host.get_row_count("Host") == 1)
    old_host.run_python("Host.objects.update(first_seen='2020-01-01T00:00Z')")
    consume_60_and_wait_for_backup(old_server)
    old_server.stop()

    new_server = start_app_server(new_host, Gunicorn(workers=2))
    assert new_server.get_sequential_statuses(60).count(200) == 40


@pytest.mark.parametrize(
    ("backends", "config"),
    [
        (SQLITE_REDIS, Gunicorn(workers=2)),
        (SQLITE_REDIS, Uvicorn(workers=2)),
        (POSTGRES_ONLY, Gunicorn(workers=2)),
        (MARIADB_ONLY, Uvicorn(workers=2)),
    ],
    ids=str,
)
def test_workers_refund_prefetched_quota_when_they_stop(
    create_site, start_app_server, backends, config
):
    def get_remaining_series(_):
        return [get_remaining(server.get()) for _ in range(125)]

    site = create_site(backends)
    # So much remains, at any request rate, that workers prefetch quota.
    site.create_rate_limit("400000/month")
    with AppServer(site, config) as server, ThreadPoolExecutor(8) as executor:
        series_by_client = list(executor.map(get_remaining_series, range(8)))
    # Without prefetching, the remaining quota could never rise between one client's requests.
    assert any(series != sorted(series, reverse=True) for series in series_by_client)

    site.run_python("RateLimit.objects.update(rate='1400/month')")
    server = start_app_server(site, config)
    assert server.get_statuses(400) == [200] * 400
    assert server.get_statuses(50) == [429] * 50


def test_short_lived_processes_share_counters_and_log_their_refusals(site):
    site.create_rate_limit("3/d", name="SMS", key="code")
    job = "from ra_django import limits; print([limits.take('SMS', 7).allowed for _ in range(2)])"
    assert site.run_python(job) == "[True, True]"
    assert site.run_python(job) == "[True, False]"
    assert site.get_refusal_count() == 1
    assert site.run_python(COUNT_SAVED_COUNTERS) == "1"


class CeleryWorker(Server):
    """Runs each task in a new child process."""

    def __init__(self, site):
        super().__init__()
        self.site = site
        self.env = site.env
        self.cwd = site.cwd

    def build_command(self):
        options = ["--concurrency=1", "--max-tasks-per-child=1", "--without-mingle"]
        return [self.site.python, "-m", "celery", "--app=tasks", "worker", *options]

    def is_ready(self):
        return True  # tasks wait in the broker


def test_celery_children_that_exit_after_one_task_save_counters_and_refusals(site, redis):
    (site.directory / "tasks.py").write_text(CELERY_TASKS.format(url=redis.url))
    site = site.with_code(site.directory)
    site.create_rate_limit("3/d", name="SMS", key="code")
    with CeleryWorker(site):
        output = site.run_python("""
            from tasks import send_sms
            print([send_sms.delay().get(timeout=30) for _ in range(4)])
        """)
    assert output == "[True, True, True, False]"
    assert site.get_refusal_count() == 1
    assert site.run_python(COUNT_SAVED_COUNTERS) == "1"
