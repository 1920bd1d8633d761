"""The status of a stored rule or override."""

from dataclasses import dataclass

from ra_django.rules.compiled import RuleState


@dataclass(frozen=True)
class RuleStatus:
    state: RuleState
    error_message: str = ""  # why the rule does not compile, if the state is BROKEN
