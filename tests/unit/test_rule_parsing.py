"""Normalizing and validating the text that operators enter in a rule's fields."""

from datetime import time, timedelta

import pytest
from django.core.exceptions import ValidationError
from hypothesis import given
from hypothesis import strategies as st

from ra_django.rules.pattern_index import PatternIndex
from ra_django.rules.patterns import normalize_patterns, parse_patterns
from ra_django.rules.rates import normalize_rates, parse_rates
from tests.harness.in_process import NOON, create_rate_limit, create_window

# The paths /hooks/pay/ and /b/, as pasted from Python, JSON, Markdown and a CJK input method.
PASTED_PATH_LISTS = [
    "    '/hooks/pay/',\n    \"/b/\",  # old\n",
    'OPEN = [\n  r"/hooks/pay/",\n  "b/"\n]',
    '["/hooks/pay/", "/b/"]',
    "- `/hooks/pay/`\n• “/b/”",
    "／ｈｏｏｋｓ／pay/，\r\n\u200e/b/；",
]


@pytest.mark.parametrize(
    ("field", "text", "expected"),
    [
        *(
            ("rate", text, "100/m")
            for text in ("100/min", " 100 / MIN ", "100 per minute", "100/60")
        ),
        ("rate", "100 requests an Hour", "100/h"),
        ("rate", "１００／ｄ", "100/d"),
        ("rate", "1000 a Month, 10/s", "1000/month, 10/s"),
        (
            "plans",
            "“Pro” ： 9 per second，90/mo\r\n\r\nTeam A:5/m",
            "Pro: 9/s, 90/month\nTeam A: 5/m",
        ),
        ("costs", " a/* =2 # heavy\r\n'name:api:order': 1,", "/a/* = 2\nname:api:order = 1"),
        ("rate", "5/15M", "5/15m"),
        ("plans", "Size M: 5/m", "Size M: 5/m"),
        ("paths", "; /old/\n2) /a/", "/a/"),
        *(
            ("when", f"header:User-Agent: {text}", "header:user-agent: *GPTBot*, *CCBot*")
            for text in (
                "*GPTBot* or *CCBot*",
                "*GPTBot*, *CCBot*  # crawlers",
                "*GPTBot*, *CCBot* #crawlers",
                '["*GPTBot*", "*CCBot*"]',
                "\n  - *GPTBot*  # OpenAI\n  - *CCBot*",
            )
        ),
        *(("when", text, text) for text in ("get:color: #fff", "header:x-ref: Order #5")),
        *(
            ("when", text, "host: a.example, b.example\nsigned_in")
            for text in (
                "- host: a.example, b.example\n- signed_in",
                "host: a.example or b.example # note\r\n\r\nsigned_in // too",
                "host:\n  - a.example\n  - b.example\nsigned_in",
            )
        ),
        *(
            ("when", text, "address: 192.0.2.0/24, 2001:db8::/32")
            for text in (
                "address:\n; DROP list\n192.0.2.0/24 ; SBL1\n2001:db8::/32 ; SBL2",
                "address: 192.0.2.0/24; 2001:db8::/32",
                'address: [\n  "192.0.2.0/24",\n  "2001:db8::/32"\n]',
                '"address":\n[\n  "192.0.2.0/24",\n  "2001:db8::/32"\n]',
                "address:\n  - 192.0.2.0/24\n  - '2001:db8::/32'  # v6",
            )
        ),
        ("rate", "5 / 15 mins", "5/15m"),
        ("rate", "10/s;\r\n1000/H,", "10/s, 1000/h"),
        ("key", " IP ", "ip"),
        ("key", "User or IP", "user_or_ip"),
        ("key", "Header: X-API-Key", "header:x-api-key"),
        ("key", "header:HTTP_X_API_KEY", "header:x-api-key"),
        ("key", "POST: userName", "post:userName"),
        ("methods", "post,  Get\r\n", "GET, POST"),
        ("methods", "['PUT', 'POST']", "POST, PUT"),
        ("methods", "unsafe", "POST, PUT, PATCH, DELETE"),
        ("methods", "ALL", ""),
        ("paths", "\ufeff\r\n  login/ \r\n\r\n/api//*\r\n/login/", "/login/\n/api/*"),
        *(("except_paths", text, "/hooks/pay/\n/b/") for text in PASTED_PATH_LISTS),
        ("rate", "\u202a“100/m”  # for now\u202c", "100/m"),
        ("rate", "RATES = ['10\u200b rps', '1000/h']", "10/s, 1000/h"),
        ("rate", "10/s，1000/h、9000/d", "10/s, 1000/h, 9000/d"),
        ("key", "‘header：X‑Key’", "header:x-key"),
        ("methods", "ＧＥＴ\u200b", "GET"),
        ("name", "\u200b 搜索（新） ", "搜索（新）"),
        ("paths", "Name: api:order", "name:api:order"),
        ("retry_after_form", " Date", "date"),
    ],
)
def test_field_is_normalized(db, field, text, expected):
    limit = create_rate_limit(**{field: text})
    assert getattr(limit, field) == expected


@pytest.mark.parametrize(
    ("field", "text", "expected_error"),
    [
        *(("rate", text, "a minute or a month") for text in ("100000/M", "10/s, 9 / 1M")),
        ("plans", "Pro: 100/M", "a minute or a month"),
        ("penalty", "1d, 1M", "a minute or a month"),
        ("when", "header:User-Agent: .*GPTBot.*", "like this: *GPTBot*"),
        ("when", "header:User-Agent: ~*GPTBot", "like this: *GPTBot*"),
        ("when", "header:User-Agent: GPTBot; CCBot", "like this: GPTBot, CCBot"),
        ("when", "header:User-Agent:\n- GPTBot - OpenAI", "like this: GPTBot"),
        ("when", "header:UserAgent: GPTBot", "header:User-Agent?"),
        ("when", "User-agent: GPTBot", "header:User-agent: GPTBot?"),
        ("when", "192.0.2.0/24", "address: 192.0.2.0/24?"),
        ("when", "not staff", "Unless"),
        ("when", "get:action: export or import", "like this: export, import"),
        ("rate", "5/2months", "write 30d"),
        *(("plans", text, "not a plan") for text in ("100/s", "Pro: 1/s, Team: 2/s")),
        ("plans", "Pro: 1/s\npro: 2/s", "twice"),
        *(("costs", text, "not a cost") for text in ("/a/", "/a/ = 0", "/a/ = 1.5", "/a/?x=1")),
        ("costs", "/a/ = 3", "never fits 2/h"),
        ("rate", "5/ms", "not a unit"),
        ("rate", "0/m", "admits nobody"),
        *(
            ("rate", text, "not a rate")
            for text in ("100", "1,000/h", "1.5/s", "-1/s", "5/", "a.b")
        ),
        ("rate", "5/0s", "from 1s"),
        ("rate", "5/m, 9/60s", "same period"),
        ("rate", " ", "blank"),
        ("key", "myapp.keys.tenant", "not a key"),
        ("key", "header:", "not a key"),
        ("methods", "GTE", "not an HTTP method"),
        ("paths", r"^/o/\d+/$", "/orders/<id>/"),
        ("paths", "/api/.*", "/orders/<id>/"),
        ("paths", "/o/{id}/", "/orders/<id>/"),
        ("paths", "/o/:id", "/orders/<id>/"),
        ("paths", "/a/, /b/", "own line"),
        ("except_paths", "/a/，/b/", "own line"),
        ("except_paths", "'/a/", "own line"),
        ("except_paths", "/a/。", "own line"),
        ("except_paths", 'path("hooks/pay/", views.pay),', "URLconf"),
        ("except_paths", "https://status.example.com/*", "condition host:"),
        ("paths", "/?action=export", "get:action"),
        ("paths", "/shop/* - checkout upgrade", "Start a note with #"),
        *(("paths", text, "no path here") for text in ("# /api/*", "[]")),
        ("paths", "POST /a/", "own line"),
        ("paths", "example.com/login/", "host"),
        ("paths", "/" + "a" * 500, "500 characters"),
        ("except_paths", "\n".join(f"/{index}" for index in range(201)), "200 patterns"),
    ],
)
def test_invalid_limit_reports_error_on_field(db, field, text, expected_error):
    with pytest.raises(ValidationError) as error:
        create_rate_limit(**{field: text})
    assert expected_error in error.value.message_dict[field][0]


@pytest.mark.parametrize(
    ("fields", "expected_error_field"),
    [
        ({"starts_at": NOON, "ends_at": NOON - timedelta(seconds=1)}, "ends_at"),
        ({"repeat_from": time(3)}, "repeat_until"),
        ({"weekdays": "mon"}, "repeat_from"),
        ({"repeat_from": time(0), "repeat_until": time(0)}, "repeat_until"),
        ({"repeat_from": time(0), "repeat_until": time(1), "hold": True}, "hold"),
        ({"repeat_from": time(0), "repeat_until": time(1), "weekdays": "t"}, "weekdays"),
        ({"time_zone": "Berlin"}, "time_zone"),
        ({"allowed_addresses": "192.0.2.300"}, "allowed_addresses"),
    ],
)
def test_invalid_window_reports_error_on_field(db, fields, expected_error_field):
    with pytest.raises(ValidationError) as error:
        create_window(**fields)
    assert list(error.value.message_dict) == [expected_error_field]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("１９２.0.2.7\u200b # office\n'10.0.0.0 / 8',  // vpn", "192.0.2.7\n10.0.0.0/8"),
        ("; 192.0.2.1\n192.0.2.2 ; office", "192.0.2.2"),
        ("10.0.0.0/255.0.0.0，[2001:DB8::1]", "10.0.0.0/8\n2001:db8::1"),
    ],
)
def test_address_list_is_normalized(db, text, expected):
    assert create_window(allowed_addresses=text).allowed_addresses == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("10.0.0.0 255.0.0.0", "is a mask"),
        ("192.0.2.1 – 192.0.2.9", "range or a wildcard"),
        ("192.168.*", "range or a wildcard"),
    ],
)
def test_address_list_rejects_bare_netmask_range_and_wildcard(db, text, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        create_window(allowed_addresses=text)


def test_absolute_url_is_reduced_to_path_only_for_sites_own_host(db, settings):
    settings.ALLOWED_HOSTS = ["example.com", "www.example.com", "localhost"]
    assert create_rate_limit(paths="<HTTPS://Example.com:8000/login/#top>").paths == "/login/"
    with pytest.raises(ValidationError, match="has a host"):
        create_rate_limit(name="other", paths="https://status.example.com/")


def test_max_rows_rejects_new_rule_but_not_existing_one(db, monkeypatch):
    monkeypatch.setattr("ra_django.models.RateLimit.MAX_ROWS", 1)
    existing_limit = create_rate_limit()
    existing_limit.full_clean()
    with pytest.raises(ValidationError, match="up to 1 of these"):
        create_rate_limit(name="another")


@pytest.mark.parametrize(
    ("pattern", "matching_paths", "other_paths"),
    [
        ("/login/", ["/login", "/login/", "//login//"], ["/login/x", "/logins", "/"]),
        ("/", ["/"], ["/a"]),
        ("/api/*", ["/api", "/api/", "/api/a/b"], ["/apis", "/x/api/"]),
        ("/api*", ["/api", "/apis/a"], ["/x/api"]),
        ("/o/<int:id>/", ["/o/1", "/o/x/"], ["/o/", "/o/1/2"]),
        ("/files/<path:rest>", ["/files/a", "/files/a/b/c"], ["/files/", "/file/a"]),
        ("/files/<path:rest>/edit/", ["/files/a/edit", "/files/a/b/edit/"], ["/files/edit/"]),
        ("*.json", ["/a.json", "/a/b.json/"], ["/a.jsonp"]),
        ("/a/*/edit/<id>", ["/a/b/c/edit/1", "/a/edit/x/edit/1"], ["/a/edit/1", "/a/b/edit/1/2"]),
        ("/caf%C3%A9/", ["/café/"], ["/cafe/"]),
    ],
)
def test_pattern_matches_expected_paths(pattern, matching_paths, other_paths):
    index = PatternIndex([(parse_patterns(pattern)[0], True)])
    for path in matching_paths:
        assert index.find_by_path(path)
    for path in other_paths:
        assert not index.find_by_path(path)


@pytest.mark.parametrize(
    ("parse", "normalize", "alphabet"),
    [
        (parse_rates, normalize_rates, "015/smh, per"),
        (parse_patterns, normalize_patterns, "/a*<>:.?#%\n "),
    ],
)
@given(data=st.data())
def test_normalizing_again_does_not_change_meaning(parse, normalize, alphabet, data):
    text = data.draw(st.text(alphabet, max_size=12))
    try:
        normalized_text = normalize(text)
    except ValidationError:
        return
    if normalized_text:
        assert parse(normalize(normalized_text)) == parse(normalized_text)


def test_path_with_space_is_rejected_when_followed_by_hash_sign():
    with pytest.raises(ValidationError, match="not one path"):
        normalize_patterns("a a#")
