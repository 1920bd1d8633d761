"""Fills the demo's dashboard by sending it requests from simulated clients, over loopback."""

import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException

# These addresses are reserved for documentation, and appear only in X-Forwarded-For.
CLIENT_IPS = [f"198.51.100.{host}" for host in range(10, 40)] + ["2001:db8:7::1"]
FREQUENT_CLIENT_IPS = CLIENT_IPS[:4]
SCRAPER_IP = "203.0.113.66"


@dataclass(frozen=True, kw_only=True)
class Burst:
    """Up to `max_requests` identical requests, sent consecutively."""

    path: str
    client_ip: str
    max_requests: int
    api_key: str = ""


def _choose_burst() -> Burst:
    client_ip = random.choice(random.choice([FREQUENT_CLIENT_IPS, CLIENT_IPS]))
    return random.choice(
        [
            Burst(path="/api/search/", client_ip=client_ip, max_requests=8),
            Burst(path="/api/search/", client_ip=SCRAPER_IP, max_requests=20),
            Burst(
                path=f"/api/orders/{random.randint(1, 999)}/",
                client_ip=client_ip,
                max_requests=12,
                api_key=f"demo-{client_ip[-1]}",
            ),
            Burst(path="/reports/", client_ip=client_ip, max_requests=6),
            Burst(path="/export/", client_ip=client_ip, max_requests=6),
            Burst(path="/", client_ip=client_ip, max_requests=3),
        ]
    )


def _send_burst(burst: Burst, port: int) -> None:
    headers = {"X-Forwarded-For": burst.client_ip, "X-Api-Key": burst.api_key}
    for _ in range(random.randint(1, burst.max_requests)):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        # Connections fail while the server is starting or stopping.
        with closing(connection), suppress(OSError, HTTPException):
            connection.request("GET", burst.path, headers=headers)
            connection.getresponse().read()


def generate_traffic(port: int, duration_seconds: float = 600) -> None:
    """Send random bursts to the demo on `port`."""
    deadline = time.monotonic() + duration_seconds
    while time.monotonic() < deadline:
        _send_burst(_choose_burst(), port=port)
        time.sleep(random.uniform(0.1, 1))
