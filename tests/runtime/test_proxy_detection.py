"""The dashboard warns about an untrusted proxy, whose clients all appear to have its address."""

import re

import pytest

DASHBOARD_URL = "/admin/ra_django/throttledrequest/"
PROXY_IP = "203.0.113.9"
PRIVATE_PROXY_IP = "10.0.0.1"


@pytest.fixture
def get_proxy_warning(host, scheduler, admin_client):
    """A function that sends 45 requests to a new worker, and returns the warning's HTML or None.

    Its argument maps a request's index to its remote address and X-Forwarded-For header.
    """

    def get_proxy_warning(get_addresses, header_name="X-Forwarded-For"):
        worker = host.start_worker()
        for index in range(45):
            scheduler.sleep(0.3)
            remote_addr, header_value = get_addresses(index)
            headers = {header_name: header_value} if header_value else {}
            worker(remote_addr=remote_addr, headers=headers)
        page = admin_client.get(DASHBOARD_URL).text
        match = re.search(r'id="ra-forwarding">(.*?)</p>', page, re.DOTALL)
        return match[1] if match else None

    return get_proxy_warning


@pytest.mark.parametrize(
    ("get_addresses", "expected_proxy_count", "is_proxy_ip_shown"),
    [
        pytest.param(lambda index: (PROXY_IP, f"198.51.100.{index}"), 1, True, id="public proxy"),
        pytest.param(
            lambda index: (PRIVATE_PROXY_IP, f"198.51.100.{index}, {PROXY_IP}"),
            2,
            True,
            id="public proxy before a private one",
        ),
        pytest.param(
            lambda index: (PRIVATE_PROXY_IP, f"198.51.100.{index}, 203.0.113.{index + 10}"),
            2,
            False,
            id="CDN with many addresses",
        ),
    ],
)
def test_the_warning_suggests_a_setting_that_resolves_it(
    get_proxy_warning, settings, get_addresses, expected_proxy_count, is_proxy_ip_shown
):
    warning = get_proxy_warning(get_addresses)
    assert f'"TRUSTED_PROXIES": {expected_proxy_count}<' in warning
    assert (PROXY_IP in warning) is is_proxy_ip_shown

    settings.RA_DJANGO = {"TRUSTED_PROXIES": expected_proxy_count}
    assert get_proxy_warning(get_addresses) is None


@pytest.mark.parametrize(
    "get_addresses",
    [
        pytest.param(lambda index: (PRIVATE_PROXY_IP, f"198.51.100.{index}"), id="trusted proxy"),
        pytest.param(lambda index: (PROXY_IP, "198.51.100.1"), id="single client"),
        pytest.param(
            lambda index: (f"203.0.113.{index}", None if index % 3 else f"198.51.100.{index}"),
            id="a third of the clients send the header",
        ),
    ],
)
def test_there_is_no_warning_without_evidence_of_an_untrusted_proxy(
    get_proxy_warning, get_addresses
):
    assert get_proxy_warning(get_addresses) is None


@pytest.mark.parametrize(
    ("header_name", "template", "meta_key"),
    [
        ("X-Real-IP", "198.51.100.{}", "HTTP_X_REAL_IP"),
        ("Forwarded", 'for=192.0.2.1, proto=https;For="[2001:db8:{}::1]:80"', "HTTP_FORWARDED"),
    ],
)
def test_the_warning_names_the_header_of_a_proxy_without_x_forwarded_for(
    get_proxy_warning, settings, header_name, template, meta_key
):
    def get_addresses(index):
        return PRIVATE_PROXY_IP, template.format(index)

    assert f'RATELIMIT_IP_META_KEY = "{meta_key}"' in get_proxy_warning(get_addresses, header_name)

    settings.RATELIMIT_IP_META_KEY = meta_key
    assert get_proxy_warning(get_addresses, header_name) is None
