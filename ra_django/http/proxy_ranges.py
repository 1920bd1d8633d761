"""Proxy networks that are trusted by default, because no client can connect from them."""

import ipaddress
from enum import Enum, auto

from ra_django.rules.addresses import Network, NetworkIndex


class ProxyKind(Enum):
    """What a proxy appends to X-Forwarded-For."""

    PROXY = auto()  # its peer
    PLATFORM = auto()  # its peer; unlike a PROXY address, it can never be a client itself
    LOAD_BALANCER = auto()  # its peer, and then its own public address
    CDN = auto()  # its peer, which is a client even if its address is in one of these networks


_NETWORKS_BY_KIND = {
    # Loopback, private and carrier-grade NAT addresses
    ProxyKind.PROXY: """
        127.0.0.0/8 ::1/128 10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7
    """,
    # Cloud Run and Azure App Service
    ProxyKind.PLATFORM: "169.254.0.0/16 fe80::/10",
    # Google Cloud's external load balancer
    ProxyKind.LOAD_BALANCER: "35.191.0.0/16 130.211.0.0/22 2600:2d00:1:1::/64",
    # Cloudflare, as published at https://www.cloudflare.com/ips/
    ProxyKind.CDN: """
        103.21.244.0/22 103.22.200.0/22 103.31.4.0/22 104.16.0.0/13 104.24.0.0/14 108.162.192.0/18
        131.0.72.0/22 141.101.64.0/18 162.158.0.0/15 172.64.0.0/13 173.245.48.0/20 188.114.96.0/20
        190.93.240.0/20 197.234.240.0/22 198.41.128.0/17 2400:cb00::/32 2405:8100::/32
        2405:b500::/32 2606:4700::/32 2803:f800::/32 2a06:98c0::/29 2c0f:f248::/32
    """,
}


def list_private_networks() -> list[Network]:
    return list(map(ipaddress.ip_network, _NETWORKS_BY_KIND[ProxyKind.PROXY].split()))


def build_default_proxy_index() -> NetworkIndex[ProxyKind]:
    return NetworkIndex(
        (ipaddress.ip_network(network), kind)
        for kind, networks in _NETWORKS_BY_KIND.items()
        for network in networks.split()
    )
