"""One ASGI worker with the guard of the preset “Shed when busy”, and no proxy, header or setting.

The load is half of the capacity together with long requests, then 2.5 times the capacity, and then
10 times. The arguments, if any, select the rows whose names contain all of them.
"""

import asyncio
import random
import sys
from dataclasses import dataclass

from bench.load import (
    LoadPhase,
    create_guard,
    send_load,
    send_request,
    summarize_results,
)
from bench.sites import build_ra_django_settings, create_temporary_site
from tests.harness.app_servers import AppServer, Granian, Uvicorn

# These seconds after each rise in load are reported apart from the rest.
ONSET_SECONDS = 3
MEASURED_SECONDS = 12
LONG_REQUEST_SECONDS = 6
SERVERS = {"uvicorn": Uvicorn(), "granian": Granian()}


@dataclass(frozen=True, kw_only=True)
class View:
    route: str
    milliseconds: int
    concurrency: int

    @property
    def requests_per_second(self):
        return self.concurrency * 1000 / self.milliseconds


VIEWS = {
    "sync, on a pool": View(route="pool", milliseconds=100, concurrency=4),
    "async, on a service": View(route="service", milliseconds=100, concurrency=4),
    "sync, 100 ms of CPU": View(route="cpu", milliseconds=100, concurrency=1),
    "sync, 300 ms of CPU": View(route="cpu", milliseconds=300, concurrency=1),
    "async, 100 ms of CPU": View(route="async-cpu", milliseconds=100, concurrency=1),
    "async, 300 ms of CPU": View(route="async-cpu", milliseconds=300, concurrency=1),
}


async def send_long_requests(port):
    """Start long polls, streams and slow uploads throughout, and one slow export."""
    rng = random.Random(2)
    full_ms = LONG_REQUEST_SECONDS * 1000
    options = {"timeout": 2 * LONG_REQUEST_SECONDS}
    tasks = [asyncio.create_task(send_request(port, f"/work/{full_ms}/export/", **options))]
    for _ in range(10 * LONG_REQUEST_SECONDS):
        await asyncio.sleep(0.1)
        poll_ms = rng.choice([0, rng.randrange(full_ms), full_ms])
        requests = [
            send_request(port, f"/poll/{poll_ms}/events/", **options),
            send_request(port, f"/stream/{full_ms}/events/", **options),
            send_request(port, "/poll/0/upload/", upload_seconds=3, **options),
        ]
        tasks += map(asyncio.create_task, requests)
    return await asyncio.gather(*tasks)


async def measure_view(port, name, view):
    path_prefix = f"/{view.route}/{view.milliseconds}"
    capacity = view.requests_per_second
    await send_request(port, f"{path_prefix}/browse/")
    half_load = LoadPhase(
        requests_per_second=capacity / 2,
        seconds=MEASURED_SECONDS,
        # With one view at a time, random arrivals would form real queues even at this load.
        is_evenly_spaced=view.concurrency == 1,
    )
    (results,), long_results = await asyncio.gather(
        send_load(port, path_prefix, [half_load]), send_long_requests(port)
    )
    results += long_results
    shed_count = sum(result.status == 503 for result in results)
    served_count = sum(result.status == 200 for result in results)
    label = f"{name}, 0.5 times"
    print(f"  {label:50}{served_count} of {len(results)} served, {shed_count} shed", flush=True)

    phases = {
        f"{name}, {factor} times{suffix}": LoadPhase(
            requests_per_second=factor * capacity, seconds=seconds
        )
        for factor in (2.5, 10)
        for suffix, seconds in ((", onset", ONSET_SECONDS), ("", MEASURED_SECONDS))
    }
    results_by_phase = await send_load(port, path_prefix, phases.values())
    for (label, phase), results in zip(phases.items(), results_by_phase, strict=True):
        summary = summarize_results(results, capacity=phase.seconds * capacity)
        print(f"  {label:50}{summary}", flush=True)


def main():
    print(f"\n{'Overload under ASGI':52} useful  checkouts  p99 (s)")
    for server_name, server_config in SERVERS.items():
        for view_name, view in VIEWS.items():
            name = f"{server_name}, {view_name}"
            if not all(word in name for word in sys.argv[1:]):
                continue
            with create_temporary_site(build_ra_django_settings()) as site:
                create_guard(site.migrate(), max_queue_ms=500)
                with AppServer(site, server_config) as server:
                    asyncio.run(measure_view(server.port, name, view))


if __name__ == "__main__":
    main()
