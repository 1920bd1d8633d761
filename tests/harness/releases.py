"""Other versions of ra_django: each release, and a simulated future one that adds columns."""

import re
import shutil
import subprocess

from tests.harness.processes import MissingProgramError, find_program
from tests.harness.sites import ROOT, Site

# One commit for each version of the stored data, oldest first. Never remove an entry.
RELEASES = {"version-1": "452cbf9", "version-2": "5745c81"}
# Only this release's workers have to run beside the checkout's.
LATEST_RELEASE = list(RELEASES)[-1]


def extract_release(commit, output_directory):
    archive = subprocess.run(
        [find_program("git"), "archive", commit, "ra_django"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        raise MissingProgramError(f"this copy of the repository does not have commit {commit}")
    command = [find_program("tar"), "-x"]
    subprocess.run(command, input=archive.stdout, cwd=output_directory, check=True)
    return output_directory


def create_future_release(output_directory):
    """Copy the checkout, and add a field to each kind of rule, with its migration."""
    package_directory = shutil.copytree(ROOT / "ra_django", output_directory / "ra_django")
    with (package_directory / "models/__init__.py").open("a") as models_file:
        models_file.write(
            "from django.db.models import CharField\n"
            "for model in (MaintenanceWindow, RateLimit, ClientOverride):\n"
            "    field = CharField(max_length=9, blank=True, default='', db_default='')\n"
            "    model.add_to_class('added', field)\n"
        )
    schema_path = package_directory / "rules/schema.py"
    source, replacement_count = re.subn(
        r"(?m)^    id: .*\n", '\\g<0>    added: str = ""\n', schema_path.read_text()
    )
    assert replacement_count > 0
    schema_path.write_text(source)
    site = Site(output_directory / "site").with_code(output_directory)
    site.run_command("makemigrations", "ra_django")
    return output_directory
