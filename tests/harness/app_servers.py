"""gunicorn, uvicorn, granian, daphne and uWSGI, serving a Site."""

import signal
import socket
import time
from dataclasses import dataclass
from importlib.util import find_spec

from tests.harness.http_client import send_concurrent_requests, send_http_request
from tests.harness.processes import MissingProgramError, Server


def wait_for_rule_propagation():
    """Sleep for the documented bound: a saved rule applies on every worker within one second."""
    time.sleep(1)


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    workers: int = 1
    options: tuple[str, ...] = ()

    def build_command(self, site, port):
        raise NotImplementedError

    def supports_fork_server(self):
        return False

    def __str__(self):
        """Return a test ID, such as "gunicorn x4 --preload"."""
        return " ".join([type(self).__name__.lower(), f"x{self.workers}", *self.options])


@dataclass(frozen=True, kw_only=True)
class Gunicorn(ServerConfig):
    threads: int = 1

    def build_command(self, site, port):
        return [
            *(site.python, "-m", "gunicorn"),
            f"--bind=127.0.0.1:{port}",
            f"--workers={self.workers}",
            f"--threads={self.threads}",
            "--no-control-socket",  # every server would use the same path in the home directory
            *self.options,
            f"{site.application_module}:get_wsgi_application()",
        ]

    def supports_fork_server(self):
        # gevent must patch the standard library before other libraries import it.
        return "--worker-class=gevent" not in self.options

    def __str__(self):
        suffix = f" --threads={self.threads}" if self.threads > 1 else ""
        return super().__str__() + suffix


class Uvicorn(ServerConfig):
    def build_command(self, site, port):
        return [
            *(site.python, "-m", "uvicorn"),
            f"--port={port}",
            f"--workers={self.workers}",
            "--no-access-log",
            "--lifespan=off",
            "--log-level=warning",
            *self.options,
            "--factory",
            f"{site.application_module}:get_asgi_application",
        ]

    def supports_fork_server(self):
        # With several workers, each is a new interpreter, so preloading would not help.
        return self.workers == 1


class Granian(ServerConfig):
    def build_command(self, site, port):
        return [
            *(site.python, "-m", "granian"),
            f"--port={port}",
            f"--workers={self.workers}",
            "--interface=asginl",
            "--log-level=warning",
            *self.options,
            "--factory",
            f"{site.application_module}:get_asgi_application",
        ]


class Daphne(ServerConfig):
    def build_command(self, site, port):
        return [
            *(site.python, "-m", "daphne"),
            "--bind=127.0.0.1",
            f"--port={port}",
            "--verbosity=0",
            *self.options,
            "tests.site.asgi:application",
        ]


@dataclass(frozen=True, kw_only=True)
class Uwsgi(ServerConfig):
    """uWSGI, which the Makefile builds for this Python as the extension module pyuwsgi."""

    module: str = "tests.site.wsgi_with_warm_up"

    def build_command(self, site, port):
        if not find_spec("pyuwsgi"):
            raise MissingProgramError("uWSGI is not installed; `make test-servers` builds it")
        return [
            *(site.python, "-c", "import pyuwsgi; pyuwsgi.run()"),
            f"--http-socket=127.0.0.1:{port}",
            f"--processes={self.workers}",
            f"--module={self.module}",
            "--master",
            "--need-app",
            "--die-on-term",
            "--disable-logging",
            *self.options,
        ]


class AppServer(Server):
    def __init__(self, site, config):
        super().__init__()
        self.config = config
        self.site = site
        self.env = site.env
        self.cwd = site.cwd
        self.url = f"http://127.0.0.1:{self.port}"
        self._ready_workers = set()

    def build_command(self):
        return self.config.build_command(self.site, self.port)

    def spawn_process(self, command):
        if not (self.config.supports_fork_server() and self.site.can_use_fork_server()):
            return super().spawn_process(command)
        argv = command[command.index("-m") + 1 :]
        return self.site.fork_server.start_module(
            argv, env=self.env, cwd=self.cwd, log_path=self.log_path
        )

    def start(self):
        self._ready_workers.clear()
        return super().start()

    def is_ready(self):
        """Return whether every worker has answered a request for a path that no rule covers."""
        if not super().is_ready():
            return False
        path = "/static/admin/css/base.css"
        responses = send_concurrent_requests(self.port, 16, path, threads=8)
        self._ready_workers |= {response.headers["X-Worker"] for response in responses}
        reports_no_worker_id = self._ready_workers == {None}  # as with a NewProject
        return reports_no_worker_id or len(self._ready_workers) >= self.config.workers

    def kill_workers(self):
        self.signal_children(signal.SIGKILL)

    def destroy(self):
        """Kill every process and delete the log. This skips the wait for a graceful shutdown."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # so that it does not replace its workers
            self.kill_workers()
            self.process.kill()
            self.process.wait()
        self._release_resources()

    def get(self, path="/a/", **headers):
        """Send a GET request. In the names of `headers`, underscores stand for hyphens."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return send_http_request(self.port, path, headers=headers)

    def get_statuses(self, count, path="/a/"):
        """Send `count` concurrent requests, and return their status codes in ascending order."""
        responses = send_concurrent_requests(self.port, count, path)
        return sorted(response.status for response in responses)

    def get_sequential_statuses(self, count, path="/a/", **headers):
        return [self.get(path, **headers).status for _ in range(count)]

    def warm_up(self):
        """Send requests that rules cover, so that workers open their stores."""
        send_concurrent_requests(self.port, 24)

    def connect(self):
        """Return a socket, for a test that controls when each part of a request is sent."""
        return socket.create_connection(("127.0.0.1", self.port), timeout=5)

    def get_log_levels(self):
        """Return the level of each record from the logger ra_django."""
        return [line.split()[0] for line in self.read_log().splitlines() if "ra_django" in line]


class ColdAppServer(AppServer):
    """A gunicorn that gets no readiness request, so the test's request is the first it serves."""

    def is_ready(self):
        return "Booting worker" in self.read_log()
