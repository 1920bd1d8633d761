"""Reading the dashboard: totals, filters, the chart, usage per limit, and the CSV export."""

import csv
import io
import re
from copy import deepcopy
from dataclasses import dataclass

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils.csp import CSP

from ra_django.models import RateLimit
from tests.admin.helpers import DASHBOARD_URL, LIMITS_URL, run_action
from tests.harness.in_process import create_rate_limit, create_window


@dataclass(frozen=True, kw_only=True)
class Totals:
    """The dashboard's request counts by outcome."""

    status_429: int = 0
    status_503: int = 0
    observed: int = 0


@dataclass(frozen=True, kw_only=True)
class LimitUsage:
    matched_count: int
    refused_percent: int
    peak: int


LAST_HOUR_TOTALS = Totals(status_429=3, status_503=2, observed=4)


def get_totals(client, query=""):
    rows = client.get(DASHBOARD_URL + query).context["totals"]
    counts = {row.outcome: row.count for row in rows}
    return Totals(status_429=counts["429"], status_503=counts["503"], observed=counts["observed"])


def get_only_limit_usage(client):
    (row,) = client.get(DASHBOARD_URL).context["limits"]
    usage = row.usage
    return LimitUsage(
        matched_count=usage.matched_count,
        refused_percent=row.refused_percent,
        peak=usage.peak_usage,
    )


def test_empty_dashboard_is_linked_from_index_and_suggests_preset(admin_client):
    assert f'href="{DASHBOARD_URL}"' in admin_client.get("/back-office/").text
    html = admin_client.get(DASHBOARD_URL).text
    assert "Nobody was refused" in html
    assert f"{LIMITS_URL}add/?preset=login" in html


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("?range=15m", Totals(status_429=3, observed=4)),
        ("", LAST_HOUR_TOTALS),
        ("?range=24h", LAST_HOUR_TOTALS),
        ("?range=7d", Totals(status_429=4, status_503=2, observed=4)),
        ("?range=7d&rule=keys", Totals(status_429=4)),
        ("?outcome=503", Totals(status_503=2)),
        ("?outcome=observed", Totals(observed=4)),
        ("?endpoint=/b/", Totals(status_503=2)),
        ("?range=7d&client=ip:192.0.2.3", Totals(status_429=1)),
        ("?range=x&from=a&to=9&outcome=%00&rule=%00", LAST_HOUR_TOTALS),
        ("?from=1&to=99999999999999999999", LAST_HOUR_TOTALS),
    ],
)
def test_query_parameters_filter_totals_and_invalid_ones_are_ignored(
    admin_client, sample_traffic, query, expected
):
    assert get_totals(admin_client, query) == expected


def test_chart_bar_links_to_its_time_range(admin_client, sample_traffic):
    chart = admin_client.get(DASHBOARD_URL + "?range=7d").context["chart"]
    earlier_bar, latest_bar = chart.bars
    assert get_totals(admin_client, earlier_bar.link) == Totals(status_429=1)
    assert get_totals(admin_client, latest_bar.link) == LAST_HOUR_TOTALS


def test_search_accepts_ip_username_or_api_key(admin_client, sample_traffic):
    def get_totals_for_search(query):
        client_page_url = admin_client.post(DASHBOARD_URL + "search/", {"q": query}).url
        assert "SECRET" not in client_page_url
        client_id = client_page_url.partition("?id=")[2]
        return get_totals(admin_client, f"?client={client_id}")

    create_rate_limit("1/h", key="user", paths="/login/")
    for _ in range(2):
        admin_client.get("/login/")
    assert get_totals_for_search(" 192.0.2.2 ") == Totals(status_503=2)
    assert get_totals_for_search("Admin") == Totals(status_429=1)
    assert get_totals_for_search("SECRET") == Totals(status_429=3)


def test_dashboard_shows_usage_per_limit_and_can_enforce_observe_only_limit(
    admin_client, sample_traffic, send_request
):
    page = admin_client.get(DASHBOARD_URL)
    usage_by_name = {row.limit.name: row.usage for row in page.context["limits"]}
    assert usage_by_name["keys"].matched_count == 4
    assert usage_by_name["keys"].get_refused_percent(include_observed=False) == 75
    assert usage_by_name["keys"].peak_usage == 1
    assert "Would have refused 4 (clients: 1)." in page.text
    assert "Nothing matched" in page.text

    dry_run_limit = RateLimit.objects.get(name="dry run")
    admin_client.post(DASHBOARD_URL + "do/enforce/", {"pk": dry_run_limit.pk})
    assert send_request("/api/x/").status_code == 429


def test_invalid_rule_is_reported_as_skipped(admin_client):
    RateLimit.objects.create(name="invalid", rate="lots")
    html = admin_client.get(DASHBOARD_URL).text
    assert re.search(r"Broken, and skipped: <a [^>]+>invalid", html)
    assert "Is the path right?" not in html


def test_query_count_is_independent_of_rule_and_event_count(
    admin_client, sample_traffic, send_request
):
    def count_dashboard_queries():
        with CaptureQueriesContext(connection) as queries:
            admin_client.get(DASHBOARD_URL)
        return len(queries)

    initial_query_count = count_dashboard_queries()
    for index in range(30):
        create_rate_limit("1/h", name=f"rule {index}", paths=f"/orders/{index}/")
        send_request.repeat(2, f"/orders/{index}/", remote_addr=f"198.51.100.{index}")
    assert count_dashboard_queries() == initial_query_count


@pytest.mark.parametrize("language", ["de", "zh-hans"])
def test_svg_coordinates_and_primary_keys_are_not_localized(
    admin_client, sample_traffic, settings, language
):
    settings.USE_THOUSAND_SEPARATOR = True
    html = admin_client.get(DASHBOARD_URL, headers={"Accept-Language": language}).text
    chart_html = html.split("ra-traffic")[1].split("ra-recent")[0]
    for coordinate in re.findall(r' (?:x|y|y1|width|height)="([^"]*)"', chart_html):
        assert re.fullmatch(r"\d+(\.\d+)?%?", coordinate)
    for primary_key in re.findall(r'name="pk" value="([^"]*)"', html):
        assert primary_key.isdigit()
    has_chinese_title = "仪表板" in html
    assert has_chinese_title == (language == "zh-hans")


@pytest.mark.parametrize("rule_name", ["=1+1", "+1", "-1", "@a", " =1", "a;=1"])
def test_csv_export_escapes_spreadsheet_formulas(admin_client, send_request, rule_name):
    RateLimit.objects.create(name=rule_name, rate="1/h")
    send_request.repeat(3)
    csv_text = admin_client.get(DASHBOARD_URL + "export/").content.decode("utf-8-sig")
    (row,) = csv.DictReader(io.StringIO(csv_text))
    assert "'" in row["rule"]
    assert row["rule"].replace("'", "") == rule_name
    assert row["count"] == "2"


@pytest.mark.parametrize(
    ("window_fields", "expected_headline"),
    [
        ({"paths": "/*"}, "The site is in maintenance"),
        ({"read_only": True}, "The site is read-only"),
        ({"when": "host: a.test"}, "partly in maintenance"),
    ],
)
def test_headline_describes_scope_of_active_window(admin_client, window_fields, expected_headline):
    create_window(**window_fields)
    assert expected_headline in admin_client.get(DASHBOARD_URL).text


def test_statistics_stay_correct_when_limit_is_enforced_and_renamed(
    admin_client, send_request, clock
):
    limit = create_rate_limit("4/m", observe_only=True)
    send_request.repeat(40)
    observed_usage = LimitUsage(matched_count=40, refused_percent=90, peak=40)
    assert get_only_limit_usage(admin_client) == observed_usage

    run_action(admin_client, "enforce", pk=limit.pk)
    clock.shift(60)
    send_request.repeat(10)
    enforced_usage = LimitUsage(matched_count=50, refused_percent=12, peak=40)
    assert get_only_limit_usage(admin_client) == enforced_usage

    RateLimit.objects.update(name="renamed")
    assert get_only_limit_usage(admin_client) == enforced_usage
    assert get_totals(admin_client, "?rule=renamed") == Totals(status_429=6, observed=36)
    (top_rule,) = admin_client.get(DASHBOARD_URL).context["rankings"][0].rows
    assert top_rule.label == "renamed"
    assert top_rule.count == 42


@pytest.mark.parametrize(
    ("time_range", "range_seconds"), [("24h", 86400), ("1h", 3600), ("7d", 7 * 86400)]
)
def test_time_range_includes_events_up_to_its_full_length(
    admin_client, send_request, clock, time_range, range_seconds
):
    # 12:49:30 is not aligned to any of the chart's buckets.
    clock.shift(49 * 60 + 30)
    create_rate_limit("1/h")
    send_request.repeat(2)

    clock.shift(range_seconds - 10)
    context = admin_client.get(f"{DASHBOARD_URL}?range={time_range}").context
    assert context["refused_count"] == 1
    assert len(context["chart"].bars) == 1
    assert len(context["recent_refusals"]) == 1

    clock.shift(71)
    assert get_totals(admin_client, f"?range={time_range}") == Totals()


def test_peaks_page_suggests_rates_and_applies_one(admin_client, send_request):
    limit = create_rate_limit("2/m, 100/d", observe_only=True)
    request_counts = [40, 9, 5] + [1] * 197
    for index, request_count in enumerate(request_counts):
        send_request.repeat(request_count, remote_addr=f"198.51.100.{index}")

    peaks_url = f"{LIMITS_URL}{limit.pk}/peaks/"
    per_minute, per_day = admin_client.get(peaks_url).context["analyses"]
    clients_over_rate = [(row.rate, row.exceeding_count) for row in per_minute.suggestions]
    assert clients_over_rate == [("5/m", 2), ("40/m", 0)]
    histogram = {bar.label: bar.client_count for bar in per_minute.histogram if bar.client_count}
    assert histogram == {"1": 197, "3–5": 1, "6–10": 1, "21–40": 1}
    assert per_minute.exceeding_count == 3
    assert per_day.exceeding_count == 0

    message = run_action(admin_client, "rate", pk=limit.pk, rate="5/m")
    assert "Set the rate to 5/m, 100/d." in message
    RateLimit.objects.update(key="network")
    assert "No peaks yet" in admin_client.get(peaks_url).text


def test_the_dashboards_script_has_the_nonce_of_djangos_csp(admin_client, settings):
    settings.MIDDLEWARE = [
        "django.middleware.csp.ContentSecurityPolicyMiddleware",
        *settings.MIDDLEWARE,
    ]
    settings.SECURE_CSP = {"script-src": [CSP.NONCE]}
    templates = deepcopy(settings.TEMPLATES)
    templates[0]["OPTIONS"]["context_processors"].append("django.template.context_processors.csp")
    settings.TEMPLATES = templates
    response = admin_client.get("/admin/ra_django/throttledrequest/")
    nonce = re.search(r"nonce-([^']+)", response["Content-Security-Policy"])[1]
    assert f'nonce="{nonce}"' in re.search(r"<script[^>]*console.js[^>]*>", response.text)[0]
