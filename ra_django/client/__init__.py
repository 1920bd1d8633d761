"""HTTP client adapters that honour Retry-After. Nothing here needs Django or its settings."""

from ra_django.client.parsing import parse_retry_after
from ra_django.client.policy import RetryPolicy

# httpx and requests are optional dependencies, so each is imported on first use.
lazy from ra_django.client.httpx import AsyncRetryTransport, RetryTransport
lazy from ra_django.client.requests import RetryAdapter

__all__ = [
    "AsyncRetryTransport",
    "RetryAdapter",
    "RetryPolicy",
    "RetryTransport",
    "parse_retry_after",
]
