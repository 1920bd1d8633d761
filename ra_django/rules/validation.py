"""Validation of a rule's fields in combination. Each function returns messages by field name."""

import json

from django.utils.translation import gettext as _

from ra_django.rules.conditions import Condition
from ra_django.rules.keys import Key, KeyKind, parse_key
from ra_django.rules.options import SIGN_IN_GUARD, Options
from ra_django.rules.plans import parse_costs, parse_plans
from ra_django.rules.rates import Rate, parse_rates
from ra_django.rules.schema import CountMode, LimitRow, OverloadRuleRow

_REQUEST_ONLY_FIELDS = ("paths", "except_paths", "methods", "costs", "counts", "address_rate")


def get_overload_errors(row: OverloadRuleRow, options: Options) -> dict[str, str]:
    key = parse_key(row.key, options.keys)
    if not (row.max_queue_ms or row.at_once):
        return {"max_queue_ms": _("Give the longest wait, or the most at once, or both.")}
    if key.includes_kind(KeyKind.ACCOUNT, KeyKind.CODE):
        return {"key": _("A guard cannot count by account or by code.")}
    if key.kind is not KeyKind.ALL and not row.at_once:
        return {"key": _("A key matters only for the most at once. Give that, or use all.")}
    return {}


def get_limit_errors(row: LimitRow, options: Options) -> dict[str, str]:
    errors = {}
    key = parse_key(row.key, options.keys)
    is_login_limit = key.includes_kind(KeyKind.ACCOUNT)
    if row.applies_to not in ("", "anonymous", "signed_in"):
        errors["applies_to"] = _("It applies to anonymous, to signed_in, or if left empty, to all.")
    if row.counts not in CountMode:
        errors["counts"] = _("It counts failures, successes, or if left empty, every request.")
    if is_login_limit and row.counts == CountMode.SUCCESSES:
        errors["counts"] = _("A limit with the key account counts failures.")
    if is_login_limit and row.enabled and not options.has_sign_in_guard:
        backends = json.dumps([SIGN_IN_GUARD, "django.contrib.auth.backends.ModelBackend"])
        template = _(
            "The key account needs this line in your settings: %s. If you already have that "
            "list, put ours first in it."
        )
        errors["key"] = template % f"AUTHENTICATION_BACKENDS = {backends}"
    if key.kinds <= {KeyKind.ALL, KeyKind.HOST} and row.penalty.strip():
        errors["penalty"] = _("With this key, a penalty would shut everybody out.")
    if key.kind is KeyKind.CODE:
        return errors | _get_code_limit_errors(row)
    return errors | _get_plan_and_cost_errors(row, key)


def describe_contradiction(condition: Condition) -> str:
    template = _("The rule requires “%s” and also leaves those clients out, so it covers nobody.")
    return template % condition.subject


def describe_excessive_cost(cost: int, rate: Rate) -> str:
    template = _("A cost of %(cost)d never fits %(rate)s, so no wait would be true.")
    return template % {"cost": cost, "rate": str(rate)}


def _get_code_limit_errors(row: LimitRow) -> dict[str, str]:
    message = _("A limit with the key code matches no request, so this would do nothing.")
    return {name: message for name in _REQUEST_ONLY_FIELDS if getattr(row, name).strip()}


def _get_plan_and_cost_errors(row: LimitRow, key: Key) -> dict[str, str]:
    errors = {}
    if row.plans.strip() and key.includes_kind(KeyKind.ALL, KeyKind.ACCOUNT):
        errors["plans"] = _("With this key, no client has a plan.")
    if costs := parse_costs(row.costs):
        highest_cost = max(path_cost.cost for path_cost in costs)
        plan_rates = [rate for plan in parse_plans(row.plans) for rate in plan.rates]
        lowest_rate = min([*parse_rates(row.rate), *plan_rates])
        if lowest_rate.requests < highest_cost:
            errors["costs"] = describe_excessive_cost(highest_cost, lowest_rate)
        if row.counts == CountMode.FAILURES or key.includes_kind(KeyKind.ACCOUNT):
            errors["costs"] = _("A limit that counts failures counts each as one.")
    return errors
