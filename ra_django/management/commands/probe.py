import time
from argparse import ArgumentParser
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote, urljoin, urlsplit
from urllib.request import HTTPErrorProcessor, Request, build_opener

from django.core.management import CommandError

from ra_django.client.policy import REDIRECT_STATUSES, RetryPolicy, RetryState
from ra_django.management.base import OperatorCommand, parse_duration_argument

MAX_REDIRECTS = 10
REQUEST_TIMEOUT = 30


class _PassThroughProcessor(HTTPErrorProcessor):
    """Returns every response as it is, instead of following redirects and raising on errors."""

    def http_response(self, request: Request, response: HTTPResponse) -> HTTPResponse:
        return response

    https_response = http_response


def _fetch_status_and_headers(url: str) -> tuple[int, Any]:
    try:
        if urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("it must begin with http:// or https://")
        quoted_url = quote(url, safe="%/:?#[]@!$&'()*+,;=")
        opener = build_opener(_PassThroughProcessor)
        with opener.open(quoted_url, timeout=REQUEST_TIMEOUT) as response:
            return response.status, response.headers
    except (OSError, ValueError, HTTPException) as error:
        raise CommandError(f"Cannot fetch {url!r}: {getattr(error, 'reason', error)}") from error


class Command(OperatorCommand):
    help = "GET a URL as a client that obeys Retry-After, and print each try."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("url")
        parser.add_argument("--tries", type=int, default=RetryPolicy.max_tries)
        parser.add_argument(
            "--max-wait", type=parse_duration_argument, default=RetryPolicy.max_wait, metavar="2m"
        )

    def handle(self, *args: Any, url: str, tries: int, max_wait: int, **options: Any) -> None:
        if tries < 1:
            raise CommandError("--tries must be at least 1.")
        policy = RetryPolicy(max_tries=tries, max_wait=max_wait, max_total_wait=max_wait * tries)
        status = self._fetch_with_retries(url.strip(), policy)
        if status >= 400:
            hint = " See --tries and --max-wait." if status in (429, 503) else ""
            raise CommandError(f"The last answer was {status}.{hint}")

    def _fetch_with_retries(self, url: str, policy: RetryPolicy) -> int:
        """Print a line for each response, and return the last status code."""
        attempts = RetryState(policy, "GET", is_replayable=True)
        redirect_count = 0
        started_at = time.monotonic()
        while True:
            elapsed = time.monotonic() - started_at
            status, headers = _fetch_status_and_headers(url)
            # ascii() escapes any control characters from the server; the slice drops its quotes.
            retry_after = ascii(headers.get("Retry-After", "-"))[1:-1]
            self.stdout.write(f"{elapsed:6.2f}s  {status}  Retry-After: {retry_after}")
            self.stdout.flush()
            step = attempts.record_response(status, headers)
            time.sleep(step.delay_seconds)
            if status in REDIRECT_STATUSES and "Location" in headers:
                redirect_count += 1
                if not step.may_follow_redirect or redirect_count > MAX_REDIRECTS:
                    raise CommandError("Gave up: too long a wait, or too many redirects.")
                url = urljoin(url, headers["Location"])
            elif not step.should_retry:
                return status
