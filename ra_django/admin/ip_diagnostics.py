"""Explains how the site determined a request's client IP address."""

from dataclasses import dataclass

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ra_django.conf import get_config
from ra_django.http.client_ip import IPSource, get_ip_resolver
from ra_django.rules.client_keys import describe_client


@dataclass(frozen=True)
class IPDiagnostics:
    address: str
    client_label: str
    source: str
    is_trusted: bool
    remote_addr: str | None
    forwarded_for: str | None
    trusted_proxies: str


def _describe_trusted_proxies() -> str:
    trusted_proxies = get_config().trusted_proxies
    if trusted_proxies is None:
        return _("Not set: private networks and known platforms are taken for proxies.")
    if isinstance(trusted_proxies, int):
        return _("Hops: %d") % trusted_proxies
    return ", ".join(map(str, trusted_proxies)) or "[]"


def diagnose_client_ip(request: HttpRequest) -> IPDiagnostics:
    resolver = get_ip_resolver()
    client_ip = resolver.resolve_ip(request)
    source_descriptions = {
        IPSource.PEER: _("Taken from the connection (REMOTE_ADDR)."),
        IPSource.FORWARDED: _("Taken from X-Forwarded-For, since the connection is from a proxy."),
        IPSource.SETTING: _("Taken from RATELIMIT_IP_META_KEY."),
    }
    return IPDiagnostics(
        address=client_ip.address.text,
        client_label=describe_client(client_ip.address.client_key),
        source=source_descriptions[client_ip.source],
        is_trusted=resolver.is_ip_trusted(request, client_ip),
        remote_addr=request.META.get("REMOTE_ADDR"),
        forwarded_for=request.META.get("HTTP_X_FORWARDED_FOR"),
        trusted_proxies=_describe_trusted_proxies(),
    )
