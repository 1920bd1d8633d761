"""Server processes on loopback. Signals go only to a process that we started, and its children."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

START_TIMEOUT = 40
STOP_TIMEOUT = 20


class MissingProgramError(Exception):
    """A test dependency is not installed. This skips the test, except in CI."""


def find_program(name):
    search_path = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    if executable := shutil.which(name, path=os.pathsep.join(search_path)):
        return executable
    raise MissingProgramError(f"{name} is not installed")


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def reserve_port():
    """Return a socket that is bound to a free port, and does not listen.

    While it is open, the kernel assigns the port to no other process, such as a parallel test.
    A server that sets SO_REUSEADDR can still listen on it, stop, and listen again.
    """
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def wait_until(predicate, timeout=15, poll_interval=0.05):
    """Poll `predicate` and return its first truthy result. Fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} returned {result!r} after {timeout=} s"
        time.sleep(poll_interval)
    return result


class Server:
    """A process with its own port and temporary directory. Use it as a context manager."""

    stop_signal = signal.SIGTERM
    user = None
    env = None
    cwd = None

    def __init__(self):
        self._port_reservation = reserve_port()
        self.port = self._port_reservation.getsockname()[1]
        self.directory = Path(tempfile.mkdtemp(prefix="ra-test-"))
        self.log_path = self.directory / "log"
        self.process = None

    def build_command(self):
        raise NotImplementedError

    def is_ready(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def read_log(self):
        return self.log_path.read_text()

    def spawn_process(self, command):
        with self.log_path.open("a") as log_file:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                user=self.user,
                env=self.env,
                cwd=self.cwd or self.directory,
            )

    def start(self):
        self.log_path.touch()
        self.process = self.spawn_process([str(argument) for argument in self.build_command()])
        wait_until(
            lambda: self.process.poll() is not None or self.is_ready(),
            timeout=START_TIMEOUT,
            poll_interval=0.02,
        )
        assert self.process.poll() is None, self.read_log()
        return self

    def suspend(self):
        self.process.send_signal(signal.SIGSTOP)
        # Until every thread has stopped, one of them could still answer a request.
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def signal_children(self, signal_number):
        """Signal the server's child processes, such as workers or PostgreSQL's backends."""
        pid = self.process.pid
        for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(child_pid), signal_number)

    def suspend_with_children(self):
        self.process.send_signal(signal.SIGSTOP)
        self.signal_children(signal.SIGSTOP)

    def resume_with_children(self):
        self.process.send_signal(signal.SIGCONT)
        self.signal_children(signal.SIGCONT)

    def stop(self, signal_number=None):
        if self.process and self.process.poll() is None:
            self.resume_with_children()
            self.process.send_signal(signal_number or self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(STOP_TIMEOUT)
            self.process.kill()
            self.process.wait()

    def kill(self):
        self.stop(signal.SIGKILL)

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        self._release_resources()

    def _release_resources(self):
        self._port_reservation.close()
        shutil.rmtree(self.directory)
