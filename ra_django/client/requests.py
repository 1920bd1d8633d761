"""An adapter for requests that retries after a 429 or 503."""

import time
from typing import Any

from requests import PreparedRequest, Response
from requests.adapters import HTTPAdapter

from ra_django.client.policy import RETRY_STATUSES, RetryPolicy, RetryState, has_oauth_nonce


class _UnfollowedRedirect(Response):
    """A redirect whose Retry-After exceeds the policy's limits, which the session must return."""

    @property
    def is_redirect(self) -> bool:
        return False


class RetryAdapter(HTTPAdapter):
    """An HTTPAdapter, created with `options`, that waits and retries as `policy` allows."""

    __attrs__ = [*HTTPAdapter.__attrs__, "policy"]  # noqa: RUF012 - what requests pickles

    def __init__(self, policy: RetryPolicy | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.policy = policy or RetryPolicy()
        # `max_retries` is left to handle failed connections. Its own delays would bypass `policy`.
        self.max_retries = self.max_retries.new(
            respect_retry_after_header=False,
            status_forcelist=set(self.max_retries.status_forcelist) - RETRY_STATUSES,
        )
        if hasattr(self.max_retries, "backoff_max"):  # urllib3 1.26 has a fixed maximum
            self.max_retries.backoff_max = min(self.max_retries.backoff_max, self.policy.max_wait)

    def send(self, request: PreparedRequest, *args: Any, **kwargs: Any) -> Response:
        is_replayable = isinstance(request.body, bytes | str | None) and not has_oauth_nonce(
            str(request.headers.get("Authorization")), request.url or "", request.body or ""
        )
        state = RetryState(self.policy, request.method or "", is_replayable=is_replayable)
        while True:
            response = super().send(request, *args, **kwargs)
            action = state.record_response(response.status_code, response.headers)
            if action.should_retry:
                response.close()
            if action.delay_seconds:
                time.sleep(action.delay_seconds)
            if not action.may_follow_redirect:
                response.__class__ = _UnfollowedRedirect
            if not action.should_retry:
                return response
