"""Restricting a rule to some requests with its `when` and `unless` fields."""

from ipaddress import ip_address, ip_network

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import ValidationError
from django.test import RequestFactory
from hypothesis import given
from hypothesis import strategies as st

from ra_django.admin.limits import PRESETS
from ra_django.presentation.rule_warnings import get_rule_warnings
from ra_django.rules.addresses import Address, NetworkIndex
from ra_django.runtime.factory import get_runtime
from tests.harness.in_process import (
    build_host_options,
    create_rate_limit,
    create_token_headers,
    create_window,
)

pytestmark = pytest.mark.usefixtures("forwarded_host")

CRAWLER_HEADERS = {"User-Agent": "Mozilla/5.0 (KHTML, like Gecko; compatible; GPTBot/1.2)"}


@pytest.mark.parametrize(
    ("condition", "matching_request", "other_request"),
    [
        (
            "host: *.acme.com",
            build_host_options("EU.Acme.com.:8443"),
            build_host_options("acme.com.evil.test"),
        ),
        (
            "host: bücher.test",
            build_host_options("xn--bcher-kva.test"),
            build_host_options("bucher.test"),
        ),
        (
            "address: 192.0.2.0/24, 2001:db8::/32",
            {"remote_addr": "2001:db8:1::5"},
            {"remote_addr": "192.0.3.1"},
        ),
        ("header:User-Agent: *ccbot*, *gptbot*", {"headers": CRAWLER_HEADERS}, {}),
        ("header:X-Debug: *", {"headers": {"X-Debug": "1"}}, {}),
        ("get:do: export", {"path": "/a/?do=EXPORT&do=x"}, {"path": "/a/?do=exports"}),
    ],
)
@pytest.mark.parametrize(
    ("field", "matching_status", "other_status"), [("when", 503, 200), ("unless", 200, 503)]
)
def test_condition_selects_requests(
    send_request, field, matching_status, other_status, condition, matching_request, other_request
):
    create_window(**{field: condition})
    assert send_request(**matching_request).status_code == matching_status
    assert send_request(**other_request).status_code == other_status


def test_when_requires_all_conditions_and_unless_requires_any(send_request):
    create_rate_limit("1/h", when="get:a: 1\nget:b: 1", unless="get:c: 1\nget:d: 1")
    for query in ("a=1", "b=1", "a=1&b=1&c=1", "a=1&b=1&d=1"):
        assert send_request.repeat(2, f"/a/?{query}") == [200, 200]
    assert send_request.repeat(2, "/a/?a=1&b=1") == [200, 429]


def test_window_for_one_host_leaves_other_hosts_cacheable_and_without_notice(send_request):
    window = create_window(when="host: acme.test", read_only=True)
    other_host = build_host_options("other.test")
    assert "private" not in send_request("/shared/", **other_host)["Cache-Control"]
    assert "read-only" in send_request("/notice/", **build_host_options("acme.test")).text
    assert "read-only" not in send_request("/notice/", **other_host).text

    # A shared cache keys on the host, but not on the User-Agent.
    window.when = "header:User-Agent: *GPTBot*"
    window.read_only = False
    window.save()
    assert "private" in send_request("/shared/")["Cache-Control"]


def test_forwarded_ip_satisfies_unless_only_through_trusted_proxy(send_request, settings):
    create_window(unless="address: 203.0.113.7")
    assert send_request(remote_addr="10.0.0.1", forwarded_for="203.0.113.7").status_code == 503
    settings.RA_DJANGO = {"TRUSTED_PROXIES": ["10.0.0.1"]}
    assert send_request(remote_addr="10.0.0.1", forwarded_for="203.0.113.7").status_code == 200


def test_group_condition_uses_token_authenticated_user(send_request, ann):
    support_group = Group.objects.create(name="Support")
    create_window(unless="group: support")
    headers = create_token_headers(ann)
    assert send_request("/drf/token/", headers=headers).status_code == 503
    ann.groups.add(support_group)
    assert send_request("/drf/token/", headers=headers).status_code == 200


def test_custom_condition_receives_request_and_user(send_request, ann, settings):
    def is_trial(request, user):
        return user.is_anonymous or request.GET

    settings.RA_DJANGO = {"CONDITIONS": {"Trial": is_trial}}
    create_window(when="TRIAL")
    assert send_request().status_code == 503
    send_request.client.force_login(ann)
    assert send_request("/a/").status_code == 200
    assert send_request("/a/?x=1").status_code == 503


@pytest.mark.parametrize("field", ["when", "unless"])
def test_window_applies_if_custom_condition_raises(send_request, settings, field):
    settings.RA_DJANGO = {"CONDITIONS": {"broken": lambda request, user: 1 / 0}}
    create_window(**{field: "broken"})
    assert send_request().status_code == 503


def test_crawler_preset_has_shared_quota_and_makes_no_query_for_other_clients(
    send_request, ann, django_assert_num_queries
):
    create_rate_limit(**PRESETS["crawlers"] | {"name": "AI crawlers"})
    for index in range(30):
        response = send_request(remote_addr=f"192.0.2.{index}", headers=CRAWLER_HEADERS)
        assert response.status_code == 200
    assert send_request(remote_addr="192.0.2.30", headers=CRAWLER_HEADERS).status_code == 503

    send_request.client.force_login(ann)
    assert send_request(headers=CRAWLER_HEADERS).status_code == 200
    with django_assert_num_queries(0):
        assert send_request().status_code == 200


def test_address_condition_accepts_thousands_of_networks(send_request):
    networks = [f"11.{index // 256}.{index % 256}.0/25 # {index}" for index in range(5000)]
    create_window(when="\r\n".join(["address:", *networks]))
    assert send_request(remote_addr="11.19.135.127").status_code == 503
    assert send_request(remote_addr="11.19.135.128").status_code == 200


@given(
    prefixes=st.lists(st.tuples(st.integers(0, 255), st.integers(24, 32))),
    address=st.integers(0, 256).map(ip_address),
)
def test_network_index_agrees_with_linear_search(prefixes, address):
    networks = [ip_network(prefix, strict=False) for prefix in prefixes]
    expected = [network for network in networks if address in network]
    expected.sort(key=lambda network: network.num_addresses)
    index = NetworkIndex((network, network) for network in networks)
    assert list(index.find_values(Address(str(address)))) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeff HOST ： https://Acme.com/ ，*.acme.com.\r\n\r\n", "host: acme.com, *.acme.com"),
        ("Header: User_Agent : “*GPTBot*”, '*CCBot*',", "header:user-agent: *GPTBot*, *CCBot*"),
        ("# why\nSigned in\nSTAFF\nstaff", "signed_in\nstaff"),
        ("address: 192.0.2.9/24\n::1\naddress: 10.0.0.1", "address: 192.0.2.0/24, ::1, 10.0.0.1"),
    ],
)
def test_conditions_are_normalized_idempotently(db, text, expected):
    assert create_rate_limit(unless=text).unless == expected
    assert create_rate_limit(name="again", unless=expected).unless == expected


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("hots: acme.com", "Did you mean host"),
        ("signedin", "Did you mean signed_in"),
        ("staff: no", "not a condition"),
        ("host:", "not a condition"),
        ("acme.com", "not a condition"),
        ("header:User-Agent", "not a condition"),
        ("header: *GPTBot*", "not a condition"),
        ("host: acme.com/shop", "not a host"),
        ("host: a.test b.test", "not a host"),
        ("host: a.test\nhost: b.test", "on one"),
        ("header:User-Agent: *GPTBot*\nheader:user-agent: *CCBot*", "on one"),
        ("header:User-Agent: *GPTBot* *CCBot*", "would match nothing"),
        ("address: 192.0.2.*", "not an address"),
        ("header:User-Agent: GPTBot|CCBot", "would match nothing"),
        (f"header:User-Agent: {CRAWLER_HEADERS['User-Agent']}", "would match nothing"),
        ("group: Suport", "No group is named"),
    ],
)
def test_invalid_condition_fails_validation(db, text, expected_error):
    with pytest.raises(ValidationError, match=expected_error):
        create_window(when=text)


GPTBOT = "Mozilla/5.0 AppleWebKit/537.36 (KHTML, like Gecko; compatible; GPTBot/1.2; +https://a.b)"


@pytest.mark.parametrize(
    ("glob", "user_agent", "is_match"),
    [
        *((glob, GPTBOT, True) for glob in ("GPTBot", "GPTBot/1.2", "GPTBot*", "gptbot/1*")),
        *((glob, GPTBOT, False) for glob in ("GPTBot/1", "Bot*", "Mozilla/5.0")),
        ("curl", "curl/8.4.0", True),
        ("curl/*", "libcurl/8.4.0", False),
    ],
)
def test_a_product_is_found_inside_the_user_agent(client, db, glob, user_agent, is_match):
    create_window(when=f"header:User-Agent: {glob}")
    response = client.get("/a/", headers={"User-Agent": user_agent})
    assert response.status_code == (503 if is_match else 200)


@pytest.mark.parametrize("field", ["when", "unless"])
def test_a_header_that_is_too_long_to_match_lifts_no_rule(client, db, field):
    create_window(**{field: "header:X-Note: *end"})
    note = "x" * 70_000 + ("end" if field == "unless" else "")
    assert client.get("/a/", headers={"X-Note": note}).status_code == 503


@pytest.mark.parametrize(
    "fields",
    [
        {"when": "signed_in", "applies_to": "anonymous"},
        {"when": "staff", "unless": "signed_in"},
        {"when": "staff", "exempt_staff": True},
        {"when": "host: a.example", "unless": "host: a.example"},
    ],
)
def test_conditions_that_contradict_each_other_are_an_error(db, fields):
    with pytest.raises(ValidationError, match="covers nobody"):
        create_rate_limit(**fields)


def test_a_list_with_private_networks_among_others_gets_a_warning(db):
    limit = create_rate_limit(when="address: 192.0.2.0/24, 10.0.0.0/8, 2001:db8::/32")
    assert get_rule_warnings(limit) == [
        "The list includes 10.0.0.0/8, so the rule also covers your own network."
    ]


def test_a_request_tests_only_the_rules_for_its_host(client, db, settings):
    for index in range(10):
        create_rate_limit("1/h", name=f"shop {index}", when=f"host: shop{index}.example")
    create_rate_limit("2/h", name="blogs", when="host: *.blog.example", paths="/a/")
    create_rate_limit("3/h", name="all hosts", key="host")

    def count_admitted(host):
        responses = [client.get("/a/", headers={"Host": host}) for _ in range(4)]
        return sum(response.status_code == 200 for response in responses)

    assert count_admitted("Shop3.example:8000") == 1
    assert count_admitted("a.b.blog.example") == 2
    assert count_admitted("blog.example") == 3
    request = RequestFactory().get("/a/", headers={"Host": "shop3.example"})
    matched_limits = get_runtime().matcher.match_request(request).limits
    assert [limit.name for limit in matched_limits] == ["all hosts", "shop 3"]


@pytest.mark.parametrize("name", ["GPTBot CCBot", "GPTBot (OpenAI)"])
def test_a_user_agent_name_with_a_space_gets_a_warning(db, name):
    (warning,) = get_rule_warnings(create_rate_limit(when=f"header:User-Agent: {name}"))
    assert "is read as one name" in warning
