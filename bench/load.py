"""Open-loop load on a loopback port, from clients that time out."""

import asyncio
import random
import time
from dataclasses import dataclass

CHECKOUT_FRACTION = 1 / 50
CLIENT_TIMEOUT_SECONDS = 2


def create_guard(site, *, max_queue_ms):
    site.create_overload_rule(max_queue_ms=max_queue_ms, except_paths="*/checkout/")


@dataclass(frozen=True, kw_only=True)
class LoadPhase:
    requests_per_second: float
    seconds: float
    is_evenly_spaced: bool = False  # or else the arrivals are a Poisson process

    def get_next_interval(self, rng):
        rate = self.requests_per_second
        return 1 / rate if self.is_evenly_spaced else rng.expovariate(rate)


@dataclass(frozen=True, kw_only=True)
class RequestResult:
    is_checkout: bool
    # None after a timeout or a connection error.
    status: int | None
    latency_seconds: float


async def send_request(port, path, *, timeout=CLIENT_TIMEOUT_SECONDS, upload_seconds=0):
    """With `upload_seconds`, POST a body of which one byte is sent each second."""
    started_at = time.monotonic()
    writer = None
    method = "POST" if upload_seconds else "GET"
    headers = f"Host: bench\r\nConnection: close\r\nContent-Length: {upload_seconds}"
    try:
        async with asyncio.timeout(timeout):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            for _ in range(upload_seconds):
                await asyncio.sleep(1)
                writer.write(b"x")
            raw_response = await reader.read()
            status = int(raw_response.split()[1])
    except TimeoutError, OSError, IndexError:
        status = None
    if writer:
        writer.close()
    return RequestResult(
        is_checkout=path.endswith("checkout/"),
        status=status,
        latency_seconds=time.monotonic() - started_at,
    )


async def send_load(port, path_prefix, phases):
    """Send requests without waiting for responses, and return each phase's results."""
    rng = random.Random(1)
    phase_start = time.monotonic()
    tasks_by_phase = []
    for phase in phases:
        tasks = []
        offset_seconds = 0
        while (offset_seconds := offset_seconds + phase.get_next_interval(rng)) < phase.seconds:
            await asyncio.sleep(phase_start + offset_seconds - time.monotonic())
            page = "checkout" if rng.random() < CHECKOUT_FRACTION else "browse"
            tasks.append(asyncio.create_task(send_request(port, f"{path_prefix}/{page}/")))
        tasks_by_phase.append(tasks)
        phase_start += phase.seconds
    return [await asyncio.gather(*tasks) for tasks in tasks_by_phase]


def summarize_results(results, *, capacity):
    """Return table columns. `capacity` is how many views could have run in the time."""
    useful_fraction = sum(result.status == 200 for result in results) / capacity
    checkouts = [result for result in results if result.is_checkout]
    served_checkouts = f"{sum(result.status == 200 for result in checkouts)}/{len(checkouts)}"
    latencies = sorted(result.latency_seconds for result in results)
    p99_seconds = latencies[len(latencies) * 99 // 100]
    return f"{useful_fraction:7.0%}{served_checkouts:>11}{p99_seconds:9.2f}"
