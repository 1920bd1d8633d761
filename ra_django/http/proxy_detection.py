"""Detects an untrusted proxy, whose clients are all being counted under its IP address."""

import json
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from django.http import HttpRequest

from ra_django.http.client_ip import IPSource, get_ip_resolver, read_last_address
from ra_django.rules.addresses import Address
from ra_django.stores.base import Store

MAX_SAMPLES = 100
MIN_NEW_SAMPLES = 20
MIN_DISTINCT_CLIENTS = 10
MAX_LISTED_PROXIES = 5
# A report that no worker has repeated for this many seconds is not shown.
REPORT_TTL = 3600

_REPORT_KEY = "forwarding"
# These are never read by default, since a proxy that does not set one passes on the client's own.
_OTHER_META_KEYS = ("HTTP_X_REAL_IP", "HTTP_FORWARDED")


@dataclass(frozen=True, kw_only=True)
class UntrustedProxyReport:
    """The field names are the keys of the stored JSON."""

    at: float  # when the proxy was detected, in epoch seconds
    proxies: list[str]  # its addresses, or none if there are more than MAX_LISTED_PROXIES
    hops: int  # the value of TRUSTED_PROXIES that would trust it
    # Set instead if the proxy sends no X-Forwarded-For: the value of RATELIMIT_IP_META_KEY.
    meta_key: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class _Sample:
    resolved_ip: str
    forwarded_ip: str  # the client that `resolved_ip` claims to forward for, if any
    hop_count: int  # how many proxies would have to be trusted to reach `forwarded_ip`
    meta_key: str = ""  # of the header with `forwarded_ip`, if that is not X-Forwarded-For


class ProxyDetector:
    """Samples the requests that trigger a rule poll, which are up to four a second."""

    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=MAX_SAMPLES)
        self._new_sample_count = 0
        self._may_have_report = True  # in the store

    def sample_request(self, request: HttpRequest) -> None:
        client_ip = get_ip_resolver().resolve_ip(request)
        untrusted_hops = client_ip.untrusted_hops
        entry_count = request.META.get("HTTP_X_FORWARDED_FOR", "").count(",") + 1
        sample = _Sample(
            resolved_ip=client_ip.address.text,
            forwarded_ip=Address(untrusted_hops[-1]).text if untrusted_hops else "",
            hop_count=entry_count - len(untrusted_hops) + 1,
        )
        if client_ip.source is IPSource.PEER and not sample.forwarded_ip:
            sample = _find_other_header(request, sample) or sample
        self._samples.append(sample)
        self._new_sample_count += 1

    def publish_report(self, store: Store) -> None:
        """Write or clear the report in `store`, if there are enough new samples."""
        if self._new_sample_count < MIN_NEW_SAMPLES:
            return
        self._new_sample_count = 0
        report = _detect_proxy(list(self._samples))
        if not (report or self._may_have_report):
            return
        self._may_have_report = report is not None
        store.set_values({_REPORT_KEY: json.dumps(asdict(report) if report else None).encode()})


def _find_other_header(request: HttpRequest, sample: _Sample) -> _Sample | None:
    for meta_key in _OTHER_META_KEYS:
        forwarded_ip = Address(read_last_address(request.META.get(meta_key, ""))).text
        if forwarded_ip and forwarded_ip != sample.resolved_ip:
            return replace(sample, forwarded_ip=forwarded_ip, meta_key=meta_key)
    return None


def read_proxy_report(store: Store) -> UntrustedProxyReport | None:
    fields = json.loads(store.get_values(_REPORT_KEY)[0] or b"null")
    if not fields or time.time() - fields["at"] >= REPORT_TTL:
        return None
    return UntrustedProxyReport(
        at=fields["at"],
        proxies=fields["proxies"],
        hops=fields["hops"],
        meta_key=fields.get("meta_key", ""),
    )


def _detect_proxy(samples: Sequence[_Sample]) -> UntrustedProxyReport | None:
    """Report a proxy if most requests were forwarded, for many clients, over equally many hops."""
    forwarded_samples = [sample for sample in samples if sample.forwarded_ip]
    proxy_ips = {sample.resolved_ip for sample in forwarded_samples}
    client_ips = {sample.forwarded_ip for sample in forwarded_samples}
    remedies = {(sample.hop_count, sample.meta_key) for sample in forwarded_samples}
    is_majority = len(forwarded_samples) * 2 > len(samples)
    if not is_majority or len(client_ips) < MIN_DISTINCT_CLIENTS or len(remedies) != 1:
        return None
    hop_count, meta_key = remedies.pop()
    return UntrustedProxyReport(
        at=time.time(),
        proxies=sorted(proxy_ips) if len(proxy_ips) <= MAX_LISTED_PROXIES else [],
        hops=hop_count,
        meta_key=meta_key,
    )
