"""Transports for httpx that retry after a 429 or 503."""

import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx

# httpx installs it. Lazy, so that a missing httpx is the error that is reported.
lazy import anyio

from ra_django.client.policy import RetryAction, RetryPolicy, RetryState, has_oauth_nonce


class _UnfollowedRedirect(httpx.Response):
    """A redirect whose Retry-After exceeds the policy's limits, which the client must return."""

    @property
    def has_redirect_location(self) -> bool:
        return False


class _TransportPool[T]:
    """One transport for each proxy, since httpx ignores proxy variables if given a transport."""

    def __init__(
        self, create_transport: Callable[..., T], transport: T | None, options: Mapping[str, Any]
    ) -> None:
        if transport and options:
            raise TypeError(f"transport cannot be combined with options: {', '.join(options)}")
        self._create_transport = create_transport
        self._options = options
        uses_environment = (
            not transport and "proxy" not in options and options.get("trust_env", True)
        )
        self._proxies_by_scheme = getproxies() if uses_environment else {}
        self._default_transport = transport or create_transport(**options)
        self._transports_by_proxy: dict[str, T] = {}

    def get_transport(self, url: httpx.URL) -> T:
        proxy = self._proxies_by_scheme.get(url.scheme) or self._proxies_by_scheme.get("all")
        if proxy is None or proxy_bypass(url.netloc.decode()):
            return self._default_transport
        if proxy not in self._transports_by_proxy:
            proxy_url = proxy if "://" in proxy else f"http://{proxy}"
            transport = self._create_transport(proxy=proxy_url, **self._options)
            self._transports_by_proxy.setdefault(proxy, transport)  # another thread may be first
        return self._transports_by_proxy[proxy]

    def get_all_transports(self) -> list[T]:
        return [self._default_transport, *self._transports_by_proxy.values()]


class RetryTransport(httpx.BaseTransport):
    """Wraps `transport`, or else an `httpx.HTTPTransport` created with `options`."""

    def __init__(
        self,
        policy: RetryPolicy | None = None,
        *,
        transport: httpx.BaseTransport | None = None,
        **options: Any,
    ) -> None:
        self.policy = policy or RetryPolicy()
        self._pool = _TransportPool[httpx.BaseTransport](httpx.HTTPTransport, transport, options)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        state = _create_retry_state(self.policy, request)
        while True:
            response = self._pool.get_transport(request.url).handle_request(request)
            action = _process_response(state, response)
            if action.should_retry:
                response.close()
            if action.delay_seconds:
                time.sleep(action.delay_seconds)
            if not action.should_retry:
                return response

    def close(self) -> None:
        for transport in self._pool.get_all_transports():
            transport.close()


class AsyncRetryTransport(httpx.AsyncBaseTransport):
    """Wraps `transport`, or else an `httpx.AsyncHTTPTransport` created with `options`."""

    def __init__(
        self,
        policy: RetryPolicy | None = None,
        *,
        transport: httpx.AsyncBaseTransport | None = None,
        **options: Any,
    ) -> None:
        self.policy = policy or RetryPolicy()
        self._pool = _TransportPool[httpx.AsyncBaseTransport](
            httpx.AsyncHTTPTransport, transport, options
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        state = _create_retry_state(self.policy, request)
        while True:
            response = await self._pool.get_transport(request.url).handle_async_request(request)
            action = _process_response(state, response)
            if action.should_retry:
                await response.aclose()
            if action.delay_seconds:
                await anyio.sleep(action.delay_seconds)
            if not action.should_retry:
                return response

    async def aclose(self) -> None:
        for transport in self._pool.get_all_transports():
            await transport.aclose()


def _create_retry_state(policy: RetryPolicy, request: httpx.Request) -> RetryState:
    is_replayable = isinstance(request.stream, httpx.ByteStream) and not has_oauth_nonce(
        request.headers.get("Authorization", ""), str(request.url), request.read()
    )
    return RetryState(policy, request.method, is_replayable=is_replayable)


def _process_response(state: RetryState, response: httpx.Response) -> RetryAction:
    """Return the next action, and disable the redirect in `response` if it may not be followed."""
    action = state.record_response(response.status_code, response.headers)
    if not action.may_follow_redirect:
        response.__class__ = _UnfollowedRedirect
    return action
