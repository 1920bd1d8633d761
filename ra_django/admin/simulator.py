"""“Try a request”: runs the middleware's policy on a synthetic request, consuming no quota."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext as _

from ra_django.admin.ip_diagnostics import diagnose_client_ip
from ra_django.admin.simulator_form import SimulationInput
from ra_django.conf import get_config
from ra_django.contrib import ratelimit
from ra_django.contrib.users import SESSION_USER_FINDER
from ra_django.distribution import loader
from ra_django.engine.decision import Decision, Refusal
from ra_django.engine.limit_requests import PeakRequest
from ra_django.http.client_ip import get_ip_resolver
from ra_django.http.headers import format_retry_after
from ra_django.http.identity import RequestIdentity
from ra_django.http.key_hashing import hash_account, hash_key_value
from ra_django.http.matching import LoginMatcher, RuleMatcher
from ra_django.http.urlconf import get_request_routes
from ra_django.presentation.client_lookup import strip_header_name
from ra_django.presentation.descriptions import (
    describe_condition,
    describe_counter_result,
    describe_guard,
    describe_occurrence,
)
from ra_django.rules.client_keys import ClientKey, describe_client
from ra_django.rules.compiled import MaintenanceRule, OverloadRule, RateLimitRule, RuleState
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.keys import Key, KeyKind
from ra_django.rules.ruleset import MatchedRules
from ra_django.runtime.runtime import Runtime


@dataclass(frozen=True)
class RuleExplanation:
    rule_name: str
    detail: str
    is_dry_run: bool = False


@dataclass(frozen=True)
class SimulationResult:
    refusal: Refusal | None
    explanations: list[RuleExplanation]
    notes: list[str]  # if there is no refusal, the reasons why a real request may still get one

    @property
    def retry_after(self) -> str:
        """The value of the Retry-After header, or "" if the response would have none."""
        if self.refusal and self.refusal.retry_after:
            return format_retry_after(self.refusal)
        return ""


class _SimulatedIdentity(RequestIdentity):
    """A request's identity, with the address and key value that the operator entered."""

    def __init__(
        self, request: HttpRequest, inputs: SimulationInput, *, is_ip_trusted: bool
    ) -> None:
        super().__init__(request, SESSION_USER_FINDER)
        self.address = get_ip_resolver().parse_address(inputs.address)
        self.is_ip_trusted = is_ip_trusted
        self._key_value = inputs.key_value

    def get_hashed_keys(self, key: Key, rule_name: str) -> Sequence[ClientKey]:
        if key.kind is KeyKind.ACCOUNT:
            return hash_account(self._key_value or _get_username(self))
        if not self._key_value or key.kind is KeyKind.URL:
            return super().get_hashed_keys(key, rule_name)
        return hash_key_value(key.kind, strip_header_name(self._key_value))


def _get_username(identity: ClientIdentity) -> str:
    return identity.user.name if identity.user else ""


def _build_request(operator_request: HttpRequest, inputs: SimulationInput) -> HttpRequest:
    script_prefix = operator_request.path.removesuffix(operator_request.path_info)
    path_info = inputs.url.path
    if path_info.startswith(f"{script_prefix}/"):
        path_info = path_info.removeprefix(script_prefix)
    request = HttpRequest()
    request.method = inputs.method
    request.path = script_prefix + path_info
    request.path_info = path_info
    request.user = inputs.user  # type: ignore[assignment]
    request.GET = QueryDict(inputs.url.query)
    request.META = {"HTTP_HOST": inputs.url.netloc or operator_request.get_host(), **inputs.headers}
    request.urlconf = getattr(operator_request, "urlconf", None)
    return request


def _explain_limit(
    limit: RateLimitRule, identity: ClientIdentity, decision: Decision
) -> Iterator[RuleExplanation]:
    results = [
        result
        for result in decision.results
        if result.request.rule is limit and not isinstance(result.request, PeakRequest)
    ]
    if not results:
        yield RuleExplanation(limit.name, _("Matches, and would not count this request."))
    for result in results:
        detail = describe_counter_result(result, _get_username(identity))
        yield RuleExplanation(limit.name, detail, is_dry_run=limit.dry_run)


def _explain_rules(
    rules: MatchedRules, identity: ClientIdentity, decision: Decision
) -> Iterator[RuleExplanation]:
    now = time.time()
    for rule in (*rules.windows, *rules.guards, *rules.limits):
        if exemption := rule.conditions.find_exemption(identity):
            is_unless = exemption in rule.conditions.unless
            template = _("Lifted, because %s.") if is_unless else _("Applies only when %s.")
            yield RuleExplanation(rule.name, template % describe_condition(exemption))
        elif isinstance(rule, OverloadRule):
            yield RuleExplanation(rule.name, describe_guard(rule)[0], is_dry_run=rule.dry_run)
        elif isinstance(rule, MaintenanceRule):
            if rule.get_state(now) is not RuleState.ENDED:
                yield RuleExplanation(rule.name, describe_occurrence(rule, now))
        elif isinstance(rule, RateLimitRule):
            yield from _explain_limit(rule, identity, decision)


def _get_view_caveats(request: HttpRequest) -> Iterator[str]:
    """Yield the ways in which the view itself may refuse the request, which are not simulated."""
    view = get_request_routes(request).get_endpoint(request.path_info).view
    if view is None:
        yield _("No view has this path.")
    elif ratelimit.has_ratelimit_decorator(view, request.method or ""):
        yield _("The view is under @ratelimit, which may still refuse it. That was not tried.")
    elif getattr(getattr(view, "cls", None), "throttle_classes", None):
        yield _("The view has a DRF throttle, which may still refuse it. That was not tried.")


def simulate_request(
    runtime: Runtime, operator_request: HttpRequest, inputs: SimulationInput
) -> SimulationResult:
    rule_set = loader.load_rule_set()
    request = _build_request(operator_request, inputs)
    # Assume that the request would pass through the same proxies as the operator's own.
    is_ip_trusted = bool(inputs.address) and diagnose_client_ip(operator_request).is_trusted
    identity = _SimulatedIdentity(request, inputs, is_ip_trusted=is_ip_trusted)
    refusal = None
    explanations: list[RuleExplanation] = []
    notes = []

    matcher = RuleMatcher(rule_set, request.urlconf)
    if rules := matcher.match_path(inputs.method, request.path, request.path_info):
        decision = runtime.make_decision(rules, identity, peek=True)
        refusal = decision.refusal
        explanations.extend(_explain_rules(rules, identity, decision))
        if get_config().trusted_proxies is None:
            opposite_identity = _SimulatedIdentity(request, inputs, is_ip_trusted=not is_ip_trusted)
            opposite_decision = runtime.make_decision(rules, opposite_identity, peek=True)
            if bool(opposite_decision.refusal) != bool(refusal):
                note = _(
                    "This address is let through only if it connects directly. Through a proxy it "
                    "is refused, until TRUSTED_PROXIES is set."
                )
                notes.append(note)

    login_matcher = LoginMatcher(rule_set, request.urlconf)
    login_rules = login_matcher.match_path(inputs.method, request.path, request.path_info)
    if login_rules and (inputs.key_value or identity.user):
        decision = runtime.make_decision(login_rules, identity, peek=True)
        prefix = _("If a password is checked, from a browser that is not known:")
        explanations.extend(
            replace(explanation, detail=f"{prefix} {explanation.detail}")
            for explanation in _explain_rules(login_rules, identity, decision)
        )
        if refusal is None and inputs.method == "POST":
            refusal = decision.refusal

    if refusal is None:
        notes.extend(_get_view_caveats(request))
    elif refusal.status == 403:
        client_label = describe_client(refusal.client, _get_username(identity))
        notes.append(_("An override blocks %s.") % client_label)
    return SimulationResult(refusal=refusal, explanations=explanations, notes=notes)
