"""Compiled conditions, which select the clients that a rule applies to."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import override

from ra_django.rules.addresses import Network, NetworkIndex, format_network
from ra_django.rules.globs import translate_glob, translate_user_agent_glob
from ra_django.rules.identity import ClientIdentity, OversizedValueError

# Longer values are not cached, which bounds the cache in bytes.
_MAX_CACHED_VALUE_LENGTH = 400
# Bounds on the length of a request's values, and on that times the number of alternatives.
MAX_TESTED_LENGTH = 65_536
MAX_MATCHING_STEPS = 1_000_000


class ConditionKind(StrEnum):
    """The built-in conditions."""

    HOST = "host"
    ADDRESS = "address"
    HEADER = "header"
    GET = "get"
    GROUP = "group"
    SIGNED_IN = "signed_in"
    STAFF = "staff"


_REQUEST_ONLY_KINDS = (
    ConditionKind.HOST,
    ConditionKind.ADDRESS,
    ConditionKind.HEADER,
    ConditionKind.GET,
)


class Condition(ABC):
    def __init__(self, kind: str, *, name: str = "", values: Sequence[str] = ()) -> None:
        self.kind = kind  # a ConditionKind, or a name from the CONDITIONS setting
        self.name = name  # of the header or query argument
        self.values = values
        self.may_query_database = kind not in _REQUEST_ONLY_KINDS

    def __str__(self) -> str:
        return f"{self.subject}: {', '.join(self.values)}" if self.values else self.subject

    @property
    def subject(self) -> str:
        """What is tested, such as `host` or `header:user-agent`."""
        return f"{self.kind}:{self.name}" if self.name else str(self.kind)

    @abstractmethod
    def matches_identity(self, identity: ClientIdentity) -> bool | None:
        """Return whether the condition is true, or None if that cannot be determined."""


class UserCondition(Condition):
    """`signed_in` or `staff`."""

    @override
    def matches_identity(self, identity: ClientIdentity) -> bool | None:
        if user := identity.user:
            return self.kind == ConditionKind.SIGNED_IN or user.is_staff
        return None if identity.is_user_unknown else False


class CustomCondition(Condition):
    """A function from the CONDITIONS setting."""

    @override
    def matches_identity(self, identity: ClientIdentity) -> bool | None:
        return identity.evaluate_custom_condition(self.kind)


class AddressCondition(Condition):
    def __init__(self, networks: Sequence[Network]) -> None:
        values = [format_network(network) for network in networks]
        super().__init__(ConditionKind.ADDRESS, values=values)
        self._index = NetworkIndex((network, True) for network in networks)

    @override
    def matches_identity(self, identity: ClientIdentity) -> bool:
        return identity.address in self._index


class GlobCondition(Condition):
    """The host, a header, a query argument or a group matches one of the globs in `values`."""

    def __init__(self, kind: ConditionKind, *, name: str, values: Sequence[str]) -> None:
        super().__init__(kind, name=name, values=values)
        is_user_agent = kind is ConditionKind.HEADER and name == "user-agent"
        translate = translate_user_agent_glob if is_user_agent else translate_glob
        alternatives = (translate(value.casefold()) for value in values)
        self._max_length = min(MAX_TESTED_LENGTH, MAX_MATCHING_STEPS // len(values))
        self._regex = re.compile("|".join(alternatives), re.DOTALL)
        self._matches_value_cached = lru_cache(256)(self._matches_value)

    @override
    def matches_identity(self, identity: ClientIdentity) -> bool | None:
        if (values := self._get_tested_values(identity)) is None:
            return None
        total_length = 0
        for value in values:
            total_length += len(value) + 1
            if total_length > self._max_length and self.kind is not ConditionKind.GROUP:
                raise OversizedValueError
            is_short = len(value) < _MAX_CACHED_VALUE_LENGTH
            if self._matches_value_cached(value) if is_short else self._matches_value(value):
                return True
        return False

    def _get_tested_values(self, identity: ClientIdentity) -> Sequence[str] | None:
        match self.kind:
            case ConditionKind.HEADER:
                return identity.get_header_values(self.name)
            case ConditionKind.HOST:
                return identity.get_hosts()
            case ConditionKind.GET:
                return identity.get_query_values(self.name)
        return identity.get_group_names()

    def _matches_value(self, value: str) -> bool:
        return bool(value and self._regex.fullmatch(value.strip().casefold()))


class RuleConditions:
    """A rule applies if all of `when` are true and none of `unless` is."""

    def __init__(self, *, when: Sequence[Condition], unless: Sequence[Condition]) -> None:
        self.when = when
        self.unless = unless
        conditions = [*when, *unless]
        self.may_query_database = any(condition.may_query_database for condition in conditions)
        # Whether two clients that request the same URL can get different results.
        self.varies_by_client = any(
            condition.kind not in (ConditionKind.HOST, ConditionKind.GET)
            for condition in conditions
        )
        # Conditions that need no query are evaluated first.
        conditions.sort(key=lambda condition: condition.may_query_database)
        self._evaluation_order = [(condition, condition in unless) for condition in conditions]

    def __bool__(self) -> bool:
        return bool(self._evaluation_order)

    def find_contradiction(self) -> Condition | None:
        """Return a required condition under which the rule is always lifted."""
        exempting = {str(condition) for condition in self.unless}
        if ConditionKind.SIGNED_IN in exempting:
            exempting.add(ConditionKind.STAFF)
        return next((condition for condition in self.when if str(condition) in exempting), None)

    def find_exemption(
        self,
        identity: ClientIdentity,
        *,
        apply_if_unknown: bool = False,
        allow_queries: bool = True,
    ) -> Condition | None:
        """Return the condition that exempts `identity` from the rule, or None if it applies.

        An `unless` condition with an unknown result exempts nobody. A `when` condition with an
        unknown result counts as `apply_if_unknown`. Without `allow_queries`, conditions that may
        query the database are skipped.
        """
        for condition, is_unless in self._evaluation_order:
            if condition.may_query_database and not allow_queries:
                break
            try:
                is_match = condition.matches_identity(identity)
            except OversizedValueError:
                continue  # so that padding a request lifts no rule
            if is_unless:
                if is_match and (condition.kind != ConditionKind.ADDRESS or identity.is_ip_trusted):
                    return condition
            elif not (apply_if_unknown if is_match is None else is_match):
                return condition
        return None
