"""Runtimes that start no thread and open no file. They count in this process's memory."""

from collections.abc import Callable
from math import inf
from typing import override

from django.db import DatabaseError

from ra_django.conf import get_config
from ra_django.distribution.loader import load_snapshot
from ra_django.distribution.poller import RuleSource, compile_rule_set
from ra_django.distribution.publisher import Publisher
from ra_django.distribution.snapshot import RuleSnapshot
from ra_django.engine.decision import Decision
from ra_django.events.buffer import EventBuffer
from ra_django.events.recorder import Recorder
from ra_django.events.writer import write_log_rows
from ra_django.http.proxy_detection import ProxyDetector
from ra_django.http.queueing.estimator import QueueTimeEstimator
from ra_django.log import log_failure
from ra_django.rules.identity import ClientIdentity
from ra_django.runtime.delay_budget import DelayBudget
from ra_django.runtime.draining import DrainDetector
from ra_django.runtime.inflight import InflightTracker
from ra_django.runtime.request_matcher import RequestMatcher
from ra_django.runtime.runtime import Runtime
from ra_django.runtime.store_selector import StoreSelector
from ra_django.stores.memory import MemoryStore
from ra_django.tasks import Scheduler, Task


class _DisabledTask(Task):
    @override
    def schedule_run(self, max_delay: float = -inf) -> None:
        """Never run."""


class _InlineScheduler(Scheduler):
    @override
    def create_task(self, name: str, function: Callable[[], object]) -> Task:
        return _DisabledTask(name, function)

    @override
    def run_query_with_timeout[T](self, query: Callable[[], T]) -> T:
        return query()


class EmptyRuleSource(RuleSource):
    """Has no rules, and never loads any."""

    def __init__(self) -> None:
        self.rule_set = compile_rule_set(RuleSnapshot())
        self.is_database_available = True
        self.clock = Scheduler.clock
        self.next_refresh_at = inf

    @override
    def schedule_refresh(self, *, is_health_check: bool, request_started_at: float) -> bool:
        return True

    @override
    def wait_for_refresh(self) -> None:
        """There is nothing to load."""

    @override
    def publish_on_commit(self, using: str) -> None:
        """No other process shares this one's store."""


class InlineRuleSource(EmptyRuleSource):
    """Loads the rules during each request."""

    def __init__(self) -> None:
        super().__init__()
        self.next_refresh_at = -inf
        self._compiled_from: object = None

    @override
    def wait_for_refresh(self) -> None:
        try:
            self.apply_snapshot(load_snapshot())
        except DatabaseError as error:
            log_failure("database", "Cannot load the rules; using the last known rules", error)

    def apply_snapshot(self, snapshot: RuleSnapshot) -> None:
        """Compile `snapshot`, unless it and the settings are unchanged."""
        inputs = (snapshot, get_config())
        if inputs != self._compiled_from:
            self.rule_set = compile_rule_set(snapshot)
            self._compiled_from = inputs


class _MemoryDatabaseRuleSource(InlineRuleSource):
    """Makes no query until this process saves a rule, since the database starts without tables."""

    def __init__(self) -> None:
        super().__init__()
        self.has_saved_rules = False

    @override
    def wait_for_refresh(self) -> None:
        if self.has_saved_rules:
            super().wait_for_refresh()

    @override
    def publish_on_commit(self, using: str) -> None:
        self.has_saved_rules = True


class InlineRecorder(Recorder):
    """Writes the log on the calling thread: after each decision if `is_blocking`, else on flush."""

    def __init__(self, *, is_blocking: bool = True) -> None:
        self._is_blocking = is_blocking
        self._buffer = EventBuffer()

    @property
    @override
    def is_blocking(self) -> bool:
        return self._is_blocking

    @override
    def record_decision(self, decision: Decision, identity: ClientIdentity) -> None:
        self._buffer.collector.record_decision(decision, identity)
        if self.is_blocking:
            self.flush_events(timeout=0)

    @override
    def flush_events(self, timeout: float) -> None:
        self._buffer.aggregate_events()
        if rows := self._buffer.copy_unsaved_rows():
            write_log_rows(rows)
            self._buffer.mark_saved(rows)

    def discard_events(self) -> None:
        self._buffer = EventBuffer()


class _MemoryDatabaseRecorder(InlineRecorder):
    """Buffers events until a rule is saved, which shows that the tables exist."""

    def __init__(self, rule_source: _MemoryDatabaseRuleSource) -> None:
        super().__init__()
        self._rule_source = rule_source

    @property
    @override
    def is_blocking(self) -> bool:
        return self._rule_source.has_saved_rules


def create_inline_runtime(
    *,
    store: MemoryStore,
    rule_source: RuleSource,
    recorder: Recorder,
    queue_time_estimator: QueueTimeEstimator,
) -> Runtime:
    scheduler = _InlineScheduler()
    stores = StoreSelector(main=store, local=store)
    matcher = RequestMatcher(rule_source)
    return Runtime(
        scheduler=scheduler,
        rule_source=rule_source,
        # The last snapshot is not passed on, since a test's rollback would look like a restore.
        publisher=Publisher(store, store, lambda _published: load_snapshot()),
        matcher=matcher,
        stores=stores,
        recorder=recorder,
        inflight=InflightTracker(
            scheduler=scheduler,
            stores=stores,
            queue_time_estimator=queue_time_estimator,
            drain_detector=DrainDetector(rule_source, matcher),
        ),
        delay_budget=DelayBudget(scheduler.clock, max_total_delay=0),
        proxy_detector=ProxyDetector(),
    )


def create_memory_database_runtime() -> Runtime:
    """For an in-memory SQLite database, which no other thread can see."""
    rule_source = _MemoryDatabaseRuleSource()
    return create_inline_runtime(
        store=MemoryStore(),
        rule_source=rule_source,
        recorder=_MemoryDatabaseRecorder(rule_source),
        queue_time_estimator=QueueTimeEstimator(Scheduler.clock),
    )


def create_prefork_runtime() -> Runtime:
    """For uWSGI's first process, which serves no client, but may send itself a warm-up request.

    uWSGI forks without running Python's fork hooks, so this process must hold no file or thread.
    """
    return create_inline_runtime(
        store=MemoryStore(),
        rule_source=EmptyRuleSource(),
        recorder=InlineRecorder(is_blocking=False),
        queue_time_estimator=QueueTimeEstimator(Scheduler.clock),
    )
