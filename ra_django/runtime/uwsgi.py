"""What differs under uWSGI, whose `uwsgi` module exists only inside the server."""

import sys

from ra_django.log import log_failure


def is_prefork_process() -> bool:
    """Return whether this is uWSGI's master, or its first process before it forks the workers."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or uwsgi.worker_id():
        return False
    # `worker_id()` is also 0 in mules and spoolers.
    return not (uwsgi.mule_id() or uwsgi.i_am_the_spooler())


def warn_if_threads_disabled() -> None:
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is not None and not uwsgi.has_threads:
        log_failure(
            "settings",
            "uWSGI's threads are disabled, which ra_django does not support: rules will not be "
            "refreshed reliably, and an idle worker can block the others. Set enable-threads = "
            "true, which is the default in uWSGI 2.0.31",
        )
