"""The cost of each step of an admitted request, measured by stubbing out the steps cumulatively.

A profiler would mislead: most of the cost is CPU cache misses after Django's own code has run.
"""

from contextlib import ExitStack
from itertools import pairwise
from statistics import median
from unittest.mock import patch

from bench.sites import (
    build_ra_django_settings,
    call_in_site,
    create_temporary_site,
    pin_to_one_cpu,
)
from bench.workload import RequestStream, Workload, create_rules, time_wsgi_batch


def time_request_us(handler, requests, *, batch_size):
    """Return the mean microseconds per request over one batch."""
    return time_wsgi_batch(handler, requests.build_batch(batch_size)).seconds / batch_size * 1e6


def build_step_patches():
    """Return a patch that stubs out each step, by the step's label, in the order to apply them."""
    from ra_django.engine.counters import CounterResult
    from ra_django.engine.decision import Decision
    from ra_django.runtime import handler
    from ra_django.runtime.factory import get_runtime
    from ra_django.runtime.runtime import Runtime
    from ra_django.stores import sliding_window

    def allow_request(counter_requests, peek):
        result = CounterResult(
            counter_requests[0], has_capacity=True, remaining=5, wait_seconds=1, timestamp=0
        )
        return [result]

    empty_decision = Decision()
    return {
        "quota headers": patch.object(handler, "add_admission_headers", lambda *args: None),
        "usage figures": patch.object(Runtime, "record_decision", lambda *args: None),
        "the sliding log, read and written": patch.object(
            sliding_window,
            "consume_quota",
            lambda table, counter_requests, peek, now: allow_request(counter_requests, peek),
        ),
        "locking and committing": patch.object(get_runtime().store, "consume_quota", allow_request),
        "the policy": patch.object(Runtime, "make_decision", lambda *args: empty_decision),
    }


def print_step_costs():
    from django.conf import settings
    from django.core.handlers.wsgi import WSGIHandler

    workload = Workload(limits=[{"rate": "10000/h"}])
    create_rules(workload)
    step_patches = build_step_patches()
    requests = RequestStream(workload)
    handler = WSGIHandler()
    settings.MIDDLEWARE = []
    baseline_handler = WSGIHandler()

    def measure_added_us():
        total_us = time_request_us(handler, requests, batch_size=200)
        return total_us - time_request_us(baseline_handler, requests, batch_size=200)

    def measure_round():
        """Return the added time with no step stubbed out, then with one, with two, and so on."""
        added_us = [measure_added_us()]
        with ExitStack() as stack:
            for step_patch in step_patches.values():
                stack.enter_context(step_patch)
                added_us.append(measure_added_us())
        return added_us

    rounds = [measure_round() for _ in range(150)]
    remaining_us = [median(samples) for samples in zip(*rounds, strict=True)]
    labels = [*step_patches, "the middleware, match and identity"]
    for label, (before_us, after_us) in zip(labels, pairwise([*remaining_us, 0]), strict=True):
        print(f"{label:36}{before_us - after_us:5.1f} µs")


def print_inflight_tracking_cost():
    """Print what tracking in-flight requests for `--drain` adds when no rule matches.

    The baseline calls two stubs instead, so the result excludes the overhead of those calls.
    """
    from django.core.handlers.wsgi import WSGIHandler

    from ra_django.runtime.factory import get_runtime

    workload = Workload(limits=[{"rate": "1/h", "paths": "/elsewhere/"}])
    create_rules(workload)
    requests = RequestStream(workload)
    handler = WSGIHandler()
    runtime = get_runtime()
    clock = runtime.scheduler.clock

    def measure_tracked_us():
        return time_request_us(handler, requests, batch_size=100)

    def measure_untracked_us():
        with patch.multiple(
            runtime.inflight,
            start_request=lambda request: clock(),
            finish_request=lambda request: None,
        ):
            return time_request_us(handler, requests, batch_size=100)

    def measure_added_us():
        # Measure in both orders, because the batch that runs first is slightly slower.
        tracked_us = measure_tracked_us()
        untracked_us = measure_untracked_us()
        untracked_us += measure_untracked_us()
        tracked_us += measure_tracked_us()
        return (tracked_us - untracked_us) / 2

    added_us = median(measure_added_us() for _ in range(600))
    print(f"{'tracking, when no rule matches':36}{added_us:5.2f} µs")


def main():
    pin_to_one_cpu()
    for benchmark in (print_step_costs, print_inflight_tracking_cost):
        with create_temporary_site(build_ra_django_settings()) as site:
            print("\n" + call_in_site(site, benchmark))


if __name__ == "__main__":
    main()
