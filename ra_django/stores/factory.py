"""Creates the stores that the settings select, and wraps them in their decorators."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any
from urllib.parse import unquote, urlsplit

from django.conf import settings
from django.core.cache import caches
from django.db import connections
from django.utils.module_loading import import_string

from ra_django import compat
from ra_django.conf import Config, compute_site_fingerprints
from ra_django.log import log_failure
from ra_django.stores.base import Store
from ra_django.stores.database import DatabaseStore
from ra_django.stores.database_session import DIALECTS
from ra_django.stores.failover import FailoverStore
from ra_django.stores.lmdb import DEFAULT_MEGABYTES, EmbeddedStore
from ra_django.stores.memory import MemoryStore
from ra_django.stores.partitioned import PartitionableStore, PartitionedStore
from ra_django.stores.redis_discovery import CLIENT_LIBRARIES, RedisDiscovery, RedisPool
from ra_django.stores.refusal_cache import RefusalCachingStore
from ra_django.stores.site_identity import SiteIdentity
from ra_django.stores.tiered import TieredStore
from ra_django.tasks import Scheduler
lazy from ra_django.stores.django_cache import CacheStore
lazy from ra_django.stores.prefetch import PrefetchingStore
lazy from ra_django.stores.redis import RedisStore

_SERVER_TYPES_BY_CACHE_CLASS = {
    "RedisCache": "redis",
    "BaseValkeyCache": "valkey",
    "BaseMemcachedCache": "memcached",
}


@dataclass(frozen=True, kw_only=True)
class Stores:
    main: Store  # has the rules: Redis or a shared cache if the site has one, or else `local`
    counting: Store  # `main`, or `local` if that is a cache that only shares the rules
    local: Store  # `embedded`, with a fallback in memory
    embedded: EmbeddedStore
    database: Store | None  # counts instead of `counting` while the site has several hosts
    identity: SiteIdentity | None = None  # None if NAMESPACE identifies the site
    partitioned: PartitionedStore | None = None  # the back end of `main`, if it is shared


class StoreBuilder:
    """Wraps back ends, from the outside in: refusal cache, failover, prefetch, partition."""

    def __init__(
        self, embedded: EmbeddedStore, scheduler: Scheduler, identity: SiteIdentity | None = None
    ) -> None:
        self._embedded = embedded
        self._scheduler = scheduler
        self._identity = identity
        # Windows lacks the state directory's file ownership, and its servers are one process.
        host_backend = embedded if hasattr(os, "geteuid") else MemoryStore()
        self.local = self._decorate_backend(host_backend, fallback=MemoryStore())

    def build_stores(
        self,
        *,
        shared: Store | None = None,
        counts_in_shared: bool = True,
        database: DatabaseStore | None = None,
    ) -> Stores:
        """`shared` is Redis or a cache. `database` is used only if that does not count."""
        partitioned = None
        if self._identity and isinstance(shared, PartitionableStore):
            shared = partitioned = PartitionedStore(shared, self._identity)
        main = self._decorate_backend(shared, fallback=self.local) if shared else self.local
        counting = main if counts_in_shared else self.local
        tiered = None
        if database and counting is self.local:
            tiered = self._decorate_backend(TieredStore(self.local, database), fallback=self.local)
        return Stores(
            main=main,
            counting=counting,
            local=self.local,
            embedded=self._embedded,
            database=tiered,
            identity=self._identity,
            partitioned=partitioned,
        )

    def _decorate_backend(self, store: Store, *, fallback: Store) -> Store:
        if store.supports_prefetch:
            store = PrefetchingStore(store, self._scheduler)
        return RefusalCachingStore(FailoverStore(store, fallback, self._scheduler), self._scheduler)


@dataclass(frozen=True)
class _SharedStoreChoice:
    server_type: str = ""  # redis, valkey, memcached, cache for any other, or "" for none
    cache_alias: str = ""  # empty if STORE is a Redis URL


def create_stores(config: Config, scheduler: Scheduler, database_alias: str = "default") -> Stores:
    """`database_alias` is the database that has our tables. This opens no file or connection."""
    is_file_store = config.store.lower().startswith("file:")
    file_url = urlsplit(config.store if is_file_store else "")
    identity = None if config.has_explicit_namespace else SiteIdentity(compute_site_fingerprints())
    embedded = EmbeddedStore(
        config.namespace,
        parent_directory=unquote(file_url.path),
        megabytes=int(file_url.query.removeprefix("mb=") or DEFAULT_MEGABYTES),
        identity=identity,
    )
    builder = StoreBuilder(embedded, scheduler, identity)
    database = None
    if not is_file_store and connections[database_alias].vendor in DIALECTS:
        database = DatabaseStore(database_alias, builder.local, scheduler)
    # A shared cache implies several hosts, so what it cannot count goes to the database.
    sliding_window_store = builder.local
    if database:
        sliding_window_store = FailoverStore(database, builder.local, scheduler)
    shared = None
    try:
        shared = _create_shared_store(config, scheduler, sliding_window_store)
    except Exception as error:
        log_failure("settings", "Cannot create the shared store; counting without it", error)
    # A cache counts in fixed windows, so it does that only if STORE names it.
    counts_in_shared = bool(config.store) or not (shared and shared.kind == "cache")
    return builder.build_stores(shared=shared, counts_in_shared=counts_in_shared, database=database)


def preload_client_library(config: Config) -> None:
    """Import the Redis client now, since the import takes about as long as the store's timeout."""
    with suppress(Exception):  # `create_stores` reports it
        server_type = _choose_shared_store(config).server_type
        if server_type in CLIENT_LIBRARIES:
            import_module(server_type)


def _choose_shared_store(config: Config) -> _SharedStoreChoice:
    url = urlsplit(config.store)
    if url.scheme in ("file", "database"):
        return _SharedStoreChoice()
    if url.scheme not in ("", "cache"):
        return _SharedStoreChoice(server_type="redis")
    alias = url.netloc or getattr(settings, "RATELIMIT_USE_CACHE", "default")
    return _SharedStoreChoice(server_type=_get_server_type(alias) or url.scheme, cache_alias=alias)


def _get_server_type(cache_alias: str) -> str:
    if cache_alias in settings.CACHES:
        for cls in import_string(settings.CACHES[cache_alias]["BACKEND"]).__mro__:
            if cls.__name__ in _SERVER_TYPES_BY_CACHE_CLASS:
                return _SERVER_TYPES_BY_CACHE_CLASS[cls.__name__]
    return ""


def _create_shared_store(
    config: Config, scheduler: Scheduler, sliding_window_store: Store
) -> Store | None:
    choice = _choose_shared_store(config)
    if not choice.server_type:
        return None
    if choice.server_type not in CLIENT_LIBRARIES:
        return CacheStore(choice.cache_alias, config.namespace, sliding_window_store)
    preload_client_library(config)
    if not choice.cache_alias:
        pool = import_string("redis.ConnectionPool").from_url(config.store)
        return RedisStore(RedisDiscovery(lambda: [pool]), config.namespace, scheduler)
    namespace = f"{settings.CACHES[choice.cache_alias].get('KEY_PREFIX', '')}{config.namespace}"
    get_pools = partial(_get_cache_pools, choice.cache_alias, namespace)
    return RedisStore(RedisDiscovery(get_pools), namespace, scheduler)


def _get_cache_pools(cache_alias: str, namespace: str) -> list[RedisPool]:
    """Return the connection pools of a Redis or Valkey cache: one, or one for each cluster node."""
    cache = caches.create_connection(cache_alias)
    if "Async" in type(cache).__name__:  # django-valkey's; its sync class takes the same options
        params: dict[str, Any] = dict(settings.CACHES[cache_alias])
        options = params.get("OPTIONS", {})
        params["OPTIONS"] = {name: value for name, value in options.items() if "CLASS" not in name}
        cache = import_string("django_valkey.cache.ValkeyCache")(params["LOCATION"], params)
    cache_client = compat.get_redis_cache_client(cache)
    if hasattr(cache_client, "get_server_name"):  # sharded; every host selects the same shard
        client = getattr(cache_client, "get_server", cache_client.get_client)(namespace)
    else:
        client = cache_client.get_client(write=True)
    cluster_nodes = client.get_nodes() if hasattr(client, "get_nodes") else ()
    node_clients = [
        getattr(node, "redis_connection", None) or node.valkey_connection for node in cluster_nodes
    ]
    return [node_client.connection_pool for node_client in node_clients or [client]]
