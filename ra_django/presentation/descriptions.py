"""Translated descriptions of rules, usage and times, for operators."""

import time
from collections.abc import Iterable, Iterator
from itertools import islice
from math import inf

from django.utils import formats, timezone
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from ra_django.conf import get_config
from ra_django.engine.limit_requests import LimitResult
from ra_django.moments import to_datetime
from ra_django.presentation.client_lookup import ClientProfile
from ra_django.presentation.client_usage import ClientUsage
from ra_django.rules.client_keys import ClientKind, describe_client
from ra_django.rules.compiled import MaintenanceRule, OverloadRule, RateLimitRule, Rule, RuleState
from ra_django.rules.conditions import Condition
from ra_django.rules.durations import describe_approximate_duration, describe_duration
from ra_django.rules.keys import Key, KeyKind
from ra_django.rules.rates import Rate
from ra_django.rules.schedule import Adjustment
from ra_django.rules.schema import CountMode

STATE_LABELS = {
    RuleState.ACTIVE: gettext_lazy("Active"),
    RuleState.SCHEDULED: gettext_lazy("Scheduled"),
    RuleState.ENDED: gettext_lazy("Ended"),
    RuleState.OBSERVING: gettext_lazy("Observing"),
    RuleState.OFF: gettext_lazy("Off"),
    RuleState.BROKEN: gettext_lazy("Broken"),
}
MAX_LISTED_CONDITION_VALUES = 5
MAX_LISTED_COSTS = 10
MAX_LISTED_OCCURRENCES = 4


def format_local_time(timestamp: float, date_format: str) -> str:
    """Format epoch seconds in the current time zone, with the `date` filter's syntax."""
    local_time = timezone.template_localtime(to_datetime(timestamp))  # type: ignore[attr-defined]
    return formats.date_format(local_time, date_format)


def describe_endpoint(endpoint: str) -> str:
    return _("(no route)") if endpoint == "-" else endpoint


def describe_refusal_cause(usage: ClientUsage, profile: ClientProfile) -> str:
    """Describe the block, penalty or exhausted rate for which `usage` refuses the client."""
    params = {
        "limit": usage.limit.name if usage.limit else None,
        "who": profile.describe_client_key(usage.client_key),
        "wait": describe_approximate_duration(usage.wait_seconds),
    }
    if usage.override and usage.is_blocked:
        params["who"] = profile.describe_client_key(usage.override.client_key)
        if usage.limit:
            return _("%(who)s is blocked wherever “%(limit)s” applies.") % params
        return _("%(who)s is blocked from the whole site.") % params
    if usage.penalty_seconds:
        return _("%(who)s has a penalty under “%(limit)s”, for another %(wait)s.") % params
    most_restrictive = max(
        usage.rate_results, key=lambda result: (not result.has_capacity, result.wait_seconds)
    )
    params["rate"] = str(most_restrictive.request.rate)
    description = (
        _("%(who)s has used up %(rate)s under “%(limit)s”, for another %(wait)s.") % params
    )
    if usage.is_plan_guessed:
        description += " " + _("That is so unless its plan has changed.")
    return description


def describe_counter_result(result: LimitResult, username: str = "") -> str:
    client_key = result.request.client_key
    description = _("%(left)d left of %(rate)s for %(client)s.") % {
        "left": result.remaining,
        "rate": result.request.rate,
        "client": describe_client(
            client_key, username if client_key.find_part(ClientKind.USER) else ""
        ),
    }
    if not result.has_capacity:
        wait = describe_approximate_duration(result.wait_seconds)
        description += " " + _("There is room again in %s.") % wait
    return description


def describe_condition(condition: Condition) -> str:
    values = list(condition.values[:MAX_LISTED_CONDITION_VALUES])
    if len(condition.values) > MAX_LISTED_CONDITION_VALUES:
        values.append("…")
    templates = {
        "host": _("the host is %(values)s"),
        "address": _("the address is in %(values)s"),
        "header": _("the header %(name)s is %(values)s"),
        "get": _("%(name)s in the query is %(values)s"),
        "group": _("the user is in the group %(values)s"),
        "signed_in": _("the client is signed in"),
        "staff": _("the user is staff"),
    }
    template = templates.get(condition.kind, _("your condition %(kind)s holds"))
    return template % {
        "values": _(" or ").join(values),
        "name": condition.name,
        "kind": condition.kind,
    }


def _describe_conditions(rule: Rule) -> Iterator[str]:
    if rule.conditions.when:
        clauses = map(describe_condition, rule.conditions.when)
        yield _("It applies only when %s.") % _(", and ").join(clauses)
    if rule.conditions.unless:
        clauses = map(describe_condition, rule.conditions.unless)
        yield _("It does not apply if %s.") % _(", or if ").join(clauses)


def _describe_paths(rule: Rule) -> str:
    paths = ", ".join(pattern.text for pattern in rule.paths) or _("the whole site")
    if not rule.except_paths:
        return paths
    exceptions = ", ".join(pattern.text for pattern in rule.except_paths)
    return _("%(paths)s except %(exceptions)s") % {"paths": paths, "exceptions": exceptions}


def _describe_key(key: Key) -> str:
    if key.parts:
        return _("Each combination of %s") % _(" and ").join(map(str, key.parts))
    if key.needs_user:
        return _("Each user (or address, if anonymous)")
    descriptions = {
        "all": _("Everybody together"),
        "ip": _("Each address"),
        "network": _("Each network (IPv4 /24, IPv6 /48)"),
        "host": _("Each host"),
        "account": _("Each account"),
    }
    return descriptions.get(key.kind) or _("Each value of %s") % key


def _describe_rates(rates: Iterable[Rate]) -> str:
    template = _("%(count)d in any %(period)s")
    return _(" and ").join(
        template % {"count": rate.requests, "period": describe_duration(rate.period)}
        for rate in rates
    )


def _get_refusal_status(key: Key) -> int:
    return 503 if key.kind is KeyKind.ALL else 429


def _describe_default_rates(limit: RateLimitRule) -> Iterator[str]:
    params = {
        "who": _describe_key(limit.key),
        "methods": ", ".join(limit.methods) or _("any"),
        "where": _describe_paths(limit),
        "rates": _describe_rates(limit.rates),
    }
    if limit.key.kind is KeyKind.CODE:
        yield _("Your code may take, for each client that it names: up to %(rates)s.") % params
    elif limit.is_login_limit:
        yield _("%(who)s may fail to sign in, on %(where)s: up to %(rates)s.") % params
        yield _(
            "Right passwords use up nothing, and a browser that has signed in before has "
            "tries of its own."
        )
    elif limit.count_mode is CountMode.FAILURES:
        yield (
            _("%(who)s may get 4xx for %(methods)s requests to %(where)s: up to %(rates)s.")
            % params
        )
    elif limit.count_mode is CountMode.SUCCESSES:
        yield (
            _("%(who)s may succeed with %(methods)s requests to %(where)s: up to %(rates)s.")
            % params
        )
    else:
        yield _("%(who)s may send %(methods)s requests to %(where)s: up to %(rates)s.") % params


def _describe_plans_and_costs(limit: RateLimitRule) -> Iterator[str]:
    for plan in limit.plans:
        params = {"plan": plan.name, "rates": _describe_rates(plan.rates)}
        yield _("With the plan %(plan)s: up to %(rates)s.") % params
    for path_cost in limit.costs[:MAX_LISTED_COSTS]:
        yield _("%(path)s counts as %(cost)d.") % {
            "path": path_cost.pattern.text,
            "cost": path_cost.cost,
        }


def _describe_address_rates(limit: RateLimitRule) -> Iterator[str]:
    if not limit.address_rates:
        if limit.key.is_client_controlled:
            yield _("A client can invent new values, so consider a rate for each address.")
    elif limit.count_mode is CountMode.FAILURES:
        yield _("Each address may fail up to %s.") % _describe_rates(limit.address_rates)
    else:
        yield _("Each address may send up to %s.") % _describe_rates(limit.address_rates)


def _describe_limit(limit: RateLimitRule) -> list[str]:
    """Return sentences that say what the rate limit does."""
    sentences = [
        *_describe_default_rates(limit),
        *_describe_plans_and_costs(limit),
        *_describe_address_rates(limit),
        *_describe_conditions(limit),
    ]
    if limit.penalty_steps:
        durations = _(", then ").join(map(describe_duration, limit.penalty_steps))
        sentences.append(_("A client that goes over is refused for %s.") % durations)
    if limit.key.kind is KeyKind.CODE:
        return sentences
    if limit.dry_run:
        template = _(
            "More would get %(status)d and a wait of up to %(wait)s, but this limit only observes."
        )
    else:
        template = _("More get %(status)d and a wait of up to %(wait)s.")
    params = {
        "status": _get_refusal_status(limit.key),
        "wait": describe_duration(limit.max_wait),
    }
    return [*sentences, template % params]


def describe_guard(guard: OverloadRule) -> list[str]:
    """Return sentences that say what the overload guard does, its threshold first."""
    params = {
        "where": _describe_paths(guard),
        "ms": guard.max_queue_seconds * 1000,
        "who": _describe_key(guard.key),
        "count": guard.max_concurrent,
        "status": _get_refusal_status(guard.key),
    }
    sentences = []
    if guard.max_queue_seconds:
        template = _("A request to %(where)s that would be queued for over %(ms)d ms gets 503.")
        sentences.append(template % params)
    if guard.max_concurrent:
        template = _(
            "%(who)s may have %(count)d requests to %(where)s in progress. "
            "One more gets %(status)d."
        )
        sentences.append(template % params)
    sentences.extend(_describe_conditions(guard))
    sentences.append(_("The wait that clients are told is an estimate."))
    if guard.dry_run:
        sentences.append(_("This guard only observes, so it refuses nothing."))
    return sentences


def describe_occurrence(window: MaintenanceRule, now: float, start: float | None = None) -> str:
    """Describe the occurrence that begins at `start`; by default, the current or next one."""
    schedule = window.schedule
    if start is None:
        start = schedule.get_next_interval(now).start
    effective_start = max(start, now)
    end = schedule.get_expected_end(effective_start, now)
    time_zone = schedule.time_zone or timezone.get_current_timezone()

    def format_time(timestamp: float, date_format: str = "D Y-m-d H:i T") -> str:
        return formats.date_format(to_datetime(timestamp).astimezone(time_zone), date_format)

    params = {"start": _("Now") if start <= now else format_time(start)}
    if end == inf:
        return _("%(start)s, until ended by hand") % params
    ends_same_day = format_time(end, "Ymd") == format_time(effective_start, "Ymd")
    params["end"] = format_time(end, "H:i T") if ends_same_day else format_time(end)
    if schedule.end == inf and not schedule.recurrence:
        return _("%(start)s, held until ended by hand (estimate: %(end)s)") % params
    return _("%(start)s, until %(end)s") % params


def _describe_window(window: MaintenanceRule) -> list[str]:
    """Return sentences that say what the maintenance window does, and when."""
    now = time.time()
    schedule = window.schedule
    template = _("Changes to %s get 503.") if window.read_only else _("Requests to %s get 503.")
    sentences = [template % _describe_paths(window), *_describe_conditions(window)]
    if window.bypass_token:
        sentences.append(_("Whoever has opened its bypass link gets through."))
    adjustment = schedule.get_adjustment(now)
    if adjustment is Adjustment.EXTENDED:
        sentences.append(_("This occurrence was extended by hand. Changing the times undoes that."))
    elif adjustment is Adjustment.ENDED_EARLY:
        sentences.append(_("This occurrence was ended by hand. Changing the times undoes that."))
    intervals = islice(schedule.iter_intervals(now), MAX_LISTED_OCCURRENCES)
    occurrences = [describe_occurrence(window, now, interval.start) for interval in intervals]
    max_retry_after = describe_duration(get_config().max_retry_after)
    return [
        *sentences,
        *(occurrences or [_("It has ended.")]),
        _("Django's admin, static files and health checks stay open."),
        _("A client that would wait over %s is told to check again then.") % max_retry_after,
    ]


def describe_rule(rule: Rule) -> list[str]:
    """Return sentences that say what a rule of any kind does."""
    if isinstance(rule, MaintenanceRule):
        return _describe_window(rule)
    if isinstance(rule, OverloadRule):
        return describe_guard(rule)
    return _describe_limit(rule)
