"""Plans, which give a client other rates, and costs, which weight its requests."""

import re
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from cachetools import FIFOCache
from django.core.exceptions import ValidationError
from django.utils.translation import gettext as _

from ra_django.rules.durations import reject_ambiguous_unit
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.normalization import normalize_text, split_list_entries, strip_quotes
from ra_django.rules.patterns import Pattern, parse_patterns
from ra_django.rules.rates import MAX_COUNT, Rate, format_rates, parse_rates

MAX_PLANS = 50
MAX_COSTS = 200
# A worker reuses a client's plan for this many seconds, so that not every request queries for it.
PLAN_CACHE_TTL = 5
PLAN_CACHE_SIZE = 10_000


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """Rates for a limit's counter. A client keeps its usage when its plan changes."""

    name: str  # empty for the limit's own rates
    rates: tuple[Rate, ...]


@dataclass(frozen=True, slots=True)
class PathCost:
    pattern: Pattern
    cost: int


@dataclass(frozen=True, slots=True)
class _CachedPlan:
    plan: Plan
    selected_at: float


class PlanSelector:
    def __init__(self, plans: Sequence[Plan], default_plan: Plan) -> None:
        self._plans_by_name = {normalize_plan_name(plan.name): plan for plan in plans}
        self._default_plan = default_plan
        # Not a TTLCache, because an expired entry is still used if the lookup fails.
        self._cache: FIFOCache[Hashable, _CachedPlan] = FIFOCache(PLAN_CACHE_SIZE)
        self._write_lock = threading.Lock()

    def select_plan(self, identity: ClientIdentity, cache_key: Hashable, now: float) -> Plan:
        """Return the first listed plan that `identity` has, or its last known one on failure."""
        try:
            cached = self._cache[cache_key]
        except KeyError:
            last_known_plan = self._default_plan
        else:
            is_fresh = cached.selected_at <= now < cached.selected_at + PLAN_CACHE_TTL
            if is_fresh or not identity.can_query_database:
                return cached.plan
            last_known_plan = cached.plan
        if (plan_names := identity.get_plan_names()) is None:
            return last_known_plan
        normalized_names = set(map(normalize_plan_name, plan_names))
        matching = (plan for name, plan in self._plans_by_name.items() if name in normalized_names)
        plan = next(matching, self._default_plan)
        with self._write_lock:
            self._cache[cache_key] = _CachedPlan(plan=plan, selected_at=now)
        return plan


def normalize_plan_name(name: object) -> str:
    return " ".join(normalize_text(str(name)).casefold().split())


def parse_plans(text: str) -> list[Plan]:
    """Parse a `plans` field, whose lines look like `Pro: 100/s, 1000000/month`."""
    plans: dict[str, Plan] = {}
    for line in split_list_entries(text):
        name, _colon, rates_text = map(strip_quotes, line.rpartition(":"))
        has_several_plans = re.search(r"\d/\w+.*:", line)
        if not name or has_several_plans:
            raise ValidationError(
                _("“%(text)s” is not a plan. Write one a line, like Pro: 100/s, 1000000/month."),
                params={"text": line},
            )
        if normalize_plan_name(name) in plans:
            raise ValidationError(_("“%(text)s” is there twice."), params={"text": name})
        plans[normalize_plan_name(name)] = Plan(name=name, rates=parse_rates(rates_text))
        if len(plans) > MAX_PLANS:
            raise ValidationError(_("Give up to %(most)d lines."), params={"most": MAX_PLANS})
    return list(plans.values())


def normalize_plans(text: str) -> str:
    for line in split_list_entries(text):
        reject_ambiguous_unit(line.rpartition(":")[2])
    return "\n".join(f"{plan.name}: {format_rates(plan.rates)}" for plan in parse_plans(text))


def parse_costs(text: str) -> list[PathCost]:
    """Parse a `costs` field, whose lines look like `/api/export/* = 10`."""
    lines = split_list_entries(text)
    if len(lines) > MAX_COSTS:
        raise ValidationError(_("Give up to %(most)d lines."), params={"most": MAX_COSTS})
    costs: list[PathCost] = []
    for line in lines:
        match = re.fullmatch(r"(?P<path>\S.*?) *(?:=|: ) *(?P<cost>[0-9]{1,10})", line)
        if not match or not 0 < int(match["cost"]) <= MAX_COUNT or "?" in line:
            raise ValidationError(
                _(
                    "“%(text)s” is not a cost. Write a path and a whole number from 1, like "
                    "/api/export/* = 10."
                ),
                params={"text": line},
            )
        patterns = parse_patterns(strip_quotes(match["path"]))
        costs.extend(PathCost(pattern=pattern, cost=int(match["cost"])) for pattern in patterns)
    return costs
