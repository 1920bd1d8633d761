"""The runtime under Django's test environment: inline, and reset for each test.

It makes no query until a test saves a rule, so that a site's other tests are unaffected.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import override

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models.signals import post_migrate
from django.db.transaction import Atomic

from ra_django import compat
from ra_django.distribution.loader import load_snapshot
from ra_django.distribution.snapshot import RuleSnapshot
from ra_django.http.queueing.estimator import HeaderOnlyQueueTimeEstimator
from ra_django.http.urlconf import get_routes
from ra_django.persistence.database import get_database_alias
from ra_django.runtime.inline import InlineRecorder, InlineRuleSource, create_inline_runtime
from ra_django.runtime.runtime import Runtime
from ra_django.stores.memory import MemoryStore
from ra_django.tasks import Scheduler


@dataclass(frozen=True)
class _LoadContext:
    """The rules are loaded again after one is saved, and whenever this changes."""

    second: int  # so that a change in raw SQL applies within a second, as it does in production
    transactions: list[Atomic]  # so that a rollback applies at once


class _TestTracker:
    """Detects the start of a test, by its transaction or by a flush of the database."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[], None]] = []
        self._current_transaction: Atomic | None = None
        # The open test transactions in which a rule was saved. None means outside any.
        self._saving_transactions: list[Atomic | None] = []
        self._saving_connection: BaseDatabaseWrapper | None = None
        post_migrate.connect(self.forget_saved_rules)

    @property
    def has_saved_rules(self) -> bool:
        return bool(self._saving_transactions)

    def call_on_new_test(self, listener: Callable[[], None]) -> None:
        self._listeners.append(listener)

    def record_saved_rule(self, using: str) -> None:
        self._saving_connection = connections[using]
        transactions = compat.get_test_transactions(self._saving_connection)
        innermost = transactions[-1] if transactions else None
        if innermost not in self._saving_transactions:
            self._saving_transactions.append(innermost)

    def forget_saved_rules(self, **kwargs: object) -> None:
        self._saving_transactions = []
        self._start_test(None)

    def detect_new_test(self) -> None:
        transactions = compat.get_test_transactions(self._get_test_connection())
        self._saving_transactions = [
            transaction
            for transaction in self._saving_transactions
            if transaction is None or transaction in transactions
        ]
        innermost = transactions[-1] if transactions else None
        if innermost is not self._current_transaction:
            self._start_test(innermost)

    def get_open_transactions(self) -> list[Atomic]:
        return compat.get_open_transactions(self._get_test_connection())

    def _get_test_connection(self) -> BaseDatabaseWrapper:
        # A live server's thread has another connection than the test that saved the rule.
        connection = self._saving_connection if self.has_saved_rules else None
        return connection or _get_connection()

    def _start_test(self, transaction: Atomic | None) -> None:
        self._current_transaction = transaction
        for listener in self._listeners:
            listener()


class _TestRuleSource(InlineRuleSource):
    def __init__(self, tracker: _TestTracker) -> None:
        super().__init__()
        self._tracker = tracker
        self._snapshot = RuleSnapshot()
        self._loaded_at: _LoadContext | None = None
        tracker.call_on_new_test(self._discard_rules)

    @override
    def wait_for_refresh(self) -> None:
        self._tracker.detect_new_test()
        context = _LoadContext(int(time.time()), self._tracker.get_open_transactions())
        if self._tracker.has_saved_rules and context != self._loaded_at:
            self._load_rules(context)
        self.apply_snapshot(self._snapshot)

    @override
    def publish_on_commit(self, using: str) -> None:
        self._tracker.record_saved_rule(using)
        self._loaded_at = None

    def _load_rules(self, context: _LoadContext) -> None:
        try:
            # In production these queries run on another thread, so a test must not count them.
            with compat.suppress_query_capture(_get_connection()):
                self._snapshot = load_snapshot()
        except AssertionError, RuntimeError:  # this test may not use the database
            self._tracker.forget_saved_rules()
        else:
            self._loaded_at = context

    def _discard_rules(self) -> None:
        self._snapshot = RuleSnapshot()
        self._loaded_at = None
        self._compiled_from = None
        self.apply_snapshot(self._snapshot)


class _TestRecorder(InlineRecorder):
    def __init__(self, tracker: _TestTracker) -> None:
        super().__init__()
        self._tracker = tracker
        tracker.call_on_new_test(self.discard_events)

    @property
    @override
    def is_blocking(self) -> bool:
        return self._tracker.has_saved_rules

    @override
    def flush_events(self, timeout: float) -> None:
        self._tracker.detect_new_test()
        with compat.suppress_query_capture(_get_connection()):
            super().flush_events(timeout)


def _get_connection() -> BaseDatabaseWrapper:
    return connections[get_database_alias()]


def create_test_runtime() -> Runtime:
    store = MemoryStore()
    tracker = _TestTracker()
    tracker.call_on_new_test(store.close)
    # pytest-django's `urls` marker changes ROOT_URLCONF without sending a signal.
    tracker.call_on_new_test(get_routes.cache_clear)
    return create_inline_runtime(
        store=store,
        rule_source=_TestRuleSource(tracker),
        recorder=_TestRecorder(tracker),
        queue_time_estimator=HeaderOnlyQueueTimeEstimator(Scheduler.clock),
    )
