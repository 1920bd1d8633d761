"""Goodput and latency of four workers under overload, with and without an overload guard.

Clients send 200 requests per second, 2% of them checkouts, and time out after 2 seconds.
The arguments, if any, select the deployments whose names contain them.
"""

import asyncio
import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass

from bench.load import LoadPhase, create_guard, send_load, summarize_results
from bench.sites import build_ra_django_settings, create_temporary_site
from tests.harness.app_servers import AppServer, Gunicorn, ServerConfig, Uvicorn, Uwsgi
from tests.harness.services import Nginx

REQUESTS_PER_SECOND = 200
WARM_UP_SECONDS = 3
MEASURED_SECONDS = 12
# Every deployment serves this many requests at once.
CONCURRENCY = 4


@dataclass(frozen=True, kw_only=True)
class Deployment:
    server_config: ServerConfig
    view_prefix: str = "work"
    # nginx sets X-Request-Start.
    is_behind_nginx: bool = False
    is_also_measured_unguarded: bool = False


DEPLOYMENTS = {
    "gunicorn, sync": Deployment(
        server_config=Gunicorn(workers=4), is_also_measured_unguarded=True
    ),
    "gunicorn, 2 x 2 threads": Deployment(server_config=Gunicorn(workers=2, threads=2)),
    "uWSGI behind nginx": Deployment(
        server_config=Uwsgi(workers=4, options=("--listen=1024",)),
        is_behind_nginx=True,
    ),
    "uvicorn behind nginx": Deployment(
        server_config=Uvicorn(workers=4), view_prefix="blocking", is_behind_nginx=True
    ),
    "uvicorn, no header": Deployment(server_config=Uvicorn(workers=4), view_prefix="blocking"),
}


def run_deployment(deployment, *, view_ms, has_guard):
    with ExitStack() as stack:
        site = stack.enter_context(create_temporary_site(build_ra_django_settings())).migrate()
        if has_guard:
            create_guard(site, max_queue_ms=250)
        server = stack.enter_context(AppServer(site, deployment.server_config))
        # This site sends no X-Worker header, so the server is ready when one worker responds.
        time.sleep(2)
        if deployment.is_behind_nginx:
            server = stack.enter_context(Nginx(server, set_request_start=True))
        phases = [
            LoadPhase(requests_per_second=REQUESTS_PER_SECOND, seconds=seconds)
            for seconds in (WARM_UP_SECONDS, MEASURED_SECONDS)
        ]
        path_prefix = f"/{deployment.view_prefix}/{view_ms}"
        return asyncio.run(send_load(server.port, path_prefix, phases))[-1]


def report_deployment(name, *, view_ms, has_guard):
    results = run_deployment(DEPLOYMENTS[name], view_ms=view_ms, has_guard=has_guard)
    summary = summarize_results(results, capacity=MEASURED_SECONDS * CONCURRENCY * 1000 / view_ms)
    label = f"{name}, {view_ms} ms views"
    if not has_guard:
        label += ", no guard"
    print(f"  {label:50}{summary}", flush=True)


def main():
    name_filter = " ".join(sys.argv[1:])
    print(f"\n{'Overload':52} useful  checkouts  p99 (s)")
    for name, deployment in DEPLOYMENTS.items():
        if name_filter not in name:
            continue
        guard_variants = [False, True] if deployment.is_also_measured_unguarded else [True]
        for has_guard in guard_variants:
            for view_ms in (50, 200):
                report_deployment(name, view_ms=view_ms, has_guard=has_guard)


if __name__ == "__main__":
    main()
