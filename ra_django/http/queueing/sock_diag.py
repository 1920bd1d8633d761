"""Reads the state of TCP sockets that we have no descriptor for, through Linux's sock_diag(7)."""

import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple

# `tcpi_last_data_recv` in struct tcp_info: milliseconds since data last arrived.
_LAST_DATA_RECEIVED = struct.Struct("=52xI")
TCP_INFO_SIZE = _LAST_DATA_RECEIVED.size

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_LOOKUP_FLAGS = 0x1
_DUMP_FLAGS = 0x301
_INET_DIAG_INFO = 2
_NO_COOKIE = b"\xff" * 8
_READ_SIZE = 65_536
# struct nlmsghdr, as the length, the type and the flags.
_MESSAGE_HEADER = struct.Struct("=IHH8x")
# struct inet_diag_req_v2, as the family, protocol, extensions and states, the local and remote
# port, the local and remote address, and the cookie.
_REQUEST = struct.Struct("=BBBxI2s2s16s16s4x8s")
# struct inet_diag_msg, as the state, the local address, the receive queue's length and the inode.
_SOCKET_RECORD = struct.Struct("=xB6x16s32xI8xI")
_ATTRIBUTE_HEADER = struct.Struct("=HH")


class SocketStates(IntFlag):
    CONNECTED = 1 << 1 | 1 << 8  # ESTABLISHED, or CLOSE_WAIT if the client has given up
    LISTENING = 1 << 10


class TcpAddress(NamedTuple):
    host: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    def pack_host(self) -> bytes:
        return socket.inet_pton(self.family, self.host).ljust(16, b"\0")


@dataclass(frozen=True, slots=True, kw_only=True)
class SocketRecord:
    is_connected: bool
    is_accepted: bool
    packed_local_host: bytes
    queue_length: int  # for a listening socket, of connections that are yet to be accepted
    attributes: bytes

    def get_seconds_since_last_data(self) -> float:
        for attribute_type, payload in _split_records(self.attributes, _ATTRIBUTE_HEADER):
            if attribute_type == _INET_DIAG_INFO:
                return parse_seconds_since_last_data(payload)
        return 0


def parse_seconds_since_last_data(tcp_info: bytes) -> float:
    (milliseconds,) = _LAST_DATA_RECEIVED.unpack_from(tcp_info.ljust(TCP_INFO_SIZE, b"\0"))
    return float(milliseconds / 1000)


def list_sockets(local: TcpAddress, states: SocketStates) -> list[SocketRecord]:
    """Return the sockets on the port of `local`. Raise OSError if the kernel does not tell."""
    return list(_query_kernel(_DUMP_FLAGS, states, local, remote=None))


def find_connection(local: TcpAddress, remote: TcpAddress) -> SocketRecord | None:
    try:
        record = next(_query_kernel(_LOOKUP_FLAGS, SocketStates.CONNECTED, local, remote))
    except OSError:
        return None
    return record if record.is_connected else None  # the kernel falls back to the listener


def _query_kernel(
    flags: int, states: SocketStates, local: TcpAddress, remote: TcpAddress | None
) -> Iterator[SocketRecord]:
    body = _REQUEST.pack(
        local.family,
        socket.IPPROTO_TCP,
        1 << (_INET_DIAG_INFO - 1),
        states,
        local.port.to_bytes(2),
        remote.port.to_bytes(2) if remote else b"",
        local.pack_host(),
        remote.pack_host() if remote else b"",
        _NO_COOKIE,
    )
    header = _MESSAGE_HEADER.pack(_MESSAGE_HEADER.size + len(body), _SOCK_DIAG_BY_FAMILY, flags)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(header + body)
        while True:
            for message_type, message in _split_records(netlink.recv(_READ_SIZE), _MESSAGE_HEADER):
                if message_type != _SOCK_DIAG_BY_FAMILY:
                    # The end of a list, or an error. Either holds 0 or a negative errno.
                    if errno := -int.from_bytes(message[:4], sys.byteorder, signed=True):
                        raise OSError(errno, "sock_diag failed")
                    return
                state, local_host, queue_length, inode = _SOCKET_RECORD.unpack_from(message)
                yield SocketRecord(
                    is_connected=bool(1 << state & SocketStates.CONNECTED),
                    is_accepted=bool(inode),
                    packed_local_host=local_host,
                    queue_length=queue_length,
                    attributes=message[_SOCKET_RECORD.size :],
                )


def _split_records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and payload of each netlink message or attribute in `data`."""
    offset = 0
    while offset < len(data):
        length, record_type, *_flags = header.unpack_from(data, offset)
        yield record_type, data[offset + header.size : offset + length]
        offset += (length + 3) & ~3
