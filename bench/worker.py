"""The child process that times one contender. `comparison.WorkerProcess` controls it.

The protocol is one JSON value per line. The first input is a Workload, and is answered with the
warm-up result. Each later input is a batch size, and is answered with one round's timings.
"""

import asyncio
import json
import logging
import resource
import sys
from collections import Counter

import django
import uvloop
from django.conf import settings
from django.contrib.auth import get_user_model
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command

from bench.workload import RequestStream, Workload, create_rules, time_asgi_batch, time_wsgi_batch

WARM_UP_BATCH_SIZE = 1000


class TimedHandler:
    """A Django handler with the current MIDDLEWARE setting, and its own request stream."""

    def __init__(self, workload, asyncio_runner):
        self._workload = workload
        self._handler = ASGIHandler() if workload.is_asgi else WSGIHandler()
        self._requests = RequestStream(workload)
        self._asyncio_runner = asyncio_runner

    def time_batch(self, size):
        environs = self._requests.build_batch(size)
        if self._workload.is_asgi:
            batch = time_asgi_batch(self._handler, environs, self._workload.concurrency)
            return self._asyncio_runner.run(batch)
        return time_wsgi_batch(self._handler, environs)


def get_peak_rss_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def write_result(**result):
    print(json.dumps(result), flush=True)


def set_up_site(workload):
    django.setup()
    if "ra_django" in settings.INSTALLED_APPS:
        create_rules(workload)
    else:
        logging.disable(logging.CRITICAL)
        if settings.INSTALLED_APPS:
            call_command("migrate", verbosity=0)
    if workload.username:
        get_user_model().objects.create_user(workload.username, password="right")


def warm_up(handler, request_count):
    handler.time_batch(WARM_UP_BATCH_SIZE)
    initial_megabytes = get_peak_rss_megabytes()
    status_counts = Counter()
    for _ in range(request_count // WARM_UP_BATCH_SIZE):
        status_counts.update(handler.time_batch(WARM_UP_BATCH_SIZE).statuses)
    write_result(
        memory_growth_mb=get_peak_rss_megabytes() - initial_megabytes, status_counts=status_counts
    )


def main():
    workload = Workload(**json.loads(input()))
    set_up_site(workload)
    asyncio_runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)  # as uvicorn's
    handler = TimedHandler(workload, asyncio_runner)
    # The baseline omits the contender's middleware, which is last. Login benchmarks keep it,
    # because their authentication backends depend on it, and compare total times only.
    if not workload.username:
        settings.MIDDLEWARE = settings.MIDDLEWARE[:-1]
    baseline_handler = TimedHandler(workload, asyncio_runner)

    warm_up(handler, request_count=workload.warm_up_requests)
    for line in sys.stdin:
        batch_size = int(line)
        # The process was idle between rounds, so its first requests wait for a rule refresh.
        handler.time_batch(30)
        baseline_handler.time_batch(30)
        baseline_result = baseline_handler.time_batch(batch_size)
        result = handler.time_batch(batch_size)
        write_result(
            baseline_us=baseline_result.seconds / batch_size * 1e6,
            total_us=result.seconds / batch_size * 1e6,
            status_counts=Counter(result.statuses),
        )


if __name__ == "__main__":
    main()
