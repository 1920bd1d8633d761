"""Finding the client's IP address, directly and behind proxies."""

from dataclasses import asdict, dataclass

import pytest
from django.core.checks import run_checks

from ra_django.models import ThrottledRequest
from tests.harness.in_process import CLIENT_IP, create_rate_limit, create_window

PROXY_IP = "10.0.0.1"


@dataclass(frozen=True)
class RequestSource:
    remote_addr: str
    forwarded_for: str | None = None


# Each entry is three requests from one client, whose addresses look different.
SAME_CLIENT_SOURCES = {
    "forged header": [RequestSource(CLIENT_IP, f"198.51.100.{index}") for index in range(3)],
    "prepended hop": [
        RequestSource(PROXY_IP, f"198.51.100.{index}, {CLIENT_IP}") for index in range(3)
    ],
    "ports": [
        RequestSource(PROXY_IP, f"{CLIENT_IP}:1111"),
        RequestSource(PROXY_IP, f"{CLIENT_IP}:2222"),
        RequestSource(CLIENT_IP),
    ],
    "IPv4-mapped": [
        RequestSource(f"::ffff:{CLIENT_IP}"),
        RequestSource(CLIENT_IP),
        RequestSource(PROXY_IP, "[::FFFF:c000:201]:80"),
    ],
    "one /64": [
        RequestSource("2001:db8::1"),
        RequestSource("2001:DB8::2"),
        RequestSource(PROXY_IP, "[2001:db8::ffff:3]:443"),
    ],
    "invalid hop": [RequestSource(PROXY_IP, f"198.51.100.{index}, unknown") for index in range(3)],
    "too many hops": [
        RequestSource(PROXY_IP, f"198.51.100.{index}" + ", 10.0.0.2" * 500) for index in range(3)
    ],
}


@pytest.mark.parametrize("remote_addr", ["", None])
def test_clients_behind_unix_socket_have_separate_quotas(send_request, remote_addr):
    create_rate_limit("2/h")
    statuses = send_request.repeat(3, remote_addr=remote_addr, forwarded_for="198.51.100.1")
    assert statuses == [200, 200, 429]
    assert send_request(remote_addr=remote_addr, forwarded_for="198.51.100.2").status_code == 200
    assert send_request.repeat(3, remote_addr=remote_addr) == [200, 200, 429]


def test_clients_behind_one_proxy_have_separate_quotas(send_request):
    create_rate_limit("2/h")
    statuses = send_request.repeat(3, remote_addr=PROXY_IP, forwarded_for="198.51.100.1")
    assert statuses == [200, 200, 429]
    assert send_request(remote_addr=PROXY_IP, forwarded_for="198.51.100.2").status_code == 200
    assert ThrottledRequest.objects.get().address == "198.51.100.1"


@pytest.mark.parametrize("sources", SAME_CLIENT_SOURCES.values(), ids=SAME_CLIENT_SOURCES)
def test_address_variants_of_one_client_share_a_quota(send_request, sources):
    create_rate_limit("2/h")
    assert [send_request(**asdict(source)).status_code for source in sources] == [200, 200, 429]
    assert send_request(remote_addr="::ffff:192.0.2.2").status_code == 200
    assert send_request(remote_addr="2001:db8:0:1::1").status_code == 200


def test_trusted_proxy_count_skips_hops_from_the_right(send_request, settings):
    settings.RA_DJANGO = {"TRUSTED_PROXIES": 2}
    create_rate_limit("2/h")
    chains = [f"203.0.113.{index}, {CLIENT_IP}, 198.51.100.{index}" for index in range(3)]
    responses = [send_request(remote_addr="198.51.100.99", forwarded_for=chain) for chain in chains]
    assert [response.status_code for response in responses] == [200, 200, 429]


def test_django_ratelimit_settings_apply(send_request, settings):
    settings.RATELIMIT_IP_META_KEY = "HTTP_X_REAL_IP"
    settings.RATELIMIT_IPV4_MASK = 24
    create_rate_limit("2/h")
    responses = [
        send_request(remote_addr=f"10.0.{index}.1", headers={"X-Real-IP": f"198.51.100.{index}"})
        for index in range(3)
    ]
    assert [response.status_code for response in responses] == [200, 200, 429]
    settings.RATELIMIT_ENABLE = False
    assert send_request(headers={"X-Real-IP": "198.51.100.1"}).status_code == 200


@pytest.mark.parametrize(
    ("config", "proxied_client_status"), [({}, 503), ({"TRUSTED_PROXIES": ["127.0.0.1"]}, 200)]
)
def test_allowlisted_proxy_does_not_exempt_its_clients(
    send_request, settings, config, proxied_client_status
):
    def get_proxied_status(**options):
        return send_request(remote_addr="127.0.0.1", **options).status_code

    settings.RA_DJANGO = config
    create_window(allowed_addresses=f"127.0.0.1\n{CLIENT_IP}")
    assert get_proxied_status(forwarded_for="198.51.100.1") == 503
    assert get_proxied_status(forwarded_for="127.0.0.1") == 503
    assert get_proxied_status(headers={"X-Real-IP": "198.51.100.1"}) == 503
    assert send_request(remote_addr="192.0.2.177").status_code == 503
    assert send_request(remote_addr="198.51.100.1", forwarded_for=CLIENT_IP).status_code == 503
    assert send_request(remote_addr=CLIENT_IP).status_code == 200
    assert get_proxied_status(forwarded_for=CLIENT_IP) == proxied_client_status


def test_remote_addr_copied_from_forwarded_header_is_not_trusted(send_request):
    """Uvicorn can replace the peer address with a value from X-Forwarded-For."""
    create_window(allowed_addresses=CLIENT_IP)
    assert send_request(remote_addr=CLIENT_IP, forwarded_for=CLIENT_IP).status_code == 503


@pytest.mark.parametrize("ipv4_mask", ["24", "255.255.255.0"])
def test_mask_settings_accept_strings_as_in_django_ratelimit(send_request, settings, ipv4_mask):
    settings.RATELIMIT_IPV4_MASK = ipv4_mask
    settings.RATELIMIT_IPV6_MASK = "48"
    create_rate_limit("2/h")
    for template in ("192.0.2.{}", "2001:db8:0:{}::1"):
        responses = [send_request(remote_addr=template.format(index)) for index in range(3)]
        assert [response.status_code for response in responses] == [200, 200, 429]


@pytest.mark.parametrize("ipv4_mask", [33, -1, "wide", None])
def test_invalid_mask_fails_system_check_and_rules_still_apply(send_request, settings, ipv4_mask):
    settings.RATELIMIT_IPV4_MASK = ipv4_mask
    assert [message.id for message in run_checks()] == ["ra_django.E002"]
    create_rate_limit("2/h")
    create_window(paths="/b/")
    assert send_request.repeat(3) == [200, 200, 429]
    assert send_request("/b/").status_code == 503
