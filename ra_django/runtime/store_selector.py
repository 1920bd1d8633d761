"""Selects the store in which this host's workers count."""

from typing import override

from ra_django.conf import get_config
from ra_django.persistence.host_registry import HostState
from ra_django.stores.base import Store


class StoreSelector:
    """Always selects `main`."""

    def __init__(self, *, main: Store, local: Store) -> None:
        self.current = main  # in a worker, it follows `find_counting_store`
        self.local = local  # shared only on this host
        self._main = main

    def find_counting_store(self) -> Store:
        """Return where the workers count. A command uses this, since it polls for nothing."""
        return self._main

    def update_current(self) -> None:
        store = self.find_counting_store()
        if store is not self.current:
            store.check_health()  # so that no request has to connect, or finds the store down
            store.invalidate_logs()  # they lack what the other store has counted
            self.current = store


class MultiHostStoreSelector(StoreSelector):
    """Selects the database store if STORE names it, or while the site has several hosts."""

    def __init__(
        self, *, main: Store, local: Store, database: Store | None, host_state: HostState
    ) -> None:
        super().__init__(main=main, local=local)
        self._database_store = database
        self._host_state = host_state

    @override
    def find_counting_store(self) -> Store:
        is_configured = get_config().store.lower().startswith("database:")
        if self._database_store and (is_configured or self._host_state.has_multiple_hosts()):
            return self._database_store
        return super().find_counting_store()
