"""Finding the client's IP address behind common hosting platforms, with default settings."""

from dataclasses import dataclass
from io import BytesIO

import pytest
from django.core.handlers.asgi import ASGIRequest
from mangum.handlers import APIGateway

from ra_django.conf import clear_settings_caches
from ra_django.http.client_ip import get_ip_resolver
from ra_django.models import ClientOverride
from tests.harness.in_process import create_rate_limit, create_window

ANN_IP = "198.51.100.1"
BOB_IP = "198.51.100.2"
SITE_IP = "203.0.113.80"
CLOUDFLARE_IP = "172.70.1.1"


@dataclass(frozen=True)
class Platform:
    name: str
    remote_addr: str
    # What the platform appends to X-Forwarded-For. "{}" is the client's IP.
    appended_hops: str

    def build_options(self, client_ip, forged_hops=""):
        """Return RequestSender arguments for a request that this platform has forwarded."""
        forwarded_for = forged_hops + self.appended_hops.format(client_ip)
        return {"remote_addr": self.remote_addr, "forwarded_for": forwarded_for}


PLATFORMS = [
    Platform("ALB", "10.0.3.4", "{}:51234"),
    Platform("Heroku", "10.1.2.3", "{}"),
    Platform("Cloud Run", "169.254.1.1", "{}"),
    Platform("Azure App Service", "169.254.130.1", "{}:51234"),
    Platform("Google load balancer", "35.191.4.5", f"{{}},{SITE_IP}"),
    Platform("Google load balancer, then nginx", "127.0.0.1", f"{{}},{SITE_IP}, 130.211.1.2"),
    Platform("Fly.io", "172.16.5.2", f"{{}}, {SITE_IP}"),
    Platform("Cloudflare, then Fly.io", "172.16.5.2", f"{{}}, {CLOUDFLARE_IP}, {SITE_IP}"),
    Platform("Cloudflare", CLOUDFLARE_IP, "{}"),
    Platform("Cloudflare over IPv6", "2400:cb00:1::1", "{}"),
    Platform("Render", "127.0.0.1", f"{{}}, {CLOUDFLARE_IP}, 10.210.1.1"),
]


@pytest.fixture(params=PLATFORMS, ids=lambda platform: platform.name)
def platform(request, monkeypatch):
    if "Fly.io" in request.param.name:
        monkeypatch.setenv("FLY_APP_NAME", "shop")
    clear_settings_caches()
    yield request.param
    clear_settings_caches()


def test_forged_hops_do_not_give_client_another_quota(send_request, platform):
    create_rate_limit("2/h")
    responses = [
        send_request(**platform.build_options(ANN_IP, forged_hops=hops))
        for hops in ("", "203.0.113.1, ", "203.0.113.2, 10.0.0.1, 35.191.0.1, 172.70.0.1, ")
    ]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert send_request(**platform.build_options(BOB_IP)).status_code == 200


def test_allowlist_exempts_no_proxied_request_without_trusted_proxies(send_request, platform):
    allowlist = [platform.remote_addr, ANN_IP, SITE_IP, CLOUDFLARE_IP]
    create_window(allowed_addresses="\n".join(allowlist))
    assert send_request(**platform.build_options(ANN_IP)).status_code == 503
    assert send_request(**platform.build_options(BOB_IP)).status_code == 503
    forged_options = platform.build_options(BOB_IP, forged_hops=f"{ANN_IP}, ")
    assert send_request(**forged_options).status_code == 503


@pytest.mark.parametrize("proxy_ip", ["169.254.1.1", "35.191.4.5", CLOUDFLARE_IP])
def test_exemption_for_platform_proxy_ip_is_ignored(send_request, proxy_ip):
    create_rate_limit("2/h")
    ClientOverride.objects.create(client=f"ip:{proxy_ip}")
    assert send_request.repeat(3, remote_addr=proxy_ip) == [200, 200, 429]


def test_cloudflare_worker_is_not_trusted_as_proxy(send_request):
    """A Worker's requests come from an address in Cloudflare's own ranges."""
    create_rate_limit("2/h")
    chains = [f"203.0.113.{index}, 2a06:98c0:3600::103" for index in range(3)]
    responses = [send_request(remote_addr=CLOUDFLARE_IP, forwarded_for=chain) for chain in chains]
    assert [response.status_code for response in responses] == [200, 200, 429]


def test_extra_fly_io_hop_is_not_trusted_on_other_platforms(send_request):
    create_rate_limit("2/h")
    responses = [
        send_request(
            remote_addr="172.16.5.2",
            forwarded_for=f"203.0.113.{index}, {ANN_IP}",
            headers={"Fly-Client-IP": BOB_IP},
        )
        for index in range(3)
    ]
    assert [response.status_code for response in responses] == [200, 200, 429]


def test_direct_client_cannot_bypass_limit_by_listing_its_own_ip(send_request):
    create_rate_limit("2/h")
    chains = [f"{ANN_IP}, 203.0.113.{index}" for index in range(6)]
    responses = [send_request(remote_addr=ANN_IP, forwarded_for=chain) for chain in chains]
    assert [response.status_code for response in responses[2:]] == [429] * 4


def test_visitors_behind_googles_ipv6_load_balancer_are_told_apart(send_request):
    create_rate_limit("1/h")
    statuses = [
        send_request(
            remote_addr="2600:2d00:1:1::7", forwarded_for=f"{client_ips}, 203.0.113.80"
        ).status_code
        for client_ips in ("192.0.2.1", "192.0.2.2", "198.51.100.9, 192.0.2.1")
    ]
    assert statuses == [200, 200, 429]


def test_under_mangum_the_client_is_the_address_that_aws_saw():
    def build_scope(source_ip, forwarded_for):
        event = {
            "resource": "/",
            "path": "/a/",
            "httpMethod": "GET",
            "headers": {"X-Forwarded-For": forwarded_for},
            "requestContext": {"identity": {"sourceIp": source_ip}},
        }
        return APIGateway(event, None, {"api_gateway_base_path": "/"}).scope

    # The first entry is forged, and the last is CloudFront's.
    scope = build_scope("192.0.2.1", "198.51.100.9, 192.0.2.1, 203.0.113.80")
    assert get_ip_resolver().resolve_ip(ASGIRequest(scope, BytesIO())).address.text == "192.0.2.1"
