"""Resolves the client's IP address, behind any proxies."""

import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, lru_cache

from django.conf import settings
from django.http import HttpRequest
from django.utils.module_loading import import_string

from ra_django.conf import clear_on_setting_change, get_config
from ra_django.http.proxy_ranges import ProxyKind, build_default_proxy_index
from ra_django.log import log_failure
from ra_django.rules.addresses import Address, NetworkIndex

MAX_HOPS = 20
# A longer X-Forwarded-For is not cached, which bounds the cache in bytes as well as in entries.
_MAX_CACHED_HEADER_LENGTH = 200
# These reveal a proxy that does not send X-Forwarded-For.
_PROXY_HEADERS = (
    "HTTP_FORWARDED",
    "HTTP_X_REAL_IP",
    "HTTP_VIA",
    "HTTP_X_FORWARDED_PROTO",
    "HTTP_X_FORWARDED_HOST",
)

_FORWARDED_FOR_PARAMETER = re.compile(r'(?:^|[ ;])for="?([^";]*)', re.IGNORECASE)

# The value of RATELIMIT_IP_META_KEY: a key of request.META, a function, or its dotted path.
type _IPSetting = str | Callable[[HttpRequest], object]


class IPSource(StrEnum):
    PEER = "peer"  # REMOTE_ADDR
    FORWARDED = "forwarded"  # X-Forwarded-For
    SETTING = "setting"  # RATELIMIT_IP_META_KEY


@dataclass(frozen=True, slots=True)
class ClientIP:
    address: Address
    source: IPSource
    has_trusted_source: bool  # necessary for `ClientIPResolver.is_ip_trusted`, but not sufficient
    untrusted_hops: tuple[str, ...] = ()  # the X-Forwarded-For entries to the left of `address`


class ClientIPResolver:
    def __init__(self) -> None:
        config = get_config()
        trusted_proxies = config.trusted_proxies
        self._ipv4_prefix_length = config.ipv4_prefix_length
        self._ipv6_prefix_length = config.ipv6_prefix_length
        self._is_configured = trusted_proxies is not None
        self._hop_count = trusted_proxies if isinstance(trusted_proxies, int) else 0
        if self._is_configured:
            networks = trusted_proxies if isinstance(trusted_proxies, tuple) else ()
            self._proxy_index = NetworkIndex((network, ProxyKind.PROXY) for network in networks)
        else:
            self._proxy_index = build_default_proxy_index()
        self._is_on_fly_io = not self._is_configured and "FLY_APP_NAME" in os.environ
        self._daphne_rewrites_peer = "daphne.cli" in sys.modules and "--proxy-headers" in sys.argv
        self._ip_setting: _IPSetting | None = getattr(settings, "RATELIMIT_IP_META_KEY", None)
        if self._is_configured and self._ip_setting in ("REMOTE_ADDR", "HTTP_X_FORWARDED_FOR"):
            self._ip_setting = None  # TRUSTED_PROXIES says how to read those two
        self._resolve_chain_cached = lru_cache(4096)(self._resolve_chain)

    def parse_address(self, text: str) -> Address:
        """Parse `text` with the site's prefix lengths, without checking where it came from."""
        return Address(
            text,
            ipv4_prefix_length=self._ipv4_prefix_length,
            ipv6_prefix_length=self._ipv6_prefix_length,
        )

    def resolve_ip(self, request: HttpRequest) -> ClientIP:
        meta = request.META
        peer = meta.get("REMOTE_ADDR") or ""
        forwarded_for = meta.get("HTTP_X_FORWARDED_FOR", "")
        if self._ip_setting:
            address = self._read_ip_setting(request, self._ip_setting)
            if address.text:
                is_proxied = bool(self._hop_count or self._get_proxy_kind(Address(peer)))
                is_trusted = self._is_configured and is_proxied
                return ClientIP(address, IPSource.SETTING, has_trusted_source=is_trusted)
        is_cacheable = len(forwarded_for) < _MAX_CACHED_HEADER_LENGTH
        resolve_chain = self._resolve_chain_cached if is_cacheable else self._resolve_chain
        if peer and peer in forwarded_for and _may_rewrite_peer(request):
            return self._resolve_rewritten_peer(request, peer, forwarded_for, resolve_chain)
        return resolve_chain(peer, forwarded_for)

    def is_ip_trusted(self, request: HttpRequest, client_ip: ClientIP) -> bool:
        """Return whether `client_ip` is reliable enough to earn an exemption.

        It is not if it belongs to a proxy that relayed the request without naming the client.
        """
        address = client_ip.address
        if not (client_ip.has_trusted_source and address.text):
            return False
        is_relayed = client_ip.source is IPSource.PEER and any(
            header in request.META for header in _PROXY_HEADERS
        )
        return not (is_relayed and self._get_proxy_kind(address))

    def _resolve_rewritten_peer(
        self,
        request: HttpRequest,
        peer: str,
        forwarded_for: str,
        resolve_chain: Callable[[str, str], ClientIP],
    ) -> ClientIP:
        """Resolve an ASGI request whose `peer` also appears in X-Forwarded-For.

        uvicorn and daphne can replace the peer with an entry that the client wrote. The real peer,
        which the server trusted, is then lost. Port 0 shows this, as no real connection has it.
        """
        port = str(request.META.get("REMOTE_PORT", 0))
        unknown_ip = ClientIP(Address(), IPSource.PEER, has_trusted_source=False)
        trusts_no_proxy = self._is_configured and not (self._hop_count or self._proxy_index)
        ip_if_rewritten = unknown_ip if trusts_no_proxy else resolve_chain("", forwarded_for)
        if port == "0" or self._daphne_rewrites_peer:
            return ip_if_rewritten
        ip_if_direct = resolve_chain(peer, forwarded_for)
        forwarded_port = request.META.get("HTTP_X_FORWARDED_PORT", "").strip()
        if port not in forwarded_for and port != forwarded_port:
            return ip_if_direct
        # The server may have copied the port from the header, or the client may have named its own
        # port there. If the two results differ, one is forged, so neither gets a quota of its own.
        is_unambiguous = ip_if_rewritten.address.text == ip_if_direct.address.text
        return ip_if_rewritten if is_unambiguous else unknown_ip

    def _read_ip_setting(self, request: HttpRequest, setting: _IPSetting) -> Address:
        try:
            if not isinstance(setting, str):
                value = setting(request)
            elif "." in setting:
                value = import_string(setting)(request)
            else:
                value = request.META.get(setting, "")
            return self.parse_address(read_last_address(str(value)))
        except Exception as error:
            log_failure("key", "RATELIMIT_IP_META_KEY failed", error)
            return Address()

    def _get_proxy_kind(self, address: Address) -> ProxyKind | None:
        """Return what kind of trusted proxy `address` is, or None if it is not one."""
        if not address.text:  # a Unix socket
            return ProxyKind.PROXY
        return next(iter(self._proxy_index.find_values(address)), None)

    def _resolve_chain(self, peer: str, forwarded_for: str) -> ClientIP:
        entries = forwarded_for.rsplit(",", MAX_HOPS)[-MAX_HOPS:] if forwarded_for else []
        if self._hop_count:
            return self._resolve_by_hop_count(peer, entries)
        return self._resolve_by_networks(peer, forwarded_for, entries)

    def _resolve_by_hop_count(self, peer: str, entries: list[str]) -> ClientIP:
        if entries:
            client_index = max(len(entries) - self._hop_count, 0)
            address = self.parse_address(entries[client_index])
            if address.text:
                return ClientIP(
                    address,
                    IPSource.FORWARDED,
                    has_trusted_source=len(entries) >= self._hop_count,
                    untrusted_hops=tuple(entries[:client_index]),
                )
        return ClientIP(self.parse_address(peer), IPSource.PEER, has_trusted_source=False)

    def _resolve_by_networks(self, peer: str, forwarded_for: str, entries: list[str]) -> ClientIP:
        """Consume `entries` from the right, for as long as a trusted proxy appended them."""
        address = self.parse_address(peer)
        source = IPSource.PEER
        proxy_kind = self._get_proxy_kind(address)
        expects_fly_io_entry = self._is_on_fly_io
        while proxy_kind and entries:
            if proxy_kind is ProxyKind.LOAD_BALANCER and len(entries) > 1:
                entries.pop()  # the load balancer's own public address
            forwarded_address = self.parse_address(entries.pop())
            if not forwarded_address.text:
                break
            address = forwarded_address
            source = IPSource.FORWARDED
            proxy_kind = None if proxy_kind is ProxyKind.CDN else self._get_proxy_kind(address)
            if expects_fly_io_entry and proxy_kind is not ProxyKind.PROXY:
                # Fly.io's last entry is the app's own address.
                proxy_kind = ProxyKind.PROXY
                expects_fly_io_entry = False
        if self._is_configured:
            is_trusted = proxy_kind is None
        else:
            # Without TRUSTED_PROXIES, only a direct connection is trusted.
            may_be_proxied = bool(forwarded_for and (proxy_kind or peer in forwarded_for))
            may_be_client = proxy_kind in (None, ProxyKind.PROXY)
            is_trusted = source is IPSource.PEER and may_be_client and not may_be_proxied
        return ClientIP(
            address, source, has_trusted_source=is_trusted, untrusted_hops=tuple(entries)
        )


def _may_rewrite_peer(request: HttpRequest) -> bool:
    """An ASGI server may. Mangum's port is 0 too, but its peer is the one that AWS saw."""
    scope = getattr(request, "scope", None)
    return scope is not None and "aws.event" not in scope


def read_last_address(header_value: str) -> str:
    """Return the last entry of a list of addresses, or of a Forwarded header (RFC 7239)."""
    last_entry = header_value.rpartition(",")[2]
    parameter = _FORWARDED_FOR_PARAMETER.search(last_entry) if "=" in last_entry else None
    return parameter[1] if parameter else last_entry


@clear_on_setting_change
@cache
def get_ip_resolver() -> ClientIPResolver:
    return ClientIPResolver()
