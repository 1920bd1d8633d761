"""Rules as they are published: the models' fields, with times in seconds since the epoch.

The attribute names are the stored JSON format. Two releases read each other's rows during a
deploy, so each field needs a default that leaves an existing rule's behaviour unchanged.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Self


class CountMode(StrEnum):
    """The values of a rate limit's `counts` field."""

    ALL = ""
    FAILURES = "failures"  # responses with a 4xx status
    SUCCESSES = "successes"  # responses with a status below 400


class OverrideAction(StrEnum):
    RATE = "rate"
    EXEMPT = "exempt"
    BLOCK = "block"


@dataclass(frozen=True)
class Row:
    kind: ClassVar[str]
    id: int | None = None

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Create a row, with defaults for missing fields, and ignoring unknown ones."""
        return cls(**{name: values[name] for name in values.keys() & cls.__match_args__})


@dataclass(frozen=True)
class RuleRow(Row):
    name: str = ""
    enabled: bool = True
    paths: str = ""
    except_paths: str = ""
    retry_after_form: str = ""
    message: str = ""
    when: str = ""
    unless: str = ""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class WindowRow(RuleRow):
    kind = "window"
    starts_at: float | None = None
    ends_at: float | None = None
    hold: bool = False
    read_only: bool = False
    repeat_from: str | None = None  # a time of day in ISO form, as is `repeat_until`
    repeat_until: str | None = None
    weekdays: str = ""
    time_zone: str = ""
    spread: int = 60
    allow_staff: bool = False
    allowed_addresses: str = ""
    bypass_nonce: str = ""
    occasion_message: str = ""
    adjusted_at: float | None = None
    adjusted_end: float | None = None


@dataclass(frozen=True)
class LimitRow(RuleRow):
    kind = "limit"
    rate: str = ""
    key: str = "ip"
    address_rate: str = ""
    methods: str = ""
    applies_to: str = ""
    exempt_staff: bool = False
    observe_only: bool = False
    counts: str = ""
    penalty: str = ""
    plans: str = ""
    costs: str = ""
    counter_salt: int = 0


@dataclass(frozen=True)
class OverloadRuleRow(RuleRow):
    kind = "guard"
    max_queue_ms: int | None = None
    at_once: int | None = None
    key: str = "all"
    observe_only: bool = False


@dataclass(frozen=True)
class OverrideRow(Row):
    kind = "override"
    client: str = ""
    limit_id: int | None = None
    action: str = "exempt"
    rate: str = ""
    expires_at: float | None = None
    secret_ids: str = ""

    def __str__(self) -> str:
        return self.client


@dataclass(frozen=True)
class RuleRows:
    windows: Sequence[WindowRow] = ()
    limits: Sequence[LimitRow] = ()
    overrides: Sequence[OverrideRow] = ()
    database_id: int = 0
    guards: Sequence[OverloadRuleRow] = field(default_factory=list, kw_only=True)
