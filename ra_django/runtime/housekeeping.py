"""A worker's periodic work, which runs on the rule poller's threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from django.db import DatabaseError

from ra_django.distribution.poller import PollHooks
from ra_django.events.recorder import BackgroundRecorder
from ra_django.http.proxy_detection import ProxyDetector
from ra_django.log import log_failure
from ra_django.persistence.counters.index import RecordIndex
from ra_django.persistence.counters.store_state import invalidate_after_missed_saves
from ra_django.persistence.host_registry import HostState, register_host
from ra_django.rules.ruleset import RuleSet
from ra_django.runtime.store_selector import StoreSelector
from ra_django.stores.factory import Stores
from ra_django.tasks import Scheduler


@contextmanager
def _ignore_database_errors(category: str, missing_table_message: str) -> Iterator[None]:
    """Log only a missing table. Loading the rules reports an outage."""
    try:
        yield
    except DatabaseError as error:
        if "ra_django_" in str(error):
            log_failure(category, missing_table_message, error)


@dataclass(frozen=True, kw_only=True)
class Housekeeping(PollHooks):
    scheduler: Scheduler
    stores: Stores
    store_selector: StoreSelector
    host_state: HostState
    record_index: RecordIndex
    recorder: BackgroundRecorder
    proxy_detector: ProxyDetector

    def before_poll(self) -> None:
        self.store_selector.current.run_housekeeping()
        if self.stores.main is not self.stores.counting:
            self.stores.main.run_housekeeping()

    def before_load(self, rule_set: RuleSet) -> None:
        if self.stores.database:
            self._register_host()
        if rule_set.has_persistent_counters:
            self._check_counter_records()

    def after_poll(self) -> None:
        self.store_selector.update_current()
        self.record_index.read_from_store()
        self.proxy_detector.publish_report(self.stores.main)
        self.recorder.schedule_housekeeping()

    def _check_counter_records(self) -> None:
        """Runs before a load, because a request to a worker that was idle waits for that."""
        run_query = self.scheduler.run_in_native_thread
        store = self.store_selector.find_counting_store()
        with _ignore_database_errors("keeper", "Cannot read saved counts; run migrate"):
            run_query(invalidate_after_missed_saves, store, self.stores.local)
            run_query(self.record_index.update_from_database)

    def _register_host(self) -> None:
        with _ignore_database_errors("hosts", "Cannot detect other hosts; run migrate"):
            identity = self.host_state.get_identity()
            registration = self.scheduler.run_in_native_thread(register_host, identity)
            self.host_state.apply_registration(registration)
