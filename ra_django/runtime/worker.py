"""The runtime of a server's worker or a command: shared stores and background threads."""

from functools import partial

from ra_django.distribution.loader import load_snapshot
from ra_django.distribution.poller import RulePoller
from ra_django.distribution.publisher import Publisher
from ra_django.distribution.snapshot import RuleSnapshot
from ra_django.events.recorder import BackgroundRecorder
from ra_django.events.spool import Spool
from ra_django.http.proxy_detection import ProxyDetector
from ra_django.http.queueing.estimator import QueueTimeEstimator
from ra_django.persistence.counters.durable_store import DurableStore
from ra_django.persistence.counters.index import RecordIndex
from ra_django.persistence.counters.reader import RecordReader
from ra_django.persistence.host_registry import HostState
from ra_django.persistence.site_registry import SiteRegistry
from ra_django.runtime.delay_budget import DelayBudget
from ra_django.runtime.draining import DrainDetector
from ra_django.runtime.housekeeping import Housekeeping
from ra_django.runtime.inflight import InflightTracker
from ra_django.runtime.request_matcher import RequestMatcher
from ra_django.runtime.runtime import Runtime
from ra_django.runtime.store_selector import MultiHostStoreSelector
from ra_django.stores.factory import Stores
from ra_django.tasks import Scheduler


def create_worker_runtime(stores: Stores, scheduler: Scheduler) -> Runtime:
    """Construct the services. No thread starts and no file opens until one is first used."""
    site_registry = SiteRegistry(stores)

    def identify_site_and_load(published: RuleSnapshot | None) -> RuleSnapshot:
        site_registry.update_site_id()
        return load_snapshot(published)

    publisher = Publisher(
        stores.main,
        stores.local,
        load_snapshot=lambda published: scheduler.run_in_native_thread(
            identify_site_and_load, published
        ),
        clock=scheduler.clock,
    )
    record_index = RecordIndex(stores.local)
    make_durable = partial(
        DurableStore,
        reader=RecordReader(scheduler, publisher.get_query_timeout),
        index=record_index,
        scheduler=scheduler,
    )
    counting_store = make_durable(stores.counting)
    database_store = make_durable(stores.database) if stores.database else None
    host_state = HostState(stores.local)
    store_selector = MultiHostStoreSelector(
        main=counting_store, local=stores.local, database=database_store, host_state=host_state
    )
    recorder = BackgroundRecorder(stores.main, Spool(stores.embedded), scheduler)
    proxy_detector = ProxyDetector()
    housekeeping = Housekeeping(
        scheduler=scheduler,
        stores=stores,
        store_selector=store_selector,
        host_state=host_state,
        record_index=record_index,
        recorder=recorder,
        proxy_detector=proxy_detector,
    )
    poller = RulePoller(publisher, scheduler, housekeeping)
    matcher = RequestMatcher(poller)
    durable_stores = [store for store in (counting_store, database_store) if store]
    return Runtime(
        scheduler=scheduler,
        rule_source=poller,
        publisher=publisher,
        matcher=matcher,
        stores=store_selector,
        recorder=recorder,
        inflight=InflightTracker(
            scheduler=scheduler,
            stores=store_selector,
            queue_time_estimator=QueueTimeEstimator(scheduler.clock),
            drain_detector=DrainDetector(poller, matcher),
        ),
        delay_budget=DelayBudget(scheduler.clock),
        proxy_detector=proxy_detector,
        shutdown_hooks=[
            *(store.flush_refunds for store in durable_stores),
            *(store.ledger.flush_at_exit for store in durable_stores),
            poller.flush_at_exit,
            recorder.flush_at_exit,
        ],
    )
