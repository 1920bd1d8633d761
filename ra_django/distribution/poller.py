"""Keeps a worker's rule set up to date, without a query on any request's thread."""

import threading
import time
from collections.abc import Callable
from math import inf
from typing import Protocol

from django.db import transaction

from ra_django.conf import get_config
from ra_django.distribution.publisher import STALE_SECONDS, Publisher, SyncStatus
from ra_django.distribution.snapshot import RuleSnapshot
from ra_django.log import log_failure, log_recovery
from ra_django.rules.ruleset import RuleSet
from ra_django.tasks import Scheduler, Task

# All times are in seconds.
# How often the store is polled while requests arrive.
POLL_INTERVAL = 0.25
# The same for Redis or a cache, which gets at most two commands a second from each worker.
REMOTE_POLL_INTERVAL = 0.65
# A request that finds the rules older than this waits for a poll.
MAX_RULE_AGE = 0.9
# The usual bound on that wait.
REFRESH_TIMEOUT = 0.17
# Shorter for a high-latency store, since the request must still be counted there.
HIGH_LATENCY_REFRESH_TIMEOUT = 0.06
# A load that hangs for this long, as on an unreachable server, gets another one in parallel.
HUNG_LOAD_SECONDS = 5
MAX_PARALLEL_LOADS = 3

# How much of the time that a request has already spent counts towards its timeout.
_MAX_SETUP_SECONDS = 0.05
# A poll stops waiting for a load this long before the request's deadline, to compile the rules.
_DEADLINE_MARGIN_SECONDS = 0.02
_SYNC_RETRY_INTERVAL = 0.004


class RuleSource(Protocol):
    rule_set: RuleSet
    is_database_available: bool
    clock: Callable[[], float]
    next_refresh_at: float  # by `clock`; a request that arrives later calls `schedule_refresh`

    def schedule_refresh(self, *, is_health_check: bool, request_started_at: float) -> bool:
        """Start looking for newer rules. Return whether to call `wait_for_refresh`."""

    def wait_for_refresh(self) -> None: ...

    def refresh_if_stale(self) -> bool:
        """Refresh and wait, as a request would, and return whether the rules were stale."""
        now = self.clock()
        if now < self.next_refresh_at:
            return False
        if self.schedule_refresh(is_health_check=False, request_started_at=now):
            self.wait_for_refresh()
        return True

    def publish_on_commit(self, using: str) -> None:
        """Publish the rules once the current transaction on the database `using` commits."""


class PollHooks(Protocol):
    """Periodic work that runs on the poller's threads."""

    def before_poll(self) -> None:
        """Run before the stores are polled."""

    def before_load(self, rule_set: RuleSet) -> None:
        """Run before a worker loads the rules from the database. `rule_set` is the current one."""

    def after_poll(self) -> None:
        """Run once the polled rules are compiled."""


class RulePoller(RuleSource):
    def __init__(self, publisher: Publisher, scheduler: Scheduler, hooks: PollHooks) -> None:
        self.rule_set = RuleSet(get_config(), RuleSnapshot())
        self.is_database_available = True
        self.clock = scheduler.clock
        self.next_refresh_at = -inf
        self._publisher = publisher
        self._hooks = hooks
        self._sleep = scheduler.sleep
        self._compiled_snapshot: RuleSnapshot | None = None
        self._compile_lock = threading.Lock()
        self._rules_valid_until = -inf
        self._poll_scheduled_at = -inf
        self._wait_deadline = -inf
        self._has_served_request = False
        self._has_load_failed = False
        self._has_unpublished_change = False
        self._poll_task = scheduler.create_task("poller", self._poll_rules)
        self._load_tasks = [
            scheduler.create_task("publisher", self._load_rules) for _ in range(MAX_PARALLEL_LOADS)
        ]

    def schedule_refresh(self, *, is_health_check: bool, request_started_at: float) -> bool:
        if self._has_served_request and is_health_check:
            return False  # it must not keep a database that scales to zero awake
        if not self._has_served_request:
            # The host's last known rules are a safer start than no rules.
            self._publisher.read_local_snapshot()
            self._compile_snapshot()
            self._has_served_request = True
        now = self.clock()
        if is_health_check and self._has_active_window():
            return False  # during maintenance, a health check touches neither store nor database
        poll_interval = REMOTE_POLL_INTERVAL if self._publisher.store.is_blocking else POLL_INTERVAL
        idle_seconds = now - self._poll_scheduled_at
        is_polling = self._poll_task.get_running_seconds() > 0
        if idle_seconds >= (STALE_SECONDS if is_polling else poll_interval):
            self._poll_scheduled_at = now
            # A worker's first request has already waited for set-up, which counts as waiting.
            wait_started_at = max(request_started_at, now - _MAX_SETUP_SECONDS)
            self._wait_deadline = wait_started_at + self._get_refresh_timeout(idle_seconds)
            self._poll_task.schedule_run()
        if now < self._rules_valid_until:
            next_poll_at = self._poll_scheduled_at + poll_interval
            self.next_refresh_at = min(next_poll_at, self._rules_valid_until)
            return False
        return not is_health_check and now < self._wait_deadline

    def wait_for_refresh(self) -> None:
        self._poll_task.wait_until_idle(self._wait_deadline - self.clock())

    def publish_on_commit(self, using: str) -> None:
        transaction.on_commit(self._publish_committed_change, using, robust=True)

    def flush_at_exit(self, timeout: float) -> None:
        """At process exit, wait up to `timeout` seconds for a change to be published."""
        if self.is_database_available:
            self._load_tasks[0].wait_until_idle(timeout)

    def _has_active_window(self) -> bool:
        return any(window.is_active(time.time()) for window in self.rule_set.windows)

    def _get_refresh_timeout(self, idle_seconds: float) -> float:
        """Return the usual timeout, or for a new or suspended worker the time that a load needs."""
        is_high_latency = self._publisher.store.is_high_latency
        usual_timeout = HIGH_LATENCY_REFRESH_TIMEOUT if is_high_latency else REFRESH_TIMEOUT
        if self._has_load_failed or idle_seconds < STALE_SECONDS:
            return usual_timeout
        # Registering the host, which precedes the load, takes about as long as the load.
        needed_seconds = 3 * self._publisher.load_seconds if self._publisher.snapshot else inf
        if needed_seconds <= REFRESH_TIMEOUT:
            return usual_timeout
        return min(needed_seconds, STALE_SECONDS)

    def _publish_committed_change(self) -> None:
        """Publish without waiting for a request, since the database may be about to go down."""
        self._publisher.announce_change()
        self.next_refresh_at = -inf
        self._rules_valid_until = -inf
        # The next request polls, but does not treat this worker as having been idle.
        self._poll_scheduled_at = self.clock() - MAX_RULE_AGE
        self._has_unpublished_change = True
        load_task = self._find_idle_load_task() or self._load_tasks[0]
        load_task.schedule_run()

    def _find_idle_load_task(self) -> Task | None:
        """Return the first task that is not hung, or None if that one is loading."""
        for task in self._load_tasks:
            busy_seconds = task.get_running_seconds()
            if busy_seconds < HUNG_LOAD_SECONDS:
                return None if busy_seconds else task
        return None

    def _compile_snapshot(self) -> None:
        with self._compile_lock:
            snapshot = self._publisher.snapshot
            previous = self._compiled_snapshot
            # The identity check avoids comparing every row on each poll.
            if snapshot and snapshot is not previous and snapshot != previous:
                self.rule_set = compile_rule_set(snapshot)
            self._compiled_snapshot = snapshot

    def _poll_rules(self) -> None:
        started_at = self.clock()
        is_load_overdue = self._load_tasks[0].get_running_seconds() > STALE_SECONDS
        if is_load_overdue and not self.is_database_available:
            self._has_load_failed = True
            log_failure("database", "The database is not responding; using the last known rules")
        self._hooks.before_poll()
        status = self._publisher.sync_with_stores(register_worker=True)
        if not status.is_fresh:
            # A waiting request may time out during the load, and needs what the store has now.
            self._compile_snapshot()
            status = self._wait_for_fresh_snapshot(status, started_at)
        self.is_database_available = status.is_fresh
        if status.is_fresh:
            self._has_load_failed = False
        self._compile_snapshot()
        self._hooks.after_poll()
        self._rules_valid_until = started_at + MAX_RULE_AGE

    def _wait_for_fresh_snapshot(self, status: SyncStatus, started_at: float) -> SyncStatus:
        """Start a load unless another worker has, and sync until it is published or times out."""
        is_database_failing = self._has_load_failed
        if is_database_failing:
            self._publisher.report_load_failure()
        else:
            is_database_failing = self._publisher.should_skip_waiting_for_load()
        while not status.is_fresh:
            load_task = self._find_idle_load_task()
            if load_task and self._publisher.try_claim_refresh(status):
                load_task.schedule_run()
            deadline = max(self._wait_deadline, started_at + REFRESH_TIMEOUT)
            has_timed_out = self.clock() > deadline - _DEADLINE_MARGIN_SECONDS
            if is_database_failing or self._has_load_failed or has_timed_out:
                break
            self._sleep(_SYNC_RETRY_INTERVAL)
            status = self._publisher.sync_with_stores(reuse_shared_state=True)
        return status

    def _load_rules(self) -> None:
        follows_sync = not self._has_unpublished_change
        self._has_unpublished_change = False
        try:
            if self._has_served_request:  # a command also publishes, but is not a host
                self._hooks.before_load(self.rule_set)
            self._publisher.publish_from_database(
                follows_sync=follows_sync, marks_fresh=self._has_served_request
            )
        except Exception as error:
            self.is_database_available = False
            self._has_load_failed = True
            log_failure("database", "Cannot load the rules; using the last known rules", error)
        else:
            self.is_database_available = True
            self._has_load_failed = False
            log_recovery("database", "The rules can be loaded again")
            if self._has_served_request:
                self._compile_snapshot()


def compile_rule_set(snapshot: RuleSnapshot) -> RuleSet:
    """Compile `snapshot`, and log each invalid rule that is skipped."""
    rule_set = RuleSet(get_config(), snapshot)
    for invalid in rule_set.invalid_rows:
        row = invalid.row
        log_failure(
            "broken-rule", f"Skipping the invalid {row.kind} {str(row)!r}: {invalid.error_message}"
        )
    return rule_set
