"""IP addresses, an index of networks, and the parsing of network lists."""

import ipaddress
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from zlib import crc32

from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.client_keys import ClientKey, ClientKind
from ra_django.rules.normalization import split_list_entries

type Network = ipaddress.IPv4Network | ipaddress.IPv6Network

MAX_NETWORKS = 10_000
STARTS_WITH_ADDRESS = re.compile(r"[\"'\[ ]*(\d+\.\d|[0-9a-f]{0,4}:[0-9a-f]{0,4}:)", re.IGNORECASE)
# A semicolon separates two addresses, or starts a comment as in Spamhaus's lists.
_TRAILING_COMMENT = re.compile(rf"#.*|;(?!{STARTS_WITH_ADDRESS.pattern}).*", re.IGNORECASE)
_IPV4_BITS = 32
_IPV6_BITS = 128
_IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
# Knuth's multiplicative hash. CRC-32 alone gives correlated values for neighbouring addresses.
_HASH_MULTIPLIER = 2654435761


class Address:
    """An IP address. If the given text is not one, `text` is empty and `bit_length` is 0.

    `client_key` names the address, or its network if the prefix is shorter than the address.
    """

    __slots__ = ("bit_length", "client_key", "number", "text")

    def __init__(
        self, text: str = "", *, ipv4_prefix_length: int = 32, ipv6_prefix_length: int = 64
    ) -> None:
        packed = _pack_address(text)
        self.bit_length = len(packed) * 8
        self.number = int.from_bytes(packed)
        is_ipv4 = self.bit_length == _IPV4_BITS
        family = AF_INET if is_ipv4 else AF_INET6
        prefix_length = ipv4_prefix_length if is_ipv4 else ipv6_prefix_length
        self.text = inet_ntop(family, packed) if packed else ""
        counted_as = self.text or "unknown"
        if (host_bits := self.bit_length - prefix_length) > 0:
            packed_network = (self.number >> host_bits << host_bits).to_bytes(len(packed))
            counted_as = f"{inet_ntop(family, packed_network)}/{prefix_length}"
        self.client_key = ClientKey.from_value(ClientKind.IP, counted_as)

    @property
    def network_key(self) -> ClientKey:
        """The client under the key `network`: the IPv4 /24 or the IPv6 /48."""
        return _get_network_key(self.text)

    @property
    def jitter_fraction(self) -> float:
        """A number in [0, 1) that is stable for one client and uniform over all clients."""
        return crc32(self.client_key.encode()) * _HASH_MULTIPLIER % 2**32 / 2**32


@lru_cache(4096)
def _get_network_key(address_text: str) -> ClientKey:
    return Address(address_text, ipv4_prefix_length=24, ipv6_prefix_length=48).client_key


def _pack_address(text: str) -> bytes:
    """Return the bytes of an address with an optional port, or b"" if `text` is not one."""
    text = text.strip()
    try:
        if ":" not in text:
            return inet_pton(AF_INET, text)
        if text.count(":") == 1:
            return inet_pton(AF_INET, text.partition(":")[0])
        without_port = text.removeprefix("[").partition("]")[0]
        packed = inet_pton(AF_INET6, without_port.partition("%")[0])
    except OSError, ValueError:
        return b""
    return packed.removeprefix(_IPV4_MAPPED_PREFIX)


class _RangeTable[T]:
    """One address family's networks, flattened into disjoint ranges in ascending order."""

    def __init__(self, entries: Iterable[tuple[Network, T]]) -> None:
        self.range_starts = [0]
        self.range_values: list[tuple[T, ...]] = [()]
        values_by_network: dict[tuple[int, int], list[T]] = {}
        for network, value in entries:
            # The negated size sorts a network before the networks inside it.
            sort_key = (int(network.network_address), -network.num_addresses)
            values_by_network.setdefault(sort_key, []).append(value)

        # Two networks are either disjoint or nested, so the enclosing ones form a stack.
        self._enclosing: list[tuple[int, tuple[T, ...]]] = []
        for start, negated_size in sorted(values_by_network):
            self._close_networks_ending_by(start)
            values = (*values_by_network[start, negated_size], *self._get_enclosing_values())
            self._enclosing.append((start - negated_size, values))
            self._start_range(start)
        self._close_networks_ending_by(2**_IPV6_BITS)

    def _get_enclosing_values(self) -> tuple[T, ...]:
        return self._enclosing[-1][1] if self._enclosing else ()

    def _start_range(self, start: int) -> None:
        self.range_starts.append(start)
        self.range_values.append(self._get_enclosing_values())

    def _close_networks_ending_by(self, position: int) -> None:
        while self._enclosing and self._enclosing[-1][0] <= position:
            end, _values = self._enclosing.pop()
            self._start_range(end)


class NetworkIndex[T]:
    """Maps networks to values. A lookup is one binary search."""

    def __init__(self, entries: Iterable[tuple[Network, T]]) -> None:
        entries = list(entries)
        self._is_empty = not entries
        self._tables = {
            bit_length: _RangeTable(
                (network, value)
                for network, value in entries
                if network.max_prefixlen == bit_length
            )
            for bit_length in (0, _IPV4_BITS, _IPV6_BITS)
        }

    def __bool__(self) -> bool:
        return not self._is_empty

    def __contains__(self, address: Address) -> bool:
        return bool(self.find_values(address))

    def find_values(self, address: Address) -> Sequence[T]:
        """Return the values of the networks that contain `address`, narrowest first."""
        table = self._tables[address.bit_length]
        return table.range_values[bisect_right(table.range_starts, address.number) - 1]


@lru_cache(2 * MAX_NETWORKS)  # parsing is half the cost of compiling, which each edit repeats
def parse_network(text: str) -> Network:
    try:
        network = ipaddress.ip_network(text.strip().strip("[]"), strict=False)
    except ValueError:
        message = _("“%(text)s” is not an address or a network, such as 192.0.2.7 or 192.0.2.0/24.")
        if re.match(r"\s*\d+\.[\d.]*[-*x~]", text):
            message += " " + _("Write a range or a wildcard as a network.")
        raise ValidationError(message, params={"text": text.strip()}) from None
    if isinstance(network, ipaddress.IPv6Network) and network.network_address.ipv4_mapped:
        prefix_length = network.prefixlen - (_IPV6_BITS - _IPV4_BITS)
        return ipaddress.IPv4Network((network.network_address.ipv4_mapped, prefix_length))
    return network


def parse_networks(text: str) -> tuple[Network, ...]:
    """Parse a list of addresses and networks, dropping duplicates."""
    without_comments = _TRAILING_COMMENT.sub("", "\n".join(split_list_entries(text)))
    without_inner_spaces = re.sub(r" *([/-]) *", r"\1", without_comments)
    entries = re.findall(r"[^\s,;'\"\[\]]+", without_inner_spaces)
    if len(entries) > MAX_NETWORKS:
        raise ValidationError(_("List up to %(most)d networks."), params={"most": MAX_NETWORKS})
    return tuple(dict.fromkeys(map(parse_network, entries)))


def normalize_networks(text: str) -> list[str]:
    """Return the canonical text of each network, and reject a netmask that stands alone."""
    networks = [format_network(network) for network in parse_networks(text)]
    for network in networks:
        if network.startswith("255."):
            raise ValidationError(
                _("“%(text)s” is a mask. Join it to its address with a slash."),
                params={"text": network},
            )
    return networks


def format_network(network: Network) -> str:
    """Return CIDR notation, or the bare address for a network of one address."""
    return str(network.network_address if network.prefixlen == network.max_prefixlen else network)
