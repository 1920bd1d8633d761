"""Draining: finding the in-flight requests that a maintenance window would now refuse."""

import time
from collections.abc import Iterable

from django.http import HttpRequest

from ra_django.distribution.poller import RuleSource
from ra_django.engine.leases import ConcurrencyLimiter
from ra_django.engine.maintenance import is_exempt
from ra_django.http.identity import CachedIdentity
from ra_django.runtime.request_matcher import RequestMatcher

# Each draining request holds one of its leases, so that a command can count them on all workers.
DRAINING_REQUESTS = ConcurrencyLimiter(counter="draining")


class DrainDetector:
    def __init__(self, rule_source: RuleSource, matcher: RequestMatcher) -> None:
        self._rule_source = rule_source
        self._matcher = matcher

    def find_draining_requests(self, requests: Iterable[HttpRequest]) -> list[HttpRequest]:
        requests = [request for request in requests if not self._matcher.is_open_path(request)]
        if not requests:
            return []
        # A worker that is busy with long requests gets no new request to trigger a refresh.
        self._rule_source.refresh_if_stale()
        now = time.time()
        if not any(window.is_active(now) for window in self._rule_source.rule_set.windows):
            return []
        return [request for request in requests if self._would_refuse(request, now)]

    def _would_refuse(self, request: HttpRequest, now: float) -> bool:
        rules = self._matcher.match_request(request)
        active_windows = rules.get_active_windows(now) if rules else ()
        return any(not is_exempt(window, CachedIdentity(request)) for window in active_windows)
