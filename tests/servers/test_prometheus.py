"""The metrics of real workers, and the documented alerts, checked with promtool."""

import json
import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.harness.app_servers import Gunicorn, wait_for_rule_propagation
from tests.harness.processes import find_program, wait_until
from tests.harness.sites import ROOT
from tests.servers.backends import SQLITE_REDIS
from tests.site.settings import INSTALLED_APPS


def scrape_metrics(server):
    """Return the nonzero samples, each keyed by its name and its sorted label values."""
    return {
        " ".join([sample.name.removeprefix("ra_django_"), *sorted(sample.labels.values())]): (
            sample.value
        )
        for family in text_string_to_metric_families(server.get("/stats").text)
        for sample in family.samples
        if sample.value
    }


def test_every_worker_reports_the_metrics_of_the_whole_host(create_site, redis, start_app_server):
    installed_apps = [*INSTALLED_APPS, "ra_django.contrib.prometheus"]
    site = create_site(SQLITE_REDIS, INSTALLED_APPS=installed_apps)
    site.create_rate_limit("30/h", paths="/a/")
    site.create_rate_limit("10/h", name="trial", paths="/a/", observe_only=True)
    server = start_app_server(site, Gunicorn(workers=4))
    server.get_statuses(100)
    site.run_command("maintenance", "on", "--hold", "--for", "1s")
    wait_for_rule_propagation()
    server.get_statuses(7, "/b/")

    expected_samples = {
        "decisions_total admitted limit limit": 30,
        "decisions_total limit limit refused": 70,
        "decisions_total admitted limit trial": 10,
        "decisions_total limit observed trial": 20,
        "decisions_total manual refused window": 7,
        "maintenance": 1,
        "store_healthy redis": 1,
    }
    wait_until(lambda: expected_samples.items() <= scrape_metrics(server).items())
    for _ in range(12):
        samples = scrape_metrics(server)
        assert samples.pop("window_overdue_seconds manual") > 0
        assert samples == expected_samples
    command = [find_program("promtool"), "check", "metrics"]
    subprocess.run(command, input=server.get("/stats").text, text=True, check=True)

    redis.stop()
    wait_until(lambda: "store_healthy redis" not in scrape_metrics(server))


def test_a_multiprocess_registry_has_our_metrics(site, tmp_path):
    site.settings["INSTALLED_APPS"] = [*INSTALLED_APPS, "ra_django.contrib.prometheus"]
    output = site.run_python(f"""
        from prometheus_client import CollectorRegistry, generate_latest, multiprocess
        registry = CollectorRegistry()  # as django-prometheus does for each scrape
        multiprocess.MultiProcessCollector(registry, path={str(tmp_path)!r})
        print(generate_latest(registry).decode())
    """)
    assert "ra_django_maintenance 0.0" in output


def test_documented_alerts_fire(tmp_path):
    documentation = (ROOT / "docs/monitoring.md").read_text()
    (tmp_path / "rules.yml").write_text(documentation.split("```yaml")[1].partition("```")[0])
    input_series = {
        'ra_django_decisions_total{kind="limit", rule="API", outcome="admitted"}': "0+10x30",
        'ra_django_decisions_total{kind="limit", rule="API", outcome="refused"}': "0+10x30",
        'ra_django_decisions_total{kind="limit", rule="other", outcome="admitted"}': "0+100x30",
        'ra_django_decisions_total{kind="limit", rule="other", outcome="refused"}': "0+1x30",
        'ra_django_window_overdue_seconds{rule="manual"}': "0+60x30",
        'ra_django_store_healthy{store="redis"}': "0x30",
    }
    expected_labels_by_alert = {
        "LimitRefusesALot": {"rule": "API"},
        "WindowPastItsEstimate": {"rule": "manual"},
        "StoreHasFallenBack": {"store": "redis"},
    }
    rule_test = {
        "interval": "1m",
        "input_series": [
            {"series": series, "values": values} for series, values in input_series.items()
        ],
        "alert_rule_test": [
            {"eval_time": "20m", "alertname": alert, "exp_alerts": [{"exp_labels": labels}]}
            for alert, labels in expected_labels_by_alert.items()
        ],
    }
    test_path = tmp_path / "test.yml"
    test_path.write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [rule_test]}))
    subprocess.run([find_program("promtool"), "test", "rules", test_path], check=True)
