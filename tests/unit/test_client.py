"""Parsing Retry-After, and retrying requests with the adapters for requests and httpx."""

import asyncio
import io
import json
import subprocess
import sys
from collections import deque
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

import httpx
import pytest
import requests
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from requests_oauthlib import OAuth1

from ra_django.client import (
    AsyncRetryTransport,
    RetryAdapter,
    RetryPolicy,
    RetryTransport,
    parse_retry_after,
)

PARSING_CASES = json.loads((Path(__file__).parent / "retry_after_values.json").read_text())
URL = "http://site.invalid/"
DATE_PARTS = ["Wed,", "04", "Mar", "2026", "12:00:00", "GMT", "-", ":", "1-Mar-26", "+9", ".", "0"]


@dataclass(frozen=True)
class StubResponse:
    status: int
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RetryResult:
    """The final status code, and the seconds slept before each retry."""

    status: int
    delays: list


OK_RESPONSE = StubResponse(status=200)


def build_response(*, retry_after, status=503, **other_headers):
    return StubResponse(status=status, headers={"Retry-After": str(retry_after), **other_headers})


class StubTransport(httpx.BaseTransport, httpx.AsyncBaseTransport):
    """An httpx transport that returns the given StubResponses in order."""

    def __init__(self, responses):
        self._responses = deque(responses)

    def handle_request(self, request):
        response = self._responses.popleft()
        return httpx.Response(response.status, headers=response.headers)

    async def handle_async_request(self, request):
        return self.handle_request(request)


def send_with_requests(responses, *, policy, method, is_streamed):
    pending_responses = deque(responses)

    def return_next_response(adapter, prepared_request, **kwargs):
        response = pending_responses.popleft()
        raw_response = urllib3.HTTPResponse(
            io.BytesIO(), headers=response.headers, status=response.status, preload_content=False
        )
        return adapter.build_response(prepared_request, raw_response)

    with pytest.MonkeyPatch.context() as monkeypatch, requests.Session() as session:
        monkeypatch.setattr("requests.adapters.HTTPAdapter.send", return_next_response)
        session.mount("http://", RetryAdapter(policy))
        return session.request(method, URL, data=iter([b"x"]) if is_streamed else b"x")


def send_with_httpx(responses, *, policy, method, is_streamed):
    transport = RetryTransport(policy, transport=StubTransport(responses))
    with httpx.Client(transport=transport, follow_redirects=True) as client:
        return client.request(method, URL, content=iter([b"x"]) if is_streamed else b"x")


def send_with_async_httpx(responses, *, policy, method, is_streamed):
    async def stream_body():
        yield b"x"

    async def send_request():
        transport = AsyncRetryTransport(policy, transport=StubTransport(responses))
        async with httpx.AsyncClient(transport=transport, follow_redirects=True) as client:
            return await client.request(method, URL, content=stream_body() if is_streamed else b"x")

    return asyncio.run(send_request())


@pytest.fixture(params=[send_with_requests, send_with_httpx, send_with_async_httpx])
def send_with_retries(request, monkeypatch):
    """A function that sends one request to a stub that returns `responses` in order.

    It returns a RetryResult. Sleeps are recorded and take no time.
    """
    send_with_library = request.param
    delays = []

    async def record_async_sleep(seconds):
        delays.append(seconds)

    def send_request(responses, *, method="GET", is_streamed=False, **policy_options):
        policy = RetryPolicy(**policy_options)
        response = send_with_library(
            responses, policy=policy, method=method, is_streamed=is_streamed
        )
        return RetryResult(status=response.status_code, delays=delays)

    monkeypatch.setattr("time.sleep", delays.append)
    monkeypatch.setattr("anyio.sleep", record_async_sleep)
    return send_request


def assert_exponential_backoff(delays, *, retry_count):
    """The delays must be in [0.5, 1), [1, 2), [2, 4) and so on."""
    assert len(delays) == retry_count
    for attempt, delay in enumerate(delays):
        assert 2**attempt / 2 <= delay < 2**attempt


@pytest.mark.parametrize("case", PARSING_CASES, ids=lambda case: case["why"])
def test_parse_retry_after_returns_expected_seconds(case):
    assert parse_retry_after(case["value"], datetime.fromisoformat(case["now"])) == case["expect"]


@given(
    st.none()
    | st.binary()
    | st.text()
    | st.just("9" * 5000)
    | st.lists(st.sampled_from(DATE_PARTS)).map(" ".join)
)
def test_parse_retry_after_never_raises_or_returns_negative(header):
    seconds = parse_retry_after(header)
    assert seconds is None or seconds >= 0


def test_client_package_does_not_import_django():
    script = (
        "import sys\n"
        "from ra_django.client import RetryAdapter\n"
        "RetryAdapter()\n"
        "sys.exit('django' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("responses", "options", "expected"),
    [
        pytest.param(
            [build_response(retry_after=2), build_response(retry_after=3, status=429), OK_RESPONSE],
            {},
            RetryResult(status=200, delays=[2, 3]),
            id="503 and 429 are retried",
        ),
        pytest.param(
            [build_response(retry_after=2, status=500)],
            {},
            RetryResult(status=500, delays=[]),
            id="500 is not retried",
        ),
        pytest.param(
            [build_response(retry_after=2)],
            {"method": "POST"},
            RetryResult(status=503, delays=[]),
            id="POST is not retried by default",
        ),
        pytest.param(
            [build_response(retry_after=2), OK_RESPONSE],
            {"method": "POST", "methods": ["post"]},
            RetryResult(status=200, delays=[2]),
            id="POST is retried if listed in methods",
        ),
        pytest.param(
            [build_response(retry_after=2)],
            {"method": "PUT", "is_streamed": True},
            RetryResult(status=503, delays=[]),
            id="streamed body is not retried",
        ),
        pytest.param(
            [build_response(retry_after=121)],
            {},
            RetryResult(status=503, delays=[]),
            id="delay above default maximum",
        ),
        pytest.param(
            [build_response(retry_after=6)] * 2,
            {"max_total_wait": 10},
            RetryResult(status=503, delays=[6]),
            id="max_total_wait",
        ),
        pytest.param(
            [build_response(retry_after=1)] * 3,
            {"max_tries": 3},
            RetryResult(status=503, delays=[1, 1]),
            id="max_tries",
        ),
        pytest.param(
            [build_response(retry_after=4, status=302, Location="/b"), OK_RESPONSE],
            {},
            RetryResult(status=200, delays=[4]),
            id="redirect is delayed",
        ),
        pytest.param(
            [build_response(retry_after=999, status=302, Location="/b")],
            {},
            RetryResult(status=302, delays=[]),
            id="redirect with delay above maximum is not followed",
        ),
        pytest.param(
            [StubResponse(status=302, headers={"Location": "/b"}), OK_RESPONSE],
            {},
            RetryResult(status=200, delays=[]),
            id="redirect without Retry-After",
        ),
        pytest.param(
            [
                build_response(
                    retry_after="Mon, 01 Jan 2001 00:00:07 GMT",
                    Date="Mon, 01 Jan 2001 00:00:00 GMT",
                ),
                OK_RESPONSE,
            ],
            {},
            RetryResult(status=200, delays=[7]),
            id="date is relative to Date header",
        ),
    ],
)
def test_retries_follow_policy(send_with_retries, responses, options, expected):
    assert send_with_retries(responses, **options) == expected


def test_missing_or_invalid_retry_after_uses_exponential_backoff(send_with_retries):
    responses = [
        StubResponse(status=503),
        build_response(retry_after="soon"),
        StubResponse(status=429),
        OK_RESPONSE,
    ]
    result = send_with_retries(responses)
    assert result.status == 200
    assert_exponential_backoff(result.delays, retry_count=3)


def test_zero_or_past_retry_after_uses_exponential_backoff(send_with_retries):
    responses = [
        build_response(retry_after=0),
        build_response(retry_after="Thu, 01 Jan 1970 00:00:00 GMT"),
        OK_RESPONSE,
    ]
    result = send_with_retries(responses)
    assert result.status == 200
    assert_exponential_backoff(result.delays, retry_count=2)


@pytest.mark.parametrize(("header", "expected_delay"), [("45.25", 45.25), ("20s", 20), ("7, 7", 7)])
def test_nonstandard_but_unambiguous_retry_after_is_used(send_with_retries, header, expected_delay):
    result = send_with_retries([build_response(retry_after=header), OK_RESPONSE])
    assert result == RetryResult(status=200, delays=[expected_delay])


def test_a_request_that_is_signed_with_oauth_1_is_not_sent_again(monkeypatch):
    sent_requests = []

    def refuse_request(adapter, request, *args, **kwargs):
        sent_requests.append(request)
        response = requests.Response()
        response.status_code = 429
        response.raw = io.BytesIO()
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", refuse_request)
    request = requests.Request("GET", URL, auth=OAuth1("key", "secret")).prepare()
    assert RetryAdapter(RetryPolicy(backoff=0)).send(request).status_code == 429
    assert len(sent_requests) == 1


def test_the_adapter_accepts_the_retry_class_of_urllib3_1_26():
    class RetryWithoutBackoffMax(urllib3.Retry):
        def __init__(self, **options):
            super().__init__(**options)
            del self.backoff_max

        def new(self, **options):
            return type(self)(total=self.total, **options)

    adapter = RetryAdapter(max_retries=RetryWithoutBackoffMax(total=3))
    assert adapter.max_retries.total == 3
