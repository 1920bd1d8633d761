"""The databases, caches and proxies that a site depends on, as real servers on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from tests.harness.processes import (
    MissingProgramError,
    Server,
    find_free_port,
    find_program,
    wait_until,
)

CURRENT_USER = pwd.getpwuid(os.geteuid()).pw_name
# PostgreSQL and PgBouncer refuse to run as root.
UNPRIVILEGED_USER = "nobody" if os.geteuid() == 0 else None


class Redis(Server):
    def __init__(self, *options):
        super().__init__()
        self.options = options
        self.url = f"redis://127.0.0.1:{self.port}/0"

    def build_command(self):
        address = ["--bind", "127.0.0.1", "--port", self.port]
        return [find_program("redis-server"), *address, "--save", "", *self.options]

    def execute_command(self, *command):
        import redis

        with redis.Redis(host="127.0.0.1", port=self.port) as client:
            return client.execute_command(*command)


class Sentinel(Redis):
    def __init__(self, master):
        super().__init__()
        self.config_path = self.directory / "sentinel.conf"
        self.config_path.write_text(
            f"sentinel monitor site 127.0.0.1 {master.port} 1\n"
            "sentinel down-after-milliseconds site 500\n"
            "sentinel failover-timeout site 3000\n"
        )

    def build_command(self):
        address = ["--bind", "127.0.0.1", "--port", self.port]
        return [find_program("redis-server"), self.config_path, "--sentinel", *address]


def build_sentinel_cache_settings(*sentinels):
    return {
        "BACKEND": "django_redis.cache.RedisCache",
        "LOCATION": "redis://site/0",
        "OPTIONS": {
            "CLIENT_CLASS": "django_redis.client.SentinelClient",
            "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
            "SENTINELS": [["127.0.0.1", server.port] for server in sentinels],
        },
    }


def start_redis_cluster(start_server):
    """Return three masters. The first owns one slot, so it redirects nearly every key."""
    slot_ranges = [(0, 0), (1, 8000), (8001, 16383)]
    bus_ports = [find_free_port() for _ in slot_ranges]
    nodes = [
        start_server(Redis("--cluster-enabled", "yes", "--cluster-port", bus_port))
        for bus_port in bus_ports
    ]
    for node, slot_range in zip(nodes, slot_ranges, strict=True):
        node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slot_range)
        node.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0].port, bus_ports[0])

    def is_cluster_ready():
        return all(b"cluster_state:ok" in node.execute_command("CLUSTER", "INFO") for node in nodes)

    wait_until(is_cluster_ready)
    return nodes


class Memcached(Server):
    stop_signal = signal.SIGKILL

    def build_command(self):
        return [find_program("memcached"), "-l", "127.0.0.1", "-p", self.port, "-u", CURRENT_USER]

    @property
    def cache_settings(self):
        return {
            "BACKEND": "django.core.cache.backends.memcached.PyMemcacheCache",
            "LOCATION": f"127.0.0.1:{self.port}",
        }


class DatabaseServer(Server):
    """Starts with a copy of the data of `template`, a stopped server, or else with no tables."""

    def __init__(self, *, template=None):
        super().__init__()
        self.template = template
        self.data_directory = self.directory / "data"

    def initialize_data(self):
        raise NotImplementedError

    def start(self):
        if not self.data_directory.exists():
            if self.user:
                shutil.chown(self.directory, self.user)
            if self.template:
                # Unlike shutil.copytree, cp preserves the files' owner.
                command = ["cp", "-a", self.template.data_directory, self.data_directory]
                subprocess.run(command, check=True)
            else:
                self.initialize_data()
        return super().start()


class Postgres(DatabaseServer):
    stop_signal = signal.SIGINT
    user = UNPRIVILEGED_USER

    def build_command(self):
        address = ["-h", "127.0.0.1", "-p", self.port, "-k", self.directory]
        return [find_program("postgres"), "-D", self.data_directory, *address, "-F"]

    def initialize_data(self):
        options = ["--username=postgres", "--auth=trust", "--no-sync", "--encoding=UTF8"]
        subprocess.run(
            [find_program("initdb"), *options, self.data_directory],
            user=self.user,
            cwd=self.directory,
            check=True,
            capture_output=True,
        )

    def run_client(self, program_name, *arguments):
        """Run one of PostgreSQL's client programs, such as pg_dump, against this server."""
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-U", "postgres"]
        command = [find_program(program_name), *address, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True)

    def is_ready(self):
        # The last line of this file is the server's status, which pg_ctl also reads.
        with suppress(FileNotFoundError):
            return "ready" in (self.data_directory / "postmaster.pid").read_text().split()
        return False

    def connect(self):
        import psycopg

        return psycopg.connect(host="127.0.0.1", port=self.port, user="postgres")

    def query_value(self, statement):
        """Return the first column of the first row."""
        with self.connect() as connection:
            return connection.execute(statement).fetchone()[0]

    def count_client_connections(self):
        """Return the number of connections, other than the one that this query uses."""
        return self.query_value(
            "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
        )

    @property
    def database_settings(self):
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": "postgres",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "postgres",
        }


class PgBouncer(Server):
    """In transaction mode, with two server connections shared by all clients."""

    stop_signal = signal.SIGKILL
    user = UNPRIVILEGED_USER

    def __init__(self, postgres):
        super().__init__()
        self.postgres = postgres
        self.database_settings = postgres.database_settings | {
            "PORT": self.port,
            "DISABLE_SERVER_SIDE_CURSORS": True,
        }

    def build_command(self):
        if self.user:
            shutil.chown(self.directory, self.user)
        (self.directory / "pgbouncer.ini").write_text(
            "[databases]\n"
            f"postgres = host=127.0.0.1 port={self.postgres.port} user=postgres\n"
            "[pgbouncer]\n"
            "listen_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\n"
            "auth_type = any\n"
            "unix_socket_dir =\n"
            "pool_mode = transaction\n"
            "default_pool_size = 2\n"
        )
        return [find_program("pgbouncer"), "pgbouncer.ini"]


class MariaDB(DatabaseServer):
    stop_signal = signal.SIGKILL

    def _build_common_options(self):
        return [
            "--no-defaults",
            f"--datadir={self.data_directory}",
            f"--tmpdir={self.directory}",
            "--innodb-log-file-size=4M",
            f"--user={CURRENT_USER}",
        ]

    def initialize_data(self):
        if not find_spec("MySQLdb"):
            raise MissingProgramError("mysqlclient is not installed")
        command = [find_program("mariadb-install-db"), *self._build_common_options()]
        subprocess.run(command, check=True, capture_output=True)

    def build_command(self):
        return [
            find_program("mariadbd"),
            *self._build_common_options(),
            "--bind-address=127.0.0.1",
            f"--port={self.port}",
            f"--socket={self.directory}/socket",
            "--skip-grant-tables",
            # No fsync, as for PostgreSQL: a slow disk would look like an outage.
            "--innodb-flush-log-at-trx-commit=0",
        ]

    def is_ready(self):
        options = ["--no-defaults", f"--socket={self.directory}/socket"]
        command = [find_program("mariadb-admin"), *options, "ping"]
        return super().is_ready() and subprocess.run(command, capture_output=True).returncode == 0

    @property
    def database_settings(self):
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": "test",
            "HOST": "127.0.0.1",
            "PORT": self.port,
            "USER": "root",
        }


class MySQL(MariaDB):
    """MySQL 8, which the Makefile installs from conda-forge."""

    def _build_common_options(self):
        executable = Path(sys.prefix) / "mysql/bin/mysqld"
        if not (executable.exists() and find_spec("MySQLdb")):
            raise MissingProgramError("MySQL or mysqlclient is not installed")
        return [
            executable,
            "--no-defaults",
            f"--datadir={self.data_directory}",
            f"--user={CURRENT_USER}",
            "--innodb-redo-log-capacity=8M",
            "--innodb-flush-method=nosync",
            "--innodb-doublewrite=OFF",
            "--performance-schema=OFF",
            "--skip-log-bin",
        ]

    def initialize_data(self):
        script_path = self.directory / "init.sql"
        script_path.write_text("CREATE DATABASE test;\n")
        options = ["--initialize-insecure", f"--init-file={script_path}"]
        subprocess.run([*self._build_common_options(), *options], check=True, capture_output=True)

    def build_command(self):
        address = ["--bind-address=127.0.0.1", f"--port={self.port}"]
        return [
            *self._build_common_options(),
            *address,
            f"--socket={self.directory}/socket",
            "--mysqlx=OFF",
        ]


class Nginx(Server):
    """A reverse proxy. With `set_request_start`, it adds the header X-Request-Start."""

    def __init__(self, *upstreams, set_request_start=False):
        super().__init__()
        self.upstreams = upstreams
        self.set_request_start = set_request_start

    def build_command(self):
        upstream_directives = " ".join(
            f"server 127.0.0.1:{upstream.port} max_fails=0;" for upstream in self.upstreams
        )
        temp_path_directives = " ".join(
            f"{name}_temp_path {name};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        request_start_directive = (
            'proxy_set_header X-Request-Start "t=${msec}";' if self.set_request_start else ""
        )
        (self.directory / "nginx.conf").write_text(
            f"""daemon off; master_process off; pid nginx.pid;
            events {{ worker_connections 4000; }}
            http {{
              access_log off; client_max_body_size 50m;
              {temp_path_directives}
              upstream site {{ {upstream_directives} }}
              server {{
                listen 127.0.0.1:{self.port};
                location / {{
                  proxy_pass http://site;
                  proxy_next_upstream off;
                  proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
                  {request_start_directive}
                }}
              }}
            }}"""
        )
        return [find_program("nginx"), "-p", self.directory, "-c", "nginx.conf", "-e", "stderr"]


class LatencyProxy:
    """A TCP proxy that adds `round_trip_seconds` to each round trip to `server`.

    While `is_partitioned` is set, it drops all data.
    """

    def __init__(self, server, *, round_trip_seconds=0):
        self.is_partitioned = False
        self._upstream_address = ("127.0.0.1", server.port)
        self._one_way_delay = round_trip_seconds / 2
        self._sockets = ExitStack()
        self._listener = self._sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self.port = self._listener.getsockname()[1]

    def _relay_data(self, source, destination):
        with suppress(OSError):
            while data := source.recv(2**20):
                time.sleep(self._one_way_delay)
                if not self.is_partitioned:
                    destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def _start_relay(self, source, destination):
        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=self._relay_data, args=(source, destination), daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client = self._sockets.enter_context(self._listener.accept()[0])
                upstream = self._sockets.enter_context(
                    socket.create_connection(self._upstream_address)
                )
                self._start_relay(client, upstream)
                self._start_relay(upstream, client)

    def __enter__(self):
        self._accept_thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._accept_thread.join()
        self._sockets.close()
