"""Shorthand for building counter requests and reading their results."""

from ra_django.engine.counters import CounterRequest
from ra_django.rules.rates import Rate

# Stands in for the remaining quota of a request that had no capacity.
REFUSED = "refused"


def create_request(*, limit, period, client="ann", counter="main", **fields):
    return CounterRequest(counter=counter, client=client, rate=Rate(limit, period), **fields)


def consume_all(store, requests, *, peek=False):
    """Consume `requests` in one call. Return the remaining quota of each, or REFUSED."""
    results = store.consume_quota(requests, peek=peek)
    return [result.remaining if result.has_capacity else REFUSED for result in results]


def consume_one(store, request):
    """Return the quota that remains after `request`, or REFUSED."""
    return consume_all(store, [request])[0]


def consume_repeatedly(store, request, *, times):
    return [consume_one(store, request) for _ in range(times)]


def peek_remaining(store, request):
    """Return the remaining quota, or REFUSED, without consuming any."""
    return consume_all(store, [request], peek=True)[0]
