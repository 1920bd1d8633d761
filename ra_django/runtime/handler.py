"""The steps that one request goes through. `engine/policy.py` makes the decision itself."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from asgiref.sync import sync_to_async
from django.http import HttpRequest, HttpResponseBase

from ra_django.conf import get_config
from ra_django.engine.counters import refund_results
from ra_django.engine.decision import Decision
from ra_django.engine.policy import apply_response_status, shed_admitted_request
from ra_django.engine.rate_limits import refund_success
from ra_django.http.identity import RequestIdentity, UserFinder
from ra_django.http.queueing.database_errors import was_connection_refused
from ra_django.http.quota_headers import add_admission_headers
from ra_django.http.responses import build_bypass_response, build_decision_response
from ra_django.http.urlconf import get_request_routes
from ra_django.http.view_responses import RatelimitHit, ensure_retry_after
from ra_django.login.attempts import (
    current_request,
    end_login_attempts,
    find_refused_login,
    has_login_attempts,
)
from ra_django.rules.ruleset import MatchedRules
from ra_django.runtime import failure_policy
from ra_django.runtime.broken_streams import refund_if_stream_breaks
from ra_django.runtime.runtime import Runtime

# The statuses with which a view may refuse. A 403 is changed only if it is from `@ratelimit`.
_REFUSAL_STATUSES = frozenset((403, 429, 503))
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


@dataclass(frozen=True, kw_only=True)
class Integrations:
    """The functions from `contrib` that the handler needs, which it may not import."""

    user_finder: UserFinder
    get_ratelimit_hit: Callable[[HttpRequest, HttpResponseBase], RatelimitHit | None]


class RequestHandler:
    """Handles one request. Call `admit_request`, `process_response`, then finish or abort it.

    Each has an async form, which leaves the event loop only for a step that may block. None of
    them raises: `failure_policy` decides what an internal error means.
    """

    __slots__ = (
        "_context_token",
        "_decision",
        "_integrations",
        "_is_admitted",
        "_request",
        "_rules",
        "_runtime",
        "_started_at",
    )

    def __init__(self, runtime: Runtime, integrations: Integrations, request: HttpRequest) -> None:
        self._runtime = runtime
        self._integrations = integrations
        self._request = request
        self._rules: MatchedRules | None = None
        self._decision: Decision | None = None  # until the response's status has been applied
        self._is_admitted = False
        self._started_at = runtime.inflight.start_times[request] = runtime.scheduler.clock()
        self._context_token = (
            current_request.set(request) if get_config().has_sign_in_guard else None
        )

    def admit_request(self) -> HttpResponseBase | None:
        """Return our own response, or None if the view is to run."""
        runtime = self._runtime
        try:
            if self._started_at >= runtime.rule_source.next_refresh_at and self._start_refresh():
                runtime.rule_source.wait_for_refresh()
            rules = self._rules = runtime.matcher.match_request(self._request)
            if rules is None:
                runtime.inflight.start_view(self._request)
                return None
            identity = self._identify_client(rules)
            decision = self._make_decision(rules, identity)
            while decision.delay_seconds:
                runtime.scheduler.sleep(self._reserve_delay(decision, identity))
                decision = self._make_decision(rules, identity)
            return self._apply_decision(rules, identity, decision)
        except Exception as error:
            return self._handle_admission_error(error)

    async def aadmit_request(self) -> HttpResponseBase | None:
        runtime = self._runtime
        try:
            if self._started_at >= runtime.rule_source.next_refresh_at and self._start_refresh():
                await sync_to_async(runtime.rule_source.wait_for_refresh)()
            rules = self._rules = runtime.matcher.match_request(self._request)
            if rules is None:
                runtime.inflight.start_view(self._request)
                return None
            identity = self._identify_client(rules)
            decision = await self._amake_decision(rules, identity)
            while decision.delay_seconds:
                await asyncio.sleep(self._reserve_delay(decision, identity))
                decision = await self._amake_decision(rules, identity)
            if runtime.is_recording_blocking(decision):
                return await sync_to_async(self._apply_decision)(rules, identity, decision)
            return self._apply_decision(rules, identity, decision)
        except Exception as error:
            return self._handle_admission_error(error)

    def process_response(self, response: HttpResponseBase) -> HttpResponseBase:
        """Add Retry-After to a view's own refusal, and quota headers to any other response."""
        decision = self._decision
        self._decision = None
        status = response.status_code
        try:
            if decision and status == 500 and (shed := self._shed_failed_request(decision)):
                return shed
            if decision and status >= 300:
                decision = self._adjust_usage(decision, status)
            elif decision and response.streaming:
                refund_if_stream_breaks(self._request, response, decision, self._runtime)
            if status in _REFUSAL_STATUSES:
                identity = RequestIdentity(self._request, self._integrations.user_finder)
                rules = self._rules or MatchedRules(self._runtime.rule_source.rule_set)
                hit = self._integrations.get_ratelimit_hit(self._request, response)
                response, refusal = ensure_retry_after(response, rules, identity, decision, hit)
                if refusal:
                    self._runtime.record_decision(Decision(refusal=refusal), identity)
                    return response
            if decision:
                add_admission_headers(self._request, response, decision)
        except Exception as error:
            failure_policy.log_error_and_ensure_retry_after(error, response)
        return response

    async def aprocess_response(self, response: HttpResponseBase) -> HttpResponseBase:
        status = response.status_code
        if status in _REFUSAL_STATUSES or (status == 500 and was_connection_refused(self._request)):
            return await sync_to_async(self.process_response)(response)
        if status >= 300 and self._rules and self._runtime.may_wait_for_store(self._rules):
            return await self._runtime.run_store_operation(self.process_response, response)
        return self.process_response(response)

    def finish_request(self, response: HttpResponseBase) -> HttpResponseBase:
        """Release what the request holds. Return `response`, or a refused login's instead."""
        self._runtime.inflight.finish_view(self._request, response.status_code)
        if self._context_token and self._leave_login_context():
            response = self._conclude_logins(response)
        if response.streaming:
            self._runtime.inflight.finish_when_closed(self._request, response)
        else:
            self._runtime.inflight.finish_request(self._request)
        return response

    async def afinish_request(self, response: HttpResponseBase) -> HttpResponseBase:
        inflight = self._runtime.inflight
        inflight.finish_view(self._request, response.status_code)
        if self._context_token and self._leave_login_context():
            response = await sync_to_async(self._conclude_logins)(response)
        if response.streaming:
            inflight.finish_when_closed(self._request, response)
        elif inflight.has_leases(self._request) and self._runtime.store.is_blocking:
            await self._runtime.run_store_operation(inflight.finish_request, self._request)
        else:
            inflight.finish_request(self._request)
        return response

    def abort_request(self) -> None:
        """Release what the request holds, after an exception has left it without a response."""
        if self._context_token:
            self._leave_login_context()
        self._release_without_response()

    async def aabort_request(self) -> None:
        if self._context_token:
            self._leave_login_context()
        # The client has disconnected, but a sync view runs on. This queues behind it on its thread.
        await asyncio.shield(sync_to_async(self._release_without_response)())

    def _start_refresh(self) -> bool:
        """Run the periodic work of a request that finds the rules stale. Return whether to wait."""
        runtime = self._runtime
        request = self._request
        is_health_check = runtime.matcher.is_open_path(request)
        if not is_health_check:
            runtime.inflight.schedule_monitor()
            runtime.proxy_detector.sample_request(request)
        return runtime.rule_source.schedule_refresh(
            is_health_check=is_health_check, request_started_at=self._started_at
        )

    def _identify_client(self, rules: MatchedRules) -> RequestIdentity:
        runtime = self._runtime
        identity = RequestIdentity(
            self._request, self._integrations.user_finder, runtime.rule_source.is_database_available
        )
        if rules.uses_queue_time:
            runtime.inflight.measure_load(identity)
        return identity

    def _make_decision(self, rules: MatchedRules, identity: RequestIdentity) -> Decision:
        """Decide, and keep what `abort_request` needs, since the caller may be cancelled."""
        runtime = self._runtime
        decision = self._decision = runtime.make_decision(rules, identity)
        if decision.refusal:
            return decision
        if decision.leases:
            runtime.inflight.hold_leases(self._request, decision)
        if rules.uses_queue_time:
            # Other requests may have started their views while this one waited for its decision.
            runtime.inflight.measure_backlog(identity)
            if shed := shed_admitted_request(rules, identity, decision, runtime.store, time.time()):
                self._decision = shed
                return shed
        runtime.inflight.start_view(self._request)
        return decision

    async def _amake_decision(self, rules: MatchedRules, identity: RequestIdentity) -> Decision:
        if rules.may_query_database(identity):
            return await sync_to_async(self._make_decision)(rules, identity)
        if self._runtime.may_wait_for_store(rules):
            return await self._runtime.run_store_operation(self._make_decision, rules, identity)
        return self._make_decision(rules, identity)

    def _reserve_delay(self, decision: Decision, identity: RequestIdentity) -> float:
        """Return the seconds to sleep. If that is 0, the next decision reserves a later slot."""
        delay = self._runtime.delay_budget.reserve_delay(decision.delay_seconds, self._started_at)
        if delay is None:
            identity.can_delay = False
        return delay or 0

    def _apply_decision(
        self, rules: MatchedRules, identity: RequestIdentity, decision: Decision
    ) -> HttpResponseBase | None:
        self._is_admitted = not decision.refusal
        self._runtime.record_decision(decision, identity)
        if rules.bypassed_window:
            return build_bypass_response(self._request, rules.bypassed_window)
        return build_decision_response(identity, decision) if decision.refusal else None

    def _shed_failed_request(self, decision: Decision) -> HttpResponseBase | None:
        """Return a guard's refusal if the database was full, and the request is safe to repeat."""
        request = self._request
        if not (
            self._rules and request.method in _SAFE_METHODS and was_connection_refused(request)
        ):
            return None
        identity = RequestIdentity(
            request, self._integrations.user_finder, can_query_database=False
        )
        identity.lacks_database_connection = True
        shed = shed_admitted_request(
            self._rules, identity, decision, self._runtime.store, time.time()
        )
        if shed is None:
            return None
        self._runtime.record_decision(Decision(refusal=shed.refusal), identity)
        return build_decision_response(identity, shed)

    def _adjust_usage(self, decision: Decision, status: int) -> Decision:
        """Correct what was consumed, now that the response's status is known."""
        request = self._request
        store = self._runtime.store
        if status in (301, 404) and get_request_routes(request).is_redirected(request.path_info):
            # Django will redirect, and the request that follows is the one to count.
            refund_results(decision.results, store)
            return Decision(exempting_windows=decision.exempting_windows)
        if self._rules and self._rules.uses_response_status:
            return apply_response_status(decision, status, store)
        return decision

    def _leave_login_context(self) -> bool:
        """Reset `current_request`, and return whether a password was checked."""
        if self._context_token:
            current_request.reset(self._context_token)
            self._context_token = None
        return has_login_attempts(self._request)

    def _conclude_logins(self, response: HttpResponseBase) -> HttpResponseBase:
        refused_decision = find_refused_login(self._request)
        try:
            end_login_attempts(self._request, response)
            if refused_decision:
                identity = RequestIdentity(self._request, self._integrations.user_finder)
                return build_decision_response(identity, refused_decision)
        except Exception as error:
            decision = refused_decision or Decision()
            fallback = failure_policy.log_error_and_enforce_decision(error, self._request, decision)
            return fallback or response
        return response

    def _release_without_response(self) -> None:
        try:
            self._runtime.inflight.finish_view(self._request, status=None)
            end_login_attempts(self._request, response=None)
            self._refund_unserved_request()
        except Exception as error:
            failure_policy.log_internal_error(error)
        self._runtime.inflight.finish_request(self._request)

    def _refund_unserved_request(self) -> None:
        """Refund everything if the view never started, and otherwise the presumed successes."""
        if not (decision := self._decision):
            return
        if self._is_admitted:
            refund_success(decision.results, self._runtime.store)
        else:
            refund_results(decision.results, self._runtime.store)

    def _handle_admission_error(self, error: Exception) -> HttpResponseBase | None:
        if self._decision:
            return failure_policy.log_error_and_enforce_decision(
                error, self._request, self._decision
            )
        rule_set = self._runtime.rule_source.rule_set
        return failure_policy.log_error_and_enforce_windows(
            error, self._request, rule_set, self._rules
        )
