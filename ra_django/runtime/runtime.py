"""The container of one process's services."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from asgiref.sync import sync_to_async

from ra_django import signals
from ra_django.distribution.poller import RuleSource
from ra_django.distribution.publisher import Publisher
from ra_django.distribution.snapshot import RuleSnapshot
from ra_django.engine.decision import Decision
from ra_django.engine.policy import decide
from ra_django.events.recorder import Recorder
from ra_django.greenlets import run_in_greenlet
from ra_django.http.identity import RequestIdentity
from ra_django.http.proxy_detection import ProxyDetector
from ra_django.rules.identity import ClientIdentity
from ra_django.rules.ruleset import MatchedRules, RuleSet
from ra_django.runtime.delay_budget import DelayBudget
from ra_django.runtime.inflight import InflightTracker
from ra_django.runtime.request_matcher import RequestMatcher
from ra_django.runtime.store_selector import StoreSelector
from ra_django.stores.base import Store
from ra_django.tasks import Scheduler


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime:
    scheduler: Scheduler
    rule_source: RuleSource
    publisher: Publisher
    matcher: RequestMatcher
    stores: StoreSelector
    recorder: Recorder
    inflight: InflightTracker
    delay_budget: DelayBudget
    proxy_detector: ProxyDetector
    # Called in order at process exit, each with a timeout in seconds.
    shutdown_hooks: Sequence[Callable[[float], None]] = ()

    @property
    def store(self) -> Store:
        """The store in which this process counts now."""
        return self.stores.current

    def make_decision(
        self, rules: MatchedRules, identity: ClientIdentity, *, peek: bool = False
    ) -> Decision:
        """Run the policy on the current store, at the current time."""
        return decide(rules, identity, self.stores.current, time.time(), peek=peek)

    def run_store_operation[T, *Args](
        self, function: Callable[[*Args], T], *args: *Args
    ) -> Awaitable[T]:
        """Call from an event loop a function that may wait for the store, but makes no query."""
        if self.stores.current.supports_event_loop:
            return run_in_greenlet(function, *args)
        return sync_to_async(function)(*args)

    def may_wait_for_store(self, rules: MatchedRules) -> bool:
        """Return whether counting under `rules` may wait for a server or for a record."""
        return rules.uses_store and (
            self.stores.current.is_blocking or rules.uses_persistent_counters
        )

    def record_decision(self, decision: Decision, identity: RequestIdentity) -> None:
        """Log the decision and send `request_refused`, except for a preflight."""
        if not identity.is_preflight:
            self.recorder.record_decision(decision, identity)
            if decision.refusal and signals.request_refused.receivers:
                signals.send_request_refused(identity.request, decision.refusal)

    def is_recording_blocking(self, decision: Decision) -> bool:
        """Return whether `record_decision` may query the database or run the site's code."""
        has_receivers = bool(decision.refusal and signals.request_refused.receivers)
        return self.recorder.is_blocking or has_receivers

    def get_fresh_rule_set(self) -> RuleSet:
        """Return the rules to code outside a request, where no middleware has refreshed them."""
        if self.rule_source.refresh_if_stale():
            self.inflight.schedule_monitor()  # a request would have, but now finds them fresh
        return self.rule_source.rule_set

    async def aget_fresh_rule_set(self) -> RuleSet:
        if self.rule_source.clock() >= self.rule_source.next_refresh_at:
            return await sync_to_async(self.get_fresh_rule_set)()
        return self.rule_source.rule_set

    def publish_rules(self) -> RuleSnapshot:
        """Load the rules from the database and publish them. Raise if it fails or times out."""
        publisher = self.publisher
        self.scheduler.run_query_with_timeout(publisher.publish_from_database)
        if publisher.snapshot and publisher.snapshot.pending:  # a restore was just detected
            self.scheduler.run_query_with_timeout(publisher.publish_from_database)
        return publisher.snapshot or RuleSnapshot()
