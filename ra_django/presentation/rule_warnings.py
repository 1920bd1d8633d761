"""Warnings about rules that are valid but may not do what the operator intended."""

import re
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, cast
from urllib.parse import unquote

from django.apps import apps
from django.conf import settings
from django.http import HttpRequest
from django.http.request import validate_host
from django.utils.translation import gettext as _

from ra_django.conf import get_config
from ra_django.http.client_ip import get_ip_resolver
from ra_django.http.matching import RuleMatcher
from ra_django.http.proxy_ranges import list_private_networks
from ra_django.http.queueing.estimator import list_queue_measures
from ra_django.http.queueing.header import NGINX_DIRECTIVE
from ra_django.http.urlconf import get_routes
from ra_django.models.base import RuleModel
from ra_django.rules.addresses import parse_network
from ra_django.rules.compiled import OverloadRule, RateLimitRule, Rule
from ra_django.rules.conditions import Condition, ConditionKind
from ra_django.rules.keys import KeyKind
from ra_django.rules.methods import KNOWN_METHODS
from ra_django.rules.plans import normalize_plan_name
from ra_django.rules.rates import get_sustained_rate
from ra_django.rules.ruleset import RuleSet
from ra_django.rules.schema import RuleRow, RuleRows
from ra_django.rules.validation import describe_contradiction


def get_rule_warnings(instance: RuleModel, request: HttpRequest | None = None) -> list[str]:
    """Return the warnings for a rule that compiles.

    `request` is the operator's own. Without it, the checks of the deployment are skipped.
    """
    rule = instance.compile_rule()
    urlconf = getattr(request, "urlconf", None)
    warnings = [
        *_check_paths_exist(rule, urlconf),
        *_check_paths_are_covered(instance, urlconf),
    ]
    if isinstance(rule, RateLimitRule) and not get_config().limits_enabled:
        warnings.append(_("RATELIMIT_ENABLE is off, so no limit applies."))
    warnings.extend(_check_conditions(rule, request))
    if isinstance(rule, RateLimitRule | OverloadRule):
        warnings.extend(_check_url_arguments(rule, urlconf))
    if isinstance(rule, OverloadRule) and request:
        warnings.extend(_check_queue_time_is_measurable(rule, request))
    if isinstance(rule, RateLimitRule):
        warnings.extend(_check_plans(rule))
    return warnings


def can_exempt_addresses(request: HttpRequest) -> bool:
    """Return whether client IPs are trusted here, judging by the operator's own request."""
    bypassed_proxies = get_config().trusted_proxies and "HTTP_X_FORWARDED_FOR" not in request.META
    if bypassed_proxies:
        return True
    resolver = get_ip_resolver()
    return bool(resolver.is_ip_trusted(request, resolver.resolve_ip(request)))


def get_address_exemption_warnings(request: HttpRequest) -> Iterator[str]:
    if not can_exempt_addresses(request):
        yield _(
            "Addresses that come through a proxy can be counted but not exempted until "
            "TRUSTED_PROXIES matches the deployment."
        )


def _check_paths_exist(rule: Rule, urlconf: str | None) -> Iterator[str]:
    patterns = [*rule.paths, *rule.except_paths]
    if isinstance(rule, RateLimitRule):
        patterns.extend(path_cost.pattern for path_cost in rule.costs)
    routes = get_routes(urlconf)
    template = _("No URL on this site is “%s”. End a path with * to cover all under it.")
    for pattern in patterns:
        if routes.matches_no_route(pattern):
            yield template % pattern.text


def _check_paths_are_covered(instance: RuleModel, urlconf: str | None) -> Iterator[str]:
    """Run the real matcher on a sample path for each of the rule's own patterns."""
    row = replace(cast(RuleRow, instance.to_row()), enabled=True)
    rows_by_section: dict[str, Any] = {f"{row.kind}s": [row]}
    rule_set = RuleSet(get_config(), RuleRows(**rows_by_section))
    if not rule_set.request_rules:
        return
    rule = rule_set.request_rules[0]
    matcher = RuleMatcher(rule_set, urlconf)
    method = next(filter(rule.covers_method, ("POST", *KNOWN_METHODS)))
    path_patterns = ["/*"]
    if rule.paths:
        path_patterns = [pattern.text for pattern in rule.paths if not pattern.url_name]
    for text in path_patterns:
        path = _build_sample_path(text)
        if not matcher.match_path(method, path, path):
            yield _("“%s” is always open or is excepted, so this rule does not cover it.") % text
    if isinstance(rule, RateLimitRule):
        yield from _check_costs_are_reachable(rule, matcher, method)


def _check_costs_are_reachable(
    limit: RateLimitRule, matcher: RuleMatcher, method: str
) -> Iterator[str]:
    template = _("“%s” never gets its cost: an earlier line matches, or the paths leave it out.")
    for path_cost in limit.costs:
        pattern = path_cost.pattern
        if pattern.text.startswith(("name:", "*")):
            continue  # no representative sample path exists
        path = _build_sample_path(pattern.text)
        matched = matcher.match_path(method, path, path)
        if not (matched and matched.costs and matched.costs.get(limit) == path_cost.cost):
            yield template % pattern.text


def _build_sample_path(pattern: str) -> str:
    """Return a path that matches `pattern`: "/orders/<id>/*" gives "/orders/any/any"."""
    return "/" + unquote(re.sub(r"\*|<[^>]*>", "any", pattern)).lstrip("/")


def _check_conditions(rule: Rule, request: HttpRequest | None) -> Iterator[str]:
    exempting_kinds = {condition.kind for condition in rule.conditions.unless}
    if exempting_kinds & {ConditionKind.HEADER, ConditionKind.GET}:
        yield _("A client can send any header or query, so anybody can lift this rule.")
    if ConditionKind.ADDRESS in exempting_kinds and request:
        yield from get_address_exemption_warnings(request)
    for condition in (*rule.conditions.when, *rule.conditions.unless):
        yield from _check_condition_values(condition)
    for condition in rule.conditions.when:
        if condition.kind == ConditionKind.ADDRESS:
            yield from _check_private_networks(condition)
    if contradiction := rule.conditions.find_contradiction():
        yield describe_contradiction(contradiction)


def _check_private_networks(condition: Condition) -> Iterator[str]:
    """Published block lists include private ranges, which are meant for an external interface."""
    private_ranges = list_private_networks()
    private_networks = [
        text for text in condition.values if any(map(parse_network(text).overlaps, private_ranges))
    ]
    if 0 < len(private_networks) < len(condition.values):
        template = _("The list includes %s, so the rule also covers your own network.")
        yield template % ", ".join(private_networks[:3])


def _check_condition_values(condition: Condition) -> Iterator[str]:
    if condition.kind == ConditionKind.HOST:
        for host in condition.values:
            if "*" not in host and not validate_host(host, settings.ALLOWED_HOSTS or [host]):
                yield _("“%s” is not in ALLOWED_HOSTS, so no request has that host.") % host
    elif condition.subject == "header:user-agent":
        template = _("“%s” is read as one name. Put a comma between names, and # before a note.")
        for name in condition.values:
            if " " in name and not {"*", "/"} & set(name):
                yield template % name


def _check_url_arguments(rule: RateLimitRule | OverloadRule, urlconf: str | None) -> Iterator[str]:
    template = _("No route here has an argument named “%s”, so this counts by address.")
    for key in rule.key.parts or [rule.key]:
        if key.kind is KeyKind.URL and key.name not in get_routes(urlconf).get_argument_names(
            rule.paths
        ):
            yield template % key.name


def _check_queue_time_is_measurable(guard: OverloadRule, request: HttpRequest) -> Iterator[str]:
    if guard.max_queue_seconds and not list_queue_measures(request):
        message = _(
            "Here, nothing tells how long a request has waited, so no guard can shed by that. "
            "With nginx, add:"
        )
        yield f"{message} {NGINX_DIRECTIVE}"


def _check_plans(limit: RateLimitRule) -> Iterator[str]:
    if not limit.plans:
        return
    if not get_config().plan:
        stored_names = apps.get_model("auth", "Group").objects.values_list("name", flat=True)
        group_names = set(map(normalize_plan_name, stored_names))
        for plan in limit.plans:
            if normalize_plan_name(plan.name) not in group_names:
                yield _("No group is named “%s”, so nobody has that plan yet.") % plan.name
        if not limit.needs_user and limit.key.kind is not KeyKind.CODE:
            yield _("Plans are a user's groups. For a client with only a key, set PLAN.")
    longest_rate = max(limit.rates, key=attrgetter("period"))
    for plan in limit.plans:
        if all(rate.period != longest_rate.period for rate in plan.rates):
            template = _(
                "The plan “%(plan)s” has no rate like %(rate)s, so none holds or carries over."
            )
            yield template % {"plan": plan.name, "rate": str(longest_rate)}
        if limit.address_rates and get_sustained_rate(plan.rates) > get_sustained_rate(
            limit.address_rates
        ):
            template = _("The rate for each address holds too, and is less than the plan “%s”.")
            yield template % plan.name
