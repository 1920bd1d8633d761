"""The rules and requests of a benchmark, and timers that call Django's handlers directly."""

import asyncio
import io
import itertools
import time
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Workload:
    # The model fields of each rule to create.
    limits: list[dict] = field(default_factory=list)
    windows: list[dict] = field(default_factory=list)
    overload_guards: list[dict] = field(default_factory=list)
    override_count: int = 0
    # If set, this user is created with the password "right".
    username: str = ""

    # Requests cycle through this many clients, each with its own IP and X-Key header.
    client_count: int = 1000
    # Untimed requests to send first, in multiples of 1000.
    warm_up_requests: int = 0
    is_asgi: bool = False
    # How many requests are in progress at a time, under ASGI.
    concurrency: int = 1
    is_ipv6: bool = False
    # Whether the client's IP arrives in X-Forwarded-For, from a private proxy address.
    is_forwarded: bool = False
    # "{}" is replaced by the request's index.
    path: str = "/a/"
    # A body makes the request a POST. "#" is replaced by the client's index.
    body: str = ""
    content_type: str = ""
    accept: str = "*/*"
    # Named as in a WSGI environ, without the HTTP_ prefix.
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    seconds: float
    statuses: list[int]


def format_ipv4_address(client_index):
    """Return a distinct address in 45.0.0.0/8. It is only a label: nothing is sent to it."""
    return f"45.{client_index >> 16}.{client_index >> 8 & 255}.{client_index & 255}"


def build_environ(workload, request_index):
    client_index = request_index % workload.client_count
    if workload.is_ipv6:
        remote_addr = f"2001:db8:{client_index >> 16:x}:{client_index & 65535:x}::1"
    else:
        remote_addr = format_ipv4_address(client_index)

    headers = {"X_KEY": f"key-{client_index}", "ACCEPT": workload.accept}
    if workload.overload_guards:
        # A batch is built before it is timed. A future timestamp keeps it from being shed.
        headers["X_REQUEST_START"] = f"t={time.time() + 9:.3f}"
    headers |= workload.headers
    if workload.is_forwarded:
        headers["X_FORWARDED_FOR"] = f"{remote_addr}, 10.0.0.2"
        remote_addr = "10.0.0.1"

    body = workload.body.replace("#", str(client_index)).encode()
    environ = {
        "REQUEST_METHOD": "POST" if body else "GET",
        "PATH_INFO": workload.path.format(request_index),
        "QUERY_STRING": f"k={client_index}",
        "REMOTE_ADDR": remote_addr,
        "SERVER_NAME": "localhost",
        "SERVER_PORT": "80",
        "wsgi.url_scheme": "http",
        "wsgi.input": io.BytesIO(body),
    }
    if body:
        environ["CONTENT_LENGTH"] = len(body)
        environ["CONTENT_TYPE"] = workload.content_type
    return environ | {f"HTTP_{name}": value for name, value in headers.items()}


class RequestStream:
    """The endless sequence of a workload's requests, as WSGI environs."""

    def __init__(self, workload):
        self._workload = workload
        self._request_indexes = itertools.count()

    def build_batch(self, size):
        return [build_environ(self._workload, next(self._request_indexes)) for _ in range(size)]


def time_wsgi_batch(handler, environs):
    status_lines = []

    def start_response(status_line, headers):
        status_lines.append(status_line)

    started_at = time.perf_counter()
    for environ in environs:
        handler(environ, start_response).close()
    seconds = time.perf_counter() - started_at
    return BatchResult(seconds=seconds, statuses=[int(line[:3]) for line in status_lines])


async def time_asgi_batch(handler, environs, concurrency):
    """Send GET /async/ from the REMOTE_ADDR of each environ. Its other keys are ignored."""
    statuses = []

    async def record_status(message):
        if "status" in message:
            statuses.append(message["status"])

    async def send_requests(shared_environs):
        for environ in shared_environs:
            receive_queue = asyncio.Queue()
            receive_queue.put_nowait({"type": "http.request"})
            scope = {
                "type": "http",
                "method": "GET",
                "path": "/async/",
                "headers": [],
                "client": (environ["REMOTE_ADDR"], 1),
            }
            await handler(scope, receive_queue.get, record_status)

    shared_environs = iter(environs)
    started_at = time.perf_counter()
    await asyncio.gather(*(send_requests(shared_environs) for _ in range(concurrency)))
    return BatchResult(seconds=time.perf_counter() - started_at, statuses=statuses)


def create_rules(workload):
    """Migrate the database and publish the workload's rules, named r0, r1 and so on."""
    from django.core.management import call_command

    from ra_django.models import ClientOverride, MaintenanceWindow, OverloadGuard, RateLimit
    from ra_django.runtime.factory import get_runtime

    call_command("migrate", verbosity=0)
    rules_by_model = {
        RateLimit: workload.limits,
        MaintenanceWindow: workload.windows,
        OverloadGuard: workload.overload_guards,
    }
    for model, rules in rules_by_model.items():
        model.objects.bulk_create(
            model(name=f"r{index}", **fields) for index, fields in enumerate(rules)
        )
    ClientOverride.objects.bulk_create(
        ClientOverride(client=f"ip:46.{index >> 8}.{index & 255}.0/{24 + index % 9}")
        for index in range(workload.override_count)
    )
    get_runtime().publish_rules()
