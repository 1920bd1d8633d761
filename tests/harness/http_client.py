"""HTTP requests to a port on loopback, each on a new connection."""

from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

# The most that a failing store may delay a request. The documented bound, which the drill checks,
# is 0.25 s. The rest is a margin for a busy machine.
MAX_ADDED_SECONDS = 0.3


def send_http_request(port, path="/a/", method="GET", headers=None, body=None):
    """Return an http.client response, with the decoded body as `text`."""
    connection = HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def send_concurrent_requests(port, count, path="/a/", threads=24):
    with ThreadPoolExecutor(threads) as executor:
        return list(executor.map(lambda _: send_http_request(port, path), range(count)))


def send_round_robin_requests(servers, count, path="/a/"):
    """Send `count` concurrent requests, divided evenly among `servers`."""

    def send_request(index):
        return send_http_request(servers[index % len(servers)].port, path)

    with ThreadPoolExecutor(24) as executor:
        return list(executor.map(send_request, range(count)))


def count_admitted(responses):
    """Return the number of 200s, after asserting that every other response is a 429."""
    statuses = [response.status for response in responses]
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


def get_retry_after(response):
    return int(response.headers["Retry-After"])


def get_duration(response):
    """Return the seconds spent in our middleware and the view, as the test site measured them."""
    return float(response.headers["X-Duration"])


def get_remaining(response):
    return int(response.headers["X-RateLimit-Remaining"])
