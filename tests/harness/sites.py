"""A Django site in separate processes: its settings, its files and its management commands."""

import copy
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.harness.admin_client import OPERATOR_PASSWORD, OPERATOR_USERNAME

ROOT = Path(__file__).resolve().parents[2]
COMMAND_TIMEOUT = 600


def get_base_environment():
    """Return os.environ without Django's variables, and with bytecode caching enabled."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("DJANGO") and name != "PYTHONDONTWRITEBYTECODE"
    }


def build_sqlite_settings(directory):
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(directory / "db.sqlite3")}


class Site:
    """One host of the test site. It has its own TMPDIR, and therefore its own embedded store."""

    application_module = "tests.site.application_factories"
    cwd = ROOT
    python = sys.executable
    # If set to a ForkServer, commands start faster. Benchmarks leave it unset.
    fork_server = None

    def __init__(self, directory, database=None, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(exist_ok=True)
        self.settings = {
            "DATABASES": {"default": database or build_sqlite_settings(self.directory)},
            # The key determines the store's namespace, so unrelated sites never share a store.
            "SECRET_KEY": str(self.directory),
            **settings,
        }

    @property
    def env(self):
        return get_base_environment() | {
            "DJANGO_SETTINGS_MODULE": "tests.site.settings",
            "TEST_SITE": json.dumps(self.settings),
            "TMPDIR": str(self.directory),
            "PYTHONPATH": str(ROOT),
        }

    def with_code(self, code_directory):
        """Return the same host, importing ra_django from `code_directory`."""
        site = copy.copy(self)
        site.cwd = code_directory
        return site

    def create_replica(self, directory):
        """Return another host with the same settings, and an empty embedded store."""
        return Site(directory, **copy.deepcopy(self.settings))

    def can_use_fork_server(self):
        """HIDDEN_MODULES and SLOW_IMPORT have no effect on modules that are already imported."""
        intercepts_imports = self.settings.get("HIDDEN_MODULES") or self.settings.get("SLOW_IMPORT")
        return self.fork_server is not None and not intercepts_imports

    def run_command(self, *arguments, check=True):
        arguments = [str(argument) for argument in arguments]
        options = {"env": self.env, "cwd": self.cwd, "timeout": COMMAND_TIMEOUT}
        if self.can_use_fork_server():
            result = self.fork_server.run_module(["django", *arguments], **options)
        else:
            command = [self.python, "-m", "django", *arguments]
            result = subprocess.run(command, capture_output=True, text=True, **options)
        if check:
            assert result.returncode == 0, result.stderr
        return result

    def run_python(self, code):
        """Run `code` in the site's shell, with our models imported, and return what it prints."""
        code = "from ra_django.models import *\n" + textwrap.dedent(code)
        return self.run_command("shell", "--no-imports", "-c", code).stdout.strip()

    def migrate(self):
        self.run_command("migrate")
        return self

    def create_rate_limit(self, rate, name="limit", **fields):
        self.run_python(f"RateLimit.objects.create(name={name!r}, rate={rate!r}, **{fields!r})")

    def create_window(self, name="window", **fields):
        self.run_python(f"MaintenanceWindow.objects.create(name={name!r}, **{fields!r})")

    def create_overload_rule(self, name="overload", **fields):
        self.run_python(f"OverloadGuard.objects.create(name={name!r}, **{fields!r})")

    def create_operator(self):
        self.run_python(f"""
            from django.contrib.auth import get_user_model
            get_user_model().objects.create_superuser(
                {OPERATOR_USERNAME!r}, password={OPERATOR_PASSWORD!r}
            )
        """)

    def get_row_count(self, model_name):
        return int(self.run_python(f"print({model_name}.objects.count())"))

    def get_command_history(self):
        """Return the messages that management commands have added to the rules' history."""
        output = self.run_python("""
            import json
            entries = CommandEntry.objects.order_by("action_time")
            print(json.dumps([entry.message for entry in entries]))
        """)
        return "\n".join(json.loads(output))

    def get_refusal_count(self, *statuses):
        """Return the total that `throttled` reports, or the sum for the given status codes."""
        report = json.loads(self.run_command("throttled", "--json").stdout)
        if statuses:
            return sum(report["by_status"][str(status)] for status in statuses)
        return report["total"]

    def get_saved_refusal_count(self):
        """Return the total in the table. Unlike `throttled`, this does not import spooled rows."""
        code = "print(sum(row.count for row in ThrottledRequest.objects.all()))"
        return int(self.run_python(code))


class NewProject(Site):
    """The output of `startproject`, with code appended to its settings and its URLconf."""

    application_module = "application_factories"

    def __init__(self, directory, *, settings_code, urls_code="", python_path=ROOT):
        self.directory = directory
        self.cwd = directory
        self.settings = {}
        self._variables = {"TMPDIR": str(directory), "PYTHONPATH": str(python_path)}
        self.run_command("startproject", "mysite", directory)
        self._variables["DJANGO_SETTINGS_MODULE"] = "mysite.settings"
        for module_name, code in (("settings", settings_code), ("urls", urls_code)):
            with (directory / f"mysite/{module_name}.py").open("a") as module_file:
                module_file.write(code)
        shutil.copy(ROOT / "tests/site/application_factories.py", directory)

    @property
    def env(self):
        return get_base_environment() | self._variables
