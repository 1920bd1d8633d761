"""Runs commands and app servers in forks of a process that has already imported the libraries.

Imports are most of their start-up time. Only third-party modules that read no settings are
preloaded, so each fork still loads its own settings and its own copy of ra_django, and exits
through the interpreter's normal shutdown.
"""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from importlib import import_module
from math import inf
from pathlib import Path

PRELOADED_MODULES = [
    "annotated_types",
    "django.contrib.admin.checks",
    "django.contrib.admin.options",
    "django.contrib.auth.hashers",
    "django.contrib.postgres.fields",
    "django.core.asgi",
    "django.core.management.commands.migrate",
    "django.core.management.commands.shell",
    "django.db.backends.postgresql.base",
    "django.db.backends.sqlite3.base",
    "django.test",
    "django.views.generic",
    "gunicorn.app.wsgiapp",
    "lmdb",
    "prometheus_client",
    "pydantic.fields",
    "pydantic.json_schema",
    "pydantic.main",
    "pygments.formatters.html",
    "pygments.lexers",
    "redis",
    "requests",
    "uvicorn",
    "yaml",
]


class ForkedProcess:
    """The part of Popen's interface that Server uses, for a child of the fork server."""

    def __init__(self, pid):
        self.pid = pid

    def poll(self):
        """Return None while the process runs, and then 0. Its real exit code is not available."""
        # The fork server never reaps it, so it stays a zombie and its ID cannot be reused.
        status = Path(f"/proc/{self.pid}/status").read_text()
        has_exited = "State:\tZ" in status and "Threads:\t1\n" in status
        return 0 if has_exited else None

    def wait(self, timeout=inf):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.01)

    def send_signal(self, signal_number):
        os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServer:
    """The client side. Use it as a context manager. It handles one call at a time."""

    def __init__(self):
        self._lock = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"DJANGO_SETTINGS_MODULE": "", "PYTHONPATH": ""},
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()

    def _submit_job(self, **job):
        with self._lock:
            print(json.dumps(job, default=str), file=self._process.stdin, flush=True)
            return int(self._process.stdout.readline())

    def run_module(self, argv, *, env, cwd, timeout):
        """Run `python -m *argv` to completion, and return a CompletedProcess."""
        with tempfile.TemporaryDirectory() as output_directory:
            stdout_path = Path(output_directory, "stdout")
            stderr_path = Path(output_directory, "stderr")
            exit_code = self._submit_job(
                argv=argv,
                env=env,
                cwd=cwd,
                stdout_path=stdout_path,
                stderr_path=stderr_path,
                timeout=timeout,
            )
            return subprocess.CompletedProcess(
                argv, exit_code, stdout=stdout_path.read_text(), stderr=stderr_path.read_text()
            )

    def start_module(self, argv, *, env, cwd, log_path):
        """Start `python -m *argv` in the background, and return a ForkedProcess."""
        pid = self._submit_job(
            argv=argv, env=env, cwd=cwd, stdout_path=log_path, stderr_path=log_path, timeout=None
        )
        return ForkedProcess(pid)


def _redirect_descriptor(descriptor, path, flags):
    opened_descriptor = os.open(path, flags, 0o600)
    os.dup2(opened_descriptor, descriptor)
    os.close(opened_descriptor)


def _run_job(*, argv, env, cwd, stdout_path, stderr_path, timeout):
    """In the forked child: set up what a new interpreter would have, and run the module."""
    append_flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    _redirect_descriptor(0, os.devnull, os.O_RDONLY)
    _redirect_descriptor(1, stdout_path, append_flags)
    _redirect_descriptor(2, stderr_path, append_flags)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None  # cached from TMPDIR
    sys.dont_write_bytecode = bool(env.get("PYTHONDONTWRITEBYTECODE"))
    sys.path[:0] = [cwd, *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = argv
    if timeout is not None:
        signal.alarm(timeout)
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def _serve_jobs():
    """Answer a job that has a timeout with its exit code, and any other with its process ID."""
    for module in PRELOADED_MODULES:
        import_module(module)
    gc.freeze()  # otherwise each child's collector would copy every preloaded page
    for line in sys.stdin:
        job = json.loads(line)
        child_pid = os.fork()
        if child_pid == 0:
            _run_job(**job)
            return
        if job["timeout"] is None:
            print(child_pid, flush=True)
        else:
            _, wait_status = os.waitpid(child_pid, 0)
            print(os.waitstatus_to_exitcode(wait_status), flush=True)


if __name__ == "__main__":
    _serve_jobs()
