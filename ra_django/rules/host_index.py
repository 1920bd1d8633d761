"""Finds the rules that require a given host, in a time that does not depend on their number."""

from collections.abc import Sequence

from ra_django.rules.compiled import MaintenanceRule, Rule
from ra_django.rules.conditions import ConditionKind

# With fewer such rules, testing each one's condition is cheaper than a lookup.
MIN_INDEXED_RULES = 4
_MAX_HOST_LENGTH = 255  # in DNS. A Host header may be far longer


class HostIndex:
    """It only narrows the candidates. Each rule's own condition is still tested."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        hosts_by_rule = {rule: hosts for rule in rules if (hosts := _get_required_hosts(rule))}
        if len(hosts_by_rule) < MIN_INDEXED_RULES:
            hosts_by_rule = {}
        self.is_empty = not hosts_by_rule
        self.common_rules = [rule for rule in rules if rule not in hosts_by_rule]
        # A window applies if its condition cannot be evaluated.
        self._windows = tuple(rule for rule in hosts_by_rule if isinstance(rule, MaintenanceRule))
        self._rules_by_host: dict[str, tuple[Rule, ...]] = {}
        for rule, hosts in hosts_by_rule.items():
            for host in hosts:
                self._rules_by_host[host] = (*self._rules_by_host.get(host, ()), rule)
        self._has_wildcards = any(host.startswith("*") for host in self._rules_by_host)

    def find_rules(self, host: str | None) -> tuple[Rule, ...]:
        """Return the candidates other than `common_rules`. `host` is None if it is not allowed."""
        if host is None:
            return self._windows
        rules = self._rules_by_host.get(host, ())
        if self._has_wildcards:
            parent = host[-_MAX_HOST_LENGTH:]
            while parent := parent.partition(".")[2]:
                rules += self._rules_by_host.get(f"*.{parent}", ())
        return rules


def _get_required_hosts(rule: Rule) -> Sequence[str]:
    """Return the rule's `host:` values if each is a host or `*.` and a host, or else nothing."""
    for condition in rule.conditions.when:
        if condition.kind == ConditionKind.HOST:
            is_indexable = all("*" not in host.removeprefix("*.") for host in condition.values)
            return condition.values if is_indexable else ()
    return ()
