"""Decides whether and when to retry. The adapters only send and sleep."""

import random
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Protocol

from ra_django.client.parsing import parse_http_date, parse_lenient_seconds, parse_retry_after

IDEMPOTENT_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "DELETE", "TRACE"})
REDIRECT_STATUSES = frozenset({301, 302, 303, 307, 308})
RETRY_STATUSES = frozenset({429, 503})
_MAX_BACKOFF_EXPONENT = 64  # prevents a float overflow


class Headers(Protocol):
    def get(self, name: str, /) -> str | None: ...


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    max_tries: int = 5  # including the first
    max_wait: float = 120  # seconds, for one wait
    max_total_wait: float = 300  # seconds, for all the waits of one request
    methods: Collection[str] = IDEMPOTENT_METHODS
    backoff: float = 1  # seconds, doubled at each try, for a response without Retry-After

    def __post_init__(self) -> None:
        if self.max_tries < 1:
            raise ValueError(f"max_tries must be at least 1, not {self.max_tries!r}")
        for name in ("max_wait", "max_total_wait", "backoff"):
            seconds = getattr(self, name)
            if not seconds >= 0:  # also rejects NaN
                raise ValueError(f"{name} must be at least 0, not {seconds!r}")
        methods = self.methods.split(",") if isinstance(self.methods, str) else self.methods
        object.__setattr__(self, "methods", frozenset(name.strip().upper() for name in methods))


@dataclass(frozen=True, slots=True, kw_only=True)
class RetryAction:
    """Sleep for `delay_seconds`, then either send the request again or return the response."""

    delay_seconds: float = 0
    should_retry: bool = False
    may_follow_redirect: bool = True  # False if its Retry-After exceeds the policy's limits


class RetryState:
    """The try count and total delay of one request."""

    def __init__(self, policy: RetryPolicy, method: str, *, is_replayable: bool) -> None:
        self._policy = policy
        self._is_retryable = is_replayable and method.upper() in policy.methods
        self._try_count = 0
        self._total_delay = 0.0

    def record_response(self, status: int, headers: Headers) -> RetryAction:
        """Count one try, and return what to do next."""
        policy = self._policy
        self._try_count += 1
        is_redirect = status in REDIRECT_STATUSES and headers.get("Location") is not None
        should_retry = (
            status in RETRY_STATUSES and self._is_retryable and self._try_count < policy.max_tries
        )
        if not (is_redirect or should_retry):
            return RetryAction()
        delay = get_retry_after_seconds(headers)
        if not delay:  # honouring 0 or a past date would send every try at once
            delay = self._compute_backoff() if should_retry else 0
        if delay > min(policy.max_wait, policy.max_total_wait - self._total_delay):
            # A retry before the stated time would only be refused again.
            return RetryAction(may_follow_redirect=not is_redirect)
        self._total_delay += delay
        return RetryAction(delay_seconds=delay, should_retry=should_retry)

    def _compute_backoff(self) -> float:
        exponent = min(self._try_count - 1, _MAX_BACKOFF_EXPONENT)
        max_delay = min(self._policy.backoff * 2**exponent, self._policy.max_wait)
        return random.uniform(max_delay / 2, max_delay)  # noqa: S311


def has_oauth_nonce(*request_parts: str | bytes) -> bool:
    """Return whether a request is signed with OAuth 1, whose nonce a server accepts only once."""
    return any(
        b"oauth_nonce=" in part if isinstance(part, bytes) else "oauth_nonce=" in part
        for part in request_parts
    )


def get_retry_after_seconds(headers: Headers) -> float | None:
    """Return the delay in Retry-After. A date is relative to Date, so clock skew is harmless."""
    value = headers.get("Retry-After")
    server_time = parse_http_date(headers.get("Date") or "", time.time())
    seconds = parse_retry_after(value, server_time)
    return parse_lenient_seconds(value) if seconds is None else seconds
