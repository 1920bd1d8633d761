"""A rule snapshot as two values in a store: its body, and a short head that starts with its serial.

A new field or kind of rule needs no new format, since readers ignore what they do not know. Any
other change needs a new format, under new keys. Only format 2 is written. Format 1 is still read,
so that a window that version 0.1.0 published stays in force through an upgrade.
"""

import gzip
import json
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ra_django.distribution.snapshot import HistoryEntry, PendingWrite, RuleSnapshot
from ra_django.rules.schema import LimitRow, OverloadRuleRow, OverrideRow, WindowRow

# What decoding a truncated or otherwise corrupt body can raise.
DECODE_ERRORS = (zlib.error, OSError, EOFError, ValueError, TypeError, LookupError, AttributeError)

# The JSON of format 1 is an array of these values.
_FORMAT_1_FIELDS = ("database_id", "revision", "windows", "limits", "overrides", "pending")


@dataclass(frozen=True, kw_only=True)
class SnapshotFormat:
    body_key: str
    head_key: str
    decode_body: Callable[[bytes], RuleSnapshot]


def encode_snapshot(snapshot: RuleSnapshot) -> dict[str, bytes]:
    """Return the body and the head in the current format, by store key."""
    document = json.dumps({"format": 2, **vars(snapshot)}, default=vars)
    return {
        CURRENT_FORMAT.body_key: gzip.compress(document.encode(), compresslevel=1),
        CURRENT_FORMAT.head_key: b"%d" % snapshot.serial,
    }


def parse_head_serial(head: bytes) -> int | None:
    """Return the serial in a head of either format, or None if the head is corrupt."""
    serial = head.partition(b".")[0]  # format 1 appends a hash of the body
    return int(serial) if serial.isdigit() else None


def _decode_format_2(body: bytes) -> RuleSnapshot:
    return _build_snapshot(json.loads(gzip.decompress(body)))


def _decode_format_1(body: bytes) -> RuleSnapshot:
    serial, _, content = zlib.decompress(body).partition(b"\n")
    document = dict(zip(_FORMAT_1_FIELDS, json.loads(content), strict=True))
    return _build_snapshot(document | {"serial": int(serial)})


def _build_snapshot(document: Mapping[str, Any]) -> RuleSnapshot:
    pending = {
        name: PendingWrite(write["stamp"], [HistoryEntry(*entry) for entry in write["history"]])
        for name, write in document["pending"].items()
    }
    return RuleSnapshot(
        windows=[WindowRow.from_mapping(row) for row in document.get("windows", ())],
        limits=[LimitRow.from_mapping(row) for row in document.get("limits", ())],
        overrides=[OverrideRow.from_mapping(row) for row in document.get("overrides", ())],
        guards=[OverloadRuleRow.from_mapping(row) for row in document.get("guards", ())],
        database_id=document["database_id"],
        revision=document["revision"],
        pending=pending,
        serial=document["serial"],
    )


CURRENT_FORMAT = SnapshotFormat(
    body_key="rules-2.json.gz", head_key="head-2", decode_body=_decode_format_2
)
LEGACY_FORMAT = SnapshotFormat(body_key="rules", head_key="head", decode_body=_decode_format_1)
